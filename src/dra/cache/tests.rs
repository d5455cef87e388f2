//! A server's history, as a late watch, our own answers and fresh lists show it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::*;
use crate::base::testing::{any_of, histories};
use crate::dra::allocation::{Allocator, Class, Slice};
use crate::dra::objects::ResourceClaim;
use crate::dra::{ClaimKey, DeviceId, Reserved};
use crate::kube::{ApiError, Change, Node};

/// The resource claim `name` has the device of the same name, if it is allocated.
fn claim(name: &str, version: u64, is_allocated: bool) -> WatchedClaim {
    let results = json!([{ "request": "r", "driver": "d", "pool": "p", "device": name }]);
    let allocation = is_allocated.then(|| json!({ "devices": { "results": results } }));
    let metadata = json!({
        "namespace": "default", "name": name, "uid": name, "resourceVersion": version.to_string(),
        "finalizers": ["n.nodeplug.local/in-use"],
    });
    let json = json!({ "metadata": metadata, "status": { "allocation": allocation } });
    WatchedClaim::read(&json.to_string(), "n").unwrap()
}

/// It has the one device `a`.
fn allocator() -> Allocator {
    let mut allocator = Allocator::new(Node { name: "n".to_owned(), ..Node::default() });
    let pool = json!({ "name": "p", "generation": 1, "resourceSliceCount": 1 });
    let spec = json!({ "driver": "d", "nodeName": "n", "pool": pool, "devices": [{ "name": "a" }] });
    allocator
        .put_slice(Slice::read(&json!({ "metadata": { "name": "s" }, "spec": spec }).to_string()).unwrap());
    allocator.put_class(Class::read(r#"{"metadata": {"name": "any"}, "spec": {}}"#).unwrap());
    allocator
}

fn has_a_free_device(allocator: &mut Allocator) -> bool {
    let requests = json!([{ "name": "r", "exactly": { "deviceClassName": "any" } }]);
    let claim: ResourceClaim =
        serde_json::from_value(json!({ "spec": { "devices": { "requests": requests } } })).unwrap();
    allocator.allocate(&[&claim], 1).is_ok()
}

/// A word is a letter and a version. Capitals show the resource claim allocated: `w` is an event of the watch, `a` an
/// answer of our own, `l` a fresh list and `r` the watch's own list.
#[test]
fn a_device_is_free_only_when_the_newest_news_says_so() {
    let cases = [
        ("our allocation counts at once", "A2", false),
        ("a late event does not undo it", "a1 A2 w1", false),
        ("nor our release", "W1 a3 W2", true),
        ("a later event does", "A2 W2 w3", true),
        ("a late answer undoes nothing", "W2 w3 A2", true),
        ("a list overtakes the watch", "W1 l5 W3", true),
        ("an overtaken list undoes nothing", "w1 W5 l4", false),
        ("a server from a backup is believed", "W9 broken0 l2", true),
        ("and so is the watch when it lists", "W9 r2", true),
        ("our deletion counts at once", "A1 A2 deleted2 W1 W2", true),
        ("a write of unknown outcome holds its device", "a1 doubt1 w1 l1", false),
        ("until a later version shows the outcome", "a1 doubt1 a2", true),
        ("which may have come first", "a1 w2 doubt1", true),
        ("a prepared device outlasts its claim", "W1 prepared0 gone2", false),
        ("until it is unprepared", "W1 prepared0 gone2 unprepared0", true),
        ("but not its allocation", "prepared0 W1 unprepared0 w2", true),
    ];
    for (name, words, is_free) in cases {
        let mut allocator = allocator();
        let mut claims = KnownClaims::default();
        let key = ClaimKey::parse("a").unwrap();
        claims.take_change(Change::Listed(Vec::new()), &mut allocator);
        for word in words.split(' ') {
            let (verb, version) = word.split_at(word.len() - 1);
            let version = version.parse().unwrap();
            let shown = claim("a", version, verb != verb.to_lowercase());
            let allocator = &mut allocator;
            match &*verb.to_lowercase() {
                "w" => claims.take_change(Change::Put(shown), allocator),
                "r" => claims.take_change(Change::Listed(vec![shown]), allocator),
                "gone" => claims.take_change(Change::Deleted(shown), allocator),
                "broken" => claims.take_change(Change::Interrupted(ApiError::unanswered("")), allocator),
                "a" => claims.take_answer(shown, allocator),
                "l" => {
                    let list = FreshList { items: vec![shown], version, epoch: claims.progress.epoch() };
                    claims.take_list(list, allocator);
                }
                "deleted" => claims.take_deletion(&key, version, allocator),
                "doubt" => claims.take_doubt(&key, version, &claim("a", 0, true).results, allocator),
                "prepared" => {
                    let devices = claim("a", 0, true).kept.devices.into();
                    let reserved = Reserved { key: key.clone(), uid: "a".to_owned(), devices };
                    claims.set_prepared(&key, Some(&reserved), allocator);
                }
                _ => claims.set_prepared(&key, None, allocator),
            }
        }
        assert_eq!(has_a_free_device(&mut allocator), is_free, "{name}");
    }
}

#[test]
fn an_allocation_is_contested_only_by_a_new_one_from_its_pool() {
    for (pool, rival, is_contested) in
        [("p", "b", true), ("other", "b", false), ("p", "a", false), ("p", "old", false)]
    {
        let mut allocator = allocator();
        let mut claims = KnownClaims::default();
        claims.take_change(Change::Listed(vec![claim("old", 1, true)]), &mut allocator);
        let device = DeviceId { driver: "d".to_owned(), pool: pool.to_owned(), device: "a".to_owned() };
        claims.begin_allocation([ClaimKey::parse("a").unwrap()].into(), [device].into_iter());
        claims.take_change(Change::Put(claim(rival, 2, true)), &mut allocator);
        assert_eq!(claims.end_allocation(), is_contested, "{rival} in {pool}");
    }
}

/// By name, the version of each object.
type Objects = BTreeMap<&'static str, u64>;

fn stamped((name, version): (&'static str, u64)) -> Stamped<(&'static str, u64)> {
    let json = json!({ "metadata": { "name": name, "resourceVersion": version.to_string() } });
    Stamped::read(&json.to_string(), |_| Ok((name, version))).unwrap()
}

#[test]
fn a_copy_is_always_a_state_that_the_server_has_had_and_ends_as_the_latest() {
    histories(&["Apply", "Unneeded", "ListAgain"], |steps| {
        // The index is the version.
        let mut states = vec![Objects::new(); 2];
        let mut feed = Feed::default();
        let mut copy = Objects::new();
        let mut watched = 1;
        let mut lists = Vec::new();
        let mut verdicts = Vec::new();
        feed.take_change::<()>(Change::Listed(Vec::new()));
        for step in 0.. {
            let latest = states.len() - 1;
            let items = |version: usize| Vec::from_iter(states[version].clone().into_iter().map(stamped));
            let mut edits = Vec::new();
            match if step < steps { fastrand::u8(..10) } else { 9 } {
                0..3 => {
                    let mut state = states[latest].clone();
                    let name = any_of(&["a", "b", "c"]);
                    if state.insert(name, latest as u64 + 1).is_some() && fastrand::bool() {
                        state.remove(name);
                    }
                    states.push(state);
                }
                3 => lists.push(FreshList {
                    items: items(latest),
                    version: latest as u64,
                    epoch: feed.progress.epoch(),
                }),
                4 if !lists.is_empty() => {
                    let verdict;
                    (verdict, edits) = feed.take_list(lists.remove(fastrand::usize(..lists.len())));
                    verdicts.push(format!("{verdict:?}"));
                }
                5 => {
                    watched = fastrand::usize(watched..=latest);
                    edits = feed.take_change(Change::Listed(items(watched)));
                }
                _ if watched < latest => {
                    watched += 1;
                    let (before, after) = (&states[watched - 1], &states[watched]);
                    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
                    let name = *names.into_iter().find(|name| before.get(*name) != after.get(*name)).unwrap();
                    let change = if after.contains_key(name) { Change::Put } else { Change::Deleted };
                    edits = feed.take_change(change(stamped((name, watched as u64))));
                }
                _ if step >= steps => break,
                _ => {}
            }
            for edit in edits {
                match edit {
                    Edit::Replace(objects) => copy = objects.into_iter().collect(),
                    Edit::Put((name, version)) => drop(copy.insert(name, version)),
                    Edit::Remove(name) => drop(copy.remove(&*name)),
                }
            }
            assert!(states[watched..].contains(&copy), "{copy:?} is none of {states:?}");
        }
        assert_eq!(Some(&copy), states.last());
        verdicts
    });
}
