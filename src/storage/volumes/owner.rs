//! The volumes' owner thread: a queue of tasks for each volume, and a pool for each driver.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::occupants::{Occupant, Occupants};
use super::session::{Session, TaskContext};
use super::{Record, Settings, Usage, VolumeId};
use crate::base::queues::SerialQueue;
use crate::base::text::listed;
use crate::base::threads::{Cancel, Pool, tell};
use crate::plugins::csi::{Driver, no_driver};
use crate::rpc::Failure;
use crate::store::Store;

/// Kubernetes' provisioner has as many workers, so no driver gets more calls at once than it is used to.
const MAX_THREADS_PER_DRIVER: u32 = 100;
/// The pause after a failed measurement. A call that hangs on a dead file server may block a thread of the driver
/// forever.
const REST_AFTER_FAILED_MEASURE: Duration = Duration::from_secs(30);

pub enum Message {
    Driver(String, Option<Arc<Driver>>),
    Run(VolumeId, Task),
    Saved(VolumeId, Option<Box<Record>>),
    Done(VolumeId),
    /// Asks which volumes may be mounted for a consumer.
    UsedBy(String, Sender<Vec<VolumeId>>),
    /// Records that a stored grant has a local volume's location. No conflict is looked for.
    Hold {
        uid: String,
        occupant: Occupant,
    },
    /// Asks for a local volume's location, which is refused if it conflicts with another grant's.
    Occupy {
        uid: String,
        occupant: Occupant,
        cancel: Cancel,
        reply: Sender<Result<(), Failure>>,
    },
    /// Frees the locations of the consumer with this UID.
    Vacate(String),
    Problems(Sender<Vec<String>>),
    /// Measures the volumes whose figures are older than the duration. The sender is dropped once every measurement
    /// has been recorded.
    Measure(Duration, Sender<Infallible>),
    Measured(VolumeId, Result<Option<Usage>, Failure>),
    Usage(Sender<HashMap<String, Usage>>),
    Ping(Sender<()>),
}

type Start = Box<dyn FnOnce(&Pool, Session) + Send>;

pub struct Task {
    mounts_for: Option<String>,
    /// A task that is cancelled before its turn is dropped.
    cancel: Cancel,
    start: Start,
}

impl Task {
    pub fn new<T: 'static>(
        mounts_for: Option<String>,
        cancel: Cancel,
        work: impl FnOnce(&mut Session) -> Result<T, Failure> + Send + 'static,
        report: impl FnOnce(Result<T, Failure>) + Send + 'static,
    ) -> Self {
        let start = move |pool: &Pool, mut session: Session| {
            let inbox = session.context.inbox.clone();
            let volume = session.volume.clone();
            pool.run(
                move || work(&mut session),
                move |result| {
                    tell(&inbox, Message::Done(volume));
                    report(result.unwrap_or_else(|cause| Err(Failure::unknown(cause))));
                },
            );
        };
        Self { mounts_for, cancel, start: Box::new(start) }
    }
}

#[derive(Default)]
struct Slot {
    /// The volume's record, as the store has it.
    record: Option<Box<Record>>,
    /// The consumer of the mount that is running, which may not be in the record yet.
    mounting_for: Option<String>,
    usage: Option<Usage>,
    measured: Option<Measurement>,
}

/// How a volume's latest measurement ended.
#[derive(Clone, Copy)]
struct Measurement {
    ended_at: Instant,
    has_failed: bool,
}

impl Slot {
    fn is_in_use(&self) -> bool {
        self.record.is_some() || self.mounting_for.is_some()
    }
}

pub struct Owner {
    slots: HashMap<VolumeId, Slot>,
    tasks: SerialQueue<VolumeId, Task>,
    drivers: HashMap<String, Arc<Driver>>,
    pools: HashMap<String, Pool>,
    occupants: Occupants,
    context: Arc<TaskContext>,
}

impl Owner {
    pub fn new(settings: Settings, store: Store, records: Vec<Record>, inbox: Sender<Message>) -> Self {
        let slot =
            |record: Record| (record.source.id(), Slot { record: Some(record.into()), ..Slot::default() });
        let context = Arc::new(TaskContext { settings, store, inbox });
        Self {
            slots: records.into_iter().map(slot).collect(),
            tasks: SerialQueue::default(),
            drivers: HashMap::new(),
            pools: HashMap::new(),
            occupants: Occupants::default(),
            context,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        for message in messages {
            self.handle(message);
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Driver(name, Some(driver)) => {
                self.drivers.insert(name, driver);
            }
            Message::Driver(name, None) => {
                self.drivers.remove(&name);
            }
            Message::Run(volume, task) => self.enqueue(volume, task),
            Message::Saved(volume, record) => {
                let slot = self.slots.entry(volume).or_default();
                slot.record = record;
                slot.measured = None;
            }
            Message::Done(volume) => self.finish(volume),
            Message::UsedBy(uid, reply) => {
                let serves = |slot: &Slot| {
                    slot.mounting_for.as_ref() == Some(&uid)
                        || slot.record.as_ref().is_some_and(|record| record.targets.contains_key(&uid))
                };
                // A local volume has nothing to undo.
                let used = self.slots.iter().filter(|(volume, slot)| !volume.is_local() && serves(slot));
                tell(&reply, used.map(|(volume, _)| volume.clone()).collect());
            }
            Message::Hold { uid, occupant } => self.occupants.add(uid, occupant),
            // The grant has given up meanwhile, and will not vacate the location again.
            Message::Occupy { cancel, .. } if cancel.is_cancelled() => {}
            Message::Occupy { uid, occupant, reply, .. } => {
                match self.occupants.conflict(&uid, &occupant.location) {
                    Some(conflict) => tell(&reply, Err(Failure::postponed(conflict))),
                    None => {
                        self.occupants.add(uid, occupant);
                        tell(&reply, Ok(()));
                    }
                }
            }
            Message::Vacate(uid) => self.occupants.remove(&uid),
            Message::Problems(reply) => tell(&reply, self.absent_drivers()),
            Message::Measure(max_age, measuring) => self.measure(max_age, &measuring),
            Message::Measured(volume, usage) => {
                if let Some(slot) = self.slots.get_mut(&volume) {
                    slot.measured =
                        Some(Measurement { ended_at: Instant::now(), has_failed: usage.is_err() });
                    slot.usage = usage.ok().flatten();
                }
            }
            Message::Usage(reply) => {
                let figures = |slot: &Slot| Some((slot.record.as_ref()?.source.volume.clone(), slot.usage?));
                tell(&reply, self.slots.values().filter_map(figures).collect());
            }
            Message::Ping(reply) => tell(&reply, ()),
        }
    }

    /// Describes each driver that has stopped while it has volumes set up here.
    fn absent_drivers(&self) -> Vec<String> {
        let mut volumes = BTreeMap::<_, BTreeSet<_>>::new();
        for source in self.slots.values().filter_map(|slot| Some(&slot.record.as_ref()?.source)) {
            if !self.drivers.contains_key(&source.driver) {
                volumes.entry(&source.driver).or_default().insert(&source.volume);
            }
        }
        let describe = |(driver, volumes): (&String, _)| {
            format!(
                "the pv {} is mounted and cannot be released, since {}",
                listed(volumes),
                no_driver(driver)
            )
        };
        volumes.into_iter().map(describe).collect()
    }

    fn enqueue(&mut self, volume: VolumeId, task: Task) {
        self.tasks.push(vec![volume], task);
        self.start_tasks();
    }

    fn finish(&mut self, volume: VolumeId) {
        match self.slots.get_mut(&volume).filter(|slot| slot.record.is_some()) {
            Some(slot) => slot.mounting_for = None,
            None => {
                self.slots.remove(&volume);
            }
        }
        self.tasks.finish(&[volume]);
        self.start_tasks();
    }

    fn start_tasks(&mut self) {
        self.tasks.retain(|task| !task.cancel.is_cancelled());
        for (mut volumes, task) in self.tasks.start_ready() {
            self.start(volumes.remove(0), task);
        }
    }

    fn start(&mut self, volume: VolumeId, task: Task) {
        let driver = self.drivers.get(&volume.driver).cloned();
        let is_full = driver.as_ref().and_then(|driver| driver.info.max_volumes).is_some_and(|limit| {
            let used =
                self.slots.iter().filter(|(other, slot)| other.driver == volume.driver && slot.is_in_use());
            used.count() >= limit as usize
        });
        let slot = self.slots.entry(volume.clone()).or_default();
        slot.mounting_for = task.mounts_for;
        let record = slot.record.as_deref().cloned();
        let threads = self.context.settings.max_threads.min(MAX_THREADS_PER_DRIVER);
        let pool =
            self.pools.entry(volume.driver.clone()).or_insert_with(|| Pool::new("volumes-pool", threads));
        let context = self.context.clone();
        (task.start)(pool, Session { context, volume, driver, record, is_full, cancel: task.cancel });
    }

    fn measure(&mut self, max_age: Duration, measuring: &Sender<Infallible>) {
        let is_due = |slot: &Slot| {
            slot.measured.is_none_or(|last| {
                let pause = if last.has_failed { REST_AFTER_FAILED_MEASURE.max(max_age) } else { max_age };
                last.ended_at.elapsed() >= pause
            })
        };
        let due = self.slots.iter().filter(|(volume, slot)| {
            slot.record.is_some()
                && !self.tasks.is_busy(volume)
                && is_due(slot)
                && self.drivers.contains_key(&volume.driver)
        });
        for volume in due.map(|(volume, _)| volume.clone()).collect::<Vec<_>>() {
            let inbox = self.context.inbox.clone();
            let measured = volume.clone();
            let measuring = measuring.clone();
            let report = move |usage| {
                tell(&inbox, Message::Measured(measured, usage));
                drop(measuring);
            };
            self.enqueue(volume, Task::new(None, Cancel::never(), |session| session.usage(), report));
        }
    }
}
