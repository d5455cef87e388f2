//! Keeps glibc from holding on to the memory that a burst of registrations or events has taken.

/// Limits glibc to two arenas. By default each thread of a burst gets its own, up to eight for each core, and
/// leaves holes in it.
pub fn use_few_arenas() {
    // SAFETY: it takes no pointer, and only sets a limit for the arenas that are yet to be made.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
}

pub fn return_free_memory() {
    // SAFETY: it takes no pointer, and locks each arena as `free` does.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}
