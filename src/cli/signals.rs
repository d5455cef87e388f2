//! The thread that takes the signals of a subcommand that runs for long. SIGTERM and SIGINT ask for a stop.

use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{bounded, unbounded};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::base::threads::{Cancel, spawn_named};
use crate::daemon;

/// After this time the process is ended by force. Only a process that is stuck takes so long, as on a log that
/// nobody reads.
const LONGEST_STOP: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum OnHangUp {
    Reload,
    /// SIGHUP asks for a stop, and so does SIGQUIT. This is for a subcommand that has children to end.
    Stop,
    /// SIGHUP is left as it was inherited. It ends the process, unless `nohup` has started the process.
    Inherit,
}

pub fn listen(on_hang_up: OnHangUp) -> Result<daemon::Signals> {
    let (running, stop) = Cancel::pair();
    let (hang_up, hang_ups) = bounded(1);
    let (extensions, extended) = unbounded();
    let wanted: &[_] = match on_hang_up {
        OnHangUp::Reload => &[SIGTERM, SIGINT, SIGHUP],
        OnHangUp::Stop => &[SIGTERM, SIGINT, SIGHUP, SIGQUIT],
        OnHangUp::Inherit => &[SIGTERM, SIGINT],
    };
    let mut signals = Signals::new(wanted).context("cannot listen for signals")?;
    // This sender keeps the channel open, so that the wait for an extension does not end before its timeout.
    let spare_sender = extensions.clone();
    let wait = move || {
        for _ in signals.forever().take_while(|signal| *signal == SIGHUP && on_hang_up == OnHangUp::Reload) {
            // A reload that is already due will read the same files.
            let _ = hang_up.try_send(());
        }
        drop(running);
        if let Ok(extension) = extended.recv_timeout(LONGEST_STOP) {
            std::thread::sleep(extension + LONGEST_STOP);
        }
        drop(spare_sender);
        std::process::exit(1);
    };
    spawn_named("signals", wait).context("cannot start a thread")?;
    Ok(daemon::Signals { stop, hang_ups, extensions })
}
