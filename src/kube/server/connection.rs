//! One client's connection to the built-in API server: TLS, the token, and requests one after another.

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ServerConfig;
use subtle::ConstantTimeEq;
use ureq::http::StatusCode;

use super::Server;
use super::accounts::{Account, Accounts};
use super::error::Refusal;
use super::request::{JSON, MAX_BODY_BYTES, Reply, Request};
use super::watch::Watch;
use crate::base::http::{self, BodyError, Connection, LONGEST_REQUEST, TlsStream};
use crate::base::text::printable;

pub const MAX_CONNECTIONS: usize = 512;
/// This is longer than client-go keeps an idle connection, so that we close none as a request arrives.
const LONGEST_IDLE: Duration = Duration::from_secs(120);
/// How long a client may take to read a reply, or one event of a watch.
const LONGEST_WRITE: Duration = Duration::from_secs(60);
const MAX_CLIENT_NAME: usize = 64;
/// Headers must stay small, and an object can have many unknown fields.
const MAX_WARNINGS: usize = 8;

/// The tokens that let a client in.
pub struct Tokens {
    pub of_kubeconfig: String,
    pub accounts: Accounts,
}

pub fn converse(
    server: &Server,
    connection: &Connection,
    tls: Arc<ServerConfig>,
    tokens: &Tokens,
) -> io::Result<()> {
    let mut client = BufReader::new(connection.accept_tls(tls)?);
    // A client that has not shown a token gets no time to idle.
    let mut patience = LONGEST_REQUEST;
    loop {
        client.get_mut().sock.deadline = Instant::now() + patience;
        if client.fill_buf()?.is_empty() {
            return Ok(());
        }
        client.get_mut().sock.deadline = Instant::now() + LONGEST_REQUEST;
        let head = match http::Request::read(&mut client) {
            Ok(head) => head,
            Err(response) => return response.write(client.get_mut(), "Connection: close\r\n", true),
        };
        let is_last = match tokens.authenticate(&head) {
            Ok(account) => connection
                .while_busy(|| answer(server, connection, &head, account.as_ref(), tokens, &mut client))?,
            Err(refusal) => refuse(&refusal, client.get_mut())?,
        };
        if is_last {
            client.get_mut().conn.send_close_notify();
            return client.get_mut().flush();
        }
        patience = LONGEST_IDLE;
    }
}

impl Tokens {
    /// Returns the client's service account, or `None` if it has the kubeconfig's token.
    fn authenticate(&self, head: &http::Request) -> Result<Option<Account>, Refusal> {
        let token = bearer_token(head).ok_or_else(Refusal::unauthorized)?;
        if token.as_bytes().ct_eq(self.of_kubeconfig.as_bytes()).into() {
            return Ok(None);
        }
        self.accounts.behind(token).map(Some).ok_or_else(Refusal::unauthorized)
    }
}

fn bearer_token(head: &http::Request) -> Option<&str> {
    let (scheme, token) = head.header("authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Returns whether the connection is to be closed.
fn answer(
    server: &Server,
    connection: &Connection,
    head: &http::Request,
    account: Option<&Account>,
    tokens: &Tokens,
    client: &mut BufReader<TlsStream>,
) -> io::Result<bool> {
    if head.has_header("expect", "100-continue") {
        client.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let body = match head.read_body(client, MAX_BODY_BYTES) {
        Ok(body) => body,
        Err(error) => {
            let refusal = match error {
                BodyError::TooLarge => Refusal::too_large("the body", MAX_BODY_BYTES),
                BodyError::Incomplete => Refusal::bad_request(error),
            };
            return refuse(&refusal, client.get_mut());
        }
    };
    let uri = format!("{}?{}", head.path, head.query);
    let name = client_name(head.header("user-agent").unwrap_or_default());
    let mut request =
        Request::new(&head.method, &uri, head.header("content-type").unwrap_or_default(), &body);
    request.accept = head.header("accept").unwrap_or_default();
    request.client = Some(&name);
    request.account = account;
    // The reply to HEAD has a body too, which must not be taken for the start of the next reply.
    let is_last = head.has_header("connection", "close") || head.method == "HEAD";
    match server.answer(&request) {
        Reply::Whole { code, content_type, body, warnings } => {
            send(code, content_type, &body, &warnings, is_last, client.get_mut()).map(|()| is_last)
        }
        Reply::Stream(watch) => {
            let has_valid_token = || tokens.authenticate(head).is_ok();
            stream_events(*watch, has_valid_token, connection, client.get_mut()).map(|()| true)
        }
    }
}

/// client-go begins its User-Agent with the name of the program and a slash.
fn client_name(agent: &str) -> String {
    let name: String = agent.chars().take_while(|c| !"/ ".contains(*c)).take(MAX_CLIENT_NAME).collect();
    if name.is_empty() { "a client without a name".to_owned() } else { name }
}

/// Returns true, since the connection is to be closed.
fn refuse(refusal: &Refusal, stream: &mut TlsStream) -> io::Result<bool> {
    send(refusal.code, JSON, &refusal.to_json().to_string(), &[], true, stream).map(|()| true)
}

fn send(
    code: u16,
    content_type: &str,
    body: &str,
    warnings: &[String],
    is_last: bool,
    stream: &mut TlsStream,
) -> io::Result<()> {
    stream.sock.deadline = Instant::now() + LONGEST_WRITE;
    let mut out = BufWriter::new(stream);
    write_head(&mut out, code, content_type, is_last)?;
    for warning in warnings.iter().take(MAX_WARNINGS) {
        let quoted = printable(warning).replace('\\', "\\\\").replace('"', "\\\"");
        write!(out, "Warning: 299 - \"{quoted}\"\r\n")?;
    }
    write!(out, "Content-Length: {}\r\n\r\n{body}", body.len())?;
    out.flush()
}

/// Writes the status line and the first headers.
fn write_head(out: &mut impl Write, code: u16, content_type: &str, is_last: bool) -> io::Result<()> {
    let status = StatusCode::from_u16(code).map_err(io::Error::other)?;
    write!(out, "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nCache-Control: no-cache, private\r\n")?;
    if status == StatusCode::TOO_MANY_REQUESTS {
        write!(out, "Retry-After: 1\r\n")?;
    }
    if is_last {
        write!(out, "Connection: close\r\n")?;
    }
    Ok(())
}

fn stream_events(
    mut watch: Watch,
    has_valid_token: impl Fn() -> bool,
    connection: &Connection,
    stream: &mut TlsStream,
) -> io::Result<()> {
    let hang_up = connection.hang_up()?;
    let mut head = Vec::new();
    write_head(&mut head, 200, JSON, true)?;
    head.extend(b"Transfer-Encoding: chunked\r\n\r\n");
    let mut write = |bytes: &[u8]| {
        stream.sock.deadline = Instant::now() + LONGEST_WRITE;
        stream.write_all(bytes).and_then(|()| stream.flush())
    };
    write(&head)?;
    while let Some(line) = watch.next_line(&hang_up).filter(|_| has_valid_token()) {
        write(format!("{:x}\r\n{line}\r\n", line.len()).as_bytes())?;
    }
    write(b"0\r\n\r\n")
}
