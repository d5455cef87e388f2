//! The grants' owner thread: the one place that books devices.
//!
//! Invariants: a device is booked before any task hears of it, and until the task that undid its grant has
//! reported. A grant has at most one task in flight, and only that task changes its record, spec and parts.

mod admission;
mod booking;
mod claims;
mod entry;
mod hooks;
mod jobs;
mod orders;
mod quotas;
mod recovery;
mod report;
mod standing;
mod storage;
mod survey;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, at, never, select};

use super::record::{Grant, User};
use super::stock::Stocks;
use super::task::{Task, Workshop};
use super::wants::Wants;
use super::{Holders, Surroundings};
use crate::base::threads::{JobFailed, earliest, tell};
use crate::dra::DeviceId;
use crate::hooks::blocking::News;
use crate::plugins::devices::{Allocator, Update};
use crate::storage::objects::Key;
use crate::views::{GrantView, Health};
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::Exits;
use entry::Entry;
use jobs::Count;
use quotas::Tally;
use survey::Survey;

pub use admission::{Client, Request};
pub use orders::Order;

/// Such a tick looks only for a deleted spec, which is rare.
const PERIODS_PER_CALM_TICK: u32 = 5;

pub enum Message {
    Acquire(Box<Request>),
    Order(String, Order),
    List(Option<String>, Sender<Vec<GrantView>>),
    Holders(Sender<Holders>),
    Preferred {
        grant: String,
        resource: String,
        ids: Vec<String>,
        reply: Sender<BTreeMap<String, Vec<i64>>>,
    },
    Done(String, Result<(Box<Task>, anyhow::Result<()>), JobFailed>),
    /// With the grant's name, and the failure of the step that its task will repeat.
    Repeating(String, String),
    DevicesFreed(String),
    FromHooks(String, u64, News),
    AwaitReleases(Key, Sender<()>),
    Surveyed(Option<Survey>),
    ProcessEnded,
    /// With the grant's name and ID.
    Counted(String, u64, Count),
    Redeclare {
        standing: Vec<(String, Wants)>,
        control_group: Option<u32>,
    },
    Ping(Sender<()>),
}

pub struct Owner {
    grants: BTreeMap<String, Entry>,
    /// How many of them each user has.
    tally: Tally,
    stocks: Stocks,
    allocators: HashMap<String, Allocator>,
    /// For each that is running, whether the devices that it has reported on are healthy.
    dra_drivers: HashMap<String, Arc<HashMap<DeviceId, bool>>>,
    /// In order of arrival.
    queue: VecDeque<Request>,
    /// Whether any has come since the queue was last served.
    has_new_requests: bool,
    /// When a request in the queue next runs out of time or may be tried again.
    queue_due: Option<Instant>,
    /// Who waits for the releases of the grants with a claim.
    release_watchers: Vec<(Key, Sender<()>)>,
    /// How often the binder or the DRA handler has announced an opening.
    openings: u64,
    standing: HashMap<String, Wants>,
    /// By resource, the devices that standing grants name.
    named: HashMap<String, BTreeSet<String>>,
    /// Standing grants belong to this user.
    daemon_user: User,
    control_group: Option<u32>,
    catalog: Arc<Catalog>,
    exits: Exits,
    awaits_exit: bool,
    /// Unset while there is nothing to look after, so that an idle daemon sleeps.
    tick_due: Option<Instant>,
    /// The latest tick found nothing to watch closely, and nothing has happened since.
    is_calm: bool,
    is_surveying: bool,
    workshop: Arc<Workshop>,
    around: Surroundings,
    inbox: Sender<Message>,
}

impl Owner {
    pub fn new(workshop: Arc<Workshop>, around: Surroundings, inbox: Sender<Message>) -> io::Result<Self> {
        let (grants, stocks, allocators, queue, standing, named, catalog) = Default::default();
        Ok(Self {
            grants,
            tally: Tally::default(),
            control_group: None,
            stocks,
            allocators,
            dra_drivers: HashMap::new(),
            queue,
            has_new_requests: false,
            queue_due: None,
            release_watchers: Vec::new(),
            openings: 0,
            standing,
            named,
            daemon_user: User::look_up(rustix::process::geteuid().as_raw()),
            catalog,
            exits: Exits::new()?,
            awaits_exit: false,
            tick_due: None,
            is_calm: false,
            is_surveying: false,
            workshop,
            around,
            inbox,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        let (updates, mut openings) = (self.around.updates.clone(), self.around.openings.clone());
        let claim_updates = self.around.claim_updates.clone();
        loop {
            self.serve_queue();
            self.tell_release_watchers();
            self.set_alarms();
            let alarm = earliest(self.tick_due, self.queue_due).map_or_else(never, at);
            select! {
                recv(updates) -> update => update.into_iter().for_each(|update| self.note_update(update)),
                recv(claim_updates) -> update => update.into_iter().for_each(|update| self.note_claim_update(update)),
                recv(openings) -> opening => match opening {
                    Ok(()) => self.note_opening(),
                    // The binder has closed, as the daemon stops.
                    Err(_) => openings = never(),
                },
                recv(messages) -> message => {
                    // Serving the queue costs its whole length, so it is done once for all that has come.
                    let batch: Vec<_> = message.into_iter().chain(messages.try_iter().take(messages.len())).collect();
                    // A client that has seen a device appear or a command end expects us to know of it.
                    updates.try_iter().take(updates.len()).for_each(|update| self.note_update(update));
                    claim_updates.try_iter().take(claim_updates.len()).for_each(|update| self.note_claim_update(update));
                    self.note_exits();
                    batch.into_iter().for_each(|message| self.handle(message));
                }
                recv(alarm) -> _ => {
                    if self.tick_due.take_if(|due| *due <= Instant::now()).is_some() {
                        self.tick();
                    }
                }
            }
        }
    }

    fn handle(&mut self, message: Message) {
        self.is_calm &= matches!(message, Message::Surveyed(_) | Message::Ping(_));
        match message {
            Message::Acquire(request) => {
                self.queue.push_back(*request);
                self.has_new_requests = true;
            }
            Message::Order(name, order) => {
                // A request that came before it must be in its place by now.
                if self.has_new_requests {
                    self.serve_queue();
                }
                self.take_order(&name, order);
            }
            Message::List(name, reply) => {
                self.serve_queue();
                tell(&reply, self.views(name.as_deref()));
            }
            Message::Holders(reply) => {
                tell(
                    &reply,
                    self.stocks.iter().map(|(name, stock)| (name.clone(), stock.holders().clone())).collect(),
                );
            }
            Message::Preferred { grant, resource, ids, reply } => {
                self.settle_choice(&grant, &resource, ids).into_iter().for_each(|held| tell(&reply, held));
            }
            Message::Done(name, report) => self.finish(&name, report),
            Message::Repeating(name, error) => self.note_repetition(&name, error),
            Message::DevicesFreed(name) => self.free_devices(&name),
            Message::FromHooks(name, id, news) => self.note_news(&name, id, news),
            Message::AwaitReleases(claim, reply) => self.release_watchers.push((claim, reply)),
            Message::Surveyed(survey) => self.finish_survey(survey),
            Message::ProcessEnded => self.awaits_exit = false,
            Message::Counted(name, id, count) => self.note_count(&name, id, count),
            Message::Redeclare { standing, control_group } => self.redeclare(&standing, control_group),
            Message::Ping(reply) => tell(&reply, ()),
        }
    }

    fn set_alarms(&mut self) {
        if self.grants.is_empty() && self.queue.is_empty() {
            return;
        }
        let periods = if self.is_calm { PERIODS_PER_CALM_TICK } else { 1 };
        self.tick_due = earliest(self.tick_due, Some(Instant::now() + self.around.period * periods));
        if !self.awaits_exit {
            let inbox = self.inbox.clone();
            // If this fails, the next tick finds the exits.
            self.awaits_exit = self.exits.on_next(move || tell(&inbox, Message::ProcessEnded)).is_ok();
        }
    }

    fn note_update(&mut self, Update { name, resource, allocator }: Update) {
        self.is_calm = false;
        match allocator {
            Some(allocator) => self.allocators.insert(name.clone(), allocator),
            None => self.allocators.remove(&name),
        };
        let stock = self.stocks.entry(name.clone()).or_default();
        let list = resource.clone();
        let is_remembered = stock.resource().is_none() && resource.as_ref().is_some_and(|it| !it.is_active());
        if stock.resource().is_some() != resource.is_some() && !is_remembered {
            self.workshop.store.note_resource(&name, resource.is_some());
        }
        if stock.update(resource) && !is_remembered {
            self.workshop.device_files.note_resource(&name, list);
            for grant in stock.shares().keys().cloned().collect::<Vec<_>>() {
                // The IDs may lead to other files now. If they do not, the next request shows that again.
                self.free_aliases(&grant);
                self.note_absence(&grant);
                self.announce_health(&grant);
                self.advance(&grant);
            }
        }
        if self
            .stocks
            .get(&name)
            .is_some_and(|stock| stock.resource().is_none() && stock.holders().is_empty())
        {
            self.stocks.remove(&name);
        }
    }

    fn note_absence(&mut self, name: &str) {
        let Some(entry) = self.grants.get(name) else { return };
        if entry.grant.devices().any(|(resource, id)| self.health(resource, id) == Health::Missing) {
            self.grants.entry(name.to_owned()).and_modify(|entry| entry.has_lost_a_part = true);
        }
    }

    fn health(&self, resource: &str, id: &str) -> Health {
        self.stocks.get(resource).map_or(Health::Unknown, |stock| stock.health(id))
    }

    /// Returns false if another grant holds one of its devices.
    fn book(&mut self, grant: &Grant) -> bool {
        grant.devices().all(|(resource, id)| {
            let stock = self.stocks.entry(resource.clone()).or_default();
            if stock.holders().is_empty() {
                self.around.devices.keep(resource, true);
            }
            stock.take(id, &grant.name, grant.standing)
        })
    }

    fn unbook(&mut self, grant: &Grant) {
        for resource in grant.wants.devices.keys() {
            let Some(stock) = self.stocks.get_mut(resource) else { continue };
            let held = grant.devices().filter(|(of, _)| *of == resource);
            held.for_each(|(_, id)| stock.give_back(id, &grant.name));
            stock.chooser.take_if(|chooser| chooser.grant == grant.name);
            if stock.holders().is_empty() {
                self.around.devices.keep(resource, false);
            }
        }
    }
}
