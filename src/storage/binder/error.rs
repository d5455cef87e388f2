//! How the binder fails.

use crate::base::error::{Denied, Invalid};
use crate::kube::NotJoined;
use crate::rpc::{Code, Failure, Status};

/// A volume claim lacks something that may yet come, such as a volume, a class or a driver.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unmet(pub String);

impl From<Unmet> for Failure {
    fn from(error: Unmet) -> Self {
        Self::postponed(error)
    }
}

impl From<NotJoined> for Unmet {
    fn from(error: NotJoined) -> Self {
        Self(error.to_string())
    }
}

/// Why a client does not get what it has asked for. The kind decides its status, and so its exit code.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Denied(#[from] Denied),
    /// The state of the objects, or of the store, does not allow the request.
    #[error("{0}")]
    Failed(String),
    #[error("with --kubeconfig the storage objects are the cluster's; use kubectl for this")]
    InCluster,
    #[error("the daemon is stopping")]
    Stopping,
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::NotFound(_) => Code::NOT_FOUND,
            Refusal::Denied(_) => Code::PERMISSION_DENIED,
            Refusal::Failed(_) | Refusal::InCluster => Code::FAILED_PRECONDITION,
            Refusal::Stopping => Code::UNAVAILABLE,
        };
        Self::new(code, refusal)
    }
}

/// For each file of a request to apply, how far it has come, or why it is refused.
pub type Files<T> = Vec<Result<T, Invalid>>;
