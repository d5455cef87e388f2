//! Calls to one process, over one connection that is never redialled.

use std::io;
use std::net::Shutdown;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use grpcio::{CallOption, ClientSStreamReceiver, MethodType};
use protobuf::Message;
use protobuf::well_known_types::empty::Empty;
use rustix::event::epoll::EventFlags;

use super::environment::channel_settings;
use super::trace::{self, Body, Entry};
use super::waiting::await_call;
use super::{CallError, Code, ConnectError, Method, Peer, SocketFile, decode};
use crate::base::threads::{Cancel, when_ready};
use crate::telemetry::metrics::{self, Exchange, Sample, SlowCall};

const PING_NAME: &str = "a liveness probe";
/// No plugin has this method, so the plugin's gRPC library answers without involving the plugin. HTTP/2 pings would
/// not do: Go servers hang up on a client that pings within five minutes.
const PING: Method<Empty, Empty> = Method::at("/nodeplug.v1.Liveness/Ping");

/// Traces the `answer` to a ping, and fails unless it is one that a gRPC server gives.
fn conclude_ping(socket: &Path, began: Instant, answer: Result<(), CallError>) -> Result<(), CallError> {
    trace::record(|| Entry {
        took: began.elapsed(),
        status: Some((answer.as_ref().map_or_else(CallError::code, |()| Code::OK), String::new())),
        ..Entry::at("called", PING.path(), socket)
    });
    match answer {
        Err(error) if !error.has_code(Code::UNIMPLEMENTED) => Err(error),
        _ => Ok(()),
    }
}

pub enum StreamItem {
    Message(Unacknowledged),
    End(Result<(), CallError>),
}

/// An encoded message. Its stream delivers nothing more until this is dropped.
pub struct Unacknowledged {
    pub bytes: Vec<u8>,
    _resume: oneshot::Sender<()>,
}

/// A probe that has not been answered yet times out when this is dropped.
#[must_use]
pub struct PendingPing {
    _has_time: oneshot::Sender<()>,
}

/// Dropping the last clone closes the connection, and so ends its streams.
#[derive(Clone)]
pub struct Connection(Arc<Open>);

struct Open {
    client: grpcio::Client,
    stream: Arc<UnixStream>,
    file: SocketFile,
    peer: Peer,
}

impl Drop for Open {
    fn drop(&mut self) {
        // It fails only if the peer has already gone.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl Connection {
    pub const MAX_PLUGIN_MESSAGE: i32 = 64 << 20;
    /// The limit for a unary reply. Only a device list may be larger, because a message can take many times its
    /// size once it is decoded.
    pub const MAX_PLUGIN_REPLY: usize = 4 << 20;

    /// Connects to exactly this file, and waits up to `patience` for its process to begin listening.
    pub fn to_file(file: &SocketFile, patience: Duration, cancel: &Cancel) -> Result<Self, ConnectError> {
        ConnectError::retry(patience, cancel, || Self::open(file.clone(), Self::MAX_PLUGIN_MESSAGE))
    }

    /// Connects to whichever socket is at `path` or appears there within `patience`.
    pub fn to_path(path: &Path, patience: Duration, cancel: &Cancel) -> Result<Self, ConnectError> {
        ConnectError::retry(patience, cancel, || Self::open(SocketFile::pin(path)?, Self::MAX_PLUGIN_MESSAGE))
    }

    /// Connects without waiting. Replies have no size limit, because a daemon's lists cover all of its plugins.
    pub fn to_daemon(path: &Path) -> Result<Self, ConnectError> {
        Self::open(SocketFile::pin(path)?, i32::MAX)
    }

    fn open(file: SocketFile, max_message: i32) -> Result<Self, ConnectError> {
        let stream = file.connect()?;
        let failed = |cause| ConnectError::new(file.path(), cause);
        let peer = Peer::of(&stream).map_err(failed)?;
        let descriptor = stream.try_clone().map_err(failed)?.into_raw_fd();
        let builder = channel_settings()
            // Servers built on tonic reset streams whose authority is a path.
            .default_authority("localhost")
            .max_receive_message_len(max_message);
        // SAFETY: the descriptor is a connected, non-blocking socket, and gRPC becomes its only owner.
        let channel = unsafe { builder.connect_from_fd("localhost", descriptor) };
        Ok(Self(Arc::new(Open {
            client: grpcio::Client::new(channel),
            stream: Arc::new(stream),
            file,
            peer,
        })))
    }

    pub fn file(&self) -> &SocketFile {
        &self.0.file
    }

    pub fn peer(&self) -> Peer {
        self.0.peer
    }

    /// Makes a unary call to a plugin, blocking until its reply, `timeout` or `cancel`.
    pub fn call<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Reply, CallError> {
        self.call_with_limit(method, request, timeout, cancel, Self::MAX_PLUGIN_REPLY)
    }

    pub fn call_with_limit<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        timeout: Duration,
        cancel: &Cancel,
        max_reply: usize,
    ) -> Result<Reply, CallError> {
        let (reply, exchange) = self.call_uncounted(method, request, timeout, cancel, max_reply);
        metrics::record(Sample::Call(exchange));
        reply
    }

    /// Like [`Self::call_with_limit`], but the caller must count the returned exchange in the metrics.
    pub fn call_uncounted<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        timeout: Duration,
        cancel: &Cancel,
        max_reply: usize,
    ) -> (Result<Reply, CallError>, Exchange) {
        let name = method.name();
        let began = Instant::now();
        let exchange = async {
            let mut replies = self.start(method, request, Some(timeout))?;
            Ok((replies.try_next().await?, replies.try_next().await?))
        };
        let exchange = exchange.map_err(|error| CallError::new(name, Some(timeout), error));
        let mut listing = None;
        let list_as_slow = || listing = Some(SlowCall::list(name, self.file().path(), began));
        let answer = await_call(name, exchange, timeout, cancel, list_as_slow);
        drop(listing);
        let traced = if let Ok((Some(bytes), _)) = &answer { Body::of(bytes) } else { None };
        let malformed = |cause| CallError::Malformed { method: name, cause };
        let reply = answer.and_then(|messages| match messages {
            (Some(bytes), None) if bytes.len() > max_reply => {
                Err(malformed(format!("it has {} bytes, and the limit is {max_reply}", bytes.len())))
            }
            (Some(bytes), None) => decode(&bytes).map_err(|cause| malformed(cause.to_string())),
            _ => Err(malformed("it does not hold exactly one message".to_owned())),
        });
        let code = reply.as_ref().map_or_else(CallError::code, |_| Code::OK);
        let took = began.elapsed();
        trace::record(|| Entry {
            took,
            request: request.write_to_bytes().ok().and_then(|bytes| Body::of(&bytes)),
            reply: traced,
            status: CallError::status(reply.as_ref().map(drop)),
            ..Entry::at("called", method.path(), self.file().path())
        });
        (reply, Exchange { path: method.path(), code, took })
    }

    /// Opens a server stream. `deliver` must not block, and gets exactly one [`StreamItem::End`].
    pub fn subscribe<Request: Message, Reply>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        deliver: impl Fn(StreamItem) + Send + 'static,
    ) {
        let name = method.name();
        let path = method.path();
        let socket = self.file().path().to_owned();
        let began = Instant::now();
        let entry = move |verb| Entry { took: began.elapsed(), ..Entry::at(verb, path, &socket) };
        trace::record(|| entry("opened"));
        let started = self.start(method, request, None);
        self.0.client.spawn(async move {
            let end = match started {
                Err(error) => Err(error),
                Ok(mut replies) => loop {
                    match replies.next().await {
                        Some(Ok(bytes)) => {
                            trace::record(|| Entry { reply: Body::of(&bytes), ..entry("heard from") });
                            let (resume, acknowledged) = oneshot::channel();
                            deliver(StreamItem::Message(Unacknowledged { bytes, _resume: resume }));
                            let _ = acknowledged.await;
                        }
                        Some(Err(error)) => break Err(error),
                        None => break Ok(()),
                    }
                },
            };
            let end = end.map_err(|error| CallError::new(name, None, error));
            trace::record(|| Entry { status: CallError::status(end.as_ref().copied()), ..entry("ended") });
            deliver(StreamItem::End(end));
        });
    }

    /// Finds out whether a gRPC server answers, blocking until it does, `timeout` or `cancel`.
    pub fn ping(&self, timeout: Duration, cancel: &Cancel) -> Result<(), CallError> {
        let began = Instant::now();
        let answer = await_call(PING_NAME, self.start_ping(timeout), timeout, cancel, || {});
        conclude_ping(self.file().path(), began, answer)
    }

    /// Finds out whether a known gRPC server still answers. Any answer counts, even an error. The wait occupies
    /// no thread, and `report` must not block. Drop the result once `timeout` has passed.
    pub fn ping_then(
        &self,
        timeout: Duration,
        report: impl FnOnce(Result<(), CallError>) + Send + 'static,
    ) -> PendingPing {
        let socket = self.file().path().to_owned();
        let began = Instant::now();
        let answer = self.start_ping(timeout);
        let (has_time, is_late) = oneshot::channel();
        self.0.client.spawn(async move {
            let answer = match select(pin!(answer), is_late).await {
                Either::Left((answer, _)) => answer,
                Either::Right(_) => Err(CallError::TimedOut { method: PING_NAME, timeout }),
            };
            report(match conclude_ping(&socket, began, answer) {
                Err(error) if error.is_unanswered() => Err(error),
                _ => Ok(()),
            });
        });
        PendingPing { _has_time: has_time }
    }

    fn start_ping(&self, timeout: Duration) -> impl Future<Output = Result<(), CallError>> + use<> {
        let started = self.start(&PING, &Empty::new(), Some(timeout));
        let answer = async { started?.try_next().await.map(drop) };
        answer.map_err(move |error| CallError::new(PING_NAME, Some(timeout), error))
    }

    /// Runs `callback`, which must not block, once either side closes the connection. Call it only once.
    ///
    /// This watches the socket itself, because asking a gRPC channel that was made from a descriptor for its
    /// state aborts the process.
    pub fn on_close(&self, callback: impl FnOnce() + Send + 'static) -> io::Result<()> {
        when_ready(self.0.stream.clone(), EventFlags::RDHUP, callback)
    }

    /// Starts a call, and returns its replies as a stream. A unary call is the same on the wire, and is read
    /// this way because grpcio's unary reader panics when a server answers OK with no message.
    fn start<Request: Message, Reply>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        timeout: Option<Duration>,
    ) -> grpcio::Result<ClientSStreamReceiver<Vec<u8>>> {
        let options =
            timeout.map_or_else(CallOption::default, |timeout| CallOption::default().timeout(timeout));
        self.0.client.server_streaming(
            &method.raw(MethodType::ServerStreaming),
            &request.write_to_bytes()?,
            options,
        )
    }
}
