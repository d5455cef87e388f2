//! The thread that keeps this machine's Lease, Node and CSINode current, and tracks its membership of the cluster.
//!
//! Invariants: each object has at most one task in flight. A change during that task makes the task due again.
//! Only the holder of the Lease writes the Node and the CSINode, and nothing is written for a Node
//! that a kubelet maintains.

mod events;
mod membership;
mod node;
mod writes;

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, at, never, select};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use serde_json::Value;

use super::{ApiError, ApiPath, Change, Cluster, Labels, Membership};
use crate::base::queues::WorkQueue;
use crate::base::threads::{Pool, tell};
use crate::telemetry::events::Events;
use crate::views::ClusterView;
use membership::Trouble;
use node::{NO_PODS, kubelet_version};
use writes::LeaseState;

pub use events::start_events;
pub use node::{CsiEntry, Offer, Supply, labels_of, new_node, version_patch};

/// Plugins take up to this long to notice a restarted daemon.
const RETURN_OF_PLUGINS: Duration = Duration::from_secs(5);
/// Nothing announces that the servers have been upgraded, and the Node carries their version.
const VERSION_PERIOD: Duration = Duration::from_secs(3600);

/// Brings one of this machine's objects up to date.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Lease,
    Node,
    CsiNode,
}

const TASKS: [Task; 3] = [Task::Lease, Task::Node, Task::CsiNode];

impl Task {
    fn topic(self) -> String {
        let kind = match self {
            Self::Lease => "Lease",
            Self::Node => "Node",
            Self::CsiNode => "CSINode",
        };
        format!("cannot publish the {kind}")
    }
}

pub enum Outcome {
    Lease(LeaseState),
    Object(Option<Value>),
}

/// What the other owners tell whoever keeps the Node current: this thread, or the built-in API server.
pub enum Notice {
    Resource(String, Option<Supply>),
    Driver(String, Option<CsiEntry>),
    Listen(Box<dyn Fn(Membership) + Send>),
    Trouble(String, Option<ApiError>),
}

pub enum Message {
    Join,
    Notice(Notice),
    Seen(Task, Change<Value>),
    Done(Task, Result<Outcome, ApiError>),
    Report(Sender<ClusterView>),
}

/// What is known of one object in the cluster.
#[derive(Default)]
struct Observed {
    /// Unset until the object has been listed. The inner option is unset if the object does not exist.
    object: Option<Option<Value>>,
    /// The watch has had news since the task began, which may be newer than the task's result.
    is_overtaken: bool,
}

pub struct Publisher {
    cluster: Cluster,
    inbox: Sender<Message>,
    holder: String,
    offer: Offer,
    /// When the offer starts to count as complete. Unset until the daemon is ready to join.
    completes_at: Option<Instant>,
    /// Indexed by task.
    observed: [Observed; TASKS.len()],
    /// The errors of failed tasks are kept in `troubles`.
    queue: WorkQueue<Task, ()>,
    lease: Option<LeaseState>,
    membership: Membership,
    listeners: Vec<Box<dyn Fn(Membership) + Send>>,
    /// By topic, which says what could not be done.
    troubles: BTreeMap<String, Trouble>,
    outage: Option<String>,
    pool: Pool,
    events: Events,
}

impl Publisher {
    pub fn new(
        cluster: Cluster,
        inbox: Sender<Message>,
        mut labels: Labels,
        holder: String,
        events: Events,
    ) -> io::Result<Self> {
        for (task, path) in [(Task::Node, ApiPath::of::<Node>()), (Task::CsiNode, ApiPath::of::<CSINode>())] {
            let inbox = inbox.clone();
            let path = path.with_field("metadata.name", &cluster.node_name);
            cluster.watch(
                path,
                |it| serde_json::from_str(it),
                move |it| tell(&inbox, Message::Seen(task, it)),
            )?;
        }
        labels.insert(NO_PODS.to_owned(), "true".to_owned());
        Ok(Self {
            queue: WorkQueue::new(cluster.config.retries),
            cluster,
            inbox,
            holder,
            offer: Offer { labels, ..Offer::default() },
            completes_at: None,
            observed: Default::default(),
            lease: None,
            membership: Membership::Joining,
            listeners: Vec::new(),
            troubles: BTreeMap::new(),
            outage: None,
            pool: Pool::new("cluster-pool", TASKS.len() as u32),
            events,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let completion = self.completes_at.filter(|_| !self.offer.is_complete);
            let due = TASKS.iter().filter_map(|task| self.due(*task)).chain(completion).min();
            select! {
                recv(messages) -> message => if let Ok(message) = message {
                    self.handle(message);
                },
                recv(due.map_or_else(never, at)) -> _ => {}
            }
            let now = Instant::now();
            if completion.is_some_and(|completion| completion <= now) {
                self.offer.is_complete = true;
                self.touch(&[Task::Node, Task::CsiNode]);
            }
            for task in TASKS {
                if self.due(task).is_some_and(|due| due <= now) {
                    self.start(task);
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
                self.touch(&[Task::Lease]);
            }
            Message::Notice(Notice::Resource(name, supply)) => {
                if self.offer.set_resource(name, supply) {
                    self.touch(&[Task::Node]);
                }
            }
            Message::Notice(Notice::Driver(name, entry)) => {
                if self.offer.set_driver(name, entry) {
                    self.touch(&[Task::Node, Task::CsiNode]);
                }
            }
            Message::Notice(Notice::Listen(listener)) => {
                listener(self.membership.clone());
                self.listeners.push(listener);
            }
            Message::Notice(Notice::Trouble(topic, error)) => self.note_trouble(topic, error),
            Message::Seen(task, change) => {
                let object = match change {
                    Change::Listed(mut all) => all.pop(),
                    Change::Put(object) => Some(object),
                    Change::Deleted(_) => None,
                    // Only the heartbeat decides whether there is an outage. So it is sent at once when a watch
                    // suggests that an outage has begun or ended.
                    Change::Interrupted(_) | Change::Resumed => {
                        if matches!(change, Change::Resumed) == self.outage.is_some() {
                            self.hasten(Task::Lease);
                        }
                        return;
                    }
                };
                self.observed[task as usize].is_overtaken = true;
                self.note_object(task, object);
            }
            Message::Done(task, outcome) => self.finish(task, outcome),
            Message::Report(reply) => tell(&reply, self.view()),
        }
    }

    fn node(&self) -> Option<&Value> {
        self.observed[Task::Node as usize].object.as_ref()?.as_ref()
    }

    fn note_object(&mut self, task: Task, object: Option<Value>) {
        let uid = |object: Option<&Value>| object.map(|object| object["metadata"]["uid"].clone());
        let before = uid(self.node());
        let has_changed = self.observed[task as usize].object.replace(object.clone()) != Some(object);
        if has_changed {
            self.touch(&[task]);
        }
        // The Lease and the CSINode name the Node as their owner, by its UID.
        if before != uid(self.node()) {
            self.touch(&[Task::Lease, Task::CsiNode]);
        }
    }

    /// Makes the tasks due at once. A task whose latest attempt has failed finishes its rest first.
    fn touch(&mut self, tasks: &[Task]) {
        for task in tasks {
            self.queue.add(*task, Instant::now());
        }
    }

    /// Makes the task due at once, even if it waits for a retry. If it is running and then fails, it backs off as usual.
    fn hasten(&mut self, task: Task) {
        if self.queue.is_running(&task) {
            self.queue.add(task, Instant::now());
        } else {
            self.queue.hasten(task, Instant::now());
        }
    }

    /// When the task is to start. It stays in the queue for as long as this daemon may not write its object.
    fn due(&self, task: Task) -> Option<Instant> {
        let holds_lease = matches!(self.lease, Some(LeaseState::Ours(_)));
        let is_possible = match task {
            Task::Lease => self.observed[Task::Node as usize].object.is_some(),
            Task::Node => holds_lease,
            Task::CsiNode => holds_lease && self.node().is_some(),
        };
        let may_write = self.completes_at.is_some() && self.node().and_then(kubelet_version).is_none();
        self.queue.due_at(&task).filter(|_| may_write && is_possible)
    }

    fn start(&mut self, task: Task) {
        self.queue.start(task);
        let observed = &mut self.observed[task as usize];
        observed.is_overtaken = false;
        let known = observed.object.clone().flatten();
        let cluster = self.cluster.clone();
        let offer = self.offer.clone();
        let node = self.node().cloned();
        let inbox = self.inbox.clone();
        let holder = self.holder.clone();
        let lease = self.lease.clone();
        let work = move || match task {
            Task::Lease => writes::renew_lease(&cluster, &holder, node.as_ref(), lease).map(Outcome::Lease),
            Task::Node => writes::publish_node(&cluster, &offer, known).map(Outcome::Object),
            Task::CsiNode => writes::publish_csi_node(&cluster, &offer, &node.unwrap_or_default(), known)
                .map(Outcome::Object),
        };
        self.pool.run(work, move |result| tell(&inbox, Message::Done(task, ApiError::flatten(result))));
    }

    fn finish(&mut self, task: Task, outcome: Result<Outcome, ApiError>) {
        let now = Instant::now();
        self.queue.finish(task);
        match outcome {
            Ok(outcome) => {
                self.queue.succeed(task);
                self.note_outcome(task, outcome, now);
                self.note_trouble(task.topic(), None);
            }
            Err(error) => {
                self.queue.fail(task, (), now);
                self.note_trouble(task.topic(), Some(error));
            }
        }
    }

    fn note_outcome(&mut self, task: Task, outcome: Outcome, now: Instant) {
        if task == Task::Node {
            self.queue.add(task, now + VERSION_PERIOD);
        }
        match outcome {
            Outcome::Lease(lease) => {
                self.queue.add(task, now + self.cluster.config.heartbeat_period);
                self.lease = Some(lease);
            }
            Outcome::Object(_) if self.observed[task as usize].is_overtaken => {}
            Outcome::Object(object) => self.note_object(task, object),
        }
    }
}
