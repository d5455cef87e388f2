//! What a released grant and the hooks that block its devices say to each other.
//!
//! The grant's record holds what is owed. The hooks' owner only knows what it has been asked for since the
//! daemon started, so every request is safe to repeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::base::threads::{NoAnswer, ask};
use crate::telemetry::events::Record;
use crate::views::Blocker;

pub enum News {
    /// One of the hooks has succeeded.
    Paid,
    /// What now keeps them from succeeding.
    Trouble(Option<String>),
}

pub type Notify = Arc<dyn Fn(News) + Send + Sync>;

pub struct Demand {
    pub grant_id: u64,
    pub event: Arc<Record>,
    pub owed: Vec<Blocker>,
    pub notify: Notify,
}

pub enum Request {
    List(Sender<Vec<Blocker>>),
    Demand(Demand, Sender<Vec<Blocker>>),
    Close(u64, Sender<()>),
}

/// The grants' end.
pub struct Blockers {
    requests: Sender<Request>,
    exist: Arc<AtomicBool>,
}

/// The hooks' end.
pub struct Desk {
    pub requests: Receiver<Request>,
    /// Whether any hook blocks, or may turn out to. While it is false, releases do not depend on the hooks' owner.
    pub blockers_exist: Arc<AtomicBool>,
}

impl Blockers {
    pub fn pair() -> (Self, Desk) {
        let (requests, received) = unbounded();
        // Until the first scan, any hook may be there.
        let exist = Arc::new(AtomicBool::new(true));
        (Self { requests, exist: exist.clone() }, Desk { requests: received, blockers_exist: exist })
    }

    /// What a grant that is released now owes.
    pub fn list(&self) -> Result<Vec<Blocker>, NoAnswer> {
        if self.exist.load(SeqCst) { ask("hooks", &self.requests, Request::List) } else { Ok(Vec::new()) }
    }

    /// Has the hooks run until each succeeds, and returns those that have not yet.
    pub fn demand(&self, demand: Demand) -> Result<Vec<Blocker>, NoAnswer> {
        ask("hooks", &self.requests, |reply| Request::Demand(demand, reply))
    }

    /// Ends the grant's demand, and returns once no hook runs for it.
    pub fn close(&self, grant_id: u64) -> Result<(), NoAnswer> {
        ask("hooks", &self.requests, |reply| Request::Close(grant_id, reply))
    }
}
