//! What is mounted, by the kernel's list. Reading it touches no mounted file system, so it cannot hang.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::files::advice;
use crate::rpc::Failure;

/// The mount points, escaped as the kernel writes them.
pub struct MountTable(BTreeSet<Vec<u8>>);

impl MountTable {
    pub fn read() -> Result<Self, Failure> {
        let table = fs::read("/proc/self/mountinfo").map_err(|cause| {
            Failure::postponed(format!(
                "cannot read /proc/self/mountinfo: {cause}; {}",
                advice(&cause, "mount /proc")
            ))
        })?;
        Ok(Self::parse(&table))
    }

    fn parse(table: &[u8]) -> Self {
        let points =
            table.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
        Self(points.map(<[u8]>::to_vec).collect())
    }

    /// `real` has no link in it.
    pub fn has(&self, real: &Path) -> bool {
        self.0.contains(&escaped(real))
    }

    /// A mount point that has a directory of one of these names in its path.
    pub fn find(&self, names: &[String]) -> Option<String> {
        let mut points = self.0.iter().map(|point| String::from_utf8_lossy(point));
        points
            .find(|point| names.iter().any(|name| format!("{point}/").contains(&format!("/{name}/"))))
            .map(Into::into)
    }

    pub fn has_at_or_below(&self, real: &Path) -> bool {
        let below = escaped(&real.join(""));
        self.has(real) || self.0.range(below.clone()..).next().is_some_and(|point| point.starts_with(&below))
    }
}

/// Resolves the links above `path`, and never looks at `path` itself.
pub fn real_place(path: &Path) -> PathBuf {
    let resolved = path.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)));
    resolved.unwrap_or_else(|| path.to_owned())
}

fn escaped(path: &Path) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    path.as_os_str().as_bytes().iter().flat_map(escape).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(1000))]

        #[test]
        fn any_path_is_found_as_the_kernel_writes_it(
            points in prop::collection::vec("(/[a0 \t\n\\\\é]{1,2}){1,2}", 0..6), asked in "(/[a0 \t\n\\\\é]{1,2}){1,2}",
        ) {
            let written = |point: &String| {
                let point = point.replace('\\', r"\134").replace(' ', r"\040").replace('\t', r"\011").replace('\n', r"\012");
                format!("36 35 98:0 /src {point} rw - ext4 /dev/root rw\n")
            };
            let table = MountTable::parse(String::from_iter(points.iter().map(written)).as_bytes());
            for asked in points.iter().chain([&asked]).flat_map(|it| Path::new(it).ancestors()).filter(|it| *it != "/") {
                prop_assert_eq!(table.has(asked), points.iter().any(|point| asked == Path::new(point)));
                prop_assert_eq!(table.has_at_or_below(asked), points.iter().any(|it| Path::new(it).starts_with(asked)));
            }
        }
    }
}
