//! The plugins of one type, as their handler's owner thread holds them. Nothing here blocks.
//!
//! Invariant: a plugin is connected, being dialled, or has a timer set to dial it. Each connection and each
//! dial has its own ticket, and news under any other ticket is dropped.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::dial::{DialError, Greeted};
use super::instance::{Arrival, Instance, Link, Readiness, Ticket};
use super::{Admitter, Key, Protocol, Settings};
use crate::events::{Event, Events, Subject};
use crate::rpc::{CallError, Connection};
use crate::threads::{Backoff, Cancel, Pool, Streak, Timers, tell};
use crate::timestamp::Timestamp;
use crate::views::{PluginView, Route};

const MAX_PLUGINS: usize = 4096;
/// Dialling a dead socket is cheap, and a driver that has returned should not wait for us.
const REDIAL: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(2) };

type Dialled<D> = Result<Greeted<D>, DialError>;

pub enum Message<D> {
    Admit(Box<Arrival>, Dialled<D>, Sender<Result<(), String>>),
    Withdraw(Key),
    Dialled(Key, Ticket, Dialled<D>),
    Closed(Key, Ticket),
    Probed(Key, Ticket, Result<(), CallError>),
    Report(Sender<Vec<PluginView>>),
}

enum Reminder {
    Redial(Key, Ticket),
    /// All at once, so that an idle daemon wakes rarely.
    ProbeAll,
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
        let (instances, last_ticket) = Default::default();
        let (pool, events) = (pool.clone(), events.clone());
        (Self { instances, last_ticket, timers, inbox, messages, pool, settings, events }, admitter)
    }

    /// The owner passes what arrives here to [`Self::handle`].
    pub fn messages(&self) -> Receiver<Message<P::Details>> {
        self.messages.clone()
    }

    /// When this is ready, the owner calls [`Self::wake`].
    pub fn alarm(&self) -> Receiver<Instant> {
        self.timers.alarm()
    }

    /// Returns the plugin whose connection or standing may have changed.
    pub fn handle(&mut self, message: Message<P::Details>) -> Option<Key> {
        let key = match message {
            Message::Admit(arrival, dialled, reply) => {
                let key = arrival.key.clone();
                tell(&reply, self.admit(*arrival, dialled));
                key
            }
            Message::Withdraw(key) => {
                let instance = self.instances.get_mut(&key)?;
                instance.registration_sockets = instance.registration_sockets.saturating_sub(1);
                key
            }
            Message::Dialled(key, ticket, dialled) => {
                self.current(&key, ticket)?;
                self.relink(&key, dialled);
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
            Message::Report(reply) => {
                tell(&reply, self.views());
                return None;
            }
        };
        self.settle(&key);
        Some(key)
    }

    pub fn wake(&mut self) {
        for reminder in self.timers.take_due() {
            match reminder {
                Reminder::Redial(key, ticket) => self.redial(key, ticket),
                Reminder::ProbeAll => {
                    self.instances
                        .keys()
                        .cloned()
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|key| self.probe(key));
                    self.timers.set(Instant::now() + self.settings.probe_period, Reminder::ProbeAll);
                }
            }
        }
    }

    pub fn connection(&self, key: &Key) -> Option<(Ticket, &Connection)> {
        let instance = self.instances.get(key)?;
        Some((instance.ticket, instance.connection()?))
    }

    /// The newest plugin of this name that can serve.
    pub fn active(&self, name: &str) -> Option<&Key> {
        let first = Key { name: name.to_owned(), endpoint: PathBuf::new() };
        let namesakes = self.instances.range(first..).take_while(|(key, _)| key.name == name);
        let able = namesakes.filter(|(_, instance)| instance.can_serve());
        able.max_by_key(|(_, instance)| instance.arrival.generation).map(|(key, _)| key)
    }

    pub fn set_readiness(&mut self, key: &Key, now: Readiness) {
        if let Some(Instance { link: Link::Up { readiness, .. }, .. }) = self.instances.get_mut(key) {
            *readiness = now;
            self.settle(key);
        }
    }

    fn views(&self) -> Vec<PluginView> {
        let (mut name, mut active) = (None, None);
        let mut views = Vec::new();
        for (key, instance) in &self.instances {
            if name.replace(&key.name) != Some(&key.name) {
                active = self.active(&key.name);
            }
            views.push(instance.view(P::TYPE, active == Some(key)));
        }
        views
    }

    fn current(&mut self, key: &Key, ticket: Ticket) -> Option<&mut Instance<P::Details>> {
        self.instances.get_mut(key).filter(|instance| instance.ticket == ticket)
    }

    fn admit(&mut self, arrival: Arrival, dialled: Dialled<P::Details>) -> Result<(), String> {
        let (key, route) = (arrival.key.clone(), arrival.route);
        let known = self.instances.remove(&key);
        if known.is_none() && self.instances.len() >= MAX_PLUGINS {
            return Err(format!("{MAX_PLUGINS} plugins of type {} are registered; stop some first", P::TYPE));
        }
        let mut instance = match known {
            Some(known) => Instance { arrival, ..known },
            None => Instance::new(arrival),
        };
        match route {
            Route::Watcher => instance.registration_sockets += 1,
            Route::RegisterCall => {
                instance.called_register = true;
                self.events.emit(Event::PluginRegistered(subject::<P>(&key)));
            }
        }
        // The same process again keeps its connection: many plugins give each update to one stream only.
        let same_process = match (instance.connection(), &dialled) {
            (Some(old), Ok(new)) => old.file().id() == new.connection.file().id(),
            _ => false,
        };
        if same_process {
            instance.pin_target();
        } else {
            (instance.since, instance.redials) = (Timestamp::now(), Streak::default());
            if let Link::Down { since, .. } = &mut instance.link {
                *since = Instant::now();
            }
        }
        self.instances.insert(key.clone(), instance);
        if !same_process {
            self.relink(&key, dialled);
        }
        Ok(())
    }

    /// Replaces the plugin's connection, or its lack of one, with the outcome of a dial.
    fn relink(&mut self, key: &Key, dialled: Dialled<P::Details>) {
        let Some(instance) = self.instances.get_mut(key) else { return };
        let (ticket, now) = (self.last_ticket.issue(), Instant::now());
        instance.ticket = ticket;
        let (inbox, closed) = (self.inbox.clone(), Message::Closed(key.clone(), ticket));
        let watched =
            dialled.and_then(|greeted| match greeted.connection.on_close(move || tell(&inbox, closed)) {
                Ok(()) => Ok(greeted),
                Err(cause) => Err(DialError::Failed(format!("cannot watch the connection: {cause}"))),
            });
        match watched {
            Ok(Greeted { connection, details }) => {
                let readiness = P::WHEN_CONNECTED;
                instance.link =
                    Link::Up { connection, opened_at: now, readiness, probing: false, silence: None };
                instance.details = Some(details);
                instance.pin_target();
            }
            Err(error) => {
                let (since, opened_at) = match instance.link {
                    Link::Up { opened_at, .. } => (now, Some(opened_at)),
                    Link::Down { since, .. } => (since, None),
                };
                let given_up = matches!(error, DialError::Gone) || now - since >= self.settings.grace_period;
                if given_up && std::mem::take(&mut instance.called_register) {
                    self.events.emit(Event::PluginDeregistered(subject::<P>(key)));
                }
                let retry_at = now + instance.redials.next_wait(REDIAL, opened_at);
                instance.link = Link::Down { since, error: error.to_string(), retry_at, dial: None };
                self.timers.set(retry_at, Reminder::Redial(key.clone(), ticket));
            }
        }
    }

    fn redial(&mut self, key: Key, ticket: Ticket) {
        let Some(Instance { link: Link::Down { dial, .. }, arrival, .. }) = self.current(&key, ticket) else {
            return;
        };
        let (wanted, cancel) = Cancel::pair();
        *dial = Some(wanted);
        let target = arrival.target.clone();
        let (inbox, timeout) = (self.inbox.clone(), self.settings.greeting_timeout);
        self.pool.run(
            move || target.dial::<P>(Duration::ZERO, timeout, &cancel),
            move |result| {
                let dialled = result.unwrap_or_else(|cause| Err(DialError::Failed(cause.to_string())));
                tell(&inbox, Message::Dialled(key, ticket, dialled));
            },
        );
    }

    fn probe(&mut self, key: Key) {
        if let Some(Instance { link: Link::Up { connection, probing, .. }, ticket, .. }) =
            self.instances.get_mut(&key)
            && !std::mem::replace(probing, true)
        {
            let (inbox, ticket) = (self.inbox.clone(), *ticket);
            let report = move |answer| tell(&inbox, Message::Probed(key, ticket, answer));
            connection.ping_then(self.settings.probe_timeout, report);
        }
    }

    fn note_probe(&mut self, key: &Key, ticket: Ticket, answer: Result<(), CallError>) -> Option<()> {
        let Link::Up { probing, silence, .. } = &mut self.current(key, ticket)?.link else { return None };
        *probing = false;
        match answer {
            Ok(()) => *silence = None,
            // The connection stays, because some plugins stop for good when their stream breaks. With the
            // next probe already waiting, the plugin recovers the moment that it wakes.
            Err(error @ CallError::TimedOut { .. }) => {
                *silence =
                    Some(format!("{error}; the plugin is frozen or overloaded, so resume or restart it"));
                self.probe(key.clone());
            }
            Err(error) => self.relink(key, Err(error.into())),
        }
        Some(())
    }

    /// Forgets a plugin that nothing vouches for, and announces a change in whether one can serve.
    fn settle(&mut self, key: &Key) {
        let Some(instance) = self.instances.get_mut(key) else { return };
        if instance.registration_sockets == 0 && !instance.called_register {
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
