//! Keeps glibc from holding on to the memory that a burst of registrations or events has taken.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{SigHandler, Signal, signal};

const TUNABLES: &str = "GLIBC_TUNABLES";
const NO_THREAD_CACHES: &str = "glibc.malloc.tcache_count=0";
/// Tells the program that it has set [`TUNABLES`] for itself. glibc removes that variable for a program with file
/// capabilities, so it cannot serve as the sign.
const HAS_RESTARTED: &str = "NODEPLUG_HAS_TUNED_HEAP";

/// Executes the program again, without glibc's cache of freed memory for each thread. glibc reads that setting only
/// as a program starts. Such a cache has up to 448 pieces, and each keeps a page from being given back. Together they
/// add two thirds to the memory of a daemon that has been busy.
///
/// It returns in the new program, or if the operator has tuned glibc, or if the program cannot be executed.
///
/// # Safety
///
/// No other thread may be running, since this changes the environment.
pub unsafe fn turn_off_thread_caches() {
    if env::var_os(HAS_RESTARTED).is_some() {
        for name in [HAS_RESTARTED, TUNABLES] {
            // SAFETY: no other thread can be reading the environment.
            unsafe { env::remove_var(name) };
        }
    } else if env::var_os(TUNABLES).is_none()
        && let Ok(program) = env::current_exe()
    {
        let mut arguments = env::args_os();
        let mut again = Command::new(program);
        again.arg0(arguments.next().unwrap_or_default()).args(arguments);
        let _ = again.env(TUNABLES, NO_THREAD_CACHES).env(HAS_RESTARTED, "1").exec();
        // The attempt has reset this signal, which would end the daemon whenever a peer hangs up.
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    }
}

/// Limits glibc to two arenas. By default each thread of a burst gets its own, up to eight for each core, and
/// leaves holes in it.
pub fn use_few_arenas() {
    // SAFETY: it takes no pointer, and only sets a limit for the arenas that are yet to be made.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
}

/// Keeps glibc from raising the amount of free memory that it leaves at the end of an arena. By default that amount
/// grows to twice the largest buffer that was freed, and [`return_free_memory`] trims the end of the first arena only.
pub fn keep_trim_threshold_low() {
    // 128 KiB is glibc's default. Once a program has set this threshold, glibc no longer adjusts it, nor the size
    // from which a buffer gets a mapping of its own.
    // SAFETY: it takes no pointer, and only sets a number that `free` reads.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10) };
}

pub fn return_free_memory() {
    // SAFETY: it takes no pointer, and locks each arena as `free` does.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}
