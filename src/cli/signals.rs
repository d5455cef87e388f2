//! The thread that takes the signals of a subcommand that runs for long. SIGTERM and SIGINT ask for a stop.

use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{bounded, unbounded};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::base::threads::{Cancel, spawn_named};
use crate::daemon;

/// Reached only by a process that is stuck, as on a log that nobody reads.
const LONGEST_STOP: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum OnHangUp {
    Reload,
    /// SIGQUIT does the same, for a subcommand that has children to end.
    Stop,
    /// It ends the process, unless `nohup` has started that.
    Inherit,
}

pub fn listen(on_hang_up: OnHangUp) -> Result<daemon::Signals> {
    let ((running, stop), (hang_up, hang_ups), (extensions, extended)) =
        (Cancel::pair(), bounded(1), unbounded());
    let wanted = [SIGTERM, SIGINT].into_iter().chain((on_hang_up != OnHangUp::Inherit).then_some(SIGHUP));
    let wanted = wanted.chain((on_hang_up == OnHangUp::Stop).then_some(SIGQUIT));
    let mut signals = Signals::new(wanted).context("cannot listen for signals")?;
    // Keeps the channel open, so that only its timeout ends the wait.
    let unused = extensions.clone();
    let wait = move || {
        for _ in signals.forever().take_while(|signal| *signal == SIGHUP && on_hang_up == OnHangUp::Reload) {
            // A reload that is already due will read the same files.
            let _ = hang_up.try_send(());
        }
        drop(running);
        if let Ok(extension) = extended.recv_timeout(LONGEST_STOP) {
            std::thread::sleep(extension + LONGEST_STOP);
        }
        drop(unused);
        std::process::exit(1);
    };
    spawn_named("signals", wait).context("cannot start a thread")?;
    Ok(daemon::Signals { stop, hang_ups, extensions })
}
