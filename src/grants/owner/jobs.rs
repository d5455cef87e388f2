//! Follows what is left of a job once its command has ended.
//!
//! The owner watches only the oldest survivor, since the job cannot be over while that runs. When it ends, a pool
//! thread counts the survivors again.

use super::{Message, Owner};
use crate::base::threads::tell;
use crate::views::ProcessView;
use crate::workloads::jobs::{Job, Running};

const MAX_LISTED: usize = 32;

/// A job that may still have processes.
#[derive(Default)]
pub struct LiveJob {
    /// As of the latest count.
    pub survivors: Vec<ProcessView>,
    oldest: Option<Running>,
    /// The latest count may no longer hold, so the job may be over already.
    pub is_in_doubt: bool,
    is_being_counted: bool,
}

pub enum Count {
    Nobody,
    Survivors { listed: Vec<ProcessView>, oldest: Option<Running> },
}

impl Count {
    /// A count that fails finds the job alive, and the next tick has another.
    fn unknown() -> Self {
        Self::Survivors { listed: Vec::new(), oldest: None }
    }

    fn of(job: &Job) -> Self {
        // Every survivor may end between the listing and the watch, and nothing would then wake the owner.
        for _ in 0..10 {
            let survivors = match job.survivors() {
                Ok(None) => return Self::Nobody,
                Ok(Some(survivors)) => survivors,
                Err(_) => break,
            };
            if let Some(oldest) =
                survivors.iter().find_map(|process| Running::find(process.pid).ok().flatten())
            {
                let listed = survivors
                    .into_iter()
                    .take(MAX_LISTED)
                    .map(|it| ProcessView { pid: it.pid, name: it.name });
                return Self::Survivors { listed: listed.collect(), oldest: Some(oldest) };
            }
        }
        Self::unknown()
    }
}

impl Owner {
    /// Has the survivors counted if the command, or the survivor that was watched, has ended.
    pub(super) fn review_job(&mut self, name: &str) {
        let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.running_command().is_none()) else {
            return;
        };
        let Some(job) = &mut entry.job else { return };
        job.oldest.take_if(|process| process.has_ended());
        if job.oldest.is_none() {
            job.is_in_doubt = true;
            self.count_survivors(name);
        }
    }

    /// Each tick calls it too, since a process can leave the job without ending.
    pub(super) fn count_survivors(&mut self, name: &str) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let (Some(live), Some(job)) = (&mut entry.job, entry.grant.job.clone()) else { return };
        if !std::mem::replace(&mut live.is_being_counted, true) {
            let (inbox, name, id) = (self.inbox.clone(), name.to_owned(), entry.grant.id);
            self.around.pool.run(
                move || Count::of(&job),
                move |count| {
                    tell(&inbox, Message::Counted(name, id, count.unwrap_or_else(|_| Count::unknown())))
                },
            );
        }
    }

    pub(super) fn note_count(&mut self, name: &str, id: u64, count: Count) {
        let Some(entry) =
            self.grants.get_mut(name).filter(|entry| entry.grant.id == id && entry.job.is_some())
        else {
            return;
        };
        match count {
            Count::Nobody => {
                entry.job = None;
                entry.fault = None;
                entry.awaits_hooks = false;
                self.advance(name);
            }
            Count::Survivors { listed, oldest } => {
                let oldest = oldest.filter(|process| self.exits.watch(process, id).is_ok());
                entry.job = Some(LiveJob { survivors: listed, oldest, ..LiveJob::default() });
            }
        }
    }
}
