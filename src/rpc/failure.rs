//! Why work with a driver has failed, and whether it may yet succeed.

use std::fmt::Display;
use std::io;
use std::time::Instant;

use crossbeam_channel::{Receiver, select};

use super::{CallError, Code};
use crate::base::files::{advice, is_shortage};
use crate::base::threads::{Cancel, alarm};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub message: String,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The call was not made, because something that it needs is missing and may still come.
    Postponed,
    /// The driver may have done the work, or may still be doing it.
    Unknown,
    /// The driver has answered with this code.
    Failed(Code),
    /// The cause is not a driver's answer, and will not go away by itself.
    Lasting,
}

/// After these codes, the CSI specification requires the caller to change something before it calls again.
const FINAL_CODES: [Code; 6] = [
    Code::INVALID_ARGUMENT,
    Code::OUT_OF_RANGE,
    Code::ALREADY_EXISTS,
    Code::UNIMPLEMENTED,
    Code::UNAUTHENTICATED,
    Code::PERMISSION_DENIED,
];

/// With these codes, a driver says that it has no such volume or snapshot, whatever became of an earlier call.
const REFUSALS_TO_CREATE: [Code; 3] = [Code::INVALID_ARGUMENT, Code::OUT_OF_RANGE, Code::UNIMPLEMENTED];

impl Failure {
    pub fn postponed(message: impl ToString) -> Self {
        Self { message: message.to_string(), outcome: Outcome::Postponed }
    }

    pub fn unknown(message: impl ToString) -> Self {
        Self { message: message.to_string(), outcome: Outcome::Unknown }
    }

    pub fn lasting(message: impl ToString) -> Self {
        Self { message: message.to_string(), outcome: Outcome::Lasting }
    }

    /// A shortage is postponed. Any other I/O error is lasting, and its message ends with `usual_advice`.
    pub fn of_io(failed: impl Display, cause: &io::Error, usual_advice: &str) -> Self {
        let message = format!("{failed}: {cause}; {}", advice(cause, usual_advice));
        if is_shortage(cause) { Self::postponed(message) } else { Self::lasting(message) }
    }

    /// `flag` is the daemon's flag that sets the call's timeout. After a timeout, the message suggests raising it.
    pub fn of_call(driver: &str, error: &CallError, flag: &str) -> Self {
        let unsettled = [Code::CANCELLED, Code::UNAVAILABLE, Code::ABORTED, Code::DEADLINE_EXCEEDED];
        let (outcome, advice) = match error {
            CallError::Status { code, .. } if !unsettled.contains(code) => {
                (Outcome::Failed(*code), String::new())
            }
            CallError::TimedOut { .. } => (Outcome::Unknown, format!(", or raise {flag}")),
            _ => (Outcome::Unknown, String::new()),
        };
        Self { message: format!("the driver {driver}: {error}; check its log{advice}"), outcome }
    }

    pub fn may_pass(&self) -> bool {
        matches!(self.outcome, Outcome::Postponed | Outcome::Unknown)
    }

    /// For a call to create a volume or a snapshot: whether the driver is known to have none of that name.
    pub fn shows_nothing_was_made(&self, had_earlier_call: bool) -> bool {
        match self.outcome {
            Outcome::Unknown => false,
            Outcome::Failed(code) if REFUSALS_TO_CREATE.contains(&code) => true,
            Outcome::Failed(_) | Outcome::Lasting | Outcome::Postponed => !had_earlier_call,
        }
    }

    /// Whether a driver was called to set something up, and may succeed if it is called again.
    pub fn is_worth_repeating(&self) -> bool {
        match self.outcome {
            Outcome::Unknown => true,
            Outcome::Failed(code) => !FINAL_CODES.contains(&code),
            Outcome::Postponed | Outcome::Lasting => false,
        }
    }
}

/// Waits for an answer until `cancel` or `deadline`. Giving up ends only the wait: a call that has begun still
/// runs to its end, before the next call about the same thing starts.
pub fn await_answer<T>(
    answer: &Receiver<Result<T, Failure>>,
    cancel: &Cancel,
    deadline: Option<Instant>,
) -> Result<T, Failure> {
    let answer = select! {
        recv(answer) -> answer => answer.ok(),
        recv(cancel.signal()) -> _ => None,
        recv(alarm(deadline)) -> _ => None,
    };
    answer.unwrap_or_else(|| Err(Failure::unknown("its driver has not answered yet")))
}
