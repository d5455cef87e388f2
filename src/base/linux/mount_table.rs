//! The kernel's list of mounts. Reading the list touches no mounted file system, so it cannot hang.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::base::files::is_shortage;

#[derive(Clone)]
pub struct MountEntry {
    pub point: PathBuf,
    /// The number of its file system, as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of the file system that shows at the mount point.
    pub root: PathBuf,
    pub file_system: String,
    /// What was mounted, such as a disk or a server's share.
    pub source: PathBuf,
    pub read_only: bool,
    /// Each of its files has an SELinux label of its own.
    pub has_labels: bool,
}

/// The mounts, by mount point. Where several share a point, the last one is on top.
///
/// A parameter named `real` is a path with no symbolic link in it.
pub struct MountTable(BTreeMap<PathBuf, Vec<MountEntry>>);

impl MountTable {
    pub fn read() -> io::Result<Self> {
        let table = fs::read("/proc/self/mountinfo").map_err(|cause| match is_shortage(&cause) {
            true => cause,
            false => io::Error::other(format!("/proc/self/mountinfo: {cause}")),
        })?;
        Ok(Self::parse(&table))
    }

    /// The mounts of the process's namespace.
    pub fn of_process(pid: i32) -> io::Result<Self> {
        Ok(Self::parse(&fs::read(format!("/proc/{pid}/mountinfo"))?))
    }

    pub fn parse(table: &[u8]) -> Self {
        let mut points = BTreeMap::<_, Vec<_>>::new();
        for entry in table.split(|byte| *byte == b'\n').filter_map(MountEntry::parse) {
            points.entry(entry.point.clone()).or_default().push(entry);
        }
        Self(points)
    }

    pub fn entries(&self) -> impl Iterator<Item = &MountEntry> {
        self.0.values().flatten()
    }

    /// Whether something is mounted at exactly this path.
    pub fn has(&self, real: &Path) -> bool {
        self.0.contains_key(real)
    }

    /// A mount point that has a directory of one of these names in its path.
    pub fn find(&self, names: &[String]) -> Option<String> {
        let mut points = self.0.keys().map(|point| point.to_string_lossy());
        points
            .find(|point| names.iter().any(|name| format!("{point}/").contains(&format!("/{name}/"))))
            .map(Into::into)
    }

    pub fn has_at_or_below(&self, real: &Path) -> bool {
        self.at_or_below(real).next().is_some()
    }

    /// The mounts at this point and below it.
    pub fn tree(&self, real: &Path) -> impl Iterator<Item = &MountEntry> {
        self.at_or_below(real).flatten()
    }

    /// The mount that holds the file.
    pub fn holding(&self, real: &Path) -> Option<&MountEntry> {
        real.ancestors().find_map(|dir| self.0.get(dir)?.last())
    }

    /// The directory that a mount at this point covers, as its file system's number and its path in that.
    pub fn covered_by(&self, point: &Path) -> Option<(&str, PathBuf)> {
        let below = self.holding(point.parent()?)?;
        Some((&below.device, below.root.join(point.strip_prefix(&below.point).ok()?)))
    }

    /// Whether the file, and all that is mounted below it, is read-only.
    pub fn is_read_only_throughout(&self, real: &Path) -> bool {
        self.holding(real).is_some_and(|mount| mount.read_only)
            && self.at_or_below(real).filter_map(|stack| stack.last()).all(|mount| mount.read_only)
    }

    fn at_or_below(&self, real: &Path) -> impl Iterator<Item = &Vec<MountEntry>> {
        let from_there = self.0.range(real.to_owned()..);
        from_there.take_while(move |(point, _)| point.starts_with(real)).map(|(_, stack)| stack)
    }
}

impl MountEntry {
    /// The fields are those of proc_pid_mountinfo(5).
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let [_, _, device, root, point, options, ref rest @ ..] = fields[..] else { return None };
        let separator = rest.iter().position(|field| *field == b"-")?;
        let [_, file_system, source, own_options, ..] = rest[separator..] else { return None };
        Some(Self {
            point: unescaped(point),
            device: String::from_utf8_lossy(device).into_owned(),
            root: unescaped(root),
            file_system: String::from_utf8_lossy(file_system).into_owned(),
            source: unescaped(source),
            read_only: options.starts_with(b"ro"),
            has_labels: has_labels(own_options),
        })
    }
}

/// Whether each file has its own SELinux label. With `context=`, all files share one label, even with `seclabel`.
fn has_labels(options: &[u8]) -> bool {
    let options = || options.split(|byte| *byte == b',');
    options().any(|option| option == b"seclabel") && !options().any(|option| option.starts_with(b"context="))
}

/// Resolves the links above `path`, and never looks at `path` itself.
pub fn real_path(path: &Path) -> PathBuf {
    let resolved = path.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)));
    resolved.unwrap_or_else(|| path.to_owned())
}

/// Undoes the kernel's escapes. It writes a space, a tab, a line break or a backslash as a backslash and three
/// octal digits.
fn unescaped(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_tree_is_read_only_if_all_its_mounts_are() {
        let mounts = [
            ("/", "rw"),
            ("/media", "ro"),
            ("/media/new", "rw"),
            ("/media/old", "ro,noatime"),
            ("/media/old2", "rw"),
        ];
        let lines =
            mounts.map(|(point, options)| format!("2 1 8:0 / {point} {options} shared:1 - xfs disk rw"));
        let table = MountTable::parse(lines.join("\n").as_bytes());
        for (path, want) in [("/srv", false), ("/media", false), ("/media/a", true), ("/media/old", true)] {
            assert_eq!(table.is_read_only_throughout(path.as_ref()), want, "{path}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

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
