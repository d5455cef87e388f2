//! Keeps each plugin connected: dials it again when it is lost, and probes it while it is there.

use std::time::{Duration, Instant};

use super::{Message, Monitor, Reminder, subject};
use crate::base::threads::{Backoff, Cancel, tell};
use crate::plugins::instances::dial::{DialError, Dialled, Greeted};
use crate::plugins::instances::instance::{Instance, Link, Ticket};
use crate::plugins::instances::{Key, Protocol};
use crate::rpc::{CallError, PendingPing};
use crate::telemetry::events::Event;

/// The waits are short, because dialling a dead socket is cheap and a driver that has returned should not wait
/// for us.
const REDIAL: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(2) };

impl<P: Protocol> Monitor<P> {
    pub(super) fn note_dial(
        &mut self,
        key: &Key,
        ticket: Ticket,
        dialled: Dialled<P::Details>,
    ) -> Option<()> {
        let instance = self.current(key, ticket)?;
        instance.dial = None;
        // If the plugin is connected, this dial was looking for a successor. The connection stays until a
        // successor answers.
        let (Link::Up { successor_due, .. }, Err(error)) = (&mut instance.link, &dialled) else {
            self.relink(key, dialled);
            return Some(());
        };
        if (*successor_due)? <= Instant::now() && matches!(error, DialError::NoSuccessor) {
            *successor_due = None;
            instance.pin_target();
        } else {
            let retry_at = Instant::now() + instance.redials.next_wait(REDIAL, None);
            self.timers.set(retry_at, Reminder::Redial(key.clone(), ticket));
        }
        Some(())
    }

    /// Replaces the plugin's connection, or its lack of one, with the outcome of a dial.
    pub(super) fn relink(&mut self, key: &Key, dialled: Dialled<P::Details>) {
        let Some(instance) = self.instances.get_mut(key) else { return };
        let ticket = self.last_ticket.issue();
        let now = Instant::now();
        instance.ticket = ticket;
        instance.dial = None;
        let inbox = self.inbox.clone();
        let closed = Message::Closed(key.clone(), ticket);
        let watched =
            dialled.and_then(|greeted| match greeted.connection.on_close(move || tell(&inbox, closed)) {
                Ok(()) => Ok(greeted),
                Err(cause) => Err(DialError::Failed(format!("cannot watch the connection: {cause}"))),
            });
        match watched {
            Ok(Greeted { connection, details }) => {
                let readiness = P::WHEN_CONNECTED;
                instance.link = Link::Up {
                    connection,
                    opened_at: now,
                    readiness,
                    probing: false,
                    silence: None,
                    successor_due: None,
                };
                instance.details = Some(details);
                instance.pin_target();
            }
            Err(error) => {
                let (since, opened_at) = match instance.link {
                    Link::Up { opened_at, .. } => (now, Some(opened_at)),
                    Link::Down { since, .. } => (since, None),
                };
                let given_up = match error {
                    DialError::Gone => true,
                    DialError::Absent(_) => now - since >= self.settings.grace_period,
                    _ => false,
                };
                if given_up && std::mem::take(&mut instance.called_register) {
                    self.events.emit(Event::PluginDeregistered(subject::<P>(key)));
                }
                let retry_at = now + instance.redials.next_wait(REDIAL, opened_at);
                instance.link = Link::Down { since, error: error.to_string(), retry_at };
                self.timers.set(retry_at, Reminder::Redial(key.clone(), ticket));
            }
        }
    }

    pub(super) fn redial(&mut self, key: Key, ticket: Ticket) {
        let Some(instance) = self.current(&key, ticket).filter(|instance| instance.dial.is_none()) else {
            return;
        };
        let (wanted, cancel) = Cancel::pair();
        instance.dial = Some(wanted);
        let target = instance.arrival.target.clone();
        let connected_file = instance.connection().map(|connection| connection.file().clone());
        let inbox = self.inbox.clone();
        let timeout = self.settings.greeting_timeout;
        self.pool.run(
            move || match connected_file {
                Some(file) if file.is_in_place() => Err(DialError::NoSuccessor),
                _ => target.dial::<P>(Duration::ZERO, timeout, &cancel),
            },
            move |result| {
                let dialled = result.unwrap_or_else(|cause| Err(DialError::Failed(cause.to_string())));
                tell(&inbox, Message::Dialled(key, ticket, dialled));
            },
        );
    }

    pub(super) fn probe_all(&mut self) {
        self.probe(self.instances.keys().cloned().collect());
        self.timers.set(Instant::now() + self.settings.probe_period, Reminder::ProbeAll);
    }

    fn probe(&mut self, keys: Vec<Key>) {
        let pings: Vec<_> = keys.into_iter().filter_map(|key| self.start_ping(key)).collect();
        if !pings.is_empty() {
            self.timers.set(Instant::now() + self.settings.probe_timeout, Reminder::TimeOut(pings));
        }
    }

    /// It does nothing if the plugin is not connected, or has yet to answer a probe.
    fn start_ping(&mut self, key: Key) -> Option<PendingPing> {
        let Instance { link: Link::Up { connection, probing: probing @ false, .. }, ticket, .. } =
            self.instances.get_mut(&key)?
        else {
            return None;
        };
        *probing = true;
        let inbox = self.inbox.clone();
        let ticket = *ticket;
        let report = move |answer| tell(&inbox, Message::Probed(key, ticket, answer));
        Some(connection.ping_then(self.settings.probe_timeout, report))
    }

    pub(super) fn note_probe(
        &mut self,
        key: &Key,
        ticket: Ticket,
        answer: Result<(), CallError>,
    ) -> Option<()> {
        let Link::Up { probing, silence, .. } = &mut self.current(key, ticket)?.link else { return None };
        *probing = false;
        match answer {
            Ok(()) => *silence = None,
            // Keep the connection, because some plugins stop for good when their stream breaks. Send the next
            // probe at once, so that the plugin counts as recovered as soon as it answers again.
            Err(error @ CallError::TimedOut { .. }) => {
                *silence =
                    Some(format!("{error}; the plugin is frozen or overloaded, so resume or restart it"));
                self.probe(vec![key.clone()]);
                // Another process may have taken its endpoint.
                self.redial(key.clone(), ticket);
            }
            Err(error) => self.relink(key, Err(error.into())),
        }
        Some(())
    }
}
