//! Who is trusted with everything.

/// Whether the user is root or the daemon's user.
pub fn is_admin(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}
