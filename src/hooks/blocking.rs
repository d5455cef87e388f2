//! What a released grant and the hooks that block its devices say to each other.
//!
//! The grant's record lists the hooks that it waits for. The hooks' owner knows only what it has been asked since
//! the daemon started, so every request is safe to repeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::base::threads::{NoAnswer, ask};
use crate::telemetry::events::Record;
use crate::views::Blocker;

pub enum News {
    /// The grant should ask again which hooks remain, because a hook has succeeded or has said what its bindings are.
    Progress,
    /// What now keeps the hooks from succeeding.
    Trouble(Option<String>),
}

pub type Notify = Arc<dyn Fn(News) + Send + Sync>;

pub struct ReleasedGrant {
    pub id: u64,
    pub event: Arc<Record>,
    /// The bindings that have yet to succeed for this grant.
    pub blockers: Vec<Blocker>,
}

pub enum Request {
    List(Sender<Vec<Blocker>>),
    Run(ReleasedGrant, Notify, Sender<Vec<Blocker>>),
    Close(u64, Sender<()>),
}

/// The grants' end of the channel.
pub struct Blockers {
    requests: Sender<Request>,
    may_exist: Arc<AtomicBool>,
}

/// The hooks' end of the channel.
pub struct ReleaseRequests {
    pub requests: Receiver<Request>,
    /// Whether any hook blocks, or may turn out to. While it is false, releases do not depend on the hooks' owner.
    pub blockers_may_exist: Arc<AtomicBool>,
}

impl Blockers {
    pub fn pair() -> (Self, ReleaseRequests) {
        let (requests, received) = unbounded();
        // Until the first scan, any hook may be there.
        let may_exist = Arc::new(AtomicBool::new(true));
        let other_end = ReleaseRequests { requests: received, blockers_may_exist: may_exist.clone() };
        (Self { requests, may_exist }, other_end)
    }

    /// The bindings that a grant must wait for if it is released now.
    pub fn list(&self) -> Result<Vec<Blocker>, NoAnswer> {
        if self.may_exist.load(SeqCst) { ask("hooks", &self.requests, Request::List) } else { Ok(Vec::new()) }
    }

    /// Asks for the grant's blockers to be run until each succeeds, and returns those that have not succeeded yet.
    pub fn run(&self, grant: ReleasedGrant, notify: Notify) -> Result<Vec<Blocker>, NoAnswer> {
        ask("hooks", &self.requests, |reply| Request::Run(grant, notify, reply))
    }

    /// Ends what [`Self::run`] began, and returns once no hook runs for the grant.
    pub fn close(&self, grant_id: u64) -> Result<(), NoAnswer> {
        ask("hooks", &self.requests, |reply| Request::Close(grant_id, reply))
    }
}
