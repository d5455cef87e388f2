//! The thread around the binder's core. It turns messages into inputs, and carries the effects out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;

use crossbeam_channel::{Receiver, Sender, select};

use super::commits::BindQueue;
use super::core::{Core, Effect, FOLLOWED, InCluster, Input, Patch, Shared, Standalone, Written};
use super::error::{Files, Refusal, Unmet};
use super::{Applied, Backing, Binder, Bound, Change, Follower, Peers, Summary, Terms, tasks};
use crate::base::linux::mount_table::MountTable;
use crate::base::threads::{Pool, alarm, tell};
use crate::base::timestamp::Now;
use crate::kube::Cluster;
use crate::rpc::Failure;
use crate::storage::objects::{Actor, Key, Kind, Manifest, Object};
use crate::storage::volumes::{Consumer, CsiSource, Session};

const MAX_WRITERS: u32 = 16;

pub type Reply<T> = Sender<Result<T, Refusal>>;

pub enum Message {
    /// An input that needs nothing of the owner.
    Input(Input),
    Apply(Terms, Files<Vec<Manifest>>, Reply<Files<Applied>>),
    Delete {
        actor: Actor,
        key: Key,
        force: bool,
        reply: Reply<Option<String>>,
    },
    Bind(Consumer, Vec<Key>, Sender<Result<Vec<Bound>, Failure>>),
    List(Kind, Option<Key>, Reply<Vec<Object>>),
    Stored(Key, Sender<Option<Object>>),
    Follow(Kind, Follower, Sender<()>),
    Summary(Sender<Summary>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

/// The clients that wait for an answer, by the numbers under which the core knows them.
#[derive(Default)]
struct Clients {
    count: u64,
    applying: HashMap<u64, Reply<Files<Applied>>>,
    deleting: HashMap<u64, Reply<Option<String>>>,
    binding: HashMap<u64, Sender<Result<Vec<Bound>, Failure>>>,
}

pub struct Owner {
    core: Core,
    /// The inputs that wait for the core's next step.
    inputs: Vec<Input>,
    clients: Clients,
    /// It is unset in a cluster.
    commits: Option<BindQueue>,
    /// The changes of the commit that is in flight.
    committing: Vec<Change>,
    followers: HashMap<Kind, Follower>,
    writers: Pool,
    peers: Peers,
    binder: Binder,
}

impl Owner {
    pub fn standalone(
        backing: impl Backing,
        objects: Vec<Object>,
        peers: Peers,
        binder: Binder,
    ) -> io::Result<Self> {
        let for_commits = binder.clone();
        let commits = BindQueue::start(backing, move |result| for_commits.send(Input::Committed(result)))?;
        let shared = Shared::new(peers.node.clone(), objects, peers.retries, Now::read());
        let core = Core::Standalone(Standalone::new(shared, peers.default_fs_types.clone()));
        Ok(Self::new(core, Some(commits), peers, binder))
    }

    pub fn in_cluster(cluster: &Cluster, peers: Peers, binder: Binder) -> io::Result<Self> {
        for kind in FOLLOWED {
            let binder = binder.clone();
            let read = move |json: &str| tasks::read(kind, json);
            cluster.watch(kind.api_path(), read, move |change| binder.send(Input::Seen(kind, change)))?;
        }
        let for_membership = binder.clone();
        cluster.follow_membership(move |membership| for_membership.send(Input::Membership(membership)));
        let shared = Shared::new(peers.node.clone(), Vec::new(), cluster.config.retries, Now::read());
        let mode = InCluster::new(shared, cluster.node_name.to_string(), cluster.config.bind_timeout);
        Ok(Self::new(Core::InCluster(mode), None, peers, binder))
    }

    fn new(core: Core, commits: Option<BindQueue>, peers: Peers, binder: Binder) -> Self {
        let writers = Pool::new("binder-pool", MAX_WRITERS);
        Self {
            core,
            inputs: Vec::new(),
            clients: Clients::default(),
            commits,
            committing: Vec::new(),
            followers: HashMap::new(),
            writers,
            peers,
            binder,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            self.step();
            let first = select! {
                recv(messages) -> message => message.ok(),
                recv(alarm(self.core.next_alarm())) -> _ => None,
            };
            for message in first.into_iter().chain(messages.try_iter().take(messages.len())) {
                if let Some(closed) = self.handle(message) {
                    // The messages before this one still count.
                    self.step();
                    if let Some(commits) = self.commits {
                        commits.shut_down();
                    }
                    return tell(&closed, ());
                }
            }
        }
    }

    fn step(&mut self) {
        for effect in self.core.step(self.inputs.drain(..), Now::read()) {
            self.carry_out(effect);
        }
    }

    /// Handles one message. If the message asks the owner to stop, this returns the sender to answer once it has
    /// stopped.
    fn handle(&mut self, message: Message) -> Option<Sender<()>> {
        self.clients.count += 1;
        let client = self.clients.count;
        match message {
            Message::Input(input) => {
                if let Input::Committed(result) = &input {
                    self.tell_followers(result.is_ok());
                }
                self.inputs.push(input);
            }
            Message::Follow(kind, follower, done) => {
                self.step();
                if let Entry::Vacant(place) = self.followers.entry(kind) {
                    let objects = self.core.all_stored(kind).into_iter();
                    follower(objects.map(|object| (object.key(), Some(object))).collect());
                    place.insert(follower);
                }
                tell(&done, ());
            }
            Message::Apply(terms, files, reply) => {
                self.clients.applying.insert(client, reply);
                self.inputs.push(Input::Apply { client, terms, files });
            }
            Message::Delete { actor, key, force, reply } => {
                self.clients.deleting.insert(client, reply);
                self.inputs.push(Input::Delete { client, actor, key, force });
            }
            Message::Bind(consumer, claims, reply) => {
                self.clients.binding.insert(client, reply);
                self.inputs.push(Input::Bind { client, consumer, claims });
            }
            Message::List(kind, only, reply) => self.answer(&reply, |core| core.list(kind, only.as_ref())),
            Message::Stored(key, reply) => self.answer(&reply, |core| core.stored(&key).cloned()),
            Message::Summary(reply) => self.answer(&reply, |core| {
                let mounts = if core.has_local_disks() { MountTable::read().ok() } else { None };
                core.summary(mounts.as_ref())
            }),
            Message::Ping(reply) => tell(&reply, ()),
            Message::Close(closed) => return Some(closed),
        }
        None
    }

    /// The followers hear of a commit before its clients do, so that a client finds its change wherever it looks.
    fn tell_followers(&mut self, is_durable: bool) {
        let changes = std::mem::take(&mut self.committing);
        for (kind, follower) in self.followers.iter().filter(|_| is_durable) {
            let own: Vec<_> = changes.iter().filter(|(key, _)| key.kind == *kind).cloned().collect();
            if !own.is_empty() {
                follower(own);
            }
        }
    }

    /// Answers a question after a step of the core, so that the answer reflects every message that came before it.
    fn answer<T>(&mut self, reply: &Sender<T>, question: impl FnOnce(&mut Core) -> T) {
        self.step();
        tell(reply, question(&mut self.core));
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Applied(client, answer) => answer_once(&mut self.clients.applying, client, answer),
            Effect::Deleted(client, answer) => answer_once(&mut self.clients.deleting, client, answer),
            Effect::Bound(client, answer) => answer_once(&mut self.clients.binding, client, answer),
            Effect::Emit(event) => self.peers.events.emit(event),
            // If the channel is full, a hint is on its way already.
            Effect::RetryHint => {
                let _ = self.peers.retry_hints.try_send(());
            }
            Effect::Commit(changes) => {
                if let Some(commits) = &self.commits {
                    self.committing.clone_from(&changes);
                    commits.push(changes);
                }
            }
            Effect::Call(key, volume, call) => {
                let secrets = self.binder.secrets();
                let binder = self.binder.clone();
                let on_failure = call.on_failure();
                self.peers.volumes.run(
                    volume,
                    move |session| tasks::call_driver(*call, session, &secrets),
                    move |answer| binder.send(Input::Answered(key, answer.unwrap_or_else(on_failure))),
                );
            }
            Effect::Patch(claim, patch) => self.write(claim, *patch),
            Effect::GrowOnNode { claim, source, bytes, then } => {
                self.grow_on_node(claim, *source, bytes, then)
            }
        }
    }

    fn write(&self, claim: Key, patch: Patch) {
        let Some(cluster) = self.binder.cluster.clone() else { return };
        let binder = self.binder.clone();
        self.writers.run(
            move || tasks::write(&cluster, patch),
            move |written| {
                binder.send(Input::Written(
                    claim,
                    written.unwrap_or_else(|cause| Err(Unmet(cause.to_string()))),
                ))
            },
        );
    }

    fn grow_on_node(&self, claim: Key, source: CsiSource, bytes: i64, then: Option<Box<Patch>>) {
        let Some(cluster) = self.binder.cluster.clone() else { return };
        let volume = source.id();
        let secrets = self.binder.secrets();
        let grow = move |session: &mut Session| {
            let is_grown = session.is_mounted() && session.expand_on_node(&source, bytes, &secrets)?;
            Ok(match then {
                Some(patch) if is_grown => tasks::write(&cluster, *patch),
                _ => Ok(Written::Nothing),
            })
        };
        let binder = self.binder.clone();
        self.peers.volumes.run(volume, grow, move |result| {
            let written =
                result.unwrap_or_else(|failure| Err(Unmet(format!("cannot grow it yet: {failure}"))));
            binder.send(Input::Written(claim, written));
        });
    }
}

fn answer_once<T>(clients: &mut HashMap<u64, Sender<T>>, client: u64, answer: T) {
    if let Some(reply) = clients.remove(&client) {
        tell(&reply, answer);
    }
}
