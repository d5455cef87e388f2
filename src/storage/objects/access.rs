//! Access modes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The modes are in order, beginning with the one that allows least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::enum_variant_names, reason = "they are Kubernetes' names")]
pub enum AccessMode {
    ReadOnlyMany,
    ReadWriteOncePod,
    ReadWriteOnce,
    ReadWriteMany,
}

impl AccessMode {
    pub const ALL: [(Self, &str, &str); 4] = [
        (Self::ReadOnlyMany, "ReadOnlyMany", "ROX"),
        (Self::ReadWriteOncePod, "ReadWriteOncePod", "RWOP"),
        (Self::ReadWriteOnce, "ReadWriteOnce", "RWO"),
        (Self::ReadWriteMany, "ReadWriteMany", "RWX"),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Modes(u8);

impl Modes {
    pub fn of(names: &Option<Vec<String>>) -> Self {
        let is_named = |name| names.iter().flatten().any(|given| given == name);
        Self(
            AccessMode::ALL
                .iter()
                .filter(|(_, name, _)| is_named(name))
                .map(|(mode, ..)| 1 << *mode as u8)
                .sum(),
        )
    }

    /// Whether this set has every mode of `others`. No mode implies another.
    pub fn include(self, others: Self) -> bool {
        self.0 & others.0 == others.0
    }

    pub fn iter(self) -> impl Iterator<Item = AccessMode> {
        AccessMode::ALL
            .into_iter()
            .map(|(mode, ..)| mode)
            .filter(move |mode| self.0 & (1 << *mode as u8) != 0)
    }

    /// The mode that a volume is mounted with, whatever the order in which the modes were written.
    pub fn widest(self) -> AccessMode {
        self.iter().last().unwrap_or(AccessMode::ReadWriteOnce)
    }
}

impl fmt::Display for Modes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(|mode| AccessMode::ALL[mode as usize].2).collect::<Vec<_>>().join(","))
    }
}
