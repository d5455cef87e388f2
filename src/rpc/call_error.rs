//! Why a call has failed.

use std::time::Duration;

use super::Code;
use crate::base::text::clipped;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{method} was cancelled")]
    Cancelled { method: &'static str },
    #[error("{method} got no answer within {}", humantime::format_duration(*timeout))]
    TimedOut { method: &'static str, timeout: Duration },
    #[error("{method} failed with gRPC status {code}: {}", clipped(message))]
    Status { method: &'static str, code: Code, message: String },
    #[error("the reply to {method} is malformed: {cause}")]
    Malformed { method: &'static str, cause: String },
}

impl CallError {
    pub(super) fn new(method: &'static str, timeout: Option<Duration>, error: grpcio::Error) -> Self {
        match (error, timeout) {
            (grpcio::Error::RpcFailure(status), Some(timeout))
                if status.code() == Code::DEADLINE_EXCEEDED =>
            {
                Self::TimedOut { method, timeout }
            }
            (grpcio::Error::RpcFailure(status), _) => {
                Self::Status { method, code: status.code(), message: status.message().to_owned() }
            }
            (other, _) => Self::Status { method, code: Code::UNAVAILABLE, message: other.to_string() },
        }
    }

    pub(super) fn code(&self) -> Code {
        match self {
            Self::Cancelled { .. } => Code::CANCELLED,
            Self::TimedOut { .. } => Code::DEADLINE_EXCEEDED,
            Self::Status { code, .. } => *code,
            Self::Malformed { .. } => Code::INTERNAL,
        }
    }

    pub(super) fn status(outcome: Result<(), &Self>) -> Option<(Code, String)> {
        Some(match outcome {
            Ok(()) => (Code::OK, String::new()),
            Err(Self::Status { code, message, .. }) => (*code, message.clone()),
            Err(error) => (error.code(), error.to_string()),
        })
    }

    pub fn has_code(&self, wanted: Code) -> bool {
        matches!(self, Self::Status { code, .. } if *code == wanted)
    }

    /// Whether the peer is absent, silent or not ready, as opposed to having given a bad answer.
    pub fn is_unanswered(&self) -> bool {
        matches!(self, Self::Cancelled { .. } | Self::TimedOut { .. }) || self.has_code(Code::UNAVAILABLE)
    }
}
