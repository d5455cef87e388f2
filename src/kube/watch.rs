//! Follows a collection forever: lists it, then watches from where the list ended.
//!
//! Invariant: whoever applies the changes in order has the collection as it was at some moment.

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use ureq::http::Method;

use super::ApiPath;
use super::api::{Api, Content, LONGEST_SILENCE, List, Position, Reader, read_or_skip};
use super::error::{ApiError, GONE, NOT_FOUND, refusal};
use crate::base::threads::{Backoff, Streak};

/// The server stores no object of over 3 MiB, but JSON may take several times that.
const MAX_EVENT_BYTES: u64 = 32 << 20;
/// How often a kind that the server does not have is asked for again.
const ABSENT_KIND_PERIOD: Duration = Duration::from_secs(60);

/// Each stream asks the server for a random lifetime in this range.
const STREAM_SECONDS: Range<u16> = 300..600;

pub enum Change<T> {
    /// Replaces all that came before.
    Listed(Vec<T>),
    Put(T),
    Deleted(T),
    /// What was delivered may be out of date, until `Resumed` or `Listed`.
    Interrupted(ApiError),
    Resumed,
}

pub(super) struct Watch<T, Deliver> {
    pub api: Api,
    pub path: ApiPath,
    pub read: Box<dyn Reader<T> + Send>,
    pub retries: Backoff,
    pub deliver: Deliver,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl<T, Deliver: FnMut(Change<T>)> Watch<T, Deliver> {
    pub fn run(mut self) {
        let mut version = None;
        let mut attempts = Streak::default();
        loop {
            let began = Instant::now();
            match self.follow(&mut version) {
                Ok(()) => {}
                Err(error) if error.is(GONE) => version = None,
                Err(error) if error.is(NOT_FOUND) && self.path.may_be_unknown() => {
                    version = None;
                    (self.deliver)(Change::Listed(Vec::new()));
                    std::thread::sleep(ABSENT_KIND_PERIOD);
                }
                Err(error) => {
                    // A server that gave no answer may come back from a backup. A watch from our version would then
                    // stay silent until the server reaches it, so list again.
                    version.take_if(|_| error.code.is_none());
                    (self.deliver)(Change::Interrupted(error));
                }
            }
            std::thread::sleep(attempts.next_scattered_wait(self.retries, began));
        }
    }

    /// Returns when the stream ends. `version` is then the version to continue from.
    fn follow(&mut self, version: &mut Option<String>) -> Result<(), ApiError> {
        let version = match version {
            Some(version) => version,
            None => {
                let List { items, version: listed } = self.api.list(&self.path, &self.read)?;
                (self.deliver)(Change::Listed(items));
                version.insert(listed)
            }
        };
        self.api.stream(&self.path, version, &self.read, &mut self.deliver)
    }
}

impl Api {
    /// Delivers `Resumed`, and then each change after `version`, until the stream ends or the client is cancelled.
    /// Advances `version` with each event. The error 410 means that the changes are not available, and that the
    /// caller has to list.
    pub fn stream<T>(
        &self,
        path: &ApiPath,
        version: &mut String,
        read: impl Reader<T>,
        mut deliver: impl FnMut(Change<T>),
    ) -> Result<(), ApiError> {
        #[derive(Deserialize)]
        struct Stamped {
            metadata: Position,
        }
        let lifetime = fastrand::u16(STREAM_SECONDS).to_string();
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &lifetime),
        ];
        let mut stream = BufReader::new(self.send(&Method::GET, path, &query, Content::None)?.into_reader());
        deliver(Change::Resumed);
        let lost = || refusal(self, GONE, path, &Value::Null);
        while !self.cancel.is_cancelled() {
            let mut line = Vec::new();
            let began = Instant::now();
            // If the stream has broken for a reason that lasts, the next request says so.
            let _ = stream.by_ref().take(MAX_EVENT_BYTES).read_until(b'\n', &mut line);
            if !line.ends_with(b"\n") && (line.len() as u64) < MAX_EVENT_BYTES {
                let was_silent = began.elapsed() > LONGEST_SILENCE / 2;
                return if was_silent && self.is_behind(path, version)? { Err(lost()) } else { Ok(()) };
            }
            // An event that cannot be read counts as lost changes, since a new list gets past it.
            let garbled = |_| lost();
            let WatchEvent { r#type, object } = serde_json::from_slice(&line).map_err(garbled)?;
            let change = match &*r#type {
                "ERROR" => {
                    let status: Value = serde_json::from_str(object.get()).map_err(garbled)?;
                    let code = status["code"].as_u64().and_then(|code| code.try_into().ok());
                    return Err(refusal(self, code.unwrap_or(GONE), path, &status));
                }
                "ADDED" | "MODIFIED" => read_or_skip(path, object, &read).map(Change::Put),
                "DELETED" => read_or_skip(path, object, &read).map(Change::Deleted),
                _ => None,
            };
            *version =
                serde_json::from_str::<Stamped>(object.get()).map_err(garbled)?.metadata.resource_version;
            if let Some(change) = change {
                deliver(change);
            }
        }
        Ok(())
    }
}
