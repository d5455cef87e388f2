//! What grants that owe something to blocking hooks need of the owner.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::entry::Entry;
use super::{Message, Owner};
use crate::base::text::listed;
use crate::base::threads::tell;
use crate::grants::dues::Collection;
use crate::hooks::blocking::News;
use crate::telemetry::events::GrantSummary;

/// How long devices that a hook has wiped wait for a driver that is slow over the volumes.
const DRIVER_PATIENCE: Duration = Duration::from_secs(1);

impl Owner {
    pub(super) fn collection(&self, Entry { grant, .. }: &Entry) -> Collection {
        let (inbox, name, id) = (self.inbox.clone(), grant.name.clone(), grant.id);
        Collection {
            summary: GrantSummary { devices: self.held(grant).collect(), ..self.summary(grant) },
            notify: Arc::new(move |news| tell(&inbox, Message::FromHooks(name.clone(), id, news))),
        }
    }

    pub(super) fn note_news(&mut self, name: &str, id: u64, news: News) {
        let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.grant.id == id) else { return };
        match news {
            News::Trouble(trouble) => entry.hook_trouble = trouble,
            News::Paid => {
                (entry.awaits_hooks, entry.fault) = (false, None);
                entry.paid_at.get_or_insert_with(Instant::now);
                self.advance(name);
            }
        }
    }
}

impl Entry {
    /// Whether its task is to be begun anew, so that it frees the devices first.
    pub fn keeps_wiped_devices(&self) -> bool {
        self.freed.is_empty() && self.paid_at.is_some_and(|when| when.elapsed() > DRIVER_PATIENCE)
    }

    /// The hooks that it waits for, in words. It is empty if there are none.
    pub fn owed_hooks(&self) -> String {
        let mut hooks: Vec<_> = self.grant.owed().iter().map(|blocker| &blocker.hook).collect();
        hooks.dedup();
        listed(hooks)
    }

    /// What keeps those hooks from succeeding, and the way out.
    pub fn hook_error(&self) -> Option<String> {
        let trouble = self.hook_trouble.as_ref().filter(|_| !self.grant.owed().is_empty())?;
        let name = &self.grant.name;
        Some(format!(
            "its devices stay held by {trouble}. Root can free them with `nodeplug release {name} --skip-hooks`"
        ))
    }
}
