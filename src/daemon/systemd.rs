//! Tells systemd the daemon's state. Without `NOTIFY_SOCKET`, nothing here has any effect.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use sd_notify::NotifyState;

use super::control::{Control, describe_silence};
use crate::base::text::{clipped, printable};
use crate::base::threads::{PendingProbes, spawn_named};

/// With three feeds in each timeout, an owner has two thirds of the watchdog's time to answer.
const FEEDS_PER_TIMEOUT: u32 = 3;

pub fn report_ready() {
    if let Err(cause) = sd_notify::notify(&[NotifyState::Ready]) {
        log::warn!("cannot tell systemd that we are ready: {cause}; check NOTIFY_SOCKET");
    }
}

/// Keeps systemd from killing the daemon within `patience`, if that is longer than the unit allows.
pub fn report_stopping(patience: Duration) {
    let extension = format!("EXTEND_TIMEOUT_USEC={}", patience.as_micros());
    let _ = sd_notify::notify(&[NotifyState::Stopping, NotifyState::Custom(&extension)]);
}

/// Sets the line that `systemctl status` shows.
pub fn show(status: &str) {
    // The error is ignored, since `report_ready` has already reported a socket that does not work.
    let _ = sd_notify::notify(&[NotifyState::Status(&clipped(&printable(status)))]);
}

pub fn start_watchdog(control: Arc<Control>) -> io::Result<()> {
    let Some(timeout) = sd_notify::watchdog_enabled() else { return Ok(()) };
    let period = timeout / FEEDS_PER_TIMEOUT;
    spawn_named("watchdog", move || {
        loop {
            let began = Instant::now();
            let mut pending = PendingProbes::begin(&control.probes);
            let silent = pending.silent_after(period);
            if !silent.is_empty() {
                // systemd is told first, because the log may be what is stuck.
                show(&describe_silence(&silent));
                log::error!("{}; if this lasts, systemd restarts the daemon", describe_silence(&silent));
                while !pending.silent_after(period).is_empty() {}
                show(&control.flag_report().map(|report| report.problems.join("; ")).unwrap_or_default());
            }
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            thread::sleep(period.saturating_sub(began.elapsed()));
        }
    })
}
