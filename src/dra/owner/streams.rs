//! Keeps a health stream open to each connected plugin that offers one.

use std::time::{Duration, Instant};

use super::{Message, Owner, Reminder};
use crate::base::threads::{Backoff, Streak, tell};
use crate::dra::driver::decode_health;
use crate::plugins::instances::{Key, Ticket};
use crate::rpc::protos::dra_health::{HealthList, HealthRequest, NODE_WATCH_RESOURCES};
use crate::rpc::{Code, Method, StreamItem};

/// The versions of the health service, in order of preference.
const SERVICES: [(&str, Method<HealthRequest, HealthList>); 2] = [
    ("v1.DRAResourceHealth", NODE_WATCH_RESOURCES),
    ("v1alpha1.DRAResourceHealth", Method::at("/v1alpha1.DRAResourceHealth/NodeWatchResources")),
];
const REOPEN: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(5) };

/// Identifies a stream by its plugin and its connection. That is enough, since a connection has one stream at a time.
#[derive(Clone)]
pub struct StreamId(Key, Ticket);

pub struct Stream {
    connection: Ticket,
    opened_at: Instant,
    reopenings: Streak,
}

impl Owner {
    pub(super) fn follow_connection(&mut self, key: &Key) {
        match self.monitor.connection(key) {
            None => drop(self.streams.remove(key)),
            Some((ticket, _)) if self.streams.get(key).is_some_and(|stream| stream.connection == ticket) => {}
            Some((connection, _)) => {
                let stream = Stream { connection, opened_at: Instant::now(), reopenings: Streak::default() };
                self.streams.insert(key.clone(), stream);
                self.open_stream(StreamId(key.clone(), connection));
            }
        }
    }

    fn current(&mut self, StreamId(key, ticket): &StreamId) -> Option<&mut Stream> {
        self.streams.get_mut(key).filter(|stream| stream.connection == *ticket)
    }

    pub(super) fn open_stream(&mut self, id: StreamId) {
        let Some(stream) = self.current(&id) else { return };
        stream.opened_at = Instant::now();
        let offered = self.monitor.versions(&id.0);
        let service = SERVICES.iter().find(|(name, _)| offered.iter().any(|offered| offered == name));
        if let Some(((_, method), (_, connection))) = service.zip(self.monitor.connection(&id.0)) {
            let inbox = self.inbox.clone();
            connection.subscribe(method, &HealthRequest::new(), move |item| {
                tell(&inbox, Message::Streamed(id.clone(), item));
            });
        }
    }

    pub(super) fn note_item(&mut self, id: StreamId, item: StreamItem) {
        let Some(stream) = self.current(&id) else { return };
        match item {
            StreamItem::Message(encoded) => {
                let inbox = self.inbox.clone();
                let read = move || Some((decode_health(&encoded.bytes)?, encoded));
                self.peers
                    .pool
                    .run(read, move |list| tell(&inbox, Message::Decoded(id, list.ok().flatten())));
            }
            StreamItem::End(Err(error)) if error.has_code(Code::UNIMPLEMENTED) => {}
            // The reports from a stream that has ended hold until they are stale.
            StreamItem::End(_) => {
                let wait = stream.reopenings.next_wait(REOPEN, Some(stream.opened_at));
                self.timers.set(Instant::now() + wait, Reminder::Reopen(id));
            }
        }
    }

    pub(super) fn note_health(&mut self, id: &StreamId, list: Option<HealthList>) {
        let name = &id.0.name;
        match list.filter(|_| self.current(id).is_some()) {
            Some(list) => {
                self.drivers.entry(name.clone()).or_default().driver.note_health(name, list, Instant::now())
            }
            None => log::debug!("a health report of {name} is malformed or late, and is passed over"),
        }
        self.review(name);
    }
}
