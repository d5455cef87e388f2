//! Labels a volume's files for SELinux. kubelet leaves that to the runtime, but a CDI spec cannot ask a runtime for
//! it.

use std::path::Path;

use super::walk::{HeldFile, change_all};
use crate::base::linux::mount_table::MountTable;
use crate::base::linux::selinux;
use crate::base::threads::Cancel;
use crate::rpc::Failure;

/// The machine's own programs need the labels of these directories and of everything below them.
const SYSTEM_TREES: [&str; 9] = ["/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sys", "/usr"];
/// The machine needs the labels of these directories too, but a directory below one of them may be a volume's own.
const SYSTEM_DIRS: [&str; 11] =
    ["/", "/home", "/media", "/mnt", "/opt", "/root", "/run", "/srv", "/tmp", "/var/lib", "/var/log"];

/// Labels the files at and below `real`, which must have no link in it. Returns a warning about any files that keep
/// their label.
pub fn label_for_containers(
    real: &Path,
    table: &MountTable,
    cancel: &Cancel,
) -> Result<Option<String>, Failure> {
    // A mount has no labels without SELinux, if it was mounted with `context=`, and on most file servers.
    if !table.holding(real).is_some_and(|mount| mount.has_labels && !mount.read_only) {
        return Ok(None);
    }
    if belongs_to_the_system(real) {
        let warning =
            "it keeps its SELinux labels, since the machine needs them; give it a directory of its own";
        return Ok(Some(warning.to_owned()));
    }
    let walk = || {
        let top = HeldFile::open(real)?;
        if selinux::is_labelled_for_containers(top.path().as_ref()) {
            return Ok(None);
        }
        change_all(&top, cancel, &|file| selinux::label_for_containers(file.path().as_ref()))
    };
    let unchanged = walk().map_err(|cause| {
        let failed = format!("cannot label {} for SELinux", real.display());
        Failure::of_io(failed, &cause, "run `chcon -R -t container_file_t` on it")
    })?;
    Ok(unchanged
        .map(|files| format!("cannot label {files} for SELinux, so a confined container cannot use them")))
}

fn belongs_to_the_system(real: &Path) -> bool {
    let is_home = real.parent() == Some(Path::new("/home"));
    is_home
        || SYSTEM_TREES.iter().any(|tree| real.starts_with(tree))
        || SYSTEM_DIRS.iter().any(|dir| Path::new(dir).starts_with(real))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_whose_files_have_labels_of_their_own_is_labelled() {
        let top = Path::new("/usr/volume");
        let cancel = Cancel::never();
        // For a system directory, a warning shows that the files would have been labelled.
        for (mode, options, is_labelled) in [
            ("rw", "rw,seclabel", true),
            ("rw", "rw", false),
            ("ro", "rw,seclabel", false),
            ("rw", "rw,seclabel,context=system_u:object_r:container_file_t:s0", false),
        ] {
            let table =
                MountTable::parse(format!("2 1 8:0 / /usr {mode} - ext4 /dev/sda {options}").as_bytes());
            assert_eq!(
                label_for_containers(top, &table, &cancel).unwrap().is_some(),
                is_labelled,
                "{options}"
            );
        }
    }

    #[test]
    fn the_machines_own_directories_keep_their_labels() {
        for path in ["/", "/var", "/var/lib", "/etc/ssh", "/usr/local", "/home", "/home/ada", "/mnt"] {
            assert!(belongs_to_the_system(path.as_ref()), "{path}");
        }
        for path in ["/data", "/var/lib/db", "/home/ada/data", "/mnt/disk", "/usr2"] {
            assert!(!belongs_to_the_system(path.as_ref()), "{path}");
        }
    }
}
