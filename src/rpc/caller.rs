//! Who has sent a request. grpcio does not tell us that, but it names the connection's descriptor, which we
//! gave it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use grpcio::RpcContext;
use rustix::event::PollFlags;

use super::Peer;
use crate::base::threads::is_ready;

#[derive(Clone)]
pub struct Caller {
    pub peer: Peer,
    stream: Arc<UnixStream>,
}

impl Caller {
    pub(super) fn of(call: &RpcContext) -> io::Result<Self> {
        Self::of_stream(connection_of(call)?.try_clone_to_owned()?.into())
    }

    pub fn of_stream(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { peer: Peer::of(&stream)?, stream: Arc::new(stream) })
    }

    /// Returns the caller's user. Unlike [`Self::of`], this opens no new descriptor.
    pub(super) fn uid_of(call: &RpcContext) -> Option<u32> {
        Some(Peer::of(&connection_of(call).ok()?).ok()?.uid)
    }

    pub fn has_gone(&self) -> bool {
        is_ready(&self.stream, PollFlags::RDHUP)
    }
}

/// The descriptor is the caller's connection.
impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn connection_of<'a>(call: &'a RpcContext) -> io::Result<BorrowedFd<'a>> {
    let name = call.peer();
    let number = name.strip_prefix("fd:").and_then(|number| number.parse::<RawFd>().ok());
    let number = number.ok_or_else(|| io::Error::other(format!("gRPC calls the connection {name:?}")))?;
    // SAFETY: gRPC closes the descriptor only when it destroys the transport, which `call` keeps alive.
    // So the number cannot have passed to another client's connection.
    Ok(unsafe { BorrowedFd::borrow_raw(number) })
}
