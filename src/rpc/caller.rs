//! Who is behind a request. grpcio does not say, but it names the descriptor that we gave it.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use grpcio::RpcContext;
use rustix::event::PollFlags;

use super::Peer;
use crate::threads::is_ready;

#[derive(Clone)]
pub struct Caller {
    pub peer: Peer,
    stream: Arc<UnixStream>,
}

impl Caller {
    pub(super) fn of(call: &RpcContext) -> io::Result<Self> {
        let name = call.peer();
        let number = name.strip_prefix("fd:").and_then(|number| number.parse::<RawFd>().ok());
        let number = number.ok_or_else(|| io::Error::other(format!("gRPC calls the connection {name:?}")))?;
        // SAFETY: gRPC closes the descriptor only when it destroys the transport, which `call` keeps alive.
        // So the number cannot have passed to another client's connection.
        let stream = UnixStream::from(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?);
        Ok(Self { peer: Peer::of(&stream)?, stream: Arc::new(stream) })
    }

    pub fn has_gone(&self) -> bool {
        is_ready(&self.stream, PollFlags::RDHUP)
    }
}
