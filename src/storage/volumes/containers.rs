//! Finds the mounts of containers, by reading the mount table of each other mount namespace.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::paths::is_our_path;
use crate::base::files::unless_short;
use crate::base::linux::mount_table::{MountEntry, MountTable, real_path};
use crate::base::linux::processes;

/// The mounts of this machine at one moment.
pub struct Containers {
    host: MountTable,
    others: Vec<MountTable>,
}

impl Containers {
    pub fn read() -> io::Result<Self> {
        let mut others = Vec::new();
        for_each_namespace(|_, table| others.push(table))?;
        Ok(Self { host: MountTable::read()?, others })
    }

    /// Whether a container has this path of the host mounted, or a part of it. It looks at no file on the volume.
    pub fn have(&self, path: &Path) -> bool {
        let real = real_path(path);
        let Some(holding) = self.host.holding(&real) else { return false };
        let root = holding.root.join(real.strip_prefix(&holding.point).unwrap_or(&real));
        let shows_it = |mount: &&MountEntry| {
            mount.device == holding.device
                && mount.root.starts_with(&root)
                && mount.source.starts_with(&holding.source)
        };
        let on_host: HashSet<_> = self.host.entries().filter(shows_it).map(|mount| &mount.point).collect();
        let covered: HashSet<_> = on_host.iter().map(|point| self.host.covered_by(point)).collect();
        let host_root = root_of(&self.host);
        self.others.iter().any(|table| {
            // A service has copies of the host's mounts at the same paths, though it may have hidden what is around
            // them. In a container that has the host's tree, a copy covers the same directory as the original.
            let is_service = root_of(table) == host_root;
            let is_copy = |point: &PathBuf| {
                (is_service && on_host.contains(point)) || covered.contains(&table.covered_by(point))
            };
            table.entries().filter(shows_it).any(|mount| !is_our_path(&mount.point) && !is_copy(&mount.point))
        })
    }
}

fn root_of(table: &MountTable) -> Option<(&str, &Path)> {
    table.holding(Path::new("/")).map(|mount| (mount.device.as_str(), mount.root.as_path()))
}

/// Calls `visit` with a process and the mounts of each mount namespace but our own.
pub fn for_each_namespace(mut visit: impl FnMut(i32, MountTable)) -> io::Result<()> {
    let mut seen = HashSet::from([fs::read_link("/proc/self/ns/mnt")?]);
    for pid in processes::pids()? {
        // The process may have ended, or be another user's.
        let Some(namespace) = unless_short(fs::read_link(format!("/proc/{pid}/ns/mnt")))? else { continue };
        if seen.contains(&namespace) {
            continue;
        }
        let Some(table) = unless_short(MountTable::of_process(pid))? else { continue };
        seen.insert(namespace);
        visit(pid, table);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each mount is written as its file system, the directory of that, and its point.
    fn table(mounts: &str) -> MountTable {
        let lines: Vec<_> =
            mounts.split(", ").map(|mount| format!("2 1 {mount} rw - ext4 disk rw")).collect();
        MountTable::parse(lines.join("\n").as_bytes())
    }

    #[test]
    fn a_container_has_a_volume_and_a_copy_of_the_hosts_tree_does_not() {
        const HOST: &str = "8:1 / /, 8:2 / /absent/disk";
        let cases = [
            ("/absent/disk", HOST, false),
            ("/absent/disk", "8:1 / /, 8:2 / /absent/disk, 0:7 / /absent", false),
            ("/absent/disk", "0:9 / /, 8:1 / /host, 8:2 / /host/absent/disk", false),
            ("/absent/disk", "0:9 / /, 8:1 /absent /mnt, 8:2 / /mnt/disk", false),
            ("/absent/disk", "0:9 / /, 8:2 / /data", true),
            ("/absent/disk", "0:9 / /, 8:2 / /absent/disk", true),
            ("/absent/disk", "0:9 / /, 8:2 /part /data", true),
            ("/absent/disk/one", "0:9 / /, 8:2 /one /data", true),
            ("/absent/disk/one", "0:9 / /, 8:2 /other /data, 8:2 / /all", false),
        ];
        for (path, other, want) in cases {
            let containers = Containers { host: table(HOST), others: vec![table(other)] };
            assert_eq!(containers.have(path.as_ref()), want, "{path} in {other}");
        }
    }
}
