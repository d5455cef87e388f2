//! How hooks fail.

use crate::base::error::{Denied, Invalid};
use crate::base::threads::TaskFailed;

/// A call of a hook has failed, or could not be made. It is tried again, unless its binding allows the failure.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct RunFailed(pub String);

/// The hook has written something wrong.
impl From<Invalid> for RunFailed {
    fn from(Invalid(message): Invalid) -> Self {
        Self(message)
    }
}

/// Someone else could have changed the hook's file.
impl From<Denied> for RunFailed {
    fn from(Denied(message): Denied) -> Self {
        Self(message)
    }
}

impl From<TaskFailed> for RunFailed {
    fn from(cause: TaskFailed) -> Self {
        Self(cause.to_string())
    }
}

/// A binding's `jqFilter` has failed on an event. The event is dropped, unless a release waits for it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct FilterFailed(pub String);
