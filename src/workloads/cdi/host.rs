//! Fits a spec's edits to the files that this machine has now.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use super::Edits;

const OPEN_TO_ALL: u32 = 0o006;

/// Gives each device its file's mode and group, and leaves out numbers and groups that would do harm.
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
            // Without these, a runtime would open the device to every user in the container.
            node.file_mode.get_or_insert(file.mode() & 0o777);
            node.gid.get_or_insert(file.gid());
            needed_groups.extend((file.mode() & OPEN_TO_ALL != OPEN_TO_ALL).then_some(file.gid()));
        }
        needed_groups.extend(
            node.gid.filter(|_| node.file_mode.is_some_and(|mode| mode & OPEN_TO_ALL != OPEN_TO_ALL)),
        );
    }
    if !edits.additional_gids.is_empty() {
        needed_groups
            .extend(edits.mounts.iter().filter_map(|mount| Some(fs::metadata(&mount.host_path).ok()?.gid())));
        // A group raises the spec to a version that Podman 4 cannot read, so one that opens nothing is left out.
        edits.additional_gids.retain(|group| needed_groups.contains(group));
    }
}
