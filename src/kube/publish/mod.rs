//! The thread that keeps this machine's Lease, Node and CSINode current, and knows how the cluster stands.
//!
//! Invariants: each object has one chore in flight at most, and whatever changes meanwhile makes it due again.
//! Only the holder of the Lease writes the other two, and nothing is written for a kubelet's Node.

mod chores;
mod events;
mod node;
mod standing;

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, at, never, select};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use serde_json::Value;

use super::{ApiError, ApiPath, Change, Cluster, Labels, Membership};
use crate::base::threads::{Pool, tell};
use crate::telemetry::events::Events;
use crate::views::ClusterView;
use chores::Tenure;
use node::{NO_PODS, Offer, kubelet_version};
use standing::Trouble;

pub use events::start_events;
pub use node::{CsiEntry, Supply};

/// Plugins take up to this long to notice a restarted daemon.
const RETURN_OF_PLUGINS: Duration = Duration::from_secs(5);
/// Nothing announces that the servers have been upgraded, and the Node carries their version.
const VERSION_PERIOD: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
pub enum Chore {
    Lease,
    Node,
    CsiNode,
}

const CHORES: [Chore; 3] = [Chore::Lease, Chore::Node, Chore::CsiNode];

impl Chore {
    fn topic(self) -> String {
        format!("cannot publish the {}", ["Lease", "Node", "CSINode"][self as usize])
    }
}

pub enum Outcome {
    Tenure(Tenure),
    Object(Option<Value>),
}

pub enum Message {
    Join,
    Resource(String, Option<Supply>),
    Driver(String, Option<CsiEntry>),
    Listen(Box<dyn Fn(Membership) + Send>),
    Trouble(String, Option<ApiError>),
    Seen(Chore, Change<Value>),
    Done(Chore, Result<Outcome, ApiError>),
    Report(Sender<ClusterView>),
}

#[derive(Default)]
struct Slot {
    /// Unset until it has been listed.
    object: Option<Option<Value>>,
    due: Option<Instant>,
    is_busy: bool,
    /// The watch has had news since the chore began, which may be newer than the chore's result.
    is_overtaken: bool,
    failures: u32,
}

pub struct Publisher {
    cluster: Cluster,
    holder: String,
    offer: Offer,
    /// Unset before the daemon is ready to join.
    completes_at: Option<Instant>,
    slots: [Slot; 3],
    tenure: Option<Tenure>,
    membership: Membership,
    listeners: Vec<Box<dyn Fn(Membership) + Send>>,
    /// By what could not be done.
    troubles: BTreeMap<String, Trouble>,
    outage: Option<String>,
    pool: Pool,
    events: Events,
}

impl Publisher {
    pub fn new(cluster: Cluster, mut labels: Labels, holder: String, events: Events) -> io::Result<Self> {
        for (chore, place) in
            [(Chore::Node, ApiPath::of::<Node>()), (Chore::CsiNode, ApiPath::of::<CSINode>())]
        {
            let (inbox, place) =
                (cluster.publisher.clone(), place.with_field("metadata.name", &cluster.node_name));
            cluster.watch(
                place,
                |it| serde_json::from_str(it),
                move |it| tell(&inbox, Message::Seen(chore, it)),
            )?;
        }
        labels.insert(NO_PODS.to_owned(), "true".to_owned());
        let (offer, pool) =
            (Offer { labels, ..Offer::default() }, Pool::new("cluster-pool", CHORES.len() as u32));
        let (completes_at, slots, tenure, membership, listeners, troubles, outage) = Default::default();
        Ok(Self {
            cluster,
            holder,
            offer,
            completes_at,
            slots,
            tenure,
            membership,
            listeners,
            troubles,
            outage,
            pool,
            events,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let completion = self.completes_at.filter(|_| !self.offer.is_complete);
            let due = CHORES.iter().filter_map(|chore| self.due(*chore)).chain(completion).min();
            select! {
                recv(messages) -> message => message.into_iter().for_each(|message| self.handle(message)),
                recv(due.map_or_else(never, at)) -> _ => {}
            }
            let now = Instant::now();
            if completion.is_some_and(|completion| completion <= now) {
                self.offer.is_complete = true;
                self.touch(&[Chore::Node, Chore::CsiNode]);
            }
            for chore in CHORES {
                if self.due(chore).is_some_and(|due| due <= now) {
                    self.start(chore);
                }
            }
            if self.completes_at.is_some() {
                self.announce();
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Join => {
                self.completes_at = Some(Instant::now() + RETURN_OF_PLUGINS);
                self.touch(&[Chore::Lease]);
            }
            Message::Resource(name, supply) => {
                if replace(&mut self.offer.resources, name, supply) {
                    self.touch(&[Chore::Node]);
                }
            }
            Message::Driver(name, entry) => {
                if replace(&mut self.offer.drivers, name, entry) {
                    self.touch(&[Chore::Node, Chore::CsiNode]);
                }
            }
            Message::Listen(listener) => {
                listener(self.membership.clone());
                self.listeners.push(listener);
            }
            Message::Trouble(topic, error) => self.note_trouble(topic, error),
            Message::Seen(chore, change) => {
                let object = match change {
                    Change::Listed(mut all) => all.pop(),
                    Change::Put(object) => Some(object),
                    Change::Deleted(_) => None,
                    // Only the heartbeat says whether the server is away, so it goes at once.
                    Change::Interrupted(_) | Change::Resumed => {
                        if matches!(change, Change::Resumed) == self.outage.is_some() {
                            self.hasten(Chore::Lease);
                        }
                        return;
                    }
                };
                self.slots[chore as usize].is_overtaken = true;
                self.note_object(chore, object);
            }
            Message::Done(chore, outcome) => self.finish(chore, outcome),
            Message::Report(reply) => tell(&reply, self.view()),
        }
    }

    fn node(&self) -> Option<&Value> {
        self.slots[Chore::Node as usize].object.as_ref()?.as_ref()
    }

    fn note_object(&mut self, chore: Chore, object: Option<Value>) {
        let uid = |object: Option<&Value>| object.map(|object| object["metadata"]["uid"].clone());
        let before = uid(self.node());
        let has_changed = self.slots[chore as usize].object.replace(object.clone()) != Some(object);
        if has_changed {
            self.touch(&[chore]);
        }
        // They name the Node as their owner.
        if before != uid(self.node()) {
            self.touch(&[Chore::Lease, Chore::CsiNode]);
        }
    }

    /// One that has failed keeps to its back-off.
    fn touch(&mut self, chores: &[Chore]) {
        for chore in chores {
            if self.slots[*chore as usize].failures == 0 {
                self.hasten(*chore);
            }
        }
    }

    fn hasten(&mut self, chore: Chore) {
        self.slots[chore as usize].due = Some(Instant::now());
    }

    fn due(&self, chore: Chore) -> Option<Instant> {
        let (slot, holds_lease) = (&self.slots[chore as usize], matches!(self.tenure, Some(Tenure::Ours(_))));
        let is_possible = match chore {
            Chore::Lease => self.slots[Chore::Node as usize].object.is_some(),
            Chore::Node => holds_lease,
            Chore::CsiNode => holds_lease && self.node().is_some(),
        };
        let may_write = self.completes_at.is_some() && self.node().and_then(kubelet_version).is_none();
        slot.due.filter(|_| may_write && is_possible && !slot.is_busy)
    }

    fn start(&mut self, chore: Chore) {
        let (cluster, offer, node) = (self.cluster.clone(), self.offer.clone(), self.node().cloned());
        let (inbox, holder, tenure) = (cluster.publisher.clone(), self.holder.clone(), self.tenure.clone());
        let slot = &mut self.slots[chore as usize];
        (slot.due, slot.is_busy, slot.is_overtaken) = (None, true, false);
        let known = slot.object.clone().flatten();
        let work = move || match chore {
            Chore::Lease => chores::beat(&cluster, &holder, node.as_ref(), tenure).map(Outcome::Tenure),
            Chore::Node => chores::publish_node(&cluster, &offer, known).map(Outcome::Object),
            Chore::CsiNode => chores::publish_csi_node(&cluster, &offer, &node.unwrap_or_default(), known)
                .map(Outcome::Object),
        };
        self.pool.run(work, move |result| tell(&inbox, Message::Done(chore, ApiError::flatten(result))));
    }

    fn finish(&mut self, chore: Chore, outcome: Result<Outcome, ApiError>) {
        let (slot, now) = (&mut self.slots[chore as usize], Instant::now());
        (slot.is_busy, slot.failures) =
            (false, if outcome.is_ok() { 0 } else { slot.failures.saturating_add(1) });
        if chore == Chore::Node {
            slot.due.get_or_insert(now + VERSION_PERIOD);
        }
        let error = outcome.as_ref().err().cloned();
        match outcome {
            Ok(Outcome::Tenure(tenure)) => {
                slot.due.get_or_insert(now + self.cluster.config.heartbeat_period);
                self.tenure = Some(tenure);
            }
            Ok(Outcome::Object(_)) if slot.is_overtaken => {}
            Ok(Outcome::Object(object)) => self.note_object(chore, object),
            Err(_) => slot.due = Some(now + self.cluster.config.retries.after(slot.failures)),
        }
        self.note_trouble(chore.topic(), error);
    }
}

/// Returns whether that is a change.
fn replace<T: Clone + PartialEq>(map: &mut BTreeMap<String, T>, name: String, value: Option<T>) -> bool {
    let before = map.remove(&name);
    map.extend(value.clone().map(|value| (name, value)));
    before != value
}
