//! Plays an API server, its controller and the grants for the core in a cluster, and checks its invariants.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde_json::{Value, json};

use super::standalone::{RETRIES, claims, class, consumer};
use super::{pv, pvc};
use crate::base::testing::{Transcript, any_of, assert_can_sleep, histories};
use crate::base::timestamp::Now;
use crate::kube::{Change, IN_USE, Membership, Node, mark};
use crate::storage::binder::core::*;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::{Claim, Key, Kind, Object, VolumePhase};

const NODE: &str = "n1";

struct World {
    core: Core,
    now: Now,
    server: BTreeMap<Key, Object>,
    version: u64,
    /// The changes that the watches have yet to show.
    unseen: VecDeque<Object>,
    /// By claim, the writes whose answers the core waits for.
    writes: BTreeMap<Key, Patch>,
    /// The writes that the core has seen time out, and that may still reach the server.
    strays: Vec<Patch>,
    clients_seen: u64,
    /// Those that have no answer yet, each with its grant.
    clients: BTreeMap<u64, String>,
    /// By grant, the claims that it has been given.
    grants: BTreeMap<String, Vec<Key>>,
    transcript: Transcript,
}

impl World {
    /// The claims `x`, `y` and `z` wait for a grant, and there are volumes for two of them.
    fn new() -> Self {
        let now = Now::read();
        let shared = Shared::new(Node { name: NODE.to_owned(), ..Node::default() }, Vec::new(), RETRIES, now);
        let mut world = Self {
            core: Core::InCluster(InCluster::new(shared, NODE.to_owned(), Duration::from_secs(30))),
            now,
            server: BTreeMap::new(),
            version: 0,
            unseen: VecDeque::new(),
            writes: BTreeMap::new(),
            strays: Vec::new(),
            clients_seen: 0,
            clients: BTreeMap::new(),
            grants: BTreeMap::new(),
            transcript: Transcript::default(),
        };
        world.store(class("w", "kubernetes.io/no-provisioner", "WaitForFirstConsumer"));
        ["x", "y", "z"].iter().for_each(|name| drop(world.store(pvc(name, "1Gi", &[]))));
        ["a", "b"].iter().for_each(|name| drop(world.store(pv(name, "1Gi", &[]))));
        let objects = Vec::from(std::mem::take(&mut world.unseen));
        let list = |kind| {
            Input::Seen(
                kind,
                Change::Listed(objects.iter().filter(|it| it.kind() == kind).cloned().collect()),
            )
        };
        let joined = Input::Membership(Membership::Joined(Default::default()));
        world.core.step(FOLLOWED.map(list).into_iter().chain([joined]), now);
        world
    }

    fn store(&mut self, mut object: Object) -> Object {
        self.version += 1;
        object.metadata_mut().resource_version = Some(self.version.to_string());
        self.server.insert(object.key(), object.clone());
        self.unseen.push_back(object.clone());
        object
    }

    fn claim(&self, key: &Key) -> &Claim {
        let Object::Claim(claim) = &self.server[key] else { panic!("{key} is no claim") };
        claim
    }

    fn is_marked(&self, claim: &Key) -> bool {
        self.claim(claim).finalizers().contains(&mark(NODE, IN_USE))
    }

    fn play(&mut self, command: &str) {
        self.transcript.note_command(command);
        let input = self.input(&Vec::from_iter(command.split(' ')));
        for effect in self.core.step(input, self.now) {
            self.take(effect);
        }
        for claim in self.grants.values().flatten() {
            assert!(
                self.is_marked(claim) && self.claim(claim).is_bound(),
                "a grant's claim is bound and marked"
            );
        }
        assert_can_sleep(self.core.next_alarm(), self.now);
    }

    fn input(&mut self, words: &[&str]) -> Option<Input> {
        Some(match *words {
            ["bind", grant, letters] if !self.grants.contains_key(grant) => {
                self.clients_seen += 1;
                self.clients.insert(self.clients_seen, grant.to_owned());
                self.grants.insert(grant.to_owned(), Vec::new());
                Input::Bind { client: self.clients_seen, consumer: consumer(grant), claims: claims(letters) }
            }
            ["release", grant] => {
                self.grants.remove(grant)?;
                Input::Release { grant: grant.to_owned(), was_granted: true }
            }
            ["write"] => {
                let (claim, patch) = self.writes.pop_first()?;
                Input::Written(claim, Ok(self.apply(patch)))
            }
            ["timeout"] => {
                let (claim, patch) = self.writes.pop_first()?;
                self.strays.push(patch);
                Input::Written(claim, Err(Unmet("timed out".to_owned())))
            }
            ["watch"] => {
                self.unseen.pop_front().map(|object| Input::Seen(object.kind(), Change::Put(object)))?
            }
            _ => {
                self.act_outside(words);
                return None;
            }
        })
    }

    /// The commands of which the core hears nothing at once.
    fn act_outside(&mut self, words: &[&str]) {
        match *words {
            ["stray"] => self.strays.pop().into_iter().for_each(|patch| drop(self.apply(patch))),
            ["touch", claim] => drop(self.store(self.server[&claims(claim)[0]].clone())),
            ["controller"] => {
                for object in Vec::from_iter(self.server.values().cloned()) {
                    let Object::Volume(volume) = object else { continue };
                    let Some(claim) = volume.claim().map(|key| self.claim(&key).clone()) else { continue };
                    if !claim.is_bound() {
                        self.store(volume.promised_to(&claim, VolumePhase::Bound).into());
                        self.store(claim.bound_to(&volume).into());
                    }
                }
            }
            ["sleep", seconds] => self.now = self.now.after(Duration::from_secs(seconds.parse().unwrap())),
            ["bind", ..] => {}
            _ => panic!("there is no command {words:?}"),
        }
    }

    fn apply(&mut self, Patch { object, change, purpose, .. }: Patch) -> Written {
        let current = self.server[&object.key()].clone();
        if current.metadata().resource_version != object.metadata().resource_version {
            self.transcript.note("conflict".to_owned());
            return Written::Overtaken(current);
        }
        assert!(!matches!(&current, Object::Volume(it) if it.claim().is_some()), "a volume is promised once");
        let mut document = json!(current);
        merge(&mut document, change);
        Written::Done(self.store(Object::read(object.kind(), document).unwrap()), purpose)
    }

    fn take(&mut self, effect: Effect) {
        match effect {
            Effect::Patch(claim, patch) => {
                let verb = match (&patch.purpose, patch.object.kind()) {
                    (Purpose::Mark, _) => "mark",
                    (_, Kind::Volume) => "promise",
                    _ => "unmark",
                };
                self.transcript.note(format!("{verb} {}", claim.name));
                assert!(self.writes.insert(claim, *patch).is_none(), "a claim has one write in flight");
            }
            Effect::Bound(client, answer) => {
                let grant = self.clients.remove(&client).expect("a client is answered once");
                self.transcript.note(format!("{grant}: {}", if answer.is_ok() { "ok" } else { "refused" }));
                if let Ok(bound) = answer {
                    self.grants.insert(grant, bound.into_iter().map(|it| it.claim).collect());
                }
            }
            _ => {}
        }
    }
}

/// As a JSON merge patch does.
fn merge(document: &mut Value, change: Value) {
    let Value::Object(fields) = change else { return *document = change };
    for (key, value) in fields {
        merge(&mut document[&key], value);
    }
    document.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
}

#[test]
fn races() {
    const GRANTED: &str = "bind p x, write, write, controller, watch, watch, watch, watch";
    let cases = [
        (
            "a claim is marked before a volume is promised to it",
            GRANTED.to_owned(),
            "mark x, promise x, p: ok",
        ),
        (
            "a write that is overtaken is decided anew",
            "bind p x, touch x, write".to_owned(),
            "mark x, conflict, mark x",
        ),
        (
            "a removal that is still on its way cannot take a later grant's mark",
            format!(
                "{GRANTED}, release p, timeout, sleep 0, bind q x, release q, sleep 1, bind r x, timeout, sleep 2, stray"
            ),
            "mark x, promise x, p: ok, unmark x, q: refused, unmark x, r: refused",
        ),
        (
            "a refusal waits a moment for the watches",
            "bind p xyz, sleep 0, bind q x, sleep 1".to_owned(),
            "mark x, p: refused",
        ),
    ];
    for (name, commands, expected) in cases {
        let mut world = World::new();
        commands.split(", ").for_each(|command| world.play(command));
        assert_eq!(world.transcript.results().join(", "), expected, "{name}");
    }
}

fn random_command() -> String {
    let grant = any_of(&["p", "q", "r"]);
    match fastrand::u32(..20) {
        0..5 => any_of(&["write", "write", "write", "timeout"]).to_owned(),
        5..10 => "watch".to_owned(),
        10..12 => any_of(&["controller", "stray"]).to_owned(),
        12 => format!("touch {}", any_of(&["x", "y"])),
        13..16 => format!("bind {grant} {}", any_of(&["x", "y", "z", "xy"])),
        16..18 => format!("release {grant}"),
        _ => format!("sleep {}", any_of(&[1, 1, 10])),
    }
}

#[test]
fn any_history_keeps_the_invariants_and_leaves_no_mark() {
    histories(&["promise", "unmark", "conflict", ": ok", ": refused"], |steps| {
        let mut world = World::new();
        (0..steps).for_each(|_| world.play(&random_command()));
        let happened = world.transcript.results();

        ["release p", "release q", "release r"].iter().for_each(|command| world.play(command));
        for _ in 0..500 {
            ["stray", "watch", "write", "sleep 10"].iter().for_each(|command| world.play(command));
            if world.clients.is_empty() && !claims("xyz").iter().any(|claim| world.is_marked(claim)) {
                return happened;
            }
        }
        panic!("a client or a mark is left after every release");
    });
}
