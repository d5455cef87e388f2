//! One connection from the API server: TLS, requests one after another, and the envelope of a review.

use std::io::{self, BufRead, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ServerConfig;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::mailbox::Mailbox;
use super::routes::conversion_path;
use super::{admission, conversion};
use crate::base::http::{Connection, LONGEST_REQUEST, Request, Response};
use crate::base::text::{clipped, printable};
use crate::base::threads::{Quota, Share};
use crate::hooks::config::Trigger;
use crate::kube::check_node_count;

pub const MAX_CONNECTIONS: usize = 512;
/// This is subtracted from the API server's timeout, so that our explanation of a timeout still reaches it.
pub const MARGIN: Duration = Duration::from_millis(250);
/// A review holds two objects of up to 3 MiB, or a page of a list.
const MAX_BODY_BYTES: usize = 16 << 20;
/// Bodies up to this size take nothing from the quota, so large bodies cannot crowd them out. The limit on
/// connections bounds their total.
const SMALL_BODY_BYTES: usize = 256 << 10;
const MAX_BYTES_OF_LARGE_BODIES: usize = 256 << 20;
/// This is longer than the API server's idle timeout, since the API server would not repeat a request that it sent
/// just as we closed.
const LONGEST_IDLE: Duration = Duration::from_secs(120);
/// A connection is closed after this long, so that the client's certificate is checked again.
const LONGEST_CONNECTION: Duration = Duration::from_secs(600);
const LONGEST_SEARCH: Duration = Duration::from_secs(30);
const TOO_LARGE: &str = "413 Content Too Large";

pub struct Review {
    /// JSON text, on one line.
    pub request: String,
    pub is_dry_run: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a> {
    api_version: Option<String>,
    #[serde(borrow)]
    request: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identified {
    uid: String,
    dry_run: Option<bool>,
}

pub struct Service {
    mailbox: Mailbox,
    room: Quota,
}

impl Service {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, room: Quota::new(MAX_BYTES_OF_LARGE_BODIES) }
    }

    pub fn converse(&self, connection: &Connection, tls: Arc<ServerConfig>) -> io::Result<()> {
        let opened = Instant::now();
        let mut client = BufReader::new(connection.accept_tls(tls)?);
        loop {
            client.get_mut().sock.deadline = Instant::now() + LONGEST_IDLE;
            if client.fill_buf()?.is_empty() {
                return Ok(());
            }
            let began = Instant::now();
            client.get_mut().sock.deadline = began + LONGEST_REQUEST;
            let (response, is_last) = match self.read(&mut client) {
                Ok((request, body, _room)) => {
                    let response = connection.while_busy(|| self.answer(&request.path, &body, began));
                    let is_last =
                        request.has_header("connection", "close") || opened.elapsed() > LONGEST_CONNECTION;
                    (response.unwrap_or_else(|refusal| refusal), is_last)
                }
                Err(response) => (response, true),
            };
            let stream = client.get_mut();
            stream.sock.deadline = Instant::now() + LONGEST_REQUEST;
            response.write(&mut *stream, if is_last { "Connection: close\r\n" } else { "" }, true)?;
            if is_last {
                stream.conn.send_close_notify();
                return io::Write::flush(stream);
            }
        }
    }

    /// Reads a request with its body. For anything but a POST of JSON, the error is the response to send.
    fn read(&self, client: &mut impl BufRead) -> Result<(Request, Vec<u8>, Option<Share>), Response> {
        let request = Request::read(client)?;
        let refuse = |status, advice| Err(Response::text(status, advice));
        let media_type = request.header("content-type").and_then(|it| it.split(';').next()).map(str::trim);
        let length =
            request.header("content-length").filter(|_| request.header("transfer-encoding").is_none());
        let length = match (&*request.method, length.and_then(|it| it.parse::<usize>().ok())) {
            ("GET", _) if request.path == "/healthz" => return refuse(Response::OK, "ok"),
            (method, _) if method != "POST" => {
                return refuse(Response::WRONG_METHOD, "POST a review, or GET /healthz");
            }
            _ if !media_type.is_some_and(|it| it.eq_ignore_ascii_case("application/json")) => {
                return refuse("415 Unsupported Media Type", "send application/json");
            }
            (_, None) => return refuse("411 Length Required", "send a Content-Length"),
            (_, Some(length)) if length > MAX_BODY_BYTES => {
                return refuse(TOO_LARGE, "the review is over 16 MiB; list the objects in smaller pages");
            }
            (_, Some(length)) => length,
        };
        let no_room =
            || Response::text(Response::UNAVAILABLE, "too many large reviews are under way; try again");
        let room =
            (length > SMALL_BODY_BYTES).then(|| self.room.take(length).ok_or_else(no_room)).transpose()?;
        let body = request.read_body(client, length).map_err(|_| Response::too_slow())?;
        Ok((request, body, room))
    }

    /// Answers a review. If no hook is there to say what a failure means, an error status leaves that decision to the
    /// API server.
    fn answer(&self, path: &str, body: &[u8], began: Instant) -> Result<Response, Response> {
        let malformed = |cause: serde_json::Error| {
            Response::text(
                Response::BAD_REQUEST,
                &format!("this is no review: {}; correct it", clipped(&cause.to_string())),
            )
        };
        let Envelope { api_version, request } = serde_json::from_slice(body).map_err(malformed)?;
        let Identified { uid, dry_run } = serde_json::from_str(request.get()).map_err(malformed)?;
        let (group, kind, mut response) = if path.starts_with(&conversion_path("")) {
            check_node_count(body)
                .map_err(|error| Response::text(TOO_LARGE, &format!("cannot take the review: {error}")))?;
            let request = serde_json::from_str(request.get()).map_err(malformed)?;
            ("apiextensions", "ConversionReview", conversion::convert(&self.mailbox, path, request, began))
        } else {
            let route =
                self.mailbox.find(began + LONGEST_SEARCH, |routes| routes.admissions.get(path).cloned());
            let Some((route, Trigger::Admission(terms))) = route.as_ref().map(|it| (it, &it.binding.trigger))
            else {
                let advice =
                    format!("no hook answers at {}; see `nodeplug get hooks`", printable(&clipped(path)));
                return Err(Response::text(Response::NOT_FOUND, &advice));
            };
            let review = Review {
                request: request.get().replace(['\r', '\n'], ""),
                is_dry_run: dry_run == Some(true),
            };
            ("admission", "AdmissionReview", admission::admit(&self.mailbox, route, terms, &review, began))
        };
        response["uid"] = uid.into();
        let api_version = api_version.unwrap_or_else(|| format!("{group}.k8s.io/v1"));
        let review = json!({ "apiVersion": api_version, "kind": kind, "response": response });
        Ok(Response {
            status: Response::OK,
            content_type: "application/json",
            body: review.to_string().into(),
        })
    }
}
