//! Who is trusted with everything.

/// Root, or the daemon's user.
pub fn is_admin(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}
