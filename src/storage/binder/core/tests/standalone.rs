//! Plays the store, a driver and the clients for the core without a cluster, and checks its invariants.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;

use super::{object, pv, pvc};
use crate::base::testing::{Transcript, any_of, assert_can_sleep, histories};
use crate::base::threads::Backoff;
use crate::base::timestamp::Now;
use crate::kube::Node;
use crate::rpc::Failure;
use crate::rpc::protos::csi;
use crate::storage::binder::core::*;
use crate::storage::binder::{Bound, Change};
use crate::storage::objects::{Actor, Key, Kind, Object, decode};
use crate::storage::volumes::Consumer;

pub const RETRIES: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(8) };

pub fn class(name: &str, provisioner: &str, mode: &str) -> Object {
    object(Kind::Class, name, json!({ "provisioner": provisioner, "volumeBindingMode": mode }), &[])
}

pub fn consumer(grant: &str) -> Consumer {
    Consumer { uid: grant.to_owned(), name: grant.to_owned(), user: 0, is_standing: false, group: None }
}

/// One for each letter.
pub fn claims(letters: &str) -> Vec<Key> {
    letters.chars().map(|letter| Key::new(Kind::Claim, "", &letter.to_string())).collect()
}

struct World {
    core: Core,
    now: Now,
    clients_seen: u64,
    /// Those that have no answer yet, each with its command.
    clients: BTreeMap<u64, String>,
    store: BTreeMap<Key, Object>,
    commit: Option<Vec<Change>>,
    calls: BTreeMap<Key, DriverCall>,
    /// The volumes that the driver has.
    storage: BTreeSet<String>,
    /// By grant, the claims that it has been given.
    grants: BTreeMap<String, Vec<Key>>,
    transcript: Transcript,
}

impl World {
    /// The classes `d` and `now` have a driver. `w` has none. Only `now` binds at once.
    fn new() -> Self {
        let now = Now::read();
        let classes = vec![
            class("w", "kubernetes.io/no-provisioner", "WaitForFirstConsumer"),
            class("d", "driver", "WaitForFirstConsumer"),
            class("now", "driver", "Immediate"),
        ];
        let shared = Shared::new(Node::default(), classes, RETRIES, now);
        let mut world = Self {
            core: Core::Standalone(Standalone::new(shared, Default::default())),
            now,
            clients_seen: 0,
            clients: BTreeMap::new(),
            store: BTreeMap::new(),
            commit: None,
            calls: BTreeMap::new(),
            storage: BTreeSet::new(),
            grants: BTreeMap::new(),
            transcript: Transcript::default(),
        };
        world.play("driver up");
        world
    }

    fn play(&mut self, command: &str) {
        self.transcript.note_command(command);
        let input = self.input(command);
        for effect in self.core.step(input, self.now) {
            self.take(effect);
        }
        assert_can_sleep(self.core.next_alarm(), self.now);
    }

    fn input(&mut self, command: &str) -> Option<Input> {
        let words = Vec::from_iter(command.split(' '));
        let actor = Actor::new(0);
        Some(match words[..] {
            ["pvc", name, class] => {
                let fields = [&*format!("storageClassName: {class}"), "accessModes: [ReadWriteOncePod]"];
                self.apply(command, &pvc(name, "1Gi", &fields))
            }
            ["pv", name] => self.apply(command, &pv(name, "1Gi", &["accessModes: [ReadWriteOncePod]"])),
            ["delete", name] => Input::Delete {
                client: self.client(command),
                actor,
                key: claims(name).remove(0),
                force: false,
            },
            ["bind", grant, letters] => {
                // A grant asks for the same claims each time.
                let is_known = |asked: &String| asked.starts_with(&format!("bind {grant}"));
                if self.grants.contains_key(grant) || self.clients.values().any(is_known) {
                    return None;
                }
                self.grants.insert(grant.to_owned(), Vec::new());
                Input::Bind {
                    client: self.client(command),
                    consumer: consumer(grant),
                    claims: claims(letters),
                }
            }
            ["release", grant] => {
                self.grants.remove(grant)?;
                Input::Release { grant: grant.to_owned(), was_granted: true }
            }
            ["commit"] => {
                for (key, object) in self.commit.take()? {
                    self.store.remove(&key);
                    self.store.extend(object.map(|object| (key, object)));
                }
                self.check_store();
                Input::Committed(Ok(()))
            }
            ["crash"] => {
                self.commit.take().map(|_| Input::Committed(Err(anyhow::anyhow!("the disk is full"))))?
            }
            ["answer", ending] => {
                let (key, call) = self.calls.pop_first()?;
                Input::Answered(key, self.answer_call(call, ending))
            }
            ["driver", state] => Input::Driver("driver".to_owned(), (state == "up").then(Default::default)),
            ["sleep", seconds] => {
                self.now = self.now.after(Duration::from_secs(seconds.parse().unwrap()));
                return None;
            }
            _ => panic!("there is no command {command}"),
        })
    }

    fn apply(&mut self, command: &str, object: &Object) -> Input {
        let mut document = json!(object);
        document["metadata"] = json!({ "name": object.key().name });
        document.as_object_mut().unwrap().remove("status");
        let manifest = decode("test", &document.to_string()).unwrap();
        let terms =
            crate::storage::binder::Terms { actor: Actor::new(0), storage_limit: None, is_dry_run: false };
        Input::Apply { client: self.client(command), terms, files: vec![Ok(vec![manifest])] }
    }

    /// With `lost`, the driver does the work, and its answer does not arrive.
    fn answer_call(&mut self, call: DriverCall, ending: &str) -> Answer {
        let on_failure = call.on_failure();
        if ending == "no" {
            return on_failure(Failure::lasting("no"));
        }
        let answer = match call {
            DriverCall::Create { claim, order, volume } => {
                self.storage.insert(order.name.clone());
                let created =
                    csi::Volume { volume_id: order.name, capacity_bytes: order.bytes, ..Default::default() };
                Answer::Created(claim, Ok(provision::complete(*volume, created).into()))
            }
            DriverCall::Delete(volume) => {
                self.storage.remove(volume.name());
                Answer::Deleted(volume)
            }
            _ => panic!("nothing has asked to grow, or for a snapshot"),
        };
        if ending == "lost" { on_failure(Failure::unknown("lost")) } else { answer }
    }

    fn check_store(&self) {
        let mut bound = BTreeSet::new();
        for object in self.store.values() {
            let Object::Claim(claim) = object else { continue };
            let Some(name) = claim.volume_name().filter(|_| claim.is_bound()) else { continue };
            assert!(bound.insert(name), "a volume has one claim");
            let volume = self.store.get(&Key::new(Kind::Volume, "", name));
            assert!(
                matches!(volume, Some(Object::Volume(it)) if it.is_promised_to(claim) && !it.is_being_deleted())
            );
        }
        assert!(
            self.grants.values().flatten().all(|claim| self.store.contains_key(claim)),
            "a held claim stays"
        );
    }

    fn take(&mut self, effect: Effect) {
        match effect {
            Effect::Commit(changes) => {
                assert!(self.commit.replace(changes).is_none(), "commits do not overlap")
            }
            Effect::Call(key, _, call) => {
                let (verb, has_intent) = match (&*call, self.store.get(&key)) {
                    (DriverCall::Create { .. }, Some(Object::Claim(claim))) => {
                        ("create", claim.is_provisioning())
                    }
                    (DriverCall::Delete(_), Some(Object::Volume(volume))) => {
                        ("destroy", volume.is_being_deleted())
                    }
                    _ => ("call", false),
                };
                assert!(has_intent, "the store knows of a call before it is made");
                assert!(self.calls.insert(key, *call).is_none(), "an object has one call in flight");
                self.transcript.note(verb.to_owned());
            }
            Effect::Applied(client, answer) => drop(self.answer(client, answer.is_ok())),
            Effect::Deleted(client, answer) => drop(self.answer(client, answer.is_ok())),
            Effect::Bound(client, answer) => {
                let command = self.answer(client, answer.is_ok());
                let words = Vec::from_iter(command.split(' '));
                if let Ok(bound) = answer {
                    self.give(words[1], claims(words[2]), &bound);
                }
            }
            _ => {}
        }
    }

    fn give(&mut self, grant: &str, wanted: Vec<Key>, bound: &[Bound]) {
        assert!(bound.iter().map(|it| &it.claim).eq(&wanted), "a grant gets all of its claims");
        // It may have been released while the answer waited for the commit.
        if !self.grants.contains_key(grant) {
            return;
        }
        for key in &wanted {
            assert!(
                matches!(self.store.get(key), Some(Object::Claim(it)) if it.is_bound()),
                "the binding is durable"
            );
            assert!(
                !self.grants.values().flatten().any(|held| held == key),
                "ReadWriteOncePod has one holder"
            );
        }
        self.grants.insert(grant.to_owned(), wanted);
    }

    fn client(&mut self, command: &str) -> u64 {
        self.clients_seen += 1;
        self.clients.insert(self.clients_seen, command.to_owned());
        self.clients_seen
    }

    /// Returns the client's command.
    fn answer(&mut self, client: u64, is_ok: bool) -> String {
        let command = self.clients.remove(&client).expect("a client is answered once");
        self.transcript.note(format!("{command}: {}", if is_ok { "ok" } else { "refused" }));
        command
    }
}

#[test]
fn races() {
    let cases = [
        ("nobody hears of a change that is not stored", "pvc x now, crash", "pvc x now: refused"),
        (
            "a volume is bound to the first of two grants",
            "pv a, pvc x w, pvc y w, commit, commit, bind p x, bind q y, commit",
            "pv a: ok, pvc x w: ok, pvc y w: ok, bind p x: ok, bind q y: refused",
        ),
        (
            "a call is repeated after its rest",
            "pvc x now, commit, answer lost, sleep 0, sleep 1",
            "pvc x now: ok, create, create",
        ),
        (
            "a claim that is deleted during its call takes its volume along",
            "pvc x now, commit, delete x, commit, answer yes, commit",
            "pvc x now: ok, create, delete x: ok, destroy",
        ),
        (
            "only a grant retries a claim that waits for one",
            "pvc x d, commit, bind p x, commit, answer no, commit, sleep 60",
            "pvc x d: ok, create, bind p x: refused",
        ),
        (
            "a deletion is answered when its storage has gone",
            "pvc x now, commit, answer yes, commit, delete x, commit, pv a, commit, answer yes, commit",
            "pvc x now: ok, create, destroy, pv a: ok, delete x: ok",
        ),
    ];
    for (name, commands, expected) in cases {
        let mut world = World::new();
        commands.split(", ").for_each(|command| world.play(command));
        assert_eq!(world.transcript.results().join(", "), expected, "{name}");
    }
}

fn random_command() -> String {
    let (claim, class) = any_of(&[("x", "w"), ("y", "d"), ("z", "now"), ("u", "w")]);
    let grant = any_of(&["p", "q", "r"]);
    match fastrand::u32(..20) {
        0..6 => any_of(&["commit", "commit", "commit", "commit", "commit", "crash"]).to_owned(),
        6..9 => format!("answer {}", any_of(&["yes", "yes", "yes", "no", "lost"])),
        9..11 => format!("pvc {claim} {class}"),
        11 => format!("pv {}", any_of(&["a", "b", "c", "d"])),
        12 => format!("delete {claim}"),
        13..16 => format!("bind {grant} {}", any_of(&["x", "y", "z", "u", "xy", "ux", "yz"])),
        16..18 => format!("release {grant}"),
        18 => format!("sleep {}", any_of(&[1, 20])),
        _ => any_of(&["driver up", "driver up", "driver down"]).to_owned(),
    }
}

#[test]
fn any_history_keeps_the_invariants_and_leaks_no_storage() {
    histories(&["create", "destroy", "xy: ok", "ux: ok", "delete y: ok", "delete x: refused"], |steps| {
        let mut world = World::new();
        (0..steps).for_each(|_| world.play(&random_command()));
        let happened = world.transcript.results();

        for _ in 0..20 {
            let commands = "driver up, release p, release q, release r, delete y, commit, delete z, commit, \
                            answer yes, commit, answer yes, commit, sleep 20, commit, commit";
            commands.split(", ").for_each(|command| world.play(command));
            if world.clients.is_empty() && world.storage.is_empty() {
                return happened;
            }
        }
        panic!("a client or a driver's volume is left after every claim is deleted");
    });
}
