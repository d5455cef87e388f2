//! The plugins of one type, as their handler's owner thread holds them. Nothing here blocks.
//!
//! Invariant: a plugin is connected, being dialled, or has a timer set to dial it. Its ticket changes
//! whenever its link does, and a message that carries any other ticket is dropped.

mod links;

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::PathBuf;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, select, unbounded};

use super::dial::{DialError, Dialled};
use super::instance::{Arrival, Instance, Link, Readiness, Ticket};
use super::{Admitter, Key, Protocol, Settings};
use crate::base::threads::{Pool, Streak, Timers, tell};
use crate::base::timestamp::Timestamp;
use crate::plugins::registration::HandlerError;
use crate::rpc::{CallError, Connection, PendingPing};
use crate::telemetry::events::{Event, Events, Subject};
use crate::views::{PluginView, Route};

const MAX_PLUGINS: usize = 4096;

pub enum Message<D> {
    Admit(Box<Arrival>, Dialled<D>, Sender<Result<(), HandlerError>>),
    Withdraw(Key, Sender<()>),
    HandoverEnded(Key),
    Dialled(Key, Ticket, Dialled<D>),
    Closed(Key, Ticket),
    Probed(Key, Ticket, Result<(), CallError>),
    Report(Sender<Vec<PluginView>>),
    Ping(Sender<()>),
}

pub enum Turn<M> {
    /// The plugin's connection or state may have changed.
    Changed(Key),
    Message(M),
    Alarm,
}

enum Reminder {
    Redial(Key, Ticket),
    EndHandover(Key),
    /// All plugins are probed together, so that an idle daemon rarely wakes.
    ProbeAll,
    /// Dropping these ends the probes that have no answer yet.
    TimeOut(Vec<PendingPing>),
}

pub struct Monitor<P: Protocol> {
    instances: BTreeMap<Key, Instance<P::Details>>,
    last_ticket: Ticket,
    timers: Timers<Reminder>,
    inbox: Sender<Message<P::Details>>,
    messages: Receiver<Message<P::Details>>,
    pool: Pool,
    settings: Settings,
    events: Events,
}

impl<P: Protocol> Monitor<P> {
    pub fn new(pool: &Pool, settings: Settings, events: &Events) -> (Self, Admitter<P>) {
        let (inbox, messages) = unbounded();
        let admitter = Admitter { monitor: inbox.clone(), settings };
        let mut timers = Timers::default();
        timers.set(Instant::now() + settings.probe_period, Reminder::ProbeAll);
        let monitor = Self {
            instances: BTreeMap::new(),
            last_ticket: Ticket::default(),
            timers,
            inbox,
            messages,
            pool: pool.clone(),
            settings,
            events: events.clone(),
        };
        (monitor, admitter)
    }

    /// Waits for what the owner has to act on, and does the monitor's own work meanwhile.
    pub fn next<M>(&mut self, inbox: &Receiver<M>, alarm: &Receiver<Instant>) -> Turn<M> {
        loop {
            let turn = select! {
                recv(self.messages) -> message => message.ok().and_then(|it| self.handle(it)).map(Turn::Changed),
                recv(self.timers.alarm()) -> _ => {
                    self.wake();
                    None
                }
                recv(inbox) -> message => message.ok().map(Turn::Message),
                recv(alarm) -> _ => Some(Turn::Alarm),
            };
            if let Some(turn) = turn {
                return turn;
            }
        }
    }

    fn handle(&mut self, message: Message<P::Details>) -> Option<Key> {
        let key = match message {
            Message::Admit(arrival, dialled, reply) => {
                let key = arrival.key.clone();
                tell(&reply, self.admit(*arrival, dialled));
                key
            }
            Message::Withdraw(key, done) => {
                if let Some(end) = self.instances.get_mut(&key).and_then(Instance::withdraw) {
                    self.timers.set(end, Reminder::EndHandover(key.clone()));
                }
                tell(&done, ());
                key
            }
            Message::HandoverEnded(key) => key,
            Message::Dialled(key, ticket, dialled) => {
                self.note_dial(&key, ticket, dialled)?;
                key
            }
            Message::Closed(key, ticket) => {
                self.current(&key, ticket)?;
                let error = "the plugin closed its connection; check that it is running".to_owned();
                self.relink(&key, Err(DialError::Unanswered(error)));
                key
            }
            Message::Probed(key, ticket, answer) => {
                self.note_probe(&key, ticket, answer)?;
                key
            }
            Message::Ping(reply) => {
                tell(&reply, ());
                return None;
            }
            Message::Report(reply) => {
                tell(&reply, self.views());
                return None;
            }
        };
        self.settle(&key);
        Some(key)
    }

    fn wake(&mut self) {
        for reminder in self.timers.take_due() {
            match reminder {
                Reminder::Redial(key, ticket) => self.redial(key, ticket),
                Reminder::EndHandover(key) => tell(&self.inbox, Message::HandoverEnded(key)),
                Reminder::ProbeAll => self.probe_all(),
                Reminder::TimeOut(pings) => drop(pings),
            }
        }
    }

    pub fn connection(&self, key: &Key) -> Option<(Ticket, &Connection)> {
        let instance = self.instances.get(key)?;
        Some((instance.ticket, instance.connection()?))
    }

    pub fn details(&self, key: &Key) -> Option<&P::Details> {
        self.instances.get(key)?.details.as_ref()
    }

    /// The newest plugin of this name that can serve.
    pub fn active(&self, name: &str) -> Option<&Key> {
        let able = self.named(name).filter(|(_, instance)| instance.can_serve());
        able.max_by_key(|(_, instance)| instance.arrival.generation).map(|(key, _)| key)
    }

    /// Whether any plugin of this name is connected, even if it is slow to answer.
    pub fn is_connected(&self, name: &str) -> bool {
        self.named(name).any(|(_, instance)| instance.connection().is_some())
    }

    /// The versions that the plugin has registered with.
    pub fn versions(&self, key: &Key) -> &[String] {
        self.instances.get(key).map_or(&[], |instance| &instance.arrival.versions)
    }

    fn named(&self, name: &str) -> impl Iterator<Item = (&Key, &Instance<P::Details>)> {
        let first = Key { name: name.to_owned(), endpoint: PathBuf::new() };
        self.instances.range(first..).take_while(move |(key, _)| key.name == name)
    }

    pub fn set_readiness(&mut self, key: &Key, new: Readiness) {
        if let Some(Instance { link: Link::Up { readiness, .. }, .. }) = self.instances.get_mut(key) {
            *readiness = new;
            self.settle(key);
        }
    }

    fn views(&self) -> Vec<PluginView> {
        let mut name = None;
        let mut active = None;
        let mut views = Vec::new();
        for (key, instance) in &self.instances {
            // The keys are sorted by name, so the active plugin is looked up once for each name.
            if name != Some(&key.name) {
                name = Some(&key.name);
                active = self.active(&key.name);
            }
            views.push(instance.view(P::TYPE, active == Some(key)));
        }
        views
    }

    fn current(&mut self, key: &Key, ticket: Ticket) -> Option<&mut Instance<P::Details>> {
        self.instances.get_mut(key).filter(|instance| instance.ticket == ticket)
    }

    fn admit(&mut self, arrival: Arrival, dialled: Dialled<P::Details>) -> Result<(), HandlerError> {
        let key = arrival.key.clone();
        let route = arrival.route;
        let is_full = self.instances.len() >= MAX_PLUGINS;
        let instance = match self.instances.entry(key.clone()) {
            Entry::Vacant(_) if is_full => {
                return Err(HandlerError::Temporary(format!(
                    "{MAX_PLUGINS} plugins of type {} are registered; stop some first",
                    P::TYPE
                )));
            }
            Entry::Vacant(vacant) => vacant.insert(Instance::new(arrival)),
            Entry::Occupied(known) => {
                let known = known.into_mut();
                known.renew(arrival);
                known
            }
        };
        match route {
            Route::Watcher => instance.registration_sockets += 1,
            Route::RegisterCall => {
                instance.called_register = true;
                self.events.emit(Event::PluginRegistered(subject::<P>(&key)));
            }
        }
        // Replace a connection only to reach another process, because many plugins send each update to only one
        // stream.
        let keeps_connection = match (instance.connection(), &dialled) {
            (Some(old), Ok(new)) => old.file().id() == new.connection.file().id(),
            (old, Err(_)) => old.is_some() && route == Route::RegisterCall,
            (None, Ok(_)) => false,
        };
        instance.redials = Streak::default();
        match &mut instance.link {
            Link::Up { successor_due, .. } if keeps_connection => {
                let due = Instant::now() + self.settings.greeting_timeout;
                if route == Route::RegisterCall && successor_due.replace(due).is_none() {
                    self.timers.set(Instant::now(), Reminder::Redial(key, instance.ticket));
                }
                return Ok(());
            }
            Link::Up { .. } => {}
            Link::Down { since, .. } => *since = Instant::now(),
        }
        instance.since = Timestamp::now();
        self.relink(&key, dialled);
        Ok(())
    }

    /// Forgets the plugin if it is not wanted any more. Otherwise, announces any change in whether it can serve.
    fn settle(&mut self, key: &Key) {
        let Some(instance) = self.instances.get_mut(key) else { return };
        if !instance.is_wanted() {
            self.instances.remove(key);
        } else if let Some((error, _)) = instance.fault().filter(|_| !instance.announced_fault) {
            self.events.emit(Event::PluginUnavailable { plugin: subject::<P>(key), error: error.to_owned() });
            instance.announced_fault = true;
        } else if instance.can_serve() && std::mem::take(&mut instance.announced_fault) {
            self.events.emit(Event::PluginRecovered(subject::<P>(key)));
        }
    }
}

fn subject<P: Protocol>(key: &Key) -> Subject {
    Subject {
        plugin_type: P::TYPE.to_owned(),
        name: key.name.clone(),
        endpoint: key.endpoint.display().to_string(),
    }
}
