//! Fits a spec's edits to the files that this machine has now.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use super::Edits;

/// The bits of a mode that let every user read and write.
const OPEN_TO_ALL: u32 = 0o006;
const PERMISSION_BITS: u32 = 0o777;

/// Gives each device the mode and group of its file on the host. Removes the device numbers, which may be
/// stale, and the additional groups that give access to nothing.
pub fn fit_devices(edits: &mut Edits) {
    let mut needed_groups = HashSet::new();
    for node in &mut edits.device_nodes {
        let is_device =
            |file: &Metadata| file.file_type().is_char_device() || file.file_type().is_block_device();
        if let Some(file) = fs::metadata(node.on_host()).ok().filter(is_device) {
            // A vendor's numbers may be from before a reboot. Without them, the runtime looks at the file.
            node.kind.clear();
            node.major = None;
            node.minor = None;
            // Without a mode and a group, a runtime would open the device to every user in the container.
            node.file_mode.get_or_insert(file.mode() & PERMISSION_BITS);
            node.gid.get_or_insert(file.gid());
            if needs_group(file.mode()) {
                needed_groups.insert(file.gid());
            }
        }
        if let Some(gid) = node.gid
            && node.file_mode.is_some_and(needs_group)
        {
            needed_groups.insert(gid);
        }
    }
    if !edits.additional_gids.is_empty() {
        needed_groups
            .extend(edits.mounts.iter().filter_map(|mount| Some(fs::metadata(&mount.host_path).ok()?.gid())));
        // Keep only the groups that are needed, because any group raises the spec to a version that Podman 4
        // cannot read.
        edits.additional_gids.retain(|group| needed_groups.contains(group));
    }
}

fn needs_group(mode: u32) -> bool {
    mode & OPEN_TO_ALL != OPEN_TO_ALL
}
