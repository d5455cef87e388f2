//! Passes each change to those who watch it.
//!
//! Invariant: passing a change on never blocks. A watcher that has too much unread is dropped instead, and its client
//! resumes from the last change that it has read.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::Kind;
use super::core::Change;
use super::object::Object;
use super::selection::Selection;
use crate::base::threads::{Cancel, CancelOnDrop, Quota, Share};

/// The limit on the changes that wait for one watcher. Watchers share the objects, so their unread changes overlap.
const MAX_UNREAD_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub enum EventType {
    Added,
    Modified,
    Deleted,
}

pub enum Event {
    Changed {
        event_type: EventType,
        object: Arc<Object>,
        version: u64,
        _room: Share,
    },
    /// Every change up to this version has been passed on.
    Bookmark(u64),
}

/// The reader's end of a watch. Dropping it ends the watch.
pub struct Subscription {
    pub id: u64,
    pub events: Receiver<Event>,
    _wanted: CancelOnDrop,
}

struct Watcher {
    id: u64,
    selection: Selection,
    events: Sender<Event>,
    room: Quota,
    cancel: Cancel,
}

#[derive(Default)]
pub struct Watchers {
    all: Vec<Watcher>,
    latest_id: u64,
}

impl EventType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
        }
    }
}

impl Watchers {
    /// The new watcher gets the `missed` changes first.
    pub fn add<'a>(
        &mut self,
        selection: Selection,
        mut missed: impl Iterator<Item = &'a Change>,
    ) -> Subscription {
        self.all.retain(|watcher| !watcher.cancel.is_cancelled());
        self.latest_id += 1;
        let (sender, events) = unbounded();
        let (wanted, cancel) = Cancel::pair();
        let id = self.latest_id;
        let watcher = Watcher { id, selection, events: sender, room: Quota::new(MAX_UNREAD_BYTES), cancel };
        if missed.all(|change| watcher.pass_on(change)) {
            self.all.push(watcher);
        }
        Subscription { id, events, _wanted: wanted }
    }

    pub fn pass_on(&mut self, change: &Change) {
        let kind = change.object().key.kind;
        self.all.retain(|watcher| watcher.selection.kind != kind || watcher.pass_on(change));
    }

    pub fn send_bookmark(&self, id: u64, version: u64) {
        if let Some(watcher) = self.all.iter().find(|watcher| watcher.id == id) {
            let _ = watcher.events.send(Event::Bookmark(version));
        }
    }

    pub fn any_of(&self, is_wanted: fn(Kind) -> bool) -> bool {
        self.all.iter().any(|watcher| is_wanted(watcher.selection.kind) && !watcher.cancel.is_cancelled())
    }
}

impl Watcher {
    /// Returns false if the watcher has gone, or has too much unread.
    fn pass_on(&self, change: &Change) -> bool {
        let selected = |object: &Option<Arc<Object>>| object.clone().filter(|it| self.selection.includes(it));
        // An object that enters or leaves the selection counts as added or deleted.
        let (event_type, object) = match (selected(&change.old), selected(&change.new)) {
            (None, Some(new)) => (EventType::Added, new),
            (Some(_), Some(new)) => (EventType::Modified, new),
            (Some(old), None) => (EventType::Deleted, old),
            (None, None) => return true,
        };
        self.room.take(object.json.len()).is_some_and(|room| {
            self.events
                .send(Event::Changed { event_type, object, version: change.version, _room: room })
                .is_ok()
        })
    }
}
