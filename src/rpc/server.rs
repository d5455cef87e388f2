//! Serves gRPC on a Unix socket, with each request handled on a pool thread.

use std::io;
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures_channel::{mpsc, oneshot};
use futures_util::{SinkExt, StreamExt};
use grpcio::{MethodType, RpcContext, RpcStatus, ServerBuilder, ServiceBuilder, WriteFlags};
use protobuf::Message;

use super::admission::{Admission, REQUESTS};
use super::environment::{channel_settings, environment};
use super::trace::{self, Body, Entry};
use super::{Caller, Code, Method, Peer, Server, decode};
use crate::base::error::{Denied, Invalid};
use crate::base::files::advice;
use crate::base::text::clipped;
use crate::base::threads::{NoAnswer, Pool, note_hand_off};
use crate::telemetry::metrics::{self, Exchange, Sample};

const MAX_REQUEST_BYTES: i32 = 1 << 20;
/// How many messages of a stream may wait for a slow client.
const FEED_CAPACITY: usize = 16;
/// Further calls queue inside gRPC. Its default of 1,024 slots only costs memory.
const REQUEST_SLOTS: usize = 8;

/// Why a request failed.
#[derive(Debug)]
pub struct Status(RpcStatus);

impl Status {
    pub fn new(code: Code, message: impl ToString) -> Self {
        // The message travels in a header, and clients drop headers over 8 KiB.
        Self(RpcStatus::with_message(code, clipped(&message.to_string())))
    }

    pub fn code(&self) -> Code {
        self.0.code()
    }

    pub fn message(&self) -> &str {
        self.0.message()
    }
}

impl From<Invalid> for Status {
    fn from(error: Invalid) -> Self {
        Self::new(Code::INVALID_ARGUMENT, error)
    }
}

impl From<Denied> for Status {
    fn from(error: Denied) -> Self {
        Self::new(Code::PERMISSION_DENIED, error)
    }
}

impl From<NoAnswer> for Status {
    fn from(error: NoAnswer) -> Self {
        Self::new(Code::INTERNAL, error)
    }
}

/// The sending side of a server stream. Dropping it ends the stream.
pub struct Feed(mpsc::Sender<Vec<u8>>);

impl Feed {
    /// Queues a message without blocking. False means that the client has gone or has stopped reading.
    pub fn send(&mut self, message: &impl Message) -> bool {
        message.write_to_bytes().is_ok_and(|bytes| self.send_encoded(bytes))
    }

    pub fn send_encoded(&mut self, message: Vec<u8>) -> bool {
        self.0.try_send(message).is_ok()
    }

    /// False once a message could not be delivered.
    pub fn is_open(&self) -> bool {
        !self.0.is_closed()
    }
}

type OnConnection = Box<dyn Fn(Peer) + Send>;

/// The methods that one socket serves.
pub struct Service {
    methods: ServiceBuilder,
    pool: Pool,
    admission: Admission,
    on_connection: OnConnection,
    max_request_bytes: i32,
}

impl Service {
    /// How many unary requests may be under way on one socket, of all its users together.
    pub const MAX_REQUESTS: u32 = (REQUESTS.admins + REQUESTS.all_members) as u32;

    pub fn new(pool: &Pool) -> Self {
        Self {
            methods: ServiceBuilder::new(),
            pool: pool.clone(),
            admission: Admission::together(),
            on_connection: Box::new(|_| {}),
            max_request_bytes: MAX_REQUEST_BYTES,
        }
    }

    /// Makes a service for a socket that members use too. Each user has limits of their own there.
    pub fn admitting(pool: &Pool, admission: Admission) -> Self {
        Self { admission, ..Self::new(pool) }
    }

    /// `notice` sees the peer of each connection that is admitted, and must not block.
    pub fn on_connection(self, notice: impl Fn(Peer) + Send + 'static) -> Self {
        Self { on_connection: Box::new(notice), ..self }
    }

    pub fn with_request_limit(self, max_request_bytes: i32) -> Self {
        Self { max_request_bytes, ..self }
    }

    pub fn unary<Request: Message, Reply: Message>(
        self,
        method: &Method<Request, Reply>,
        handler: impl Fn(Request) -> Result<Reply, Status> + Send + Sync + 'static,
    ) -> Self {
        self.unary_with(method, |_| (), move |(), request| handler(request))
    }

    /// Gives the handler the caller's user ID. Unlike [`Self::unary_by_caller`], this also works when the
    /// daemon has run out of descriptors.
    pub fn unary_by_user<Request: Message, Reply: Message>(
        self,
        method: &Method<Request, Reply>,
        handler: impl Fn(u32, Request) -> Result<Reply, Status> + Send + Sync + 'static,
    ) -> Self {
        let unknown = || Status::new(Code::ABORTED, "cannot tell who calls; try again");
        self.unary_with(method, Caller::uid_of, move |uid, request| {
            handler(uid.ok_or_else(unknown)?, request)
        })
    }

    /// For a method whose answer depends on who asks.
    pub fn unary_by_caller<Request: Message, Reply: Message>(
        self,
        method: &Method<Request, Reply>,
        handler: impl Fn(Caller, Request) -> Result<Reply, Status> + Send + Sync + 'static,
    ) -> Self {
        let unknown = |cause| {
            Status::new(
                Code::ABORTED,
                format!("cannot tell who calls: {cause}; {}", advice(&cause, "try again")),
            )
        };
        self.unary_with(method, Caller::of, move |caller, request| handler(caller.map_err(unknown)?, request))
    }

    /// `inspect` runs on the completion thread, and must not block.
    fn unary_with<Request: Message, Reply: Message, Facts: Send + 'static>(
        mut self,
        method: &Method<Request, Reply>,
        inspect: fn(&RpcContext) -> Facts,
        handler: impl Fn(Facts, Request) -> Result<Reply, Status> + Send + Sync + 'static,
    ) -> Self {
        let answer = Arc::new(move |facts: Facts, bytes: Vec<u8>| {
            let malformed =
                |cause| Status::new(Code::INVALID_ARGUMENT, format!("malformed request: {cause}"));
            let reply = handler(facts, decode(&bytes).map_err(malformed)?)?;
            reply.write_to_bytes().map_err(|cause| Status::new(Code::INTERNAL, cause))
        });
        let pool = self.pool.clone();
        let admission = self.admission.clone();
        let path = method.path();
        self.methods =
            self.methods.add_unary_handler(&method.raw(MethodType::Unary), move |call, bytes, sink| {
                let began = Instant::now();
                let request = Body::of(&bytes);
                let record = move |answer: &_| record(path, began, request, answer);
                let ticket = match admission.admit_request(|| Caller::uid_of(&call), bytes.len()) {
                    Ok(ticket) => ticket,
                    Err(busy) => {
                        record(&Err(busy.clone().into()));
                        let refused = sink.fail(Status::from(busy).0);
                        return call.spawn(async { drop(refused.await) });
                    }
                };
                let answer = answer.clone();
                let facts = inspect(&call);
                let (finish, finished) = oneshot::channel();
                pool.run(
                    move || answer(facts, bytes),
                    move |result| {
                        drop(ticket);
                        let result = result.unwrap_or_else(|cause| Err(Status::new(Code::INTERNAL, cause)));
                        record(&result);
                        note_hand_off("a reply");
                        let _ = finish.send(result);
                    },
                );
                call.spawn(async {
                    // Sending fails only when the client has gone.
                    let _ = match finished.await {
                        Ok(Ok(reply)) => sink.success(reply).await,
                        Ok(Err(status)) => sink.fail(status.0).await,
                        Err(oneshot::Canceled) => Ok(()),
                    };
                });
            });
        self
    }

    /// Serves a stream whose request carries nothing. `opened` must not block.
    pub fn stream<Request, Reply>(
        mut self,
        method: &Method<Request, Reply>,
        opened: impl Fn(Feed) + Clone + Send + 'static,
    ) -> Self {
        let method = method.raw(MethodType::ServerStreaming);
        self.methods = self.methods.add_server_streaming_handler(&method, move |call, _, mut sink| {
            let (feed, mut messages) = mpsc::channel(FEED_CAPACITY);
            opened(Feed(feed));
            call.spawn(async move {
                while let Some(message) = messages.next().await {
                    if sink.send((message, WriteFlags::default())).await.is_err() {
                        return;
                    }
                }
                let _ = sink.close().await;
            });
        });
        self
    }

    /// Listens at `path`, where nothing may exist, on a socket file with `mode`.
    pub fn serve(self, path: &Path, mode: u32) -> io::Result<Server> {
        let settings = channel_settings().max_receive_message_len(self.max_request_bytes).build_args();
        let builder = ServerBuilder::new(environment())
            .channel_args(settings)
            .requests_slot_per_cq(REQUEST_SLOTS)
            .register_service(self.methods.build());
        let mut server = builder.build().map_err(io::Error::other)?;
        server.start();

        let on_connection = self.on_connection;
        Server::start(path, mode, self.admission, move |stream| {
            if let Ok(peer) = Peer::of(&stream) {
                on_connection(peer);
            }
            if stream.set_nonblocking(true).is_ok() {
                note_hand_off("a connection");
                // SAFETY: the descriptor is a connected, non-blocking socket, and gRPC becomes its only owner.
                unsafe { server.add_channel_from_fd(stream.into_raw_fd()) }
            }
        })
    }
}

fn record(method: &'static str, began: Instant, request: Option<Body>, answer: &Result<Vec<u8>, Status>) {
    let (code, error) = match answer {
        Ok(_) => (Code::OK, ""),
        Err(status) => (status.code(), status.message()),
    };
    let took = began.elapsed();
    metrics::record(Sample::Request(Exchange { path: method, code, took }));
    trace::record(|| {
        let reply = answer.as_deref().ok().and_then(Body::of);
        let status = Some((code, error.to_owned()));
        Entry { verb: "served", method, socket: None, took, request, reply, status }
    });
}
