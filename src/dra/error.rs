//! How a reservation fails.

use super::allocation::Refusal;
use crate::kube::ApiError;
use crate::rpc::Failure;

pub enum ReserveError {
    /// The devices that are free now do not meet the resource claims.
    TooFewDevices(String),
    Failed(Failure),
}

/// A shortage of the devices that `--device` has asked for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TooFewDevices(pub String);

impl From<Failure> for ReserveError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<ApiError> for ReserveError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<Refusal> for ReserveError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(reason) => Self::Failed(Failure::lasting(reason)),
            Refusal::Unavailable(reason) => Self::TooFewDevices(reason),
        }
    }
}
