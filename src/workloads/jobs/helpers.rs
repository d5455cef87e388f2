//! Podman's processes that serve all of a user's containers.
//!
//! The first `podman` command starts them, and they outlive it. They use nothing of the job that happened to
//! start them, so they must neither keep its grant nor be killed with it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::base::linux::processes::Stat;
use crate::base::linux::users::is_admin;

/// `catatonit` keeps a rootless user's namespaces alive. The others serve container networks.
const PROGRAMS: [&str; 7] =
    ["catatonit", "aardvark-dns", "slirp4netns", "pasta", "pasta.avx2", "passt", "passt.avx2"];

/// Whether the process is one of Podman's shared helpers. A process can give itself any name, so this checks
/// the file of its program, which must belong to root or the daemon's user.
pub fn is_shared_helper(pid: i32) -> bool {
    let link = format!("/proc/{pid}/exe");
    let Ok(program) = fs::read_link(&link) else { return false };
    let name = program.file_name().and_then(|name| name.to_str());
    // The kernel adds this to the name once an upgrade has replaced the file.
    let is_known = match name.map(|name| name.trim_end_matches(" (deleted)")) {
        // Where catatonit is not installed, Podman keeps the namespaces itself.
        Some("podman") => Stat::read(pid).is_ok_and(|process| process.name == "podman pause"),
        name => name.is_some_and(|name| PROGRAMS.contains(&name)),
    };
    is_known && fs::metadata(link).is_ok_and(|file| is_admin(file.uid()))
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_helper_is_still_one_after_an_upgrade_has_replaced_its_file() {
        let dir = tempfile::tempdir().unwrap();
        let program = dir.path().join("catatonit");
        // If we wrote the file ourselves, another test's child could have it open, and it could not be run.
        assert!(Command::new("cp").arg("/bin/sh").arg(&program).status().unwrap().success());
        let mut helper = Command::new(&program).stdin(Stdio::piped()).spawn().unwrap();
        fs::remove_file(&program).unwrap();
        assert!(is_shared_helper(helper.id().cast_signed()));
        assert!(!is_shared_helper(std::process::id().cast_signed()));
        // The shell ends when its input does.
        helper.wait().unwrap();
    }
}
