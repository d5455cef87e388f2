//! The SELinux label that lets confined containers use a file.

use std::io;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};

/// The label has no categories, so every container may use the file. The runtimes' `:z` option sets the same label.
pub const CONTAINER_LABEL: &str = "system_u:object_r:container_file_t:s0";
const ATTRIBUTE: &str = "security.selinux";

pub fn is_enabled() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

pub fn label_for_containers(file: &Path) -> io::Result<()> {
    Ok(setxattr(file, ATTRIBUTE, CONTAINER_LABEL.as_bytes(), XattrFlags::empty())?)
}

pub fn is_labelled_for_containers(file: &Path) -> bool {
    let mut label = [0; CONTAINER_LABEL.len() + 1];
    // The kernel ends a label with a zero byte.
    getxattr(file, ATTRIBUTE, &mut label).is_ok()
        && label.strip_suffix(b"\0") == Some(CONTAINER_LABEL.as_bytes())
}
