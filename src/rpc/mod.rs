//! gRPC over Unix sockets. Futures and grpcio's types stay inside this module.
//!
//! We connect and accept ourselves and give gRPC the descriptor. Its own dialler would reuse the connection
//! to a replaced socket's old process, and its own listener would unlink a live kubelet's socket.

mod admission;
mod allowance;
mod call_error;
mod caller;
mod client;
mod failure;
mod health;
mod listener;
mod server;
mod socket;
pub mod trace;

use std::io::Read;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use grpcio::{ChannelBuilder, EnvBuilder, Environment, GrpcSlice, Marshaller, MethodType};
use protobuf::{CodedInputStream, Message};

pub use admission::{Admission, Ticket};
pub use call_error::CallError;
pub use caller::Caller;
pub use client::{Connection, StreamItem, Unacknowledged};
pub use failure::{Failure, Outcome, await_answer};
pub use grpcio::RpcStatusCode as Code;
pub use health::check_health;
pub use listener::Server;
pub use server::{Feed, Service, Status};
pub use socket::{ConnectError, FileId, Peer, SocketFile, sockets_in};

#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod protos {
    include!(concat!(env!("PROTOS_DIR"), "/mod.rs"));
}

/// A gRPC method and its message types. `build.rs` makes one for each method in `protos/`.
pub struct Method<Request, Reply> {
    path: &'static str,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Method<Request, Reply> {
    pub const fn at(path: &'static str) -> Self {
        Self { path, types: PhantomData }
    }

    pub fn path(&self) -> &'static str {
        self.path
    }

    pub fn name(&self) -> &'static str {
        self.path.rsplit_once('/').map_or(self.path, |(_, name)| name)
    }

    /// Messages cross grpcio as bytes, so that pool threads decode them.
    fn raw(&self, ty: MethodType) -> grpcio::Method<Vec<u8>, Vec<u8>> {
        let bytes = || Marshaller {
            ser: |message: &Vec<u8>, slice| {
                *slice = GrpcSlice::from(message.as_slice());
                Ok(())
            },
            de: |mut reader| {
                let mut message = Vec::new();
                reader.read_to_end(&mut message).map_err(|cause| grpcio::Error::Codec(cause.into()))?;
                Ok(message)
            },
        };
        grpcio::Method { ty, name: self.path, req_mar: bytes(), resp_mar: bytes() }
    }
}

/// Decodes a message. This is stricter than `parse_from_bytes`, which accepts a nested message that is cut short.
pub fn decode<M: Message>(bytes: &[u8]) -> protobuf::Result<M> {
    let mut input = CodedInputStream::from_bytes(bytes);
    input.push_limit(bytes.len() as u64)?;
    M::parse_from(&mut input)
}

/// The settings of every connection. The features that they turn off cost memory, timers or pings, and a Unix socket
/// needs none of them.
fn channel_settings() -> ChannelBuilder {
    ChannelBuilder::new(environment())
        .http2_bdp_probe(false)
        .raw_cfg_int(c"grpc.enable_channelz".into(), 0)
        // gRPC takes the largest value for "never".
        .raw_cfg_int(c"grpc.keepalive_time_ms".into(), i32::MAX)
}

/// Returns the process's gRPC environment. One completion thread is enough, because it only forwards to channels.
fn environment() -> Arc<Environment> {
    static ENVIRONMENT: OnceLock<Arc<Environment>> = OnceLock::new();
    let start = || {
        grpcio::redirect_log();
        Arc::new(EnvBuilder::new().cq_count(1).name_prefix("grpc").build())
    };
    ENVIRONMENT.get_or_init(start).clone()
}
