//! Which bindings block a release or a request. The store has them too, so that they go on blocking while their hook is
//! loading, broken or not mounted.
//!
//! Invariant: one write to the store is in flight at a time, so the latest wins.

use std::time::Duration;

use super::Core;
use super::catalog::Hook;
use super::messages::{Effect, Effects};
use crate::base::text::listed;
use crate::hooks::config::Config;
use crate::hooks::record::{BindingNames, Names};
use crate::views::Blocker;

pub struct Blocking {
    bindings: BindingNames,
    stored: BindingNames,
    saving: Option<BindingNames>,
    save_error: Option<String>,
    /// The releases that wait for a scan, to learn which hooks block them.
    askers: Vec<u64>,
}

impl Blocking {
    pub fn new(stored: BindingNames) -> Self {
        Self { bindings: stored.clone(), stored, saving: None, save_error: None, askers: Vec::new() }
    }

    pub fn blocks_releases(&self) -> bool {
        self.bindings.values().any(|names| !names.of_releases.is_empty())
    }

    /// The names of the hooks that may refuse a request.
    pub fn judging_hooks(&self) -> impl Iterator<Item = &String> {
        self.bindings.iter().filter(|(_, names)| !names.of_requests.is_empty()).map(|(hook, _)| hook)
    }

    /// It is stored with the next review.
    pub fn note_config(&mut self, hook: &str, config: &Config) {
        let names = Names {
            of_releases: config.blocking().map(|binding| binding.name.clone()).collect(),
            of_requests: config.judges().map(|binding| binding.name.clone()).collect(),
        };
        if !names.is_empty() || self.bindings.contains_key(hook) {
            self.bindings.insert(hook.to_owned(), names);
        }
    }

    pub fn blockers(&self) -> impl Iterator<Item = Blocker> {
        self.bindings.iter().flat_map(|(hook, names)| {
            names.of_releases.iter().map(|binding| Blocker { hook: hook.clone(), binding: binding.clone() })
        })
    }

    fn forget(&mut self, is_removed: impl Fn(&str) -> bool, effects: &mut Effects) {
        for (hook, _) in self.bindings.extract_if(.., |hook, names| names.is_empty() || is_removed(hook)) {
            effects.warn(format!("grants no longer wait for the hook {hook}"));
        }
    }

    fn save(&mut self, effects: &mut Effects) {
        if self.saving.is_some() {
            return;
        }
        if self.bindings == self.stored {
            self.save_error = None;
            return;
        }
        let gone = self.stored.keys().filter(|hook| !self.bindings.contains_key(*hook)).cloned().collect();
        effects.push(Effect::SaveBlockers { present: self.bindings.clone(), gone });
        self.saving = Some(self.bindings.clone());
    }
}

impl Core {
    /// The answer waits for a scan if the files have changed, since a hook that was just added counts too.
    pub(super) fn take_list_request(&mut self, asker: u64) {
        self.blocking.askers.push(asker);
        if self.scans.is_outdated() {
            self.scans.look_within(Duration::ZERO, self.now.steady);
        }
    }

    pub(super) fn list_blockers(&mut self) {
        // No scan begins while the daemon stops.
        let awaits_scan = self.scans.is_outdated() && !self.is_closing();
        if self.blocking.askers.is_empty() || awaits_scan {
            return;
        }
        let unsettled = self.catalog.hooks().filter(|hook| hook.is_unsettled());
        let unknown = unsettled.map(|hook| Blocker { hook: hook.file.name.clone(), binding: String::new() });
        let blockers: Vec<_> = self.blocking.blockers().chain(unknown).collect();
        for asker in self.blocking.askers.drain(..) {
            self.effects.push(Effect::Blockers { asker, blockers: blockers.clone() });
        }
    }

    /// Forgets the hooks that no longer block, and stores the rest.
    pub(super) fn review_blocking(&mut self) {
        // A hook that is loading may be one that has gone, under a new name.
        let may_forget = self.scans.is_conclusive() && !self.catalog.hooks().any(Hook::is_loading);
        self.blocking.forget(|hook| may_forget && self.catalog.named(hook).is_none(), &mut self.effects);
        if self.absent_blockers().next().is_some() {
            // The directory may be mounted later, and no event tells of a mount.
            self.scans.look_later(self.now.steady);
        }
        self.blocking.save(&mut self.effects);
    }

    pub(super) fn note_saved(&mut self, result: anyhow::Result<()>) {
        let saved = self.blocking.saving.take();
        match result {
            Ok(()) => {
                self.blocking.stored = saved.unwrap_or_default();
                self.blocking.save(&mut self.effects);
            }
            Err(error) => {
                self.blocking.save_error = Some(format!("the list of blocking hooks is not stored: {error}"));
                self.scans.look_later(self.now.steady);
            }
        }
    }

    pub(super) fn blocking_problems(&self) -> impl Iterator<Item = String> {
        let absent = Some(listed(self.absent_blockers())).filter(|names| !names.is_empty()).map(|names| {
            let dir = self.settings.hooks_dir.display();
            let blocked = match (self.blocking.blocks_releases(), self.blocking.judging_hooks().next()) {
                (true, Some(_)) => "releases and requests",
                (true, None) => "releases",
                (false, _) => "requests",
            };
            format!(
                "{blocked} are still blocked by {names}, since {dir} is missing, empty or unreadable; \
                 restore it, or make it with any file in it, such as .keep"
            )
        });
        absent.into_iter().chain(self.blocking.save_error.clone())
    }

    /// The hooks that the latest scan has neither found nor shown to be removed.
    fn absent_blockers(&self) -> impl Iterator<Item = &String> {
        let is_unsure = self.has_scanned() && !self.scans.is_conclusive();
        self.blocking.bindings.keys().filter(move |name| is_unsure && self.catalog.named(name).is_none())
    }
}
