use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::{Host, PATIENCE, eventually};

pub const ANY_PORT: &str = "--metrics-address=127.0.0.1:0";

/// The address in the log's latest announcement of one.
fn announced_address(log: &str) -> Option<SocketAddr> {
    log.rsplit_once("serving metrics at http://")?.1.split_once("/metrics")?.0.parse().ok()
}

/// Reads to the end, and returns the status code and the body.
pub fn response(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

pub fn send(address: SocketAddr, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(request).unwrap();
    stream
}

pub fn fetch(address: SocketAddr, path: &str) -> (u16, String) {
    response(send(address, format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()))
}

impl Host {
    pub fn metrics_address(&self) -> SocketAddr {
        eventually(|| announced_address(&self.daemon().output()), Option::is_some).unwrap()
    }

    /// Waits until the metrics have each of these lines, and returns them all.
    #[track_caller]
    pub fn measures(&self, lines: &[&str]) -> String {
        let address = self.metrics_address();
        let look = || {
            let (_, page) = fetch(address, "/metrics");
            let missing = lines.iter().filter(|line| !page.lines().any(|found| found == **line));
            (missing.collect::<Vec<_>>(), page)
        };
        eventually(look, |(missing, _)| missing.is_empty()).1
    }
}
