//! Serves small read-only pages over HTTP/1.1, one request to a connection.
//!
//! Invariant: no client keeps a thread for longer than [`LONGEST_CONNECTION`], or keeps a later client out.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::threads::{Pool, spawn_owner};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const LONGEST_REQUEST: Duration = Duration::from_secs(5);
const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
const LONGEST_FAREWELL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Response {
    /// The code and its phrase.
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: Arc<str>,
}

impl Response {
    pub const OK: &str = "200 OK";
    pub const NOT_FOUND: &str = "404 Not Found";
    pub const UNAVAILABLE: &str = "503 Service Unavailable";

    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n").into() }
    }
}

/// Gives the page at a path.
type Pages = Arc<dyn Fn(&str) -> Response + Send + Sync>;

/// Dropping it frees the address.
pub struct Server {
    listener: Arc<TcpListener>,
}

impl Server {
    pub fn start(
        listener: TcpListener,
        pages: impl Fn(&str) -> Response + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (listener, pages): (_, Pages) = (Arc::new(listener), Arc::new(pages));
        let accepting = listener.clone();
        spawn_owner("http", move || accept_all(&accepting, &pages))?;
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

fn accept_all(listener: &TcpListener, pages: &Pages) {
    let pool = Pool::new("http-pool", MAX_CONNECTIONS as u32);
    let mut open: VecDeque<Weak<TcpStream>> = VecDeque::new();
    loop {
        let stream = match listener.accept() {
            Ok((stream, _)) => Arc::new(stream),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Such as having no descriptor left.
            Err(_) => {
                thread::sleep(PAUSE_AFTER_ERROR);
                continue;
            }
        };
        open.retain(|stream| stream.strong_count() > 0);
        if open.len() == MAX_CONNECTIONS {
            // A client in good faith is done in milliseconds, so the oldest is the one to go.
            if let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade()) {
                let _ = oldest.shutdown(Shutdown::Both);
            }
        }
        // Each descriptor counts against the daemon's limit, so few may wait for a thread.
        if pool.load().jobs < 2 * MAX_CONNECTIONS as u64 {
            open.push_back(Arc::downgrade(&stream));
            let pages = pages.clone();
            pool.run(move || converse(&stream, &pages), drop);
        }
    }
}

/// A socket's own timeouts hold for each read or write, so a client could renew them a byte at a time.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Timed<'_> {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.time_left()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.time_left()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn converse(stream: &TcpStream, pages: &Pages) -> io::Result<()> {
    let began = Instant::now();
    let mut client = Timed { stream, deadline: began + LONGEST_REQUEST };
    let (response, wants_body) = match read_request(&mut client) {
        Ok((method, path)) if method == "GET" || method == "HEAD" => (pages(&path), method == "GET"),
        Ok(_) => (Response::text("405 Method Not Allowed", "use GET or HEAD"), true),
        Err(refusal) => (refusal, true),
    };
    client.deadline = began + LONGEST_CONNECTION;
    let Response { status, content_type, body } = response;
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all(head.as_bytes())?;
    client.write_all(if wants_body { body.as_bytes() } else { &[] })?;

    // Closing with bytes unread resets the connection, and the client may then miss the answer.
    stream.shutdown(Shutdown::Write)?;
    client.deadline = client.deadline.min(Instant::now() + LONGEST_FAREWELL);
    io::copy(&mut client.take(1 << 20), &mut io::sink()).map(drop)
}

/// Returns the method, and the path without its query.
fn read_request(client: &mut Timed) -> Result<(String, String), Response> {
    let too_large = || {
        let advice = format!("send at most {MAX_HEADERS} headers, in {MAX_HEAD_BYTES} bytes");
        Response::text("431 Request Header Fields Too Large", &advice)
    };
    let (mut head, mut filled) = (vec![0; MAX_HEAD_BYTES], 0);
    while filled < head.len() {
        filled += client.read(&mut head[filled..]).ok().filter(|count| *count > 0).ok_or_else(|| {
            let advice = format!("send the whole request within {} s", LONGEST_REQUEST.as_secs());
            Response::text("408 Request Timeout", &advice)
        })?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&head[..filled]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok((request.method.unwrap_or_default().into(), path.unwrap_or_default().into()));
            }
            Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
            Err(cause) => {
                return Err(Response::text("400 Bad Request", &format!("{cause}; use HTTP/1.1 without TLS")));
            }
        }
    }
    Err(too_large())
}
