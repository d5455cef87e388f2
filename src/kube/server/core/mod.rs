//! The objects of the built-in API server, and the order of their changes. No I/O, clock or channel is used here.
//!
//! It works in turns. A turn takes the writes that wait, gives each a version, and has them committed together.
//!
//! Invariants: no turn begins while a commit is in flight, and a turn changes each object once. So changes appear in
//! the order of their versions. Nobody sees a client's change before it is durable. A write is made only if its object
//! is still as the client saw it.

mod collection;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use serde_json::Value;

use super::Kind;
use super::error::Refusal;
use super::object::{Key, Object};
use super::selection::Selection;
use collection::Collection;

pub use collection::{Change, Page, Position};

/// As etcd allows.
pub const MAX_OBJECT_BYTES: usize = 3 << 19;
/// The limits on all objects but the storage objects, which have the binder's.
const MAX_OBJECTS: usize = 50_000;
const MAX_TOTAL_BYTES: usize = 256 << 20;

pub struct Write {
    pub key: Key,
    /// The version that the client saw, or `None` if it saw no object.
    pub based_on: Option<u64>,
    /// `None` removes the object.
    pub content: Option<Value>,
}

#[derive(Debug)]
pub enum Outcome {
    /// With the new object, or with the removed one.
    Done(Arc<Object>),
    /// The object or its namespace has changed since the client saw it.
    Outdated,
    Refused(Refusal),
}

/// `Client` stands for whoever waits for the outcome.
pub enum Input<Client> {
    Write(Client, Write),
    /// Sets or removes an object that is kept elsewhere, or is made anew at each start. It is not stored.
    Show(Key, Option<Value>),
    /// It is answered with [`Effect::Flushed`] once all earlier inputs can be seen.
    Flush,
}

pub enum Effect<Client> {
    /// It must end in one call of [`Core::end_commit`]. `None` deletes the record.
    Commit(Vec<(Key, Option<Arc<Object>>)>),
    Changed(Change),
    Answer(Client, Outcome),
    Flushed,
}

/// A change of a turn, with the client that has asked for it.
type Step<Client> = (Option<Client>, Change);

#[derive(Clone, Copy, Default)]
struct Usage {
    objects: usize,
    bytes: usize,
}

pub struct Core<Client> {
    collections: BTreeMap<Kind, Collection>,
    /// Every change up to this version can be seen.
    version: u64,
    usage: Usage,
    inputs: VecDeque<Input<Client>>,
    /// The steps of the turn whose commit is in flight.
    committing: Option<Vec<Step<Client>>>,
    /// How many flushes the current turn has taken.
    flushes: usize,
    effects: Vec<Effect<Client>>,
}

impl Usage {
    fn after(mut self, change: &Change) -> Self {
        if change.object().key.kind.is_storage() {
            return self;
        }
        if let Some(new) = &change.new {
            self.objects += 1;
            self.bytes += new.json.len();
        }
        if let Some(old) = &change.old {
            self.objects -= 1;
            self.bytes -= old.json.len();
        }
        self
    }
}

impl<Client> Core<Client> {
    /// New versions are above `lowest_version`, and above those of the `objects`.
    pub fn new(objects: Vec<Object>, lowest_version: u64) -> Self {
        let version = objects.iter().map(|object| object.version).fold(lowest_version, u64::max);
        let usage = Usage { objects: objects.len(), bytes: objects.iter().map(|it| it.json.len()).sum() };
        let collections = Kind::ALL.iter().map(|kind| (*kind, Collection::new(version))).collect();
        let mut core = Self {
            collections,
            version,
            usage,
            inputs: VecDeque::new(),
            committing: None,
            flushes: 0,
            effects: Vec::new(),
        };
        for object in objects {
            core.collection_mut(object.key.kind).load(object);
        }
        core
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn is_committing(&self) -> bool {
        self.committing.is_some()
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.collections[&key.kind].get(&key.path)
    }

    /// Without a position, it returns the first page of the objects as they are now.
    pub fn page(&self, selection: &Selection, from: Option<Position>, limit: usize) -> Result<Page, Refusal> {
        let from = from.unwrap_or(Position { version: self.version, after: String::new(), remaining: None });
        if from.version > self.version {
            return Err(Refusal::future_version(from.version));
        }
        self.collections[&selection.kind].page(selection, &from, limit)
    }

    pub fn changes_after(&self, kind: Kind, version: u64) -> Result<impl Iterator<Item = &Change>, Refusal> {
        // Such a version comes from another store. To be told that it has expired makes the client list again.
        if version > self.version {
            return Err(Refusal::expired(version));
        }
        self.collections[&kind].changes_after(version)
    }

    pub fn push(&mut self, input: Input<Client>) {
        self.inputs.push_back(input);
    }

    /// Shows the object before any input that waits.
    pub fn show_first(&mut self, key: Key, content: Value) {
        self.inputs.push_front(Input::Show(key, Some(content)));
    }

    /// Takes as many turns as it can, and returns what is to be done.
    pub fn step(&mut self) -> Vec<Effect<Client>> {
        while self.committing.is_none() && !self.inputs.is_empty() {
            self.take_turn();
        }
        // A burst of inputs should not keep its memory.
        if self.inputs.is_empty() {
            self.inputs.shrink_to(16);
        }
        std::mem::take(&mut self.effects)
    }

    /// `error` says why the commit has failed, if it has.
    pub fn end_commit(&mut self, error: Option<String>) -> Vec<Effect<Client>> {
        let steps = self.committing.take().unwrap_or_default();
        self.end_turn(steps, error);
        std::mem::take(&mut self.effects)
    }

    fn collection_mut(&mut self, kind: Kind) -> &mut Collection {
        self.collections.get_mut(&kind).expect("each kind has a collection")
    }

    fn take_turn(&mut self) {
        let mut steps = Vec::new();
        let mut changed = BTreeSet::new();
        let mut version = self.version;
        let mut usage = self.usage;
        while let Some(input) = self.inputs.pop_front() {
            let (client, key, content) = match input {
                Input::Write(_, Write { ref key, .. }) | Input::Show(ref key, _) if changed.contains(key) => {
                    self.inputs.push_front(input);
                    break;
                }
                Input::Write(client, write) if self.is_outdated(&write) => {
                    self.effects.push(Effect::Answer(client, Outcome::Outdated));
                    continue;
                }
                Input::Write(client, Write { key, content, .. }) => (Some(client), key, content),
                Input::Show(key, None) if self.get(&key).is_none() => continue,
                Input::Show(key, content) => (None, key, content),
                Input::Flush => {
                    self.flushes += 1;
                    continue;
                }
            };
            let new = content.map(|content| Arc::new(Object::new(key.kind, content, version + 1)));
            let change = Change { version: version + 1, old: self.get(&key).cloned(), new };
            match (client, check_room(&change, usage)) {
                (Some(client), Err(refusal)) => {
                    self.effects.push(Effect::Answer(client, Outcome::Refused(refusal)))
                }
                (client, _) => {
                    version += 1;
                    usage = usage.after(&change);
                    changed.insert(key);
                    steps.push((client, change));
                }
            }
        }

        let of_clients = steps.iter().filter(|(client, _)| client.is_some());
        let records: Vec<_> = of_clients.map(|(_, it)| (it.object().key.clone(), it.new.clone())).collect();
        if records.is_empty() {
            self.end_turn(steps, None);
        } else {
            self.committing = Some(steps);
            self.effects.push(Effect::Commit(records));
        }
    }

    fn is_outdated(&self, Write { key, based_on, content }: &Write) -> bool {
        if self.get(key).map(|object| object.version) != *based_on {
            return true;
        }
        // Nothing new may enter a namespace that is being emptied.
        let is_closed = || self.get(&Key::of_namespace(key.namespace())).is_none_or(|it| it.is_being_deleted);
        based_on.is_none() && (content.is_none() || (key.kind.is_namespaced() && is_closed()))
    }

    fn end_turn(&mut self, steps: Vec<Step<Client>>, error: Option<String>) {
        for step in steps {
            match (step, &error) {
                ((Some(client), _), Some(error)) => {
                    self.effects.push(Effect::Answer(client, Outcome::Refused(Refusal::internal(error))));
                }
                ((client, change), _) => {
                    let object = change.object().clone();
                    self.version = change.version;
                    self.usage = self.usage.after(&change);
                    self.collection_mut(object.key.kind).apply(change.clone());
                    self.effects.push(Effect::Changed(change));
                    self.effects.extend(client.map(|client| Effect::Answer(client, Outcome::Done(object))));
                }
            }
        }
        self.effects.extend((0..self.flushes).map(|_| Effect::Flushed));
        self.flushes = 0;
    }
}

/// A full server still takes changes to resource claims, since grants could not be released otherwise.
fn check_room(change: &Change, usage: Usage) -> Result<(), Refusal> {
    let Some(new) = &change.new else { return Ok(()) };
    if new.json.len() > MAX_OBJECT_BYTES {
        return Err(Refusal::too_large("the object", MAX_OBJECT_BYTES));
    }
    let after = usage.after(change);
    let is_needed = change.old.is_some() && (new.key.kind == Kind::ResourceClaim || new.is_being_deleted);
    let is_over =
        after.objects > MAX_OBJECTS.max(usage.objects) || after.bytes > MAX_TOTAL_BYTES.max(usage.bytes);
    if is_over && !is_needed {
        let why = format!(
            "the daemon keeps up to {MAX_OBJECTS} objects, of {} MiB; delete some",
            MAX_TOTAL_BYTES >> 20
        );
        return Err(Refusal::forbidden(&new.key, &why));
    }
    Ok(())
}
