//! One `kubernetes` binding, as the core holds it.

use std::sync::Arc;

use crate::hooks::config::{Binding, Watched};
use crate::hooks::watches::{Difference, Objects, Report, Standing};
use crate::kube::NOT_FOUND;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Listing,
    /// It waits for the hook's other bindings to be listed.
    Listed,
    /// Its Synchronization is queued, and will show what changes until then.
    Queued,
    /// That has been started, and has not succeeded yet.
    Synchronizing,
    Live,
}

pub struct Mirror {
    pub binding: Arc<Binding>,
    pub watched: Arc<Watched>,
    /// Its follower's reports bear this.
    pub id: u64,
    pub stage: Stage,
    /// Its kind was missing, so even the objects of its first list are new.
    was_early: bool,
    pub standing: Standing,
    pub objects: Objects,
    /// It is false until a follower has been asked for, and again if that could not be started.
    pub has_follower: bool,
}

impl Mirror {
    pub fn new(binding: &Arc<Binding>, watched: &Arc<Watched>) -> Self {
        Self {
            binding: binding.clone(),
            watched: watched.clone(),
            id: fastrand::u64(..),
            stage: Stage::Listing,
            was_early: false,
            standing: Standing::default(),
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
            Report::Standing(standing) => {
                if standing.is_listed && self.stage == Stage::Listing {
                    self.stage = Stage::Listed;
                }
                self.was_early |= standing.error.as_ref().is_some_and(|error| error.is(NOT_FOUND));
                self.standing = standing;
                Vec::new()
            }
        };
        let first_heard = match &*self.watched {
            watched if watched.synchronization_covers_events() => Stage::Synchronizing,
            Watched { synchronizes: false, .. } if self.was_early => Stage::Listing,
            _ => Stage::Listed,
        };
        differences.retain(|it| self.stage >= first_heard && self.watched.events.contains(&it.event));
        differences
    }

    pub fn watch_error(&self) -> Option<String> {
        Some(format!("the binding {:?} waits: {}", self.binding.name, self.standing.error.as_ref()?))
    }

    pub fn filter_error(&self) -> Option<String> {
        let (key, error, count) = self.objects.filter_error()?;
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        Some(format!(
            "on {} {key}{others}, the jqFilter of {:?} {error}",
            self.standing.kind, self.binding.name
        ))
    }
}
