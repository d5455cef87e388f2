//! The binder's owner thread in a cluster. The cluster's controller and provisioners do the binding: this only
//! says which volume or node a claim is to have, and marks the claims that are in use here.
//!
//! Invariants: a claim has one write in flight at most, and each is guarded by the version that it was decided on.
//! No grant gets a claim before this node's mark on it has been written anew.

mod growth;
mod waiters;
mod writes;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, at, never, select, unbounded};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Secret};
use k8s_openapi::api::storage::v1::{CSIDriver, StorageClass};

use super::bindings::BindingCache;
use super::catalog::Catalog;
use super::holds::Holds;
use super::owner::{Chore, Message};
use super::{Summary, Surroundings, secret_values};
use crate::base::threads::{Fault, Pool, tell};
use crate::kube::{ApiPath, Change, Cluster, Membership, is_older, text};
use crate::rpc::{Code, Status};
use crate::storage::objects::{Key, Kind, Object};
use crate::storage::volumes::Secrets;
use waiters::Waiter;
use writes::Written;

const FOLLOWED: [Kind; 4] = [Kind::Class, Kind::Driver, Kind::Volume, Kind::Claim];
const MAX_WRITERS: u32 = 16;

enum News {
    Membership(Membership),
    Seen(Kind, Change<Object>),
    Written(Key, Result<Written, String>),
}

pub struct Owner {
    catalog: Catalog,
    cache: BindingCache,
    holds: Holds,
    /// In order of arrival.
    waiters: Vec<Waiter>,
    /// The sets of claims that were refused, for as long as they still would be.
    refused: HashSet<Vec<Key>>,
    /// The claims whose marks or sizes may need a write.
    dirty: HashSet<Key>,
    /// The claims whose mark has been written since they were last free.
    marked: HashSet<Key>,
    busy: HashSet<Key>,
    faults: HashMap<Key, Fault>,
    /// The kinds that have not been listed yet, and why.
    unlisted: BTreeMap<Kind, Option<String>>,
    membership: Membership,
    cluster: Cluster,
    pool: Pool,
    around: Surroundings,
    news: (Sender<News>, Receiver<News>),
}

impl Owner {
    pub fn new(cluster: Cluster, around: Surroundings) -> io::Result<Self> {
        let news = unbounded();
        for kind in FOLLOWED {
            let inbox = news.0.clone();
            cluster.watch(
                collection(kind),
                move |json| read(kind, json),
                move |it| tell(&inbox, News::Seen(kind, it)),
            )?;
        }
        let inbox = news.0.clone();
        cluster.follow_membership(move |membership| tell(&inbox, News::Membership(membership)));
        let (cache, holds, waiters, refused, dirty, marked, busy, faults, membership) = Default::default();
        Ok(Self {
            catalog: Catalog::new(around.node.clone(), Vec::new()),
            unlisted: FOLLOWED.map(|kind| (kind, None)).into(),
            pool: Pool::new("binder-pool", MAX_WRITERS),
            cache,
            holds,
            waiters,
            refused,
            dirty,
            marked,
            busy,
            faults,
            membership,
            cluster,
            around,
            news,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        let (news, mut looked_at) = (self.news.1.clone(), Instant::now());
        loop {
            let retries = self.faults.values().map(|fault| fault.retry_at).filter(|at| looked_at < *at);
            let alarm = retries.chain(self.waiters.iter().map(Waiter::deadline)).min();
            let (mut message, mut first) = (None, None);
            select! {
                recv(messages) -> it => message = it.ok(),
                recv(news) -> it => first = it.ok(),
                recv(alarm.map_or_else(never, at)) -> _ => {}
            }
            // Counted first, so that the holds of stored grants come before the news of having joined.
            let count = news.len();
            for message in message.into_iter().chain(messages.try_iter().take(messages.len())) {
                match message {
                    Message::Close(closed) => return tell(&closed, ()),
                    message => self.handle(message),
                }
            }
            first.into_iter().chain(news.try_iter().take(count)).for_each(|news| self.note(news));
            looked_at = Instant::now();
            self.serve_waiters();
            if self.check_ready().is_ok() {
                self.keep_up();
                self.review_refusals();
            }
        }
    }

    fn handle(&mut self, message: Message) {
        let use_kubectl = || {
            let error = "with --kubeconfig the storage objects are the cluster's; use kubectl for this";
            Status::new(Code::FAILED_PRECONDITION, error)
        };
        match message {
            Message::Chore(Chore::Apply(_, _, reply)) => tell(&reply, Err(use_kubectl())),
            Message::Chore(Chore::Delete { reply, .. }) => tell(&reply, Err(use_kubectl())),
            Message::List(Kind::Secret, _, reply) => tell(&reply, Err(use_kubectl())),
            Message::Chore(Chore::Bind(consumer, claims, reply)) => {
                self.waiters.retain(|waiter| waiter.consumer.uid != consumer.uid);
                self.waiters.push(Waiter::new(consumer, claims, reply, self.cluster.config.bind_timeout));
            }
            Message::Chore(Chore::Hold(consumer, claims)) => {
                self.holds.add(&consumer, &claims);
                self.dirty.extend(claims);
            }
            Message::Chore(Chore::Mounted(claim, _)) => drop(self.dirty.insert(claim)),
            Message::Chore(Chore::Release { grant, was_granted }) => self.release(&grant, was_granted),
            Message::Chore(Chore::Driver(name, topology)) => {
                self.catalog.set_driver(name, topology);
                self.announce_opening();
            }
            Message::List(kind, only, reply) => tell(&reply, self.list(kind, only.as_ref())),
            Message::Summary(reply) => {
                let problems = self.faults.iter().map(|(key, fault)| (key.clone(), fault.error.clone()));
                tell(&reply, Summary::new(&self.catalog, problems.collect()));
            }
            Message::Ping(reply) => tell(&reply, ()),
            // Only the standalone owner's own work sends these.
            Message::Chore(Chore::Answered(..))
            | Message::Written(_)
            | Message::Secret(..)
            | Message::Close(_) => {}
        }
    }

    fn note(&mut self, news: News) {
        match news {
            News::Membership(membership) => {
                let own = self.around.node.labels.clone();
                self.catalog.set_labels(membership.labels().into_iter().flatten().chain(&own));
                self.membership = membership;
            }
            News::Seen(kind, Change::Listed(objects)) => {
                let stale: Vec<_> = self.catalog.all(kind).map(|(key, _)| key.clone()).collect();
                stale.into_iter().for_each(|key| drop(self.catalog.set(key, None)));
                objects.into_iter().for_each(|object| self.observe(object));
                self.unlisted.remove(&kind);
            }
            News::Seen(_, Change::Put(object)) => self.observe(object),
            News::Seen(_, Change::Deleted(object)) => self.forget(&object),
            News::Seen(kind, Change::Interrupted(error)) => {
                self.unlisted.entry(kind).and_modify(|cause| *cause = Some(error.to_string()));
            }
            News::Seen(_, Change::Resumed) => {}
            News::Written(claim, written) => self.note_written(claim, written),
        }
    }

    /// The answer to a write may be ahead of the watch, or behind it.
    fn observe(&mut self, object: Object) {
        let key = object.key();
        let [new, old] = [Some(&object), self.catalog.get(&key)]
            .map(|it| it.map_or("", |it| text(&it.metadata().resource_version)));
        if !is_older(new, old) {
            match &object {
                Object::Claim(_) => drop(self.dirty.insert(key.clone())),
                // The watch on volumes may be behind the one that showed the claim's growth.
                Object::Volume(volume) => {
                    self.dirty.extend(volume.claim().filter(|it| self.holds.of(it).next().is_some()))
                }
                _ => {}
            }
            self.catalog.set(key, Some(object));
        }
    }

    fn forget(&mut self, object: &Object) {
        let key = object.key();
        if self.catalog.get(&key).is_some_and(|known| known.metadata().uid == object.metadata().uid) {
            self.marked.remove(&key);
            self.catalog.set(key, None);
        }
    }

    fn check_listed(&self, kind: Kind) -> Result<(), String> {
        let Some(cause) = self.unlisted.get(&kind) else { return Ok(()) };
        let cause = cause.as_deref().unwrap_or("the API server has not answered yet; try again in a moment");
        Err(format!("the cluster's {} are not known: {cause}", collection(kind)))
    }

    fn check_ready(&self) -> Result<(), String> {
        self.membership.labels()?;
        FOLLOWED.into_iter().try_for_each(|kind| self.check_listed(kind))
    }

    fn list(&self, kind: Kind, only: Option<&Key>) -> Result<Vec<Object>, Status> {
        self.check_listed(kind).map_err(|error| Status::new(Code::FAILED_PRECONDITION, error))?;
        let mut objects = self.catalog.chosen(kind, only);
        for object in &mut objects {
            if let Object::Claim(claim) = object {
                self.holds.annotate(claim);
            }
        }
        Ok(objects)
    }

    fn announce_opening(&self) {
        let _ = self.around.openings.try_send(());
    }
}

fn collection(kind: Kind) -> ApiPath {
    match kind {
        Kind::Class => ApiPath::of::<StorageClass>(),
        Kind::Driver => ApiPath::of::<CSIDriver>(),
        Kind::Secret => ApiPath::of::<Secret>(),
        Kind::Volume => ApiPath::of::<PersistentVolume>(),
        Kind::Claim => ApiPath::of::<PersistentVolumeClaim>(),
    }
}

fn place(key: &Key) -> ApiPath {
    collection(key.kind).within(&key.namespace).named(&key.name)
}

/// Without the two fields that take most of an object's memory.
fn read(kind: Kind, json: &str) -> serde_json::Result<Object> {
    let mut object = Object::read(kind, &mut serde_json::Deserializer::from_str(json))?;
    let metadata = object.metadata_mut();
    metadata.managed_fields = None;
    metadata.annotations.as_mut().map(|all| all.remove("kubectl.kubernetes.io/last-applied-configuration"));
    Ok(object)
}

/// Each is fetched when it is needed, so the daemon needs no right to list them.
pub fn secrets(cluster: Cluster) -> Secrets {
    Arc::new(move |key| {
        let secret = cluster.api.get::<Secret>(&place(key)).map_err(|error| error.to_string())?;
        secret_values(key, &secret.ok_or_else(|| format!("there is no {key} in the cluster; create it"))?)
    })
}
