//! What the rest of the daemon asks about sharing: the queue, the limits, the cordons and the outsiders.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::core::{Side, Withheld, want_views};
use super::error::Refusal;
use super::owner::{Message, look};
use super::{Grants, Limits, Wants, check_grant_name};
use crate::base::threads::{NoAnswer, ask};
use crate::hooks::Objection;
use crate::kube::Size;
use crate::rpc::Status;
use crate::storage::objects::Key;
use crate::store::history::HistoryRow;
use crate::telemetry::events::{Event, RequestSummary};
use crate::views::{CordonView, DeviceName, GrantView};

impl Grants {
    /// The waiting requests of this name, or all, in the order in which they are served.
    pub fn queue(&self, name: Option<&str>) -> Result<Vec<GrantView>, NoAnswer> {
        let name = name.map(str::to_owned);
        look(&self.owner, move |core| core.waiting_views(name.as_deref()))
    }

    pub fn move_request(&self, name: &str, side: Side) -> Result<(), Status> {
        check_grant_name(name)?;
        Ok(self.request(|reply| Message::Move(name.to_owned(), side, reply)).map(drop)?)
    }

    /// The grants that are not in the history yet.
    pub fn current_holds(&self) -> Result<Vec<HistoryRow>, NoAnswer> {
        look(&self.owner, |core| core.current_holds())
    }

    pub fn limits(&self) -> Result<Limits, NoAnswer> {
        look(&self.owner, |core| core.limits().clone())
    }

    /// It may block on a directory service.
    pub fn storage_limit(&self, uid: u32) -> Result<Option<Size>, NoAnswer> {
        Ok(self.limits()?.storage_of(&self.user(uid)))
    }

    /// It may block on a directory service.
    pub fn describe_limits(&self, uid: u32) -> Result<Vec<String>, NoAnswer> {
        Ok(self.limits()?.describe(&self.user(uid)))
    }

    /// Sets a device's cordon, or lifts it. It returns once that is durable.
    pub fn set_cordon(&self, device: DeviceName, cordon: Option<CordonView>) -> Result<(), Status> {
        let result = ask("grants", &self.owner, |reply| Message::Cordon(device, cordon, reply))?;
        let stored = result.recv().map_err(anyhow::Error::from).flatten();
        let not_stored =
            |cause| Refusal::Failed(format!("that holds only until the daemon restarts: {cause:#}"));
        Ok(stored.map_err(not_stored)?)
    }

    /// The cordons, and the outsiders as of the latest look.
    pub fn withheld(&self) -> Result<Withheld, NoAnswer> {
        look(&self.owner, |core| core.withheld().clone())
    }

    /// Looks at every process. An idle daemon does not do that by itself, since each acquire has a look of its own.
    pub fn look_for_outsiders(&self, resource: Option<&str>) {
        if let Err(cause) = self.context.outsiders.look_everywhere(resource) {
            log::debug!("cannot look for processes that use devices without a grant: {cause:#}");
        }
    }

    /// A user who has just ended such a process expects its device to be free.
    pub(super) fn check_known_outsiders(&self) -> Result<(), NoAnswer> {
        if self.context.has_outsiders.load(Ordering::Relaxed) {
            self.context.outsiders.check(self.context.outsiders.known()?)?;
        }
        Ok(())
    }

    /// Returns once each hook that takes requests has allowed this one.
    pub(super) fn ask_hooks(
        &self,
        name: &str,
        uid: u32,
        wants: &Wants,
        time: Option<Duration>,
    ) -> Result<(), Status> {
        if !self.judges.may_exist() || self.has_allowed(name, uid, wants, time)? {
            return Ok(());
        }
        let user = self.user(uid).name;
        let request = RequestSummary {
            name: name.to_owned(),
            user: user.clone(),
            uid,
            request: want_views(wants),
            claims: wants.volumes.claims().into_iter().map(Key::label).collect(),
            resource_claims: wants.claims.iter().map(ToString::to_string).collect(),
            claim_templates: wants.templates.iter().map(ToString::to_string).collect(),
            time_seconds: time.map(|time| time.as_secs_f64()),
        };
        let error = match self.judges.ask(request) {
            Ok(()) => return Ok(()),
            Err(Objection::Silence(silence)) => return Err(Refusal::TryAgain(silence.to_string()).into()),
            Err(objection) => objection.to_string(),
        };
        self.events.emit(Event::GrantRefused { name: name.to_owned(), user, error: error.clone() });
        Err(Refusal::Denied(error).into())
    }

    /// A request that only repeats one, as after the daemon's restart, is not judged again.
    fn has_allowed(
        &self,
        name: &str,
        uid: u32,
        wants: &Wants,
        time: Option<Duration>,
    ) -> Result<bool, NoAnswer> {
        let name = name.to_owned();
        let wants = wants.clone();
        look(&self.owner, move |core| core.knows(&name, uid, &wants, time))
    }
}
