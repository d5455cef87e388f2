//! Counts and times what happens. One thread owns the figures, and the others send it samples.

mod history;
mod pod_resources;
mod slow_calls;

use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crossbeam_channel::{Sender, unbounded};
use prometheus::proto::MetricFamily;

use crate::base::threads::{NoAnswer, Probe, ask, spawn_named, tell};
use history::History;
use slow_calls::SlowCalls;

pub use slow_calls::SlowCall;

/// The recorder takes samples when this many wait, or when it is asked for the figures. Waking it for each would slow
/// every call.
const SAMPLES_PER_BATCH: usize = 64;

/// Like the logger, it is global, so that it does not have to be passed to every call.
static INBOX: OnceLock<Inbox> = OnceLock::new();

struct Inbox {
    messages: Sender<Message>,
    samples: Sender<Sample>,
}

pub enum Sample {
    /// A device plugin called Register, whatever came of it.
    RegisterCall {
        resource: String,
    },
    /// A call to Allocate, which also counts as a [`Self::Call`].
    Allocate {
        resource: String,
        call: Exchange,
    },
    Registered {
        plugin_type: String,
        route: &'static str,
        took: Duration,
    },
    RegistrationFailed {
        plugin_type: String,
        route: &'static str,
        reason: &'static str,
    },
    /// The code is unset if there was no answer.
    ApiRequest {
        method: String,
        code: Option<u16>,
    },
    /// The calls to DRA drivers for one grant.
    DraOperation {
        operation: &'static str,
        failed: bool,
        took: Duration,
    },
    /// A call that we made to a plugin.
    Call(Exchange),
    /// A call that we answered.
    Request(Exchange),
}

pub struct Exchange {
    /// The method's path in gRPC's form, `/package.Service/Method`.
    pub path: &'static str,
    pub code: grpcio::RpcStatusCode,
    pub took: Duration,
}

enum Message {
    TakeSamples,
    Slow(Weak<SlowCall>),
    ListSlow(Sender<Vec<Arc<SlowCall>>>),
    Gather(Sender<Vec<MetricFamily>>),
    Ping(Sender<()>),
}

/// Does nothing in a process that has not started a [`Recorder`].
pub fn record(sample: Sample) {
    if let Some(inbox) = INBOX.get() {
        let _ = inbox.samples.send(sample);
        if inbox.samples.len() >= SAMPLES_PER_BATCH {
            tell(&inbox.messages, Message::TakeSamples);
        }
    }
}

pub struct Recorder(Sender<Message>);

impl Recorder {
    pub fn start() -> io::Result<Self> {
        let mut history = History::new().map_err(io::Error::other)?;
        let (inbox, messages) = unbounded();
        let (samples, waiting_samples) = unbounded();
        INBOX
            .set(Inbox { messages: inbox.clone(), samples })
            .map_err(|_| io::Error::other("a process has only one recorder"))?;
        spawn_named("metrics", move || {
            let mut slow_calls = SlowCalls::default();
            for message in messages {
                waiting_samples.try_iter().take(waiting_samples.len()).for_each(|sample| history.add(sample));
                match message {
                    Message::TakeSamples => {}
                    Message::Slow(call) => slow_calls.add(call),
                    Message::ListSlow(reply) => tell(&reply, slow_calls.waiting()),
                    Message::Gather(reply) => tell(&reply, history.gather()),
                    Message::Ping(reply) => tell(&reply, ()),
                }
            }
        })?;
        Ok(Self(inbox))
    }

    pub fn gather(&self) -> Result<Vec<MetricFamily>, NoAnswer> {
        ask("metrics", &self.0, Message::Gather)
    }

    pub fn slow_calls(&self) -> Result<Vec<Arc<SlowCall>>, NoAnswer> {
        ask("metrics", &self.0, Message::ListSlow)
    }

    pub fn probe(&self) -> Probe {
        Probe::new("metrics", &self.0, Message::Ping)
    }
}
