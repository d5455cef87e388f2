//! Where `nodeplug install` keeps its files. The daemon reads some of them.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// The name of a revision's record, in the revision's directory.
pub const RECORD: &str = "install.json";

/// Has a directory for each install. There is one in the state directory, and one in the run directory.
pub fn installs_dir(base: &Path) -> PathBuf {
    base.join("installs")
}

/// A link to the directory of the revision that runs after a boot.
pub fn current_revision(state_dir: &Path, install: &str) -> PathBuf {
    installs_dir(state_dir).join(install).join("current")
}

/// Has a link for each installed CSI controller. The link has the driver's name, and leads to the controller's socket.
pub fn controllers_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("controllers")
}

/// The names of the installs, sorted.
pub fn names(state_dir: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(installs_dir(state_dir)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let dirs = entries.into_iter().filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = dirs.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}
