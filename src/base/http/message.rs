//! HTTP/1.1 requests, and whole responses.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;

#[derive(Clone)]
pub struct Response {
    /// The code and its phrase.
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: Arc<str>,
}

pub struct Request {
    pub method: String,
    /// Without its query.
    pub path: String,
    pub query: String,
    headers: Vec<(String, String)>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BodyError {
    #[error("the body is too large")]
    TooLarge,
    #[error("the body is malformed or late; send all of it within {} s", super::LONGEST_REQUEST.as_secs())]
    Incomplete,
}

impl Response {
    pub const OK: &str = "200 OK";
    pub const BAD_REQUEST: &str = "400 Bad Request";
    pub const NOT_FOUND: &str = "404 Not Found";
    pub const WRONG_METHOD: &str = "405 Method Not Allowed";
    pub const UNAVAILABLE: &str = "503 Service Unavailable";

    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n").into() }
    }

    pub fn too_slow() -> Self {
        let advice = format!("send the whole request within {} s", super::LONGEST_REQUEST.as_secs());
        Self::text("408 Request Timeout", &advice)
    }

    /// Writes the response with the additional `headers`, each of which must end in CRLF.
    pub fn write(&self, client: impl Write, headers: &str, with_body: bool) -> io::Result<()> {
        let Self { status, content_type, body } = self;
        let mut client = io::BufWriter::new(client);
        write!(
            client,
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             X-Content-Type-Options: nosniff\r\n{headers}\r\n{}",
            body.len(),
            if with_body { body } else { "" }
        )?;
        client.flush()
    }
}

impl Request {
    /// Reads the head of a request, and leaves the body unread.
    pub fn read(client: &mut impl BufRead) -> Result<Self, Response> {
        let too_large = || {
            let advice = format!("send at most {MAX_HEADERS} headers, in {MAX_HEAD_BYTES} bytes");
            Response::text("431 Request Header Fields Too Large", &advice)
        };
        let mut head = Vec::new();
        while head.len() < MAX_HEAD_BYTES {
            let earlier = head.len();
            let more =
                client.fill_buf().ok().filter(|more| !more.is_empty()).ok_or_else(Response::too_slow)?;
            head.extend(more.iter().take(MAX_HEAD_BYTES - earlier));
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&head) {
                Ok(httparse::Status::Partial) => client.consume(head.len() - earlier),
                Ok(httparse::Status::Complete(length)) => {
                    client.consume(length - earlier);
                    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
                    let uri = request.path.unwrap_or_default();
                    let (path, query) = uri.split_once('?').unwrap_or((uri, ""));
                    return Ok(Self {
                        method: request.method.unwrap_or_default().into(),
                        path: path.into(),
                        query: query.into(),
                        headers: request
                            .headers
                            .iter()
                            .map(|it| (it.name.to_lowercase(), text(it.value)))
                            .collect(),
                    });
                }
                Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
                Err(cause) => {
                    let advice = format!("{cause}; use HTTP/1.1, without TLS except for webhooks");
                    return Err(Response::text(Response::BAD_REQUEST, &advice));
                }
            }
        }
        Err(too_large())
    }

    /// `name` must be in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other == name).map(|(_, value)| &**value)
    }

    pub fn has_header(&self, name: &str, value: &str) -> bool {
        self.header(name).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
    }

    /// Reads the body that follows this head, whether it has a length or comes in chunks.
    pub fn read_body(&self, client: &mut impl BufRead, limit: usize) -> Result<Vec<u8>, BodyError> {
        let mut body = Vec::new();
        let mut read_more = |client: &mut dyn BufRead, length: u64| {
            if length > (limit - body.len()) as u64 {
                return Err(BodyError::TooLarge);
            }
            let read = client.take(length).read_to_end(&mut body);
            read.ok().filter(|read| *read as u64 == length).map(drop).ok_or(BodyError::Incomplete)
        };
        if !self.has_header("transfer-encoding", "chunked") {
            let length =
                self.header("content-length").unwrap_or("0").parse().map_err(|_| BodyError::Incomplete)?;
            return read_more(client, length).map(|()| body);
        }
        loop {
            let Ok(httparse::Status::Complete((_, length))) = httparse::parse_chunk_size(&read_line(client)?)
            else {
                return Err(BodyError::Incomplete);
            };
            read_more(client, length)?;
            if read_line(client)? != b"\r\n" {
                return Err(BodyError::Incomplete);
            }
            if length == 0 {
                return Ok(body);
            }
        }
    }
}

fn read_line(client: &mut impl BufRead) -> Result<Vec<u8>, BodyError> {
    let mut line = Vec::new();
    client.take(MAX_HEAD_BYTES as u64).read_until(b'\n', &mut line).map_err(|_| BodyError::Incomplete)?;
    Ok(line)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_head_is_read_whole_and_no_further_however_it_arrives(
            path in "/[a-z/]{0,9}", value in "[A-Z0-9]{1,9}", body in "[a-z\r\n]{0,9}", end in "\r?\n", chunk in 1..80usize,
        ) {
            let sent = format!("POST {path}?a=b HTTP/1.1{end}Host: x{end}X-Key:  {value} {end}{end}{body}");
            let mut client = io::BufReader::with_capacity(chunk, sent.as_bytes());
            let request = Request::read(&mut client).ok().unwrap();
            prop_assert_eq!(request.header("x-key"), Some(&*value));
            prop_assert_eq!((&*request.method, request.path, io::read_to_string(client)?), ("POST", path, body));
        }

        #[test]
        fn a_body_in_chunks_is_read_whole_and_within_its_limit(
            chunks in prop::collection::vec("[a-z\r\n]{1,20}", 0..4), limit in 0..60usize,
        ) {
            let encoded = String::from_iter(chunks.iter().map(|chunk| format!("{:x}\r\n{chunk}\r\n", chunk.len())));
            let sent = format!("PUT / HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n\r\n{encoded}0\r\n\r\nnext");
            let mut client = sent.as_bytes();
            let body = Request::read(&mut client).ok().unwrap().read_body(&mut client, limit);
            match chunks.concat() {
                whole if whole.len() > limit => prop_assert_eq!(body, Err(BodyError::TooLarge)),
                whole => prop_assert_eq!((body, client), (Ok(whole.into_bytes()), &b"next"[..])),
            }
        }

        #[test]
        fn a_broken_head_gets_one_answer_however_it_arrives(
            sent in mangled("GET /metrics HTTP/1.1\r\nHost: x\r\nAccept: */*\r\n\r\n"), chunk in 1..9usize,
        ) {
            let [whole, cut] = [99, chunk].map(|chunk| {
                let request = Request::read(&mut io::BufReader::with_capacity(chunk, &sent[..]));
                request.map(|it| (it.method, it.path, it.headers)).map_err(|response| response.status)
            });
            prop_assert_eq!(whole, cut);
        }

        #[test]
        fn mangled_chunks_give_one_result_however_they_arrive(sent in mangled("3;a=b\r\nabc\r\nA\r\n0123456789\r\n0\r\n\r\n"), chunk in 1..9usize) {
            let request = Request::read(&mut &b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"[..]).ok().unwrap();
            let [whole, cut] = [99, chunk].map(|chunk| request.read_body(&mut io::BufReader::with_capacity(chunk, &sent[..]), 16));
            prop_assert!(whole.iter().all(|body| body.len() <= 16));
            prop_assert_eq!(whole, cut);
        }
    }
}
