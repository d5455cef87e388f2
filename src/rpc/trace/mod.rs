//! `--trace`: a line in the log for each call that is made or served, and for each message of a stream.
//!
//! A thread of its own decodes and writes, so that a slow log delays no call.

mod render;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use once_cell::sync::OnceCell;
use serde_json::Map;

use super::Code;
use crate::base::threads::{spawn_named, tell};
use crate::telemetry::logging;
use render::Schema;

const MAX_WAITING: usize = 4096;
const MAX_SHOWN_BYTES: usize = 16 << 10;
/// How long a flush waits. It takes this long only if nobody reads the log.
const LONGEST_FLUSH: Duration = Duration::from_secs(2);

static IS_ON: AtomicBool = AtomicBool::new(false);
static WRITER: OnceCell<Sender<Message>> = OnceCell::new();
static LEFT_OUT: AtomicU64 = AtomicU64::new(0);

enum Message {
    Entry(Box<Entry>),
    Flush(Sender<()>),
}

pub(super) enum Body {
    Whole(Vec<u8>),
    TooLarge(usize),
}

impl Body {
    /// `None` while the trace is off, so that nothing is copied.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        if !IS_ON.load(Relaxed) {
            return None;
        }
        let fits = bytes.len() <= MAX_SHOWN_BYTES;
        Some(if fits { Self::Whole(bytes.to_vec()) } else { Self::TooLarge(bytes.len()) })
    }
}

#[derive(Default)]
pub(super) struct Entry {
    /// What happened, such as "called".
    pub verb: &'static str,
    pub method: &'static str,
    pub socket: Option<PathBuf>,
    /// How long the call took. For a stream, this is the time since it was opened.
    pub took: Duration,
    pub request: Option<Body>,
    pub reply: Option<Body>,
    pub status: Option<(Code, String)>,
}

impl Entry {
    pub fn at(verb: &'static str, method: &'static str, socket: &Path) -> Self {
        Self { verb, method, socket: Some(socket.to_owned()), ..Self::default() }
    }
}

pub fn switch(on: bool) {
    let start = || {
        let (writer, messages) = bounded(MAX_WAITING);
        spawn_named("trace", move || write(&messages)).map(|()| writer)
    };
    if on && let Err(cause) = WRITER.get_or_try_init(start) {
        log::warn!("cannot start a thread for --trace: {cause}; raise the limit on tasks");
        return;
    }
    IS_ON.store(on, Relaxed);
}

/// Returns once all that has been recorded is in the log.
pub fn flush() {
    let (done, flushed) = bounded(1);
    if WRITER.get().is_some_and(|writer| writer.send_timeout(Message::Flush(done), LONGEST_FLUSH).is_ok()) {
        let _ = flushed.recv_timeout(LONGEST_FLUSH);
    }
}

/// Never blocks, and makes the entry only while the trace is on.
pub(super) fn record(entry: impl FnOnce() -> Entry) {
    if let Some(writer) = WRITER.get().filter(|_| IS_ON.load(Relaxed))
        && writer.try_send(Message::Entry(Box::new(entry()))).is_err()
    {
        LEFT_OUT.fetch_add(1, Relaxed);
    }
}

fn write(messages: &Receiver<Message>) {
    let schema = Schema::load();
    for message in messages {
        match message {
            Message::Entry(entry) => {
                let name = entry.method.rsplit('/').next().unwrap_or_default();
                logging::trace(&format!("{} {name}", entry.verb), &schema.fields(*entry));
            }
            Message::Flush(done) => tell(&done, ()),
        }
        if messages.is_empty()
            && let count @ 1.. = LEFT_OUT.swap(0, Relaxed)
        {
            logging::trace(&format!("left out {count} lines, as the log is read too slowly"), &Map::new());
        }
    }
}
