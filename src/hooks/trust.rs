//! Refuses a file that someone other than root and our own user could change or replace.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::base::error::Denied;
use crate::base::linux::users::is_admin;

const MAX_LINKS: u32 = 40;
const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;

/// Looks at `file`, every directory above it, and every link on the way with its target.
pub fn check(file: &Path, hooks_dir: &Path) -> Result<(), Denied> {
    follow(file, hooks_dir, &mut 0)
}

fn follow(file: &Path, hooks_dir: &Path, links: &mut u32) -> Result<(), Denied> {
    for path in file.ancestors() {
        let shown = path.display();
        let unreadable =
            |cause| Denied(format!("cannot look at {shown}: {cause}; put it there, or remove the hook"));
        let found = fs::symlink_metadata(path).map_err(unreadable)?;
        if !is_admin(found.uid()) {
            let uid = found.uid();
            return Err(Denied(format!(
                "{shown} belongs to user {uid}, who could change it; chown it to the daemon's user"
            )));
        }
        if found.is_symlink() {
            *links += 1;
            if *links > MAX_LINKS {
                return Err(Denied(format!(
                    "{shown} leads through more than {MAX_LINKS} links; break the loop"
                )));
            }
            follow(&path.with_file_name(fs::read_link(path).map_err(unreadable)?), hooks_dir, links)?;
        } else if is_open_to_others(&found, path.starts_with(hooks_dir)) {
            return Err(Denied(format!("others can write to {shown}; run chmod go-w on it")));
        }
    }
    Ok(())
}

/// In a sticky directory like /tmp, others can add files but not replace ours. That is safe only outside the hooks
/// directory.
fn is_open_to_others(found: &Metadata, holds_hooks: bool) -> bool {
    let only_adds = found.is_dir() && found.mode() & STICKY != 0;
    found.mode() & WRITABLE_BY_OTHERS != 0 && (holds_hooks || !only_adds)
}
