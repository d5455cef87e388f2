//! Gives a socket one deadline for all of its reads and writes. Its own timeouts apply to each call, so a client could
//! renew them by sending one byte at a time.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::net::sockopt::{Timeout, set_socket_timeout};

const MAX_WRITE_BYTES: usize = 32 << 10;

pub struct Timed<S> {
    pub stream: S,
    pub deadline: Instant,
}

impl<S: AsFd> Timed<S> {
    fn limit_next(&self, call: Timeout) -> io::Result<()> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(set_socket_timeout(&self.stream, call, Some(left))?)
    }
}

impl<S: AsFd + Read> Read for Timed<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.limit_next(Timeout::Recv)?;
        self.stream.read(buffer)
    }
}

impl<S: AsFd + Write> Write for Timed<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.limit_next(Timeout::Send)?;
        // On a Unix socket the timeout applies to each wait within one call, so a call must be short.
        self.stream.write(&bytes[..bytes.len().min(MAX_WRITE_BYTES)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
