//! The flags in use, and the change from them to others while the daemon runs.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, anyhow};

use super::control::Control;
use super::monitoring::Monitoring;
use super::sockets::Served;
use super::{Config, systemd};
use crate::rpc::protos::control::ReloadResponse;
use crate::rpc::trace;
use crate::telemetry::events::{Event, restart_advice};
use crate::telemetry::logging;

/// The flags that [`Reloader::reload`] applies. The rest need a restart.
pub const LIVE_FLAGS: [&str; 7] =
    ["--control-group", "--grant", "--limit", "--log-format", "--log-level", "--metrics-address", "--trace"];

/// Each flag with its values as they were written, or its default.
pub type Written = BTreeMap<String, Vec<OsString>>;

/// Reads the flags anew. It returns the warnings about them too.
pub type Reread<'a> = &'a dyn Fn() -> Result<(Config, Vec<String>)>;

/// What a reload can change.
pub struct Parts<'a> {
    pub control: &'a Control,
    /// The sockets that the control group may use.
    pub for_members: [&'a mut Served; 2],
    pub monitoring: &'a mut Monitoring,
}

pub struct Reloader<'a> {
    reread: Reread<'a>,
    in_use: Written,
    /// Why the latest reload failed.
    pub error: Option<String>,
    pub needs_restart: Vec<String>,
}

impl<'a> Reloader<'a> {
    pub fn new(config: &Config, reread: Reread<'a>) -> Self {
        Self { reread, in_use: config.written.clone(), error: None, needs_restart: Vec::new() }
    }

    /// Applies all the flags that can change while the daemon runs, or none of them.
    pub fn reload(&mut self, parts: Parts) -> Result<ReloadResponse> {
        let events = parts.control.journal.events();
        let reloaded = self.apply(parts);
        let event = match &reloaded {
            Ok(response) => Event::FlagsReloaded {
                applied: response.applied.clone(),
                needs_restart: response.needs_restart.clone(),
            },
            Err(error) => Event::ReloadFailed { error: format!("{error:#}") },
        };
        // The client and `status` get the words of the event.
        let reloaded = reloaded.map_err(|_| anyhow!("{event}"));
        self.error = reloaded.as_ref().err().map(ToString::to_string);
        systemd::show(&self.problems().collect::<Vec<_>>().join("; "));
        events.emit(event);
        reloaded
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let restart = (!self.needs_restart.is_empty()).then(|| restart_advice(&self.needs_restart));
        self.error.clone().into_iter().chain(restart)
    }

    fn apply(
        &mut self,
        Parts { control, for_members: [clients, runtimes], monitoring }: Parts,
    ) -> Result<ReloadResponse> {
        let (config, mut warnings) = (self.reread)()?;
        warnings.extend(config.grants.limits.unknown_names());
        let old_group = clients.regroup(config.control_group)?;
        let changed =
            runtimes.regroup(config.control_group).and_then(|_| monitoring.move_to(config.metrics_address));
        if let Err(error) = changed {
            clients.regroup(old_group)?;
            runtimes.regroup(old_group)?;
            return Err(error);
        }
        logging::configure(config.logging);
        trace::switch(config.trace);
        control.grants.redeclare(&config.grants);
        control.hooks.reload();
        for warning in &warnings {
            log::warn!("{warning}");
        }

        let changed =
            config.written.into_iter().filter(|(flag, values)| self.in_use.get(flag) != Some(values));
        let (live, others): (Written, Written) = changed.partition(|(flag, _)| LIVE_FLAGS.contains(&&**flag));
        let applied = live.keys().cloned().collect();
        self.in_use.extend(live);
        self.needs_restart = others.into_keys().collect();
        Ok(ReloadResponse {
            applied,
            needs_restart: self.needs_restart.clone(),
            warnings,
            ..Default::default()
        })
    }
}
