//! What goes into the hooks' core, and what comes out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;

use crate::base::threads::TaskFailed;
use crate::hooks::blocking::{News, ReleasedGrant};
use crate::hooks::config::{Binding, Config, Watched};
use crate::hooks::context::Contexts;
use crate::hooks::discovery::{Found, HookFile};
use crate::hooks::error::{FilterFailed, RunFailed};
use crate::hooks::record::BindingNames;
use crate::hooks::tasks::Ran;
use crate::hooks::watches;
use crate::hooks::webhooks::{Plan, Registrations, Route, WebhookRequest};
use crate::telemetry::events::{Event, Record};
use crate::views::Blocker;

/// An `asker` is a number that stands for someone who waits. Each gets exactly one answer.
pub enum Input {
    Event(Arc<Record>),
    FilesChanged,
    /// Every hook is to be asked for its configuration again.
    Reload,
    Scanned(Result<Scan, TaskFailed>),
    Answered {
        hook: String,
        serial: u64,
        answer: Result<Config, RunFailed>,
    },
    /// With the hook's name.
    Filtered(String, Offer, Verdict),
    /// With the queue's name.
    Ran(String, Ran),
    Watched {
        hook: String,
        mirror: u64,
        report: watches::Report,
    },
    /// The thread for this mirror's follower could not be started. Without a mirror, it is that of the event filter.
    NoThread {
        hook: String,
        mirror: Option<u64>,
        error: RunFailed,
    },
    ListBlockers {
        asker: u64,
    },
    /// A user asks for a grant.
    ListJudges {
        asker: u64,
        event: Arc<Record>,
    },
    RunBlockers {
        asker: u64,
        grant: ReleasedGrant,
    },
    CloseRelease {
        asker: u64,
        grant_id: u64,
    },
    Saved(anyhow::Result<()>),
    /// With the asker.
    ReviewRequested(u64, WebhookRequest),
    /// It follows every turn that was given. There is no run if the turn was not taken.
    ReviewEnded(u64, Option<Ran>),
    Registered(Registrations),
    Withdrawn,
    /// The daemon is stopping.
    Close,
}

pub enum Effect {
    /// It must end in one [`Input::Scanned`].
    Scan {
        is_first: bool,
    },
    /// It must end in one [`Input::Answered`], even if it is stopped.
    AskConfig {
        serial: u64,
        file: HookFile,
    },
    /// It must end in one [`Input::Ran`], even if it is stopped or cannot begin.
    Run {
        queue: String,
        run: Result<RunSpec, RunFailed>,
    },
    /// Gives an asker its turn, or refuses it.
    Review(u64, Result<RunSpec, RunFailed>),
    Stop(Call),
    /// Replaces or removes the hook's event filter.
    SetFilter(String, Option<Arc<Config>>),
    /// It must end in one [`Input::Filtered`].
    Filter(String, Offer),
    Follow {
        hook: String,
        mirror: u64,
        watched: Arc<Watched>,
    },
    Unfollow {
        mirror: u64,
    },
    Register(Arc<Plan>),
    /// It must end in [`Input::Withdrawn`].
    Withdraw,
    Blockers {
        asker: u64,
        blockers: Vec<Blocker>,
    },
    /// The bindings that must all allow the request, or why one of them cannot be asked.
    Judges {
        asker: u64,
        judges: Result<Vec<Route>, RunFailed>,
    },
    ReleaseClosed {
        asker: u64,
    },
    /// With the grant's ID.
    TellGrant(u64, News),
    /// It must end in one [`Input::Saved`].
    SaveBlockers {
        present: BindingNames,
        gone: Vec<String>,
    },
    Emit(Event),
    Log(Level, String),
    /// No hook runs any more, and none will.
    Closed,
}

/// Names a call of a hook that is under way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Config(u64),
    Queue(String),
    Review(u64),
}

impl Input {
    pub fn ended_call(&self) -> Option<Call> {
        match self {
            Self::Answered { serial, .. } => Some(Call::Config(*serial)),
            Self::Ran(queue, _) => Some(Call::Queue(queue.clone())),
            Self::ReviewEnded(asker, _) => Some(Call::Review(*asker)),
            _ => None,
        }
    }
}

pub struct Scan {
    pub found: Found,
    /// Whether a change to any of the files will be reported.
    pub is_watched: bool,
}

/// An event for a binding that takes its type.
pub struct Offer {
    pub binding: Arc<Binding>,
    pub event: Arc<Record>,
    /// The grant whose devices the binding blocks.
    pub grant_id: Option<u64>,
    pub since: Instant,
}

/// The context for an offer, unless the filter has turned its event down.
pub type Verdict = Result<Option<String>, FilterFailed>;

/// One run of a hook, as far as the core decides it.
pub struct RunSpec {
    pub file: HookFile,
    /// That of its first context.
    pub binding: Arc<Binding>,
    pub contexts: Contexts,
    /// For the hook and its operations together.
    pub timeout: Duration,
    /// The grant whose devices wait for it.
    pub grant_id: Option<u64>,
}

/// The effects of the step that is being taken.
#[derive(Default)]
pub struct Effects(pub Vec<Effect>);

impl Effects {
    pub fn push(&mut self, effect: Effect) {
        self.0.push(effect);
    }

    pub fn info(&mut self, line: String) {
        self.push(Effect::Log(Level::Info, line));
    }

    pub fn warn(&mut self, line: String) {
        self.push(Effect::Log(Level::Warn, line));
    }
}
