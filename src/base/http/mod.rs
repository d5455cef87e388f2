//! Serves HTTP/1.1, with a thread for each connection.
//!
//! Invariant: a client that holds an idle connection open cannot keep a later client out.

mod message;

use std::collections::VecDeque;
use std::io::{self, BufReader};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::threads::{Cancel, Pool, spawn_named, when_ready};
use super::timed::Timed;

pub use message::{BodyError, Request, Response};

pub const LONGEST_REQUEST: Duration = Duration::from_secs(5);
const MAX_PAGE_CONNECTIONS: usize = 64;
const LONGEST_PAGE: Duration = Duration::from_secs(30);
/// How long a connection that is being closed waits for the client's remaining bytes.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

type Handler = Arc<dyn Fn(&Connection) -> io::Result<()> + Send + Sync>;

pub type TlsStream<'a> = StreamOwned<ServerConnection, Timed<&'a TcpStream>>;

pub struct Connection {
    stream: TcpStream,
    is_busy: AtomicBool,
    /// Whether the client has ever kept it busy. Only a client that is let in can.
    has_been_busy: AtomicBool,
}

impl Connection {
    pub fn until(&self, deadline: Instant) -> Timed<&TcpStream> {
        Timed { stream: &self.stream, deadline }
    }

    /// Returns once the handshake is complete.
    pub fn accept_tls(&self, config: Arc<ServerConfig>) -> io::Result<TlsStream<'_>> {
        let session = ServerConnection::new(config).map_err(io::Error::other)?;
        let mut stream = StreamOwned::new(session, self.until(Instant::now() + LONGEST_REQUEST));
        stream
            .conn
            .complete_io(&mut stream.sock)
            .inspect_err(|cause| log::debug!("a TLS handshake failed: {cause}"))?;
        Ok(stream)
    }

    /// Returns a signal that fires once the client has closed its end, or the connection has ended.
    pub fn hang_up(&self) -> io::Result<Cancel> {
        let (open, closed) = Cancel::pair();
        when_ready(Arc::new(self.stream.try_clone()?), EventFlags::RDHUP, move || drop(open))?;
        Ok(closed)
    }

    /// Runs `work`. During that time the connection is not closed to make room for a new one.
    pub fn while_busy<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_busy.store(true, SeqCst);
        self.has_been_busy.store(true, SeqCst);
        let result = work();
        self.is_busy.store(false, SeqCst);
        result
    }

    /// Stops sending, and reads what the client still sends. Closing with unread bytes would reset the
    /// connection, and the client might then miss the answer.
    fn end(&self) -> io::Result<()> {
        self.stream.shutdown(Shutdown::Write)?;
        io::copy(&mut self.until(Instant::now() + LONGEST_DRAIN), &mut io::sink()).map(drop)
    }
}

impl Drop for Connection {
    /// Closing alone would not end a connection whose descriptor `hang_up` has copied.
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Dropping the server frees its address.
pub struct Server {
    listener: Arc<TcpListener>,
}

impl Server {
    /// Serves small read-only pages by their paths. Each connection gets one page.
    pub fn of_pages(
        listener: TcpListener,
        pages: impl Fn(&str) -> Response + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Self::start(listener, MAX_PAGE_CONNECTIONS, move |connection| serve_page(connection, &pages))
    }

    pub fn start(
        listener: TcpListener,
        max_connections: usize,
        handler: impl Fn(&Connection) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(listener);
        let handler: Handler = Arc::new(handler);
        let accepting = listener.clone();
        spawn_named("http", move || accept_all(&accepting, max_connections, &handler))?;
        Ok(Self { listener })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // On Linux this stops the listening at once, and fails the `accept` under way with EINVAL.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn accept_all(listener: &TcpListener, max_connections: usize, handler: &Handler) {
    let pool = Pool::new("http-pool", max_connections as u32);
    let mut open: VecDeque<Weak<Connection>> = VecDeque::new();
    loop {
        let connection = match listener.accept() {
            Ok((stream, _)) => {
                Arc::new(Connection { stream, is_busy: false.into(), has_been_busy: false.into() })
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // The error may pass, as when the process has no descriptor left.
            Err(_) => {
                thread::sleep(PAUSE_AFTER_ERROR);
                continue;
            }
        };
        open.retain(|it| it.strong_count() > 0);
        if open.len() >= max_connections {
            make_room(&mut open);
        }
        // Only a few connections may wait for a thread, because each counts against the daemon's limit on
        // descriptors.
        if pool.unfinished_tasks() < 2 * max_connections as u64 {
            open.push_back(Arc::downgrade(&connection));
            // An answer may take several writes, and no write should wait for the client to acknowledge the
            // previous one.
            let _ = connection.stream.set_nodelay(true);
            let handler = handler.clone();
            pool.run(move || handler(&connection).and(connection.end()), drop);
        }
    }
}

/// Closes the oldest idle connection. A well-behaved client finishes in milliseconds, or connects again.
///
/// If more than an eighth of the connections have never been busy, it closes the oldest of those instead. So clients
/// that only connect cannot push out those that make requests, and a client that has just connected is spared.
fn make_room(open: &mut VecDeque<Weak<Connection>>) {
    let positions_without = |flag: fn(&Connection) -> &AtomicBool| {
        let lacks_it = |position: &usize| open[*position].upgrade().is_none_or(|it| !flag(&it).load(SeqCst));
        Vec::from_iter((0..open.len()).filter(lacks_it))
    };
    let unused = positions_without(|it| &it.has_been_busy);
    let closable = if unused.len() > open.len() / 8 { unused } else { positions_without(|it| &it.is_busy) };
    if let Some(oldest) = closable.first().and_then(|position| open.remove(*position)?.upgrade()) {
        let _ = oldest.stream.shutdown(Shutdown::Both);
    }
}

fn serve_page(connection: &Connection, pages: impl Fn(&str) -> Response) -> io::Result<()> {
    let began = Instant::now();
    let mut client = connection.until(began + LONGEST_REQUEST);
    let (response, wants_body) = match Request::read(&mut BufReader::new(&mut client)) {
        Ok(Request { method, path, .. }) if method == "GET" || method == "HEAD" => {
            (pages(&path), method == "GET")
        }
        Ok(_) => (Response::text(Response::WRONG_METHOD, "use GET or HEAD"), true),
        Err(refusal) => (refusal, true),
    };
    client.deadline = began + LONGEST_PAGE;
    response.write(client, "Allow: GET, HEAD\r\nConnection: close\r\n", wants_body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_made_at_the_cost_of_strangers_only_if_they_are_many() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        for (unused, closed) in [(0, 0), (2, 0), (3, 13), (16, 0)] {
            let connect = |position| {
                let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                let has_been_busy = (position < 16 - unused).into();
                Arc::new(Connection { stream, is_busy: false.into(), has_been_busy })
            };
            let all = Vec::from_iter((0..16).map(connect));
            let mut open = all.iter().map(Arc::downgrade).collect();
            make_room(&mut open);
            assert_eq!(all.iter().position(|it| Arc::weak_count(it) == 0), Some(closed), "{unused}");
        }
    }
}
