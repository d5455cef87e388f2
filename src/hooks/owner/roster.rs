//! Which bindings block a release. The store has them too, so that they go on blocking while their hook is
//! loading, broken or not mounted.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_channel::Sender;

use super::{Message, Owner, Phase};
use crate::base::text::listed;
use crate::base::threads::tell;
use crate::hooks::catalog::Hook;
use crate::hooks::config::Config;
use crate::hooks::{Remembered, Stored};
use crate::store::Table;
use crate::views::Blocker;

/// The names of the blocking bindings, by hook.
type Bindings = BTreeMap<String, Vec<String>>;

pub struct Roster {
    bindings: Bindings,
    /// The releases that wait for a scan, to learn what they owe.
    askers: Vec<Sender<Vec<Blocker>>>,
    stored: Bindings,
    saving: Option<Bindings>,
    save_error: Option<String>,
}

impl Roster {
    pub fn new(Stored(stored): Stored) -> Self {
        Self { bindings: stored.clone(), askers: Vec::new(), stored, saving: None, save_error: None }
    }

    /// It takes effect with the next review.
    pub fn note_config(&mut self, hook: &str, config: &Config) {
        let names: Vec<_> = config.blocking().map(|binding| binding.name.clone()).collect();
        if !names.is_empty() || self.bindings.contains_key(hook) {
            self.bindings.insert(hook.to_owned(), names);
        }
    }

    pub fn blockers(&self) -> impl Iterator<Item = Blocker> {
        self.bindings.iter().flat_map(|(hook, bindings)| {
            bindings.iter().map(|binding| Blocker { hook: hook.clone(), binding: binding.clone() })
        })
    }
}

impl Owner {
    /// The answer waits for a scan if the files have changed, since a hook that was just added counts too.
    pub(super) fn list_blockers(&mut self, reply: Sender<Vec<Blocker>>) {
        self.roster.askers.push(reply);
        if self.scans.is_outdated() {
            self.scans.look_within(std::time::Duration::ZERO);
        }
    }

    /// Tells releases whether they need to ask, and answers those that have.
    pub(super) fn serve_releases(&mut self) {
        let unsettled =
            || self.catalog.0.iter().filter(|(_, hook)| hook.is_unsettled()).map(|(name, _)| name);
        let may_block =
            !self.roster.bindings.is_empty() || self.scans.is_outdated() || unsettled().next().is_some();
        self.around.desk.blockers_exist.store(may_block, SeqCst);
        // No scan begins while the daemon stops.
        let is_closing = matches!(self.phase, Phase::Closing(..));
        if self.roster.askers.is_empty() || self.scans.is_outdated() && !is_closing {
            return;
        }
        let unknown = unsettled().map(|hook| Blocker { hook: hook.clone(), binding: String::new() });
        let owed: Vec<_> = self.roster.blockers().chain(unknown).collect();
        self.roster.askers.drain(..).for_each(|reply| tell(&reply, owed.clone()));
    }

    /// Forgets the hooks that no longer block, and stores the rest.
    pub(super) fn review_roster(&mut self) {
        // One that is loading may be one that has gone, under a new name.
        let may_forget = self.scans.is_conclusive && !self.catalog.0.values().any(Hook::is_loading);
        let bindings = &mut self.roster.bindings;
        let is_removed = |hook: &str| may_forget && self.catalog.named(hook).is_none();
        for (hook, _) in bindings.extract_if(.., |hook, names| names.is_empty() || is_removed(hook)) {
            log::warn!("releases no longer wait for the hook {hook}");
        }
        if self.absent_blockers().next().is_some() {
            // No event tells of a mount.
            self.scans.look_later();
        }
        self.save_roster();
    }

    pub(super) fn roster_problems(&self) -> impl Iterator<Item = String> {
        let absent = Some(listed(self.absent_blockers())).filter(|names| !names.is_empty()).map(|names| {
            let dir = self.settings.runner.hooks_dir.display();
            format!(
                "releases are still blocked by {names}, since {dir} is missing, empty or unreadable; \
                 restore it, or make it with any file in it, such as .keep"
            )
        });
        absent.into_iter().chain(self.roster.save_error.clone())
    }

    /// Those that the latest scan has neither found nor shown to be removed.
    fn absent_blockers(&self) -> impl Iterator<Item = &String> {
        let is_unsure = self.backlog.is_none() && !self.scans.is_conclusive;
        self.roster.bindings.keys().filter(move |name| is_unsure && self.catalog.named(name).is_none())
    }

    /// One write is in flight at a time, so the latest wins.
    fn save_roster(&mut self) {
        let Roster { bindings, stored, saving: saving @ None, .. } = &mut self.roster else { return };
        if bindings == stored {
            self.roster.save_error = None;
            return;
        }
        let gone =
            stored.keys().filter(|hook| !bindings.contains_key(*hook)).map(|hook| (hook.clone(), None));
        let present = bindings.clone().into_iter().map(|(hook, blocking)| {
            (hook.clone(), Some(serde_json::json!(Remembered { hook, blocking }).to_string()))
        });
        let (records, store, inbox) =
            (gone.chain(present).collect(), self.around.store.clone(), self.inbox.clone());
        *saving = Some(bindings.clone());
        self.around.pool.run(
            move || store.write(Table::Hooks, records),
            move |result| {
                let result = result.unwrap_or_else(|cause| Err(cause.into()));
                tell(&inbox, Message::Saved(result.map_err(|error| error.to_string())));
            },
        );
    }

    pub(super) fn note_saved(&mut self, result: Result<(), String>) {
        match (result, self.roster.saving.take()) {
            (Ok(()), saved) => {
                self.roster.stored = saved.unwrap_or_default();
                self.save_roster();
            }
            (Err(error), _) => {
                self.roster.save_error = Some(format!("the list of blocking hooks is not stored: {error}"));
                self.scans.look_later();
            }
        }
    }
}
