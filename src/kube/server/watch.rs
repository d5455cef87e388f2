//! One watch, on the thread of its reader. It turns changes into lines of JSON.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, never, select, tick};
use serde_json::json;

use super::Server;
use super::error::Refusal;
use super::object::Object;
use super::owner::Message;
use super::reads::selection_of;
use super::request::{Reply, Request, Target};
use super::tables::{TableFormat, partial_object};
use super::watchers::{Event, EventType, Subscription};
use crate::base::threads::{Cancel, Share, alarm, tell};

const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
const LONGEST_WATCH: Duration = Duration::from_secs(3600);
/// On the bookmark that follows the objects which were there at the start.
const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";

pub struct Watch {
    server: Server,
    target: Target,
    table: Option<TableFormat>,
    /// A client that asks for metadata alone takes whole objects in a reply, but cannot decode them in a watch.
    wants_only_metadata: bool,
    /// The objects that were there at the start, and have not been sent yet.
    initial: VecDeque<Arc<Object>>,
    /// The version for the bookmark that is to follow them.
    initial_version: Option<u64>,
    subscription: Subscription,
    bookmarks: Receiver<Instant>,
    end: Receiver<Instant>,
    /// Counts the watch against the limit on those of clients.
    _turn: Option<Share>,
}

impl Server {
    pub(super) fn watch(&self, request: &Request, target: Target) -> Result<Reply, Refusal> {
        let selection = selection_of(request, &target)?;
        let version = request.number("resourceVersion")?;
        let wants_initial = request.flag("sendInitialEvents");
        let wants_bookmarks = request.flag("allowWatchBookmarks") == Some(true);
        if request.parameter("resourceVersionMatch") != wants_initial.map_or("", |_| "NotOlderThan") {
            let rule =
                "sendInitialEvents and resourceVersionMatch=NotOlderThan go together; give both or neither";
            return Err(Refusal::unprocessable(rule));
        }
        let lifetime = match request.number("timeoutSeconds")? {
            0 => LONGEST_WATCH,
            seconds => Duration::from_secs(seconds).min(LONGEST_WATCH),
        };
        let turn = request.client.map(|_| self.take_watch_turn()).transpose()?;

        let from = Some(version).filter(|version| *version > 0 && wants_initial != Some(true));
        let (present, subscription) = match self.ask(|reply| Message::Watch(selection, from, reply))? {
            Ok(opened) => opened,
            // Clients expect this error within the stream.
            Err(expired) => return Ok(Reply::json(200, line("ERROR", &expired.to_json().to_string()))),
        };
        let present = present.filter(|_| wants_initial != Some(false));
        let initial_version = present.as_ref().map(|page| page.version);
        if initial_version.is_some_and(|current| version > current) {
            return Ok(Reply::json(
                200,
                line("ERROR", &Refusal::future_version(version).to_json().to_string()),
            ));
        }
        // The daemon's own watches cannot break, so they need neither bookmarks nor an end. They cause no wake-up.
        let is_remote = request.client.is_some();
        Ok(Reply::Stream(Box::new(Watch {
            server: self.clone(),
            target,
            table: TableFormat::asked_for(request),
            wants_only_metadata: request.accept.contains("as=PartialObjectMetadata"),
            initial: present.map(|page| page.objects.into()).unwrap_or_default(),
            initial_version: initial_version.filter(|_| wants_initial == Some(true) && wants_bookmarks),
            subscription,
            bookmarks: if is_remote && wants_bookmarks { tick(BOOKMARK_PERIOD) } else { never() },
            end: alarm(is_remote.then(|| Instant::now() + lifetime)),
            _turn: turn,
        })))
    }
}

impl Watch {
    /// Waits for the next event. Returns `None` once the watch has ended, or `cancel` has fired.
    pub fn next_line(&mut self, cancel: &Cancel) -> Option<String> {
        if let Some(object) = self.initial.pop_front() {
            return Some(self.change_line(EventType::Added, object));
        }
        if let Some(version) = self.initial_version.take() {
            return Some(self.bookmark_line(version, true));
        }
        loop {
            let event = select! {
                recv(self.subscription.events) -> event => event.ok()?,
                recv(self.bookmarks) -> _ => {
                    // The owner puts it in line with the changes.
                    tell(&self.server.owner, Message::Bookmark(self.subscription.id));
                    continue;
                }
                recv(self.end) -> _ => return None,
                recv(cancel.signal()) -> _ => return None,
            };
            return Some(match event {
                Event::Bookmark(version) => self.bookmark_line(version, false),
                Event::Changed { event_type: EventType::Deleted, object, version, .. } => {
                    self.change_line(EventType::Deleted, object.at(version).into())
                }
                Event::Changed { event_type, object, .. } => self.change_line(event_type, object),
            });
        }
    }

    pub fn into_reader(self, cancel: Cancel) -> impl Read + Send + Sync {
        WatchReader { watch: self, cancel, line: Cursor::default() }
    }

    fn change_line(&self, event_type: EventType, object: Arc<Object>) -> String {
        let json = match self.table {
            Some(format) => {
                let metadata = json!({ "resourceVersion": object.version.to_string() });
                format.table(&self.target, metadata, &[object]).to_string()
            }
            None if self.wants_only_metadata => partial_object(&object.content()["metadata"]).to_string(),
            None => object.typed_json(&self.target.api_version),
        };
        line(event_type.name(), &json)
    }

    fn bookmark_line(&self, version: u64, ends_initial_events: bool) -> String {
        let mut metadata = json!({ "resourceVersion": version.to_string() });
        if ends_initial_events {
            metadata["annotations"] = json!({ INITIAL_EVENTS_END: "true" });
        }
        let object = match self.table {
            Some(format) => format.table(&self.target, metadata, &[]),
            None if self.wants_only_metadata => partial_object(&metadata),
            None => {
                json!({ "kind": self.target.kind.name(), "apiVersion": self.target.api_version, "metadata": metadata })
            }
        };
        line("BOOKMARK", &object.to_string())
    }
}

fn line(event_type: &str, object: &str) -> String {
    format!("{{\"type\":\"{event_type}\",\"object\":{object}}}\n")
}

struct WatchReader {
    watch: Watch,
    cancel: Cancel,
    line: Cursor<String>,
}

impl Read for WatchReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.line.read(buffer)? {
            0 if !buffer.is_empty() => {
                self.line = Cursor::new(self.watch.next_line(&self.cancel).unwrap_or_default());
                self.line.read(buffer)
            }
            length => Ok(length),
        }
    }
}
