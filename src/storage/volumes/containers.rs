//! Finds the mounts of containers, by reading the mount table of each other mount namespace.

use std::collections::HashSet;
use std::path::Path;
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
        // Services and plugins have copies of the host's own mounts, at the same paths.
        let on_host: HashSet<_> = self.host.entries().filter(shows_it).map(|mount| &mount.point).collect();
        let mut in_containers = self.others.iter().flat_map(MountTable::entries).filter(shows_it);
        in_containers.any(|mount| !is_our_path(&mount.point) && !on_host.contains(&mount.point))
    }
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
