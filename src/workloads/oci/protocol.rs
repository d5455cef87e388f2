//! What `nodeplug-runtime` and the daemon say to each other: on each connection one request and one reply, each as
//! JSON after its length. gRPC would take longer to load than all the rest of a container's acquire.
//!
//! That program includes this file, so it must use nothing else of the crate.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The annotation by which a container asks for a grant.
pub const REQUEST: &str = "nodeplug.local/request";
/// The socket's name in the daemon's `--run-dir`.
pub const SOCKET: &str = "runtime.sock";
/// A message up to this size is read in a call or two.
const USUAL_MESSAGE_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Create(Create),
    Attach(Attach),
}

/// Asks for the grant in a container's annotation, and ties it to the caller. It is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct Create {
    pub container: String,
    /// It is random, so that no member can take the grant's name first.
    pub nonce: u32,
    /// The text of its `config.json`.
    pub config: String,
    pub is_rootless: bool,
    /// Whether the caller will send [`Attach`]. Otherwise the configuration gets the grant's OCI hook for that.
    pub will_attach: bool,
    /// How long ago the caller first asked.
    pub waited_millis: u64,
}

/// Ties the grant to the container's first process too.
#[derive(Serialize, Deserialize)]
pub struct Attach {
    pub grant: GrantId,
    pub container: String,
    /// Both are as the caller sees them. Its own shows whether it shares the daemon's PID namespace.
    pub container_pid: i32,
    pub caller_pid: i32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GrantId {
    pub name: String,
    pub token: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// With the configuration that has the grant's edits.
    Created {
        grant: GrantId,
        config: String,
    },
    Attached,
    /// `may_pass` says that the caller should ask again in a moment.
    Refused {
        reason: String,
        may_pass: bool,
    },
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    stream.write_all(&[&(json.len() as u64).to_be_bytes(), &json[..]].concat())
}

pub fn read_length(mut stream: impl Read) -> io::Result<usize> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes)?;
    Ok(u64::from_be_bytes(bytes).try_into().unwrap_or(usize::MAX))
}

pub fn read_message<T: DeserializeOwned>(stream: impl Read, length: usize) -> io::Result<T> {
    let mut json = Vec::with_capacity(length.min(USUAL_MESSAGE_BYTES));
    stream.take(length as u64).read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
