//! The machine's processes, as `/proc` has them.

use std::{fs, io};

use crate::files::unless_short;

#[derive(Debug, PartialEq)]
pub struct Stat {
    pub pid: i32,
    pub name: String,
    /// It has ended, and waits to be reaped.
    pub is_dead: bool,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// In clock ticks since the boot.
    pub started: u64,
}

impl Stat {
    pub fn read(pid: i32) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        Self::parse(&String::from_utf8_lossy(&stat)).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The name is in brackets, and may hold anything.
    fn parse(stat: &str) -> Option<Self> {
        let (pid, rest) = stat.split_once(" (")?;
        let (name, fields) = rest.rsplit_once(')')?;
        let fields: Vec<_> = fields.split_whitespace().collect();
        let [state, parent, group, session, ..] = fields[..] else { return None };
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.to_owned(),
            is_dead: matches!(state, "Z" | "X"),
            parent: parent.parse().ok()?,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    }
}

/// `is_candidate` spares the reading of a file for each process that it rules out.
pub fn living(is_candidate: impl Fn(i32) -> bool) -> io::Result<Vec<Stat>> {
    let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let stats =
        pids.filter(|pid| is_candidate(*pid)).filter_map(|pid| unless_short(Stat::read(pid)).transpose());
    stats.filter(|stat| !stat.as_ref().is_ok_and(|stat| stat.is_dead)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn a_name_cannot_shift_the_fields(name in "[ ()SZ1a\n]{0,15}") {
            let line = format!("7 ({name}) S 1 8 9 0 -1 4194560 1 2 3 4 5 6 7 8 20 0 1 0 4242 100 200\n");
            let stat = Stat { pid: 7, name, is_dead: false, parent: 1, group: 8, session: 9, started: 4242 };
            prop_assert_eq!(Stat::parse(&line), Some(stat));
        }
    }
}
