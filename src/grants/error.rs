//! How requests for grants are refused, and how the steps of a grant fail.

use super::core::Outsider;
use crate::base::text::listed;
use crate::dra::TooFewDevices;
use crate::rpc::{Code, Failure, Status};
use crate::workloads::device_files::Conflict;

/// Why a client does not get what it has asked for. The kind decides its status, and so its exit code.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// Another grant or request has the name.
    #[error("{0}")]
    NameTaken(String),
    /// Devices are short, or the user has met a limit.
    #[error("{0}")]
    NoRoom(String),
    /// A `--limit` allows no such request, whatever is released.
    #[error("{0}")]
    PastLimit(String),
    /// No resource and no DeviceClass has a name that was asked for.
    #[error("{message}")]
    NoSuchResource { name: String, message: String },
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Denied(String),
    /// A step has failed, or the grant's state does not allow the request.
    #[error("{0}")]
    Failed(String),
    /// A plugin is away, and the client should ask again in a moment.
    #[error("{0}")]
    TryAgain(String),
    /// The grant was released, or the client has ended, while the request waited.
    #[error("{0}")]
    Withdrawn(String),
    #[error("cannot watch one more process: {0}; raise fs.epoll.max_user_watches")]
    CannotWatch(String),
}

impl Refusal {
    pub fn released(name: &str) -> Self {
        Self::Failed(format!("the grant {name} has been released; acquire it again"))
    }

    pub fn released_early(name: &str) -> Self {
        Self::Withdrawn(format!("the grant {name} was released before it was ready"))
    }

    pub fn withdrawn() -> Self {
        Self::Withdrawn("the request was withdrawn".to_owned())
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::NameTaken(_) => Code::ALREADY_EXISTS,
            Refusal::NoRoom(_) | Refusal::PastLimit(_) | Refusal::NoSuchResource { .. } => {
                Code::RESOURCE_EXHAUSTED
            }
            Refusal::NotFound(_) => Code::NOT_FOUND,
            Refusal::Denied(_) => Code::PERMISSION_DENIED,
            Refusal::Failed(_) => Code::FAILED_PRECONDITION,
            Refusal::TryAgain(_) => Code::ABORTED,
            Refusal::Withdrawn(_) => Code::CANCELLED,
            Refusal::CannotWatch(_) => Code::INTERNAL,
        };
        Self::new(code, refusal)
    }
}

/// Why a task has failed. The kind decides what becomes of a request to acquire.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    /// The request is tried again at once, with other devices.
    #[error(transparent)]
    AlreadyHeld(AlreadyHeld),
    /// The request is tried again at once, with other devices.
    #[error(transparent)]
    UsedByOutsiders(UsedByOutsiders),
    /// The request goes back to the queue, which now knows what it counts for.
    #[error(transparent)]
    OverLimit(OverLimit),
    /// A DeviceClass has too few free devices. The request waits as it does for a plugin's devices.
    #[error("{0}")]
    TooFewDevices(String),
    /// A volume claim, a resource claim, a volume or a driver's answer is missing. The request is tried again while
    /// its client waits.
    #[error("{0}")]
    Passing(String),
    /// The request is refused.
    #[error("{0}")]
    Lasting(String),
}

impl From<anyhow::Error> for StepError {
    fn from(error: anyhow::Error) -> Self {
        let error = match error.downcast() {
            Ok(outsiders) => return Self::UsedByOutsiders(outsiders),
            Err(error) => error,
        };
        match error.downcast() {
            Ok(already_held) => Self::AlreadyHeld(already_held),
            Err(error) if error.is::<OverLimit>() => Self::OverLimit(OverLimit),
            Err(error) if error.is::<TooFewDevices>() => Self::TooFewDevices(error.to_string()),
            Err(error) if error.downcast_ref().is_some_and(Failure::may_pass) => {
                Self::Passing(error.to_string())
            }
            Err(error) => Self::Lasting(error.to_string()),
        }
    }
}

/// The devices that were chosen for a grant have turned out to be another grant's, under other names.
#[derive(Debug, thiserror::Error)]
#[error("{conflict}")]
pub struct AlreadyHeld {
    pub resource: String,
    pub ids: Vec<String>,
    pub conflict: Conflict,
}

/// The devices that were chosen for a grant have turned out to be used by processes that have no grant.
#[derive(Debug, thiserror::Error)]
#[error("{}", listed(.0.iter().map(|outsider| outsider.view.to_string())))]
pub struct UsedByOutsiders(pub Vec<Outsider>);

#[derive(Debug, thiserror::Error)]
#[error("the devices of its resource claims are more than its user's --limit allows; ask for fewer")]
pub struct OverLimit;
