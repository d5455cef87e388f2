//! The calling side of the control socket.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use protobuf::Message;

use crate::events::Journal;
use crate::rpc::protos::control::{
    EVENTS, EventsRequest, EventsResponse, GET, GetRequest, STATUS, StatusRequest,
};
use crate::rpc::{CallError, Connection, Method};
use crate::threads::Cancel;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Its methods return objects as JSON text, so that fields of a newer daemon pass through.
pub struct Client(Connection);

impl Client {
    pub fn connect(run_dir: &Path) -> Result<Self> {
        Connection::to_daemon(&super::socket_path(run_dir)).map(Self).map_err(|error| {
            if error.nobody_listens() {
                anyhow!(
                    "no daemon is running at {}; start `nodeplug serve`, or give the --flagfile or --run-dir that it uses",
                    error.path.display()
                )
            } else if error.cause.kind() == io::ErrorKind::PermissionDenied {
                anyhow!("{error}; run this as root or as the daemon's user")
            } else {
                anyhow!("{error}; check --run-dir and the daemon's log")
            }
        })
    }

    pub fn status(&self) -> Result<String> {
        Ok(self.call(&STATUS, &StatusRequest::new(), TIMEOUT)?.status)
    }

    pub fn get(&self, kind: &str, name: &str) -> Result<Vec<String>> {
        let request = GetRequest { kind: kind.to_owned(), name: name.to_owned(), ..Default::default() };
        Ok(self.call(&GET, &request, TIMEOUT)?.items)
    }

    pub fn events(&self, from: u64, wait: bool) -> Result<EventsResponse> {
        let timeout = if wait { TIMEOUT + Journal::LONGEST_WAIT } else { TIMEOUT };
        self.call(&EVENTS, &EventsRequest { from, wait, ..Default::default() }, timeout)
    }

    fn call<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        timeout: Duration,
    ) -> Result<Reply> {
        let socket = self.0.file().path().display();
        self.0.call_with_limit(method, request, timeout, &Cancel::never(), usize::MAX).map_err(|error| {
            match error {
                _ if error.is_unanswered() => {
                    anyhow!("the daemon at {socket} has stopped or is stuck ({error}); check its log")
                }
                CallError::Status { message, .. } if !message.is_empty() => anyhow!(message),
                _ => anyhow!("{error}; check that {socket} belongs to a nodeplug daemon of this version"),
            }
        })
    }
}
