//! The released grants that wait for blocking bindings.
//!
//! Invariant: a binding has at most one task for a grant, and none once it has succeeded. A release is kept until
//! its grant closes it, so a repeated request never starts a hook on devices that are about to be freed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::Core;
use super::catalog::{Catalog, Startup};
use super::messages::{Effect, Effects, Offer, Verdict};
use crate::hooks::blocking::{News, ReleasedGrant};
use crate::hooks::config::Binding;
use crate::hooks::error::FilterFailed;
use crate::telemetry::events::Record;
use crate::views::Blocker;

/// How far one blocking binding has come for one grant.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    NotOffered,
    Filtering,
    FilterFailed,
    /// Its task waits or runs.
    Queued,
    Succeeded,
}

#[derive(Default)]
struct Progress {
    stage: Stage,
    /// Of its latest run, or of its filter.
    error: Option<String>,
}

struct Release {
    grant_id: u64,
    event: Arc<Record>,
    /// An empty binding name stands for all the blocking bindings of a hook that was loading at the release.
    blockers: BTreeMap<Blocker, Progress>,
    /// As the grant last heard it.
    trouble: Option<String>,
}

#[derive(Default)]
pub struct Releases {
    /// In order of arrival, which is the order in which hooks get them.
    open: Vec<Release>,
    /// Pairs of grant ID and asker, who waits until no hook runs for that grant.
    closing: Vec<(u64, u64)>,
}

impl Releases {
    /// Returns the bindings that have yet to succeed for the grant.
    fn open(&mut self, ReleasedGrant { id, event, blockers }: ReleasedGrant) -> Vec<Blocker> {
        if let Some(release) = self.release(id) {
            let pending = release.blockers.iter().filter(|(_, progress)| progress.stage != Stage::Succeeded);
            return pending.map(|(blocker, _)| blocker.clone()).collect();
        }
        let progress = blockers.iter().map(|blocker| (blocker.clone(), Progress::default())).collect();
        self.open.push(Release { grant_id: id, event, blockers: progress, trouble: None });
        blockers
    }

    pub fn retry_filters(&mut self) {
        let all = self.open.iter_mut().flat_map(|release| release.blockers.values_mut());
        for progress in all.filter(|progress| progress.stage == Stage::FilterFailed) {
            progress.stage = Stage::NotOffered;
        }
    }

    /// The binding's task has been taken out of its queue, so the grant must be offered to it again.
    pub fn note_pruned(&mut self, grant_id: u64, hook: &str, binding: &Binding) {
        if let Some(progress) = self.progress(grant_id, hook, binding) {
            progress.stage = Stage::NotOffered;
        }
    }

    pub fn note_failure(&mut self, grant_id: u64, hook: &str, binding: &Binding, error: &str) {
        if let Some(progress) = self.progress(grant_id, hook, binding) {
            progress.error = Some(error.to_owned());
        }
    }

    pub fn note_success(&mut self, grant_id: u64, hook: &str, binding: &Binding, effects: &mut Effects) {
        if let Some(progress) = self.progress(grant_id, hook, binding) {
            progress.stage = Stage::Succeeded;
            effects.push(Effect::TellGrant(grant_id, News::Progress));
        }
    }

    /// Tells each grant what has changed for it, and returns the offers that hooks can take now.
    fn review(&mut self, catalog: &Catalog, now: Instant, effects: &mut Effects) -> Vec<(String, Offer)> {
        let mut offers = Vec::new();
        for release in &mut self.open {
            if release.learn_bindings(catalog) {
                effects.push(Effect::TellGrant(release.grant_id, News::Progress));
            }
            let trouble = release.make_offers(catalog, now, &mut offers);
            if trouble != release.trouble {
                release.trouble = trouble.clone();
                effects.push(Effect::TellGrant(release.grant_id, News::Trouble(trouble)));
            }
        }
        offers
    }

    fn release(&mut self, grant_id: u64) -> Option<&mut Release> {
        self.open.iter_mut().find(|release| release.grant_id == grant_id)
    }

    fn progress(&mut self, grant_id: u64, hook: &str, binding: &Binding) -> Option<&mut Progress> {
        self.release(grant_id)?
            .blockers
            .get_mut(&Blocker { hook: hook.to_owned(), binding: binding.name.clone() })
    }
}

impl Release {
    /// Replaces each hook that was loading at the release with its blocking bindings. Returns whether there was any.
    fn learn_bindings(&mut self, catalog: &Catalog) -> bool {
        let is_known = |blocker: &Blocker| {
            blocker.binding.is_empty() && catalog.named(&blocker.hook).is_none_or(|hook| !hook.is_stale)
        };
        let known: Vec<_> = self.blockers.extract_if(.., |blocker, _| is_known(blocker)).collect();
        for (Blocker { hook, .. }, _) in &known {
            let config = catalog.named(hook).and_then(|hook| hook.config.as_ref());
            for binding in config.iter().flat_map(|config| config.blocking()) {
                self.blockers
                    .entry(Blocker { hook: hook.clone(), binding: binding.name.clone() })
                    .or_default();
            }
        }
        !known.is_empty()
    }

    /// Returns the first thing that keeps one of its bindings from succeeding.
    fn make_offers(
        &mut self,
        catalog: &Catalog,
        now: Instant,
        offers: &mut Vec<(String, Offer)>,
    ) -> Option<String> {
        let mut first_trouble = None;
        for (blocker, progress) in &mut self.blockers {
            if progress.stage == Stage::Succeeded || blocker.binding.is_empty() {
                continue;
            }
            let trouble = match look_up(catalog, blocker) {
                Availability::Unusable(reason) => Some(reason),
                Availability::Ready(binding) if progress.stage == Stage::NotOffered => {
                    progress.stage = Stage::Filtering;
                    let offer = Offer {
                        binding,
                        event: self.event.clone(),
                        grant_id: Some(self.grant_id),
                        since: now,
                    };
                    offers.push((blocker.hook.clone(), offer));
                    progress.error.clone()
                }
                Availability::Ready(_) | Availability::Loading => progress.error.clone(),
            };
            first_trouble =
                first_trouble.or(trouble.map(|trouble| format!("hook {}: {trouble}", blocker.hook)));
        }
        first_trouble
    }
}

enum Availability {
    Ready(Arc<Binding>),
    /// The hook's configuration may be about to change.
    Loading,
    Unusable(String),
}

fn look_up(catalog: &Catalog, Blocker { hook, binding }: &Blocker) -> Availability {
    let Some(hook) = catalog.named(hook) else {
        return Availability::Unusable("it is missing; put it back".to_owned());
    };
    if let Some(reason) = hook.broken.as_ref().or(hook.inactive.as_ref()) {
        return Availability::Unusable(reason.clone());
    }
    if hook.startup == Startup::Failing {
        let error = hook.error().unwrap_or_else(|| "it failed".to_owned());
        return Availability::Unusable(format!("its onStartup has to succeed first, and {error}"));
    }
    let Some(config) = hook.config.as_ref().filter(|_| !hook.is_stale && hook.asking.is_none()) else {
        return Availability::Loading;
    };
    match config.blocking().find(|it| it.name == *binding) {
        Some(found) => Availability::Ready(found.clone()),
        None => Availability::Unusable(format!(
            "it no longer has the blocking binding {binding:?}; put that back"
        )),
    }
}

impl Core {
    pub(super) fn open_release(&mut self, asker: u64, grant: ReleasedGrant) {
        let blockers = self.releases.open(grant);
        // This comes first, so that the grant knows of a hook that is missing when its release is answered.
        self.review_releases();
        self.effects.push(Effect::Blockers { asker, blockers });
    }

    pub(super) fn close_release(&mut self, asker: u64, grant_id: u64) {
        self.releases.open.retain(|release| release.grant_id != grant_id);
        self.releases.closing.push((grant_id, asker));
        self.runs.withdraw(grant_id, &mut self.effects);
        self.catalog.hooks_mut().for_each(|hook| hook.faults.forget_grant(grant_id));
        self.review_releases();
    }

    pub(super) fn review_releases(&mut self) {
        let closed =
            self.releases.closing.extract_if(.., |(grant_id, _)| !self.runs.is_running_for(*grant_id));
        closed.for_each(|(_, asker)| self.effects.push(Effect::ReleaseClosed { asker }));
        if self.has_scanned() {
            for (hook, offer) in self.releases.review(&self.catalog, self.now.steady, &mut self.effects) {
                self.offer(&hook, offer);
            }
        }
    }

    /// `verdict` is unset if the binding has changed meanwhile. It returns the context that is to be queued.
    pub(super) fn note_verdict_on_release(
        &mut self,
        grant_id: u64,
        hook: &str,
        binding: &Binding,
        verdict: Option<Verdict>,
    ) -> Option<String> {
        let progress =
            self.releases.progress(grant_id, hook, binding).filter(|it| it.stage == Stage::Filtering)?;
        match verdict {
            Some(Ok(Some(context))) => {
                progress.stage = Stage::Queued;
                return Some(context);
            }
            Some(Ok(None)) => {
                let name = &binding.name;
                self.effects
                    .info(format!("hook {hook}: the jqFilter of {name:?} lets a grant go without a run"));
                self.releases.note_success(grant_id, hook, binding, &mut self.effects);
            }
            Some(Err(FilterFailed(error))) => {
                progress.stage = Stage::FilterFailed;
                let is_new_fault = progress.error.replace(error).is_none();
                self.scans.retry(is_new_fault, self.now.steady);
            }
            None => progress.stage = Stage::NotOffered,
        }
        self.review_releases();
        None
    }
}
