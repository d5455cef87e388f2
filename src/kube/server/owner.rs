//! The thread around the built-in API server's core. It has no timer, so it never wakes by itself.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, bounded, never, select};
use serde_json::Value;

use super::Kind;
use super::core::{Change, Core, Effect, Input, Outcome, Page, Position, Write};
use super::error::Refusal;
use super::node::{updated_csi_node, updated_node};
use super::object::{Key, Object};
use super::record::row_name;
use super::selection::Selection;
use super::unserved::Unserved;
use super::watchers::{Subscription, Watchers};
use crate::base::threads::tell;
use crate::kube::publish::{Notice, Offer, labels_of};
use crate::kube::{Labels, Membership};
use crate::store::{Store, Table};
use crate::views::UnservedView;

/// When a write is stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Storing {
    /// Before it is seen or answered.
    AtOnce,
    /// With the store's next commit, or within a second. See [`Store::write_later`].
    Later,
}

/// Who waits for the outcome of a write.
pub struct Client {
    reply: Sender<Outcome>,
    storing: Storing,
}

pub enum Message {
    Get(Key, Sender<Option<Arc<Object>>>),
    List(Selection, Option<Position>, usize, Sender<Result<Page, Refusal>>),
    /// Without a version, the answer has the objects as they are, and the watch begins after those.
    Watch(Selection, Option<u64>, Sender<Result<(Option<Page>, Subscription), Refusal>>),
    /// Sends a bookmark to the watcher of this ID.
    Bookmark(u64),
    Write(Write, Storing, Sender<Outcome>),
    /// Storage objects that the binder has stored or deleted.
    Copies(Vec<(Key, Option<Value>)>),
    /// Brings the Node up to date, and drops the sender once all that was sent before can be seen.
    Flush(Sender<Infallible>),
    Notice(Notice),
    /// The name of a client, and its request.
    Unserved(String, String),
    Report(Sender<Report>),
}

pub struct Report {
    pub problems: Vec<String>,
    pub unserved: Vec<UnservedView>,
}

pub struct Owner {
    core: Core<Client>,
    watchers: Watchers,
    store: Store,
    /// Has the result of the commit that is in flight.
    commit: Receiver<anyhow::Result<()>>,
    /// How many unanswered writes have to be stored at once.
    writes_to_store_at_once: usize,
    node_name: Arc<str>,
    offer: Offer,
    /// Whether the Node lacks some of the offer. It is brought up to date only when somebody looks, since that takes
    /// the longer the more resources there are.
    is_node_outdated: bool,
    /// Whether the Node is to be brought up to date as soon as no commit is in flight.
    is_node_wanted: bool,
    flushes: VecDeque<Sender<Infallible>>,
    node_labels: Labels,
    listeners: Vec<Box<dyn Fn(Membership) + Send>>,
    /// By what could not be done.
    problems: BTreeMap<String, String>,
    unserved: Unserved,
}

impl Owner {
    pub fn new(core: Core<Client>, store: Store, node_name: Arc<str>, labels: Labels) -> Self {
        let mut owner = Self {
            core,
            watchers: Watchers::default(),
            store,
            commit: never(),
            writes_to_store_at_once: 0,
            node_name,
            offer: Offer { labels, is_complete: true, ..Offer::default() },
            is_node_outdated: true,
            is_node_wanted: true,
            flushes: VecDeque::new(),
            node_labels: Labels::new(),
            listeners: Vec::new(),
            problems: BTreeMap::new(),
            unserved: Unserved::default(),
        };
        owner.node_labels = labels_of(&owner.own_object(Kind::Node));
        owner.advance();
        owner
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            select! {
                recv(messages) -> message => match message {
                    Ok(message) => self.handle(message),
                    Err(_) => return,
                },
                recv(self.commit) -> result => {
                    self.commit = never();
                    let result = result.unwrap_or_else(|_| Err(anyhow::anyhow!("the daemon is stopping; try again")));
                    let effects = self.core.end_commit(result.err().map(|error| error.to_string()));
                    self.carry_out(effects);
                }
            }
            self.advance();
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Get(key, reply) => tell(&reply, self.core.get(&key).cloned()),
            Message::List(selection, from, limit, reply) => {
                tell(&reply, self.core.page(&selection, from, limit))
            }
            Message::Watch(selection, from, reply) => tell(&reply, self.watch(selection, from)),
            Message::Bookmark(id) => self.watchers.send_bookmark(id, self.core.version()),
            Message::Write(write, storing, reply) => {
                self.writes_to_store_at_once += usize::from(storing == Storing::AtOnce);
                self.core.push(Input::Write(Client { reply, storing }, write));
            }
            Message::Copies(copies) => {
                for (key, content) in copies {
                    self.core.push(Input::Show(key, content));
                }
            }
            Message::Flush(client) => {
                self.is_node_wanted = true;
                self.flushes.push_back(client);
                self.core.push(Input::Flush);
            }
            Message::Notice(notice) => self.take_notice(notice),
            Message::Unserved(client, request) => self.unserved.note(client, request, Instant::now()),
            Message::Report(reply) => {
                let problems =
                    self.problems.iter().map(|(topic, error)| format!("{topic}: {error}")).collect();
                tell(&reply, Report { problems, unserved: self.unserved.views(Instant::now()) });
            }
        }
    }

    fn watch(
        &mut self,
        selection: Selection,
        from: Option<u64>,
    ) -> Result<(Option<Page>, Subscription), Refusal> {
        let present = from.is_none().then(|| self.core.page(&selection, None, 0)).transpose()?;
        let missed = self.core.changes_after(selection.kind, from.unwrap_or(self.core.version()))?;
        Ok((present, self.watchers.add(selection, missed)))
    }

    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Resource(name, supply) => {
                self.is_node_outdated |= self.offer.set_resource(name, supply);
                self.is_node_wanted |= self.watchers.any_of(Kind::describes_this_node);
            }
            Notice::Driver(name, entry) => {
                // The listeners need the labels that a driver's topology adds.
                let adds_label = entry.as_ref().is_some_and(|entry| !entry.topology.is_empty());
                self.is_node_outdated |= self.offer.set_driver(name, entry);
                self.is_node_wanted |= adds_label || self.watchers.any_of(Kind::describes_this_node);
            }
            Notice::Listen(listener) => {
                listener(Membership::Joined(self.node_labels.clone()));
                self.listeners.push(listener);
            }
            Notice::Trouble(topic, Some(error)) => drop(self.problems.insert(topic, error.message)),
            Notice::Trouble(topic, None) => drop(self.problems.remove(&topic)),
        }
    }

    /// Has the core do all that it can. The Node is updated between two commits, so that it undoes no write.
    fn advance(&mut self) {
        if self.is_node_wanted && !self.core.is_committing() {
            if self.is_node_outdated {
                self.update_node();
            }
            self.is_node_outdated = false;
            self.is_node_wanted = false;
        }
        let effects = self.core.step();
        self.carry_out(effects);
    }

    fn own_object(&self, kind: Kind) -> Value {
        self.core.get(&Key::new(kind, "", &self.node_name)).expect("clients cannot delete it").content()
    }

    fn update_node(&mut self) {
        let node = updated_node(self.own_object(Kind::Node), &self.offer);
        let csi_node = updated_csi_node(self.own_object(Kind::CsiNode), &node, &self.offer);
        for (kind, content) in [(Kind::Node, node), (Kind::CsiNode, csi_node)] {
            if content != self.own_object(kind) {
                self.core.show_first(Key::of(kind, &content), content);
            }
        }
    }

    fn begin_commit(&mut self, records: Vec<(Key, Option<Arc<Object>>)>) {
        let row = |(key, object): (Key, Option<Arc<Object>>)| {
            (row_name(&key), object.map(|object| object.json.to_string()))
        };
        let rows = records.into_iter().map(row).collect();
        if self.writes_to_store_at_once > 0 {
            self.commit = self.store.begin_write(Table::Api, rows);
            return;
        }
        self.store.write_later(Table::Api, rows);
        // There is nothing to wait for, so the commit's result is ready at once.
        let (done, result) = bounded(1);
        tell(&done, Ok(()));
        self.commit = result;
    }

    fn carry_out(&mut self, effects: Vec<Effect<Client>>) {
        for effect in effects {
            match effect {
                Effect::Commit(records) => self.begin_commit(records),
                Effect::Changed(change) => {
                    self.watchers.pass_on(&change);
                    self.follow_node(&change);
                }
                Effect::Answer(Client { reply, storing }, outcome) => {
                    self.writes_to_store_at_once -= usize::from(storing == Storing::AtOnce);
                    // The client may have taken something of ours from the Node.
                    if matches!(&outcome, Outcome::Done(object) if object.key.kind == Kind::Node) {
                        self.is_node_outdated = true;
                        self.is_node_wanted = true;
                    }
                    tell(&reply, outcome);
                }
                Effect::Flushed => drop(self.flushes.pop_front()),
            }
        }
    }

    /// After a change to the Node, tells the listeners of new labels.
    fn follow_node(&mut self, change: &Change) {
        let Some(node) = change.new.as_ref().filter(|new| new.key.kind == Kind::Node) else { return };
        let labels = labels_of(&node.content());
        if labels != self.node_labels {
            for listener in &self.listeners {
                listener(Membership::Joined(labels.clone()));
            }
            self.node_labels = labels;
        }
    }
}
