//! Says which bindings must allow a request for a grant.
//!
//! Invariant: no request passes a hook that is known to judge requests, even while that hook is loading, broken or
//! not mounted. Any other hook delays a request only for a moment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Core;
use super::catalog::Hook;
use super::messages::Effect;
use crate::hooks::config::REQUESTED;
use crate::hooks::error::RunFailed;
use crate::hooks::webhooks::Route;
use crate::telemetry::events::Record;

/// How long requests wait for a hook that is new or has changed, since it may turn out to judge them.
const NEWCOMER_PATIENCE: Duration = Duration::from_secs(1);
/// How long a request waits for a hook that is known to judge, and is loading. It is less than an owner's time to answer.
const JUDGE_PATIENCE: Duration = Duration::from_secs(5);

pub struct AskerOfJudges {
    asker: u64,
    since: Instant,
}

impl Core {
    /// Whether any hook takes requests, or may turn out to.
    pub fn may_take_requests(&self) -> bool {
        let takes_them = |hook: &Hook| {
            hook.config.iter().flat_map(|it| &it.bindings).any(|binding| binding.takes(REQUESTED))
        };
        self.blocking.judging_hooks().next().is_some()
            || self.scans.is_outdated()
            || self.catalog.hooks().any(|hook| hook.is_unsettled() || takes_them(hook))
    }

    pub(super) fn take_request_for_judges(&mut self, asker: u64, event: &Arc<Record>) {
        self.note_event(event);
        self.askers_of_judges.push(AskerOfJudges { asker, since: self.now.steady });
        if self.scans.is_outdated() {
            self.scans.look_within(Duration::ZERO, self.now.steady);
        }
    }

    /// Answers those who have waited enough. Returns when to look again.
    pub(super) fn list_judges(&mut self) -> Option<Instant> {
        if self.askers_of_judges.is_empty() {
            return None;
        }
        let now = self.now.steady;
        let awaits_scan = self.scans.is_outdated() && !self.is_closing();
        let is_loading = |name: &String| self.catalog.named(name).map_or(awaits_scan, |hook| hook.is_stale);
        let has_loading_judge = self.blocking.judging_hooks().any(is_loading);
        let unsettled = self.catalog.hooks().filter(|hook| hook.is_unsettled());
        let newcomers_until =
            unsettled.filter_map(|hook| hook.changed).max().map(|it| it + NEWCOMER_PATIENCE);
        let answer_at = |asker: &AskerOfJudges| match (has_loading_judge, awaits_scan) {
            (true, _) => asker.since + JUDGE_PATIENCE,
            (false, true) => asker.since + NEWCOMER_PATIENCE,
            (false, false) => newcomers_until.unwrap_or(now).min(asker.since + NEWCOMER_PATIENCE),
        };
        let judges = self.judges();
        for AskerOfJudges { asker, .. } in self.askers_of_judges.extract_if(.., |it| answer_at(it) <= now) {
            self.effects.push(Effect::Judges { asker, judges: judges.clone() });
        }
        self.askers_of_judges.iter().map(answer_at).min()
    }

    /// They are in the order of the hooks' names.
    fn judges(&self) -> Result<Vec<Route>, RunFailed> {
        let mut routes = Vec::new();
        for name in self.blocking.judging_hooks() {
            let hook = self.catalog.named(name).filter(|hook| !hook.is_stale);
            let Some(config) = hook.and_then(Hook::active_config) else {
                return Err(RunFailed(format!(
                    "the hook {name} has to allow each request, and is not loaded; see `nodeplug get hooks`"
                )));
            };
            routes.extend(
                config.judges().map(|binding| Route { hook: name.clone(), binding: binding.clone() }),
            );
        }
        Ok(routes)
    }
}
