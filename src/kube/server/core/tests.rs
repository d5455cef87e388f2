//! Seeded histories of writes, commits and lists, held against a plain model of what has been seen.

use std::collections::BTreeMap;

use serde_json::json;

use super::*;
use crate::base::testing::{any_of, histories};

const FIRST_VERSION: u64 = 100;
const NAMES: [&str; 5] = ["a", "a-b", "b", "c", "d"];
const NAMESPACES: [&str; 2] = ["one", "one-more"];

/// The version of each object, by its path.
type Objects = BTreeMap<Arc<str>, u64>;

struct World {
    /// A client is the version that its write is based on.
    core: Core<Option<u64>>,
    /// The ConfigMaps after each change that has been announced.
    seen: BTreeMap<u64, Objects>,
    stored: Objects,
    committing: Option<Vec<(Key, Option<Arc<Object>>)>>,
    /// The version that the latest announced change has replaced.
    replaced: Option<u64>,
    /// A list that is being paged through, with what it has had so far.
    paging: Option<(Selection, Position, Objects)>,
    happened: Vec<String>,
}

impl World {
    fn new() -> Self {
        let namespace = |name| Object::new(Kind::Namespace, json!({ "metadata": { "name": name } }), 1);
        Self {
            core: Core::new(NAMESPACES.map(namespace).into(), FIRST_VERSION),
            seen: [(FIRST_VERSION, Objects::new())].into(),
            stored: Objects::new(),
            committing: None,
            replaced: None,
            paging: None,
            happened: Vec::new(),
        }
    }

    fn write(&mut self) {
        let key = Key::new(Kind::ConfigMap, any_of(&NAMESPACES), any_of(&NAMES));
        let content = json!({ "metadata": { "namespace": key.namespace(), "name": key.name() } });
        let based_on = self.core.get(&key).map(|object| object.version);
        let content = (fastrand::u8(..3) > 0).then_some(content);
        self.core.push(Input::Write(based_on, Write { key, based_on, content }));
    }

    fn end_commit(&mut self) {
        let Some(records) = self.committing.take() else { return };
        if fastrand::u8(..5) == 0 {
            let effects = self.core.end_commit(Some("the disk is full".to_owned()));
            return self.take(effects);
        }
        for (key, object) in records {
            set(&mut self.stored, &key, object.as_deref());
        }
        let effects = self.core.end_commit(None);
        self.take(effects);
    }

    fn read_page(&mut self) {
        let new_list =
            || (Selection::all(Kind::ConfigMap, any_of(&["", "one", "one-more"])), None, Objects::new());
        let (selection, from, mut listed) = self
            .paging
            .take()
            .map_or_else(new_list, |(selection, from, listed)| (selection, Some(from), listed));
        let page = self.core.page(&selection, from, 2).unwrap();
        for object in &page.objects {
            assert!(listed.last_key_value().is_none_or(|(last, _)| *last < object.key.path));
            listed.insert(object.key.path.clone(), object.version);
        }
        let mut whole = self.seen[&page.version].clone();
        whole.retain(|path, _| path.starts_with(&selection.prefix()));
        match page.next {
            Some(next) => {
                assert_eq!(next.remaining, Some(whole.len() - listed.len()));
                self.paging = Some((selection, next, listed));
            }
            None => assert_eq!(listed, whole),
        }
        if page.version < self.core.version() {
            self.happened.push("a page of the past".to_owned());
        }
    }

    fn step(&mut self) {
        let effects = self.core.step();
        self.take(effects);
    }

    fn take(&mut self, effects: Vec<Effect<Option<u64>>>) {
        for effect in effects {
            match effect {
                Effect::Commit(records) => {
                    self.happened.extend((records.len() > 1).then(|| "a shared commit".to_owned()));
                    assert!(self.committing.replace(records).is_none());
                }
                Effect::Changed(change) => {
                    let (latest, mut objects) =
                        self.seen.last_key_value().map(|(at, it)| (*at, it.clone())).unwrap();
                    let key = &change.object().key;
                    assert!(change.version > latest);
                    self.replaced = objects.get(&key.path).copied();
                    assert_eq!(self.replaced, change.old.as_ref().map(|old| old.version));
                    set(&mut objects, key, change.new.as_deref());
                    self.seen.insert(change.version, objects);
                }
                Effect::Answer(based_on, Outcome::Done(_)) => assert_eq!(based_on, self.replaced),
                Effect::Answer(_, outcome) => self.happened.push(format!("{outcome:?}")),
                Effect::Flushed => panic!("nobody has asked for a flush"),
            }
        }
        assert_eq!(self.seen.last_key_value().unwrap().1, &self.stored);
    }
}

fn set(objects: &mut Objects, key: &Key, object: Option<&Object>) {
    match object {
        Some(object) => objects.insert(key.path.clone(), object.version),
        None => objects.remove(&key.path),
    };
}

#[test]
fn what_is_seen_is_durable_in_order_and_the_same_on_every_page() {
    histories(&["Outdated", "the disk is full", "a shared commit", "a page of the past"], |steps| {
        let mut world = World::new();
        for _ in 0..steps {
            any_of::<fn(&mut World)>(&[World::write, World::write, World::end_commit, World::read_page])(
                &mut world,
            );
            world.step();
        }
        world.happened
    });
}

fn node(name: usize, bytes: usize) -> Write {
    let content = json!({ "metadata": { "name": name.to_string() }, "text": "x".repeat(bytes) });
    Write { key: Key::of(Kind::Node, &content), based_on: None, content: Some(content) }
}

#[test]
fn old_changes_are_forgotten_by_their_number_and_by_their_size() {
    for (changes, bytes) in [(1002, 1), (18, 100 << 10)] {
        let mut core = Core::<()>::new(Vec::new(), 0);
        for _ in 0..changes {
            let Write { key, content, .. } = node(0, bytes);
            core.push(Input::Show(key, content));
        }
        core.step();
        let count_after =
            |version| core.changes_after(Kind::Node, version).map(Iterator::count).map_err(|it| it.code);
        assert_eq!([1, 2, changes + 1].map(count_after), [Err(410), Ok(changes as usize - 2), Err(410)]);
    }
}

#[test]
fn a_flush_waits_for_earlier_writes_and_not_for_later_ones() {
    let mut core = Core::new(Vec::new(), 0);
    let is_flushed = |effects: Vec<Effect<()>>| matches!(effects.last(), Some(Effect::Flushed));
    core.push(Input::Write((), node(0, 1)));
    core.push(Input::Flush);
    assert!(!is_flushed(core.step()));
    core.push(Input::Write((), node(1, 1)));
    assert!(is_flushed(core.end_commit(None)));
}

#[test]
fn a_full_server_refuses_only_what_adds_to_it() {
    let stored = (0..MAX_OBJECTS).map(|name| Object::new(Kind::Node, node(name, 0).content.unwrap(), 1));
    let mut core = Core::new(stored.collect(), 1);
    let mut code_for = |write| {
        core.push(Input::Write((), write));
        let mut effects = core.step();
        effects.extend(core.end_commit(None));
        match effects.pop() {
            Some(Effect::Answer((), Outcome::Done(_))) => 200,
            Some(Effect::Answer((), Outcome::Refused(refusal))) => refusal.code,
            _ => panic!("the write has no outcome"),
        }
    };
    assert_eq!(code_for(node(MAX_OBJECTS, 0)), 403);
    assert_eq!(code_for(Write { based_on: Some(1), ..node(0, MAX_OBJECT_BYTES) }), 413);
    assert_eq!(code_for(Write { based_on: Some(1), ..node(0, 10) }), 200);
    assert_eq!(code_for(Write { based_on: Some(1), content: None, ..node(1, 0) }), 200);
    assert_eq!(code_for(node(MAX_OBJECTS, 0)), 200);
}
