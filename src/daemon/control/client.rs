//! The calling side of the control socket.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::bounded;
use protobuf::Message;

use super::history::HISTORY_PAGE;
use super::socket_path;
use crate::base::threads::{Backoff, Cancel, tell};
use crate::rpc::protos::control::{
    ACQUIRE, APPLY, AcquireRequest, AcquireResponse, ApplyRequest, ApplyResponse, CORDON, CordonRequest,
    DELETE, DETACH, DRY_RUN, DeleteRequest, DetachRequest, EVENTS, EventsRequest, EventsResponse, GET,
    GetRequest, HISTORY, HistoryRequest, HistoryResponse, MOVE, MoveRequest, RELEASE, RELOAD, RESTORE,
    ReleaseRequest, ReloadRequest, ReloadResponse, RestoreRequest, START_CONTAINER, STATUS,
    StartContainerRequest, StatusRequest, USAGE,
};
use crate::rpc::{CallError, Code, Connection, Method};
use crate::telemetry::events::Journal;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout of calls that end by the daemon's deadlines, which a client does not know.
const NO_TIMEOUT: Duration = Duration::from_secs(400 * 24 * 3600);
/// A request may wait for days, beside hundreds of others, so its checks become rare.
const CHECKS: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(8) };
const RETRIES: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(200) };

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    may_pass: bool,
    is_not_found: bool,
}

impl Failure {
    pub fn passing(message: impl ToString) -> Self {
        Self { message: message.to_string(), may_pass: true, is_not_found: false }
    }

    pub fn lasting(message: impl ToString) -> Self {
        Self { message: message.to_string(), may_pass: false, is_not_found: false }
    }

    pub fn may_pass(&self) -> bool {
        self.may_pass
    }

    pub fn is_not_found(&self) -> bool {
        self.is_not_found
    }
}

/// A connection to the daemon. Its methods return objects as JSON text, so that fields of a newer daemon pass
/// through.
pub struct Client(Connection);

impl Client {
    pub fn connect(run_dir: &Path) -> Result<Self, Failure> {
        Connection::to_daemon(&socket_path(run_dir)).map(Self).map_err(|error| {
            if error.nobody_listens() {
                Failure::passing(format!(
                    "no daemon is running at {}; start the service or `nodeplug serve`, or give the --flagfile or --run-dir that it uses",
                    error.path.display()
                ))
            } else if error.cause.kind() == io::ErrorKind::PermissionDenied {
                Failure::lasting(format!(
                    "{error}; run this as root, as the daemon's user or as a member of its --control-group"
                ))
            } else {
                let message = format!("{error}; check --run-dir and the daemon's log");
                Failure { may_pass: error.is_busy(), ..Failure::lasting(message) }
            }
        })
    }

    /// Connects and makes the `attempt`. A failure that may pass is retried until `deadline`.
    pub fn persist<T>(
        run_dir: &Path,
        deadline: Instant,
        before_retry: impl Fn(&Failure),
        attempt: impl Fn(&Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let again = |failure: &Failure| {
            let goes_on = failure.may_pass && Instant::now() < deadline;
            if goes_on {
                before_retry(failure);
            }
            goes_on
        };
        RETRIES.retry(&Cancel::never(), || Self::connect(run_dir).and_then(|client| attempt(&client)), again)
    }

    pub fn status(&self) -> Result<String, Failure> {
        Ok(self.call(&STATUS, &StatusRequest::new(), TIMEOUT, &Cancel::never())?.status)
    }

    pub fn get(&self, kind: &str, name: &str) -> Result<Vec<String>, Failure> {
        let request = GetRequest { kind: kind.to_owned(), name: name.to_owned(), ..Default::default() };
        Ok(self.call(&GET, &request, TIMEOUT, &Cancel::never())?.items)
    }

    pub fn events(&self, from: u64, wait: bool) -> Result<EventsResponse, Failure> {
        let timeout = if wait { TIMEOUT + Journal::LONGEST_WAIT } else { TIMEOUT };
        self.call(&EVENTS, &EventsRequest { from, wait, ..Default::default() }, timeout, &Cancel::never())
    }

    /// Runs `meanwhile` now and then until the answer comes.
    pub fn acquire(
        &self,
        request: &AcquireRequest,
        meanwhile: impl Fn(),
    ) -> Result<AcquireResponse, Failure> {
        self.call_patiently(&ACQUIRE, request, meanwhile)
    }

    /// Returns a notice, which is empty if all that the grant held is free.
    pub fn release(&self, request: &ReleaseRequest) -> Result<String, Failure> {
        Ok(self.call_patiently(&RELEASE, request, || {})?.notice)
    }

    pub fn apply(&self, request: &ApplyRequest) -> Result<ApplyResponse, Failure> {
        self.call_patiently(&APPLY, request, || {})
    }

    pub fn dry_run(&self, request: &ApplyRequest) -> Result<ApplyResponse, Failure> {
        self.call_patiently(&DRY_RUN, request, || {})
    }

    /// Returns the name of the job's unit.
    pub fn detach(&self, request: &DetachRequest) -> Result<String, Failure> {
        Ok(self.call_patiently(&DETACH, request, || {})?.unit)
    }

    /// Fetches pages until it has `request.count` grants that have ended, or there are no more.
    pub fn history(&self, mut request: HistoryRequest) -> Result<HistoryResponse, Failure> {
        let mut items = Vec::new();
        loop {
            let page = self.call_patiently(&HISTORY, &request, || {})?;
            items.extend(page.items);
            request.before = page.next;
            request.count = request.count.saturating_sub(HISTORY_PAGE);
            if page.next.is_none() || request.count == 0 {
                return Ok(HistoryResponse { items, next: page.next, ..Default::default() });
            }
        }
    }

    pub fn usage(&self, request: &HistoryRequest) -> Result<Vec<String>, Failure> {
        Ok(self.call_patiently(&USAGE, request, || {})?.items)
    }

    pub fn move_request(&self, request: &MoveRequest) -> Result<(), Failure> {
        self.call(&MOVE, request, TIMEOUT, &Cancel::never()).map(drop)
    }

    /// Returns a notice, which may be empty.
    pub fn cordon(&self, request: &CordonRequest) -> Result<String, Failure> {
        Ok(self.call_patiently(&CORDON, request, || {})?.notice)
    }

    /// Returns a notice, which is empty if nothing of the object is left.
    pub fn delete(&self, request: &DeleteRequest) -> Result<String, Failure> {
        Ok(self.call_patiently(&DELETE, request, || {})?.notice)
    }

    pub fn reload(&self) -> Result<ReloadResponse, Failure> {
        self.call(&RELOAD, &ReloadRequest::new(), TIMEOUT, &Cancel::never())
    }

    pub fn restore(&self) -> Result<(), Failure> {
        self.call(&RESTORE, &RestoreRequest::new(), TIMEOUT, &Cancel::never()).map(drop)
    }

    pub fn start_container(&self, request: &StartContainerRequest) -> Result<(), Failure> {
        self.call_patiently(&START_CONTAINER, request, || {}).map(drop)
    }

    /// Makes a call, and waits for the answer as long as the daemon answers pings.
    fn call_patiently<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        meanwhile: impl Fn(),
    ) -> Result<Reply, Failure> {
        let (answered, answer) = bounded(1);
        thread::scope(|scope| {
            let (_wanted, cancel) = Cancel::pair();
            let call = move || tell(&answered, self.call(method, request, NO_TIMEOUT, &cancel));
            thread::Builder::new()
                .spawn_scoped(scope, call)
                .map_err(|cause| Failure::lasting(format!("cannot start a thread: {cause}; try again")))?;
            let began = Instant::now();
            loop {
                let period = (began.elapsed() / 10).clamp(CHECKS.first, CHECKS.longest);
                if let Ok(answer) = answer.recv_timeout(period) {
                    return answer;
                }
                if let Err(error) = self.0.ping(TIMEOUT, &Cancel::never()) {
                    return answer.try_recv().unwrap_or_else(|_| Err(self.explain(error)));
                }
                meanwhile();
            }
        })
    }

    fn call<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Reply, Failure> {
        self.0
            .call_with_limit(method, request, timeout, cancel, usize::MAX)
            .map_err(|error| self.explain(error))
    }

    fn explain(&self, error: CallError) -> Failure {
        let socket = self.0.file().path().display();
        match error {
            _ if error.is_unanswered() => Failure::passing(format!(
                "the daemon at {socket} has stopped or is stuck, or you have too many connections to it ({error}); check its log"
            )),
            CallError::Status { code, message, .. } if !message.is_empty() => {
                Failure { message, may_pass: code == Code::ABORTED, is_not_found: code == Code::NOT_FOUND }
            }
            _ => Failure::lasting(format!(
                "{error}; check that {socket} belongs to a nodeplug daemon of this version"
            )),
        }
    }
}
