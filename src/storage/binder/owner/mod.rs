//! The binder's owner thread. It works in turns: it takes the chores that have come, assumes all that follows
//! from them in the catalog, and hands that to the bind queue as one write.
//!
//! Invariants: no turn begins while a write is in flight. No client and no driver hears of a change before it is durable.

mod apply;
mod calls;
mod claims;
mod delete;
mod grants;
mod report;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::path::PathBuf;

use crossbeam_channel::{Receiver, Sender, select};

use super::bindings::BindingCache;
use super::catalog::Catalog;
use super::holds::Holds;
use super::plan::waits_for_grant;
use super::queue::BindQueue;
use super::{Backing, Binder, Bound, Files, Surroundings};
use crate::base::threads::{Fault, Timers, tell};
use crate::kube::Labels;
use crate::plugins::csi::SecretValues;
use crate::rpc::{Code, Failure, Status};
use crate::storage::objects::{Actor, Key, Kind, Manifest, Object};
use crate::storage::volumes::Consumer;
use crate::telemetry::events::Event;
use calls::{Answer, Work};
use delete::Deletion;
use grants::Waiter;

pub use apply::Applied;
pub use report::Summary;

type Reply<T> = Sender<Result<T, Status>>;

pub enum Message {
    Chore(Chore),
    Written(Result<(), String>),
    List(Kind, Option<Key>, Reply<Vec<Object>>),
    Summary(Sender<Summary>),
    Secret(Key, Sender<Result<SecretValues, String>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

/// What waits for a turn.
pub enum Chore {
    Apply(Actor, Files<Vec<Manifest>>, Reply<Files<Applied>>),
    Delete { actor: Actor, key: Key, force: bool, reply: Reply<Deletion> },
    Bind(Consumer, Vec<Key>, Sender<Result<Vec<Bound>, Failure>>),
    Hold(Consumer, Vec<Key>),
    Mounted(Key, Option<PathBuf>),
    Release { grant: String, was_granted: bool },
    Driver(String, Option<Labels>),
    Answered(Key, Answer),
}

/// Gets the outcome of its turn's write.
type Sequel = Box<dyn FnOnce(&mut Owner, Result<(), String>) + Send>;

pub struct Owner {
    catalog: Catalog,
    cache: BindingCache,
    queue: BindQueue,
    is_writing: bool,
    chores: VecDeque<Chore>,
    sequels: Vec<Sequel>,
    /// The claims and volumes to look at in the next turn.
    dirty: BTreeSet<Key>,
    work: HashMap<Key, Work>,
    retries: Timers<Key>,
    holds: Holds,
    /// In order of arrival.
    waiters: Vec<Waiter>,
    around: Surroundings,
    binder: Binder,
}

impl Owner {
    pub fn new(
        backing: impl Backing,
        objects: Vec<Object>,
        around: Surroundings,
        binder: Binder,
    ) -> io::Result<Self> {
        let inbox = binder.owner.clone();
        let (cache, is_writing, chores, sequels, dirty, work, retries, holds, waiters) = Default::default();
        let mut owner = Self {
            catalog: Catalog::new(around.node.clone(), objects),
            queue: BindQueue::start(backing, move |outcome| tell(&inbox, Message::Written(outcome)))?,
            cache,
            is_writing,
            chores,
            sequels,
            dirty,
            work,
            retries,
            holds,
            waiters,
            around,
            binder,
        };
        owner.look_at_everything();
        Ok(owner)
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            while !self.is_writing && (!self.chores.is_empty() || !self.dirty.is_empty()) {
                self.take_turn();
            }
            select! {
                recv(messages) -> message => match message {
                    Ok(Message::Chore(chore)) => self.chores.push_back(chore),
                    Ok(Message::Written(outcome)) => self.end_turn(&outcome),
                    Ok(Message::List(kind, only, reply)) => tell(&reply, Ok(self.list(kind, only.as_ref()))),
                    Ok(Message::Summary(reply)) => tell(&reply, self.summary()),
                    Ok(Message::Secret(key, reply)) => tell(&reply, self.secret(&key)),
                    Ok(Message::Ping(reply)) => tell(&reply, ()),
                    Ok(Message::Close(closed)) => {
                        self.queue.shut_down();
                        return tell(&closed, ());
                    }
                    Err(_) => return,
                },
                recv(self.retries.alarm()) -> _ => self.dirty.extend(self.retries.take_due()),
            }
        }
    }

    fn take_turn(&mut self) {
        while let Some(chore) = self.chores.pop_front() {
            match chore {
                Chore::Apply(actor, files, reply) => {
                    let applied = self.apply(actor, files);
                    self.reply(reply, Ok(applied));
                }
                Chore::Delete { actor, key, force, reply } => {
                    let deleted = self.delete(actor, &key, force);
                    self.reply(reply, deleted);
                }
                Chore::Bind(consumer, claims, reply) => self.admit(consumer, claims, reply),
                Chore::Hold(consumer, claims) => self.holds.add(&consumer, &claims),
                Chore::Mounted(claim, disk) => self.note_mounted(claim, disk),
                Chore::Release { grant, was_granted } => self.release(&grant, was_granted),
                Chore::Driver(name, topology) => {
                    self.catalog.set_driver(name, topology);
                    self.look_at_everything();
                    self.announce_opening();
                }
                Chore::Answered(key, answer) => self.take_answer(key, answer),
            }
        }
        self.settle_dirty();
        self.serve_waiters();
        match self.catalog.assumed_changes() {
            changes if changes.is_empty() => self.end_turn(&Ok(())),
            changes => {
                self.is_writing = true;
                self.queue.push(changes);
            }
        }
    }

    fn end_turn(&mut self, outcome: &Result<(), String>) {
        self.is_writing = false;
        let mut undone = Vec::new();
        match outcome {
            Ok(()) => self.catalog.confirm(),
            Err(_) => undone = self.catalog.restore(),
        }
        std::mem::take(&mut self.sequels).into_iter().for_each(|sequel| sequel(self, outcome.clone()));
        if let Err(error) = outcome {
            undone.retain(|key| match self.catalog.get(key) {
                Some(Object::Claim(claim)) => !waits_for_grant(&self.catalog, claim),
                other => matches!(other, Some(Object::Volume(_))),
            });
            undone.iter().for_each(|key| self.fail(key, Failure::postponed(error)));
            self.fail_waiters(|_| true, &Failure::postponed(error));
        }
    }

    /// Whatever is not as it should be gets another attempt.
    fn look_at_everything(&mut self) {
        let is_settled =
            |claim| self.catalog.volume_of(claim).is_some_and(|volume| claim.growth(&volume).is_none());
        let claims = self.catalog.claims().filter(|claim| !is_settled(claim)).map(|claim| claim.key());
        let volumes =
            self.catalog.volumes().filter(|volume| volume.is_being_deleted()).map(|volume| volume.key());
        claims.chain(volumes).collect::<Vec<_>>().into_iter().for_each(|key| self.hasten(key));
    }

    /// Has the object looked at in this turn, even if it is resting after a failure.
    fn hasten(&mut self, key: Key) {
        if let Some(work) = self.work.get_mut(&key) {
            work.is_hastened = true;
        }
        self.dirty.insert(key);
    }

    fn is_resting(&self, key: &Key) -> bool {
        self.work.get(key).is_some_and(|work| {
            work.is_busy || !work.is_hastened && work.fault.as_ref().is_some_and(Fault::is_resting)
        })
    }

    fn then(&mut self, sequel: impl FnOnce(&mut Self, Result<(), String>) + Send + 'static) {
        self.sequels.push(Box::new(sequel));
    }

    fn reply<T: Send + 'static>(&mut self, reply: Reply<T>, answer: Result<T, Status>) {
        self.then(move |_, written| {
            let written = written.map_err(|error| Status::new(Code::FAILED_PRECONDITION, error));
            tell(&reply, answer.and_then(|answer| written.map(|()| answer)));
        });
    }

    fn emit(&mut self, event: Event) {
        self.then(|owner, written| {
            if written.is_ok() {
                owner.around.events.emit(event);
            }
        });
    }

    fn announce_opening(&mut self) {
        self.then(|owner, _| _ = owner.around.openings.try_send(()));
    }
}
