//! One `kubernetes` binding, as the core holds it.

use std::sync::Arc;

use crate::hooks::config::{Binding, Watched};
use crate::hooks::watches::{Difference, Objects, Report, WatchState};
use crate::kube::NOT_FOUND;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Listing,
    /// It waits for the hook's other bindings to be listed.
    Listed,
    /// Its Synchronization is queued, and will show what changes until then.
    Queued,
    /// Its Synchronization has been started, and has not succeeded yet.
    Synchronizing,
    Live,
}

pub struct Mirror {
    pub binding: Arc<Binding>,
    pub watched: Arc<Watched>,
    /// Its follower's reports carry this ID.
    pub id: u64,
    pub stage: Stage,
    /// Its kind was missing, so even the objects of its first list are new.
    kind_was_missing: bool,
    pub state: WatchState,
    pub objects: Objects,
    /// False until a follower has been asked for, and false again if the follower could not be started.
    pub has_follower: bool,
}

impl Mirror {
    pub fn new(binding: &Arc<Binding>, watched: &Arc<Watched>) -> Self {
        Self {
            binding: binding.clone(),
            watched: watched.clone(),
            id: fastrand::u64(..),
            stage: Stage::Listing,
            kind_was_missing: false,
            state: WatchState::default(),
            objects: Objects::default(),
            has_follower: false,
        }
    }

    /// Returns the events for which the hook is to be run.
    pub fn note(&mut self, report: Report) -> Vec<Difference> {
        let mut differences = match report {
            Report::Listed(scope, items) => self.objects.replace(&scope, items),
            Report::Put(key, item) => self.objects.put(key, item),
            Report::Deleted(key, item) => self.objects.delete(key, Some(item)).into_iter().collect(),
            Report::State(state) => {
                if state.is_listed && self.stage == Stage::Listing {
                    self.stage = Stage::Listed;
                }
                self.kind_was_missing |= state.error.as_ref().is_some_and(|error| error.is(NOT_FOUND));
                self.state = state;
                Vec::new()
            }
        };
        let events_from = match &*self.watched {
            watched if watched.synchronization_covers_events() => Stage::Synchronizing,
            Watched { synchronizes: false, .. } if self.kind_was_missing => Stage::Listing,
            _ => Stage::Listed,
        };
        differences.retain(|it| self.stage >= events_from && self.watched.events.contains(&it.event));
        differences
    }

    pub fn watch_error(&self) -> Option<String> {
        Some(format!("the binding {:?} waits: {}", self.binding.name, self.state.error.as_ref()?))
    }

    pub fn filter_error(&self) -> Option<String> {
        let (key, error, count) = self.objects.filter_error()?;
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        Some(format!("on {} {key}{others}, the jqFilter of {:?} {error}", self.state.kind, self.binding.name))
    }
}
