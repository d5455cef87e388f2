//! Why an engine does not get what it has asked for.

use crate::base::error::Invalid;
use crate::base::threads::NoAnswer;
use crate::rpc::Status;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// Engines look for the first three words.
    #[error("no such volume {0}; `nodeplug get pvc` lists the claims")]
    NoSuchVolume(String),
    /// It is not known what volumes there are. Docker would take an error to mean that the volume is gone.
    #[error("{0}")]
    CannotTell(String),
    #[error("{0}")]
    Failed(String),
}

impl From<Invalid> for Refusal {
    fn from(Invalid(error): Invalid) -> Self {
        Self::Failed(error)
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Failed(status.message().to_owned())
    }
}

impl From<NoAnswer> for Refusal {
    fn from(silence: NoAnswer) -> Self {
        Self::CannotTell(silence.to_string())
    }
}
