//! Why a hook's latest runs failed. A success clears only the failures of the same work.

use std::collections::BTreeMap;

use super::queue::Task;
use crate::hooks::config::Binding;

/// What a failure is recorded under. It includes the queue because bindings may share a name, and the grant because
/// each grant that a binding blocks is retried separately.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Work {
    binding: String,
    queue: String,
    grant_id: Option<u64>,
}

impl Work {
    fn of(Task { binding, grant_id, .. }: &Task) -> Self {
        Self { binding: binding.name.clone(), queue: binding.queue.clone(), grant_id: *grant_id }
    }

    pub fn is_for(&self, binding: &Binding) -> bool {
        self.binding == binding.name && self.queue == binding.queue
    }
}

#[derive(Default)]
pub struct Faults(BTreeMap<Work, String>);

impl Faults {
    pub fn first(&self) -> Option<&String> {
        self.0.values().next()
    }

    pub fn note_failure(&mut self, task: &Task, error: &str) {
        self.0.insert(Work::of(task), error.to_owned());
    }

    pub fn note_success(&mut self, task: &Task) {
        self.0.retain(|work, _| {
            !(work.is_for(&task.binding) && [None, task.grant_id].contains(&work.grant_id))
        });
    }

    /// Detaches the failures from the grant. No retry will come for that grant, so any success of the binding may
    /// clear them.
    pub fn forget_grant(&mut self, grant_id: u64) {
        let orphans: Vec<_> = self.0.extract_if(.., |work, _| work.grant_id == Some(grant_id)).collect();
        self.0.extend(orphans.into_iter().map(|(work, error)| (Work { grant_id: None, ..work }, error)));
    }

    pub fn retain(&mut self, still_matters: impl Fn(&Work) -> bool) {
        self.0.retain(|work, _| still_matters(work));
    }
}
