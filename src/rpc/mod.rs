//! gRPC over Unix sockets. Futures and grpcio's types stay inside this module.
//!
//! We connect and accept ourselves and give gRPC the descriptor. Its own dialler would reuse the connection
//! to a replaced socket's old process, and its own listener would unlink a live kubelet's socket.

mod admission;
mod allowance;
mod call_error;
mod caller;
mod client;
mod environment;
mod failure;
mod health;
mod listener;
mod server;
mod socket;
pub mod trace;
mod waiting;

use std::io::Read;
use std::marker::PhantomData;

use grpcio::{GrpcSlice, Marshaller, MethodType};
use protobuf::{CodedInputStream, Message};

pub use admission::{Admission, Ticket};
pub use call_error::CallError;
pub use caller::Caller;
pub use client::{Connection, PendingPing, StreamItem, Unacknowledged};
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
