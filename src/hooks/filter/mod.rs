//! jq filters, run by the same `jq` that hooks call, so that the two always agree.
//!
//! Each filter has a process that lasts, since jq takes far longer to start than to filter an object.

mod process;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

use serde_json::Value;

use super::run::Environment;
use crate::base::files::{advice, is_shortage};
use crate::base::text::clipped;
use crate::base::threads::{Backoff, Cancel};
use process::{Jq, MAX_OUTPUT_BYTES, MAX_TIME};

/// Past this many filters, another one's process ends.
const MAX_PROCESSES: usize = 64;

/// Each message completes a sentence that begins with "the filter".
#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    #[error("cannot be started: jq: {0}; {advice}", advice = advice(.0, "install jq, on the PATH that hooks get"))]
    NotStarted(#[from] io::Error),
    #[error("does not compile: {0}; correct it")]
    Invalid(String),
    #[error("failed: {}; correct it", clipped(.0))]
    Failed(String),
    #[error("made jq exit with an error; try it with jq")]
    Exited,
    #[error("gave more than {} MiB; make it select less", MAX_OUTPUT_BYTES >> 20)]
    TooLarge,
    #[error("gave a value that cannot be read ({0}); make it simpler")]
    Unreadable(serde_json::Error),
    #[error("took more than {} s; look for an endless loop", MAX_TIME.as_secs())]
    TooSlow,
    #[error("ran out of memory or was killed; look for an endless loop or recursion")]
    Killed,
}

/// Starts a filter's process when it is first needed, and again after it has ended.
pub struct Filters {
    environment: Environment,
    /// By filter. The one that was used last comes last.
    processes: Vec<(String, Jq)>,
    is_down: bool,
}

impl Filters {
    pub fn new(environment: Environment) -> Self {
        Self { environment, processes: Vec::new(), is_down: false }
    }

    /// Checks that the filter compiles, by starting its process.
    pub fn check(&mut self, filter: &str) -> Result<(), FilterError> {
        self.process(filter).map(drop)
    }

    /// Returns null if the filter gives no output, and an array if it gives several.
    pub fn apply(&mut self, filter: &str, input: &str) -> Result<Value, FilterError> {
        let outputs = self.evaluate(filter, input);
        self.is_down =
            matches!(outputs, Err(FilterError::NotStarted(_) | FilterError::TooSlow | FilterError::Killed));
        let mut outputs = outputs?;
        Ok(if outputs.len() > 1 { outputs.into() } else { outputs.pop().unwrap_or_default() })
    }

    /// Whether the latest filter went past a limit of time or memory, or its process failed in another way.
    pub fn is_down(&self) -> bool {
        self.is_down
    }

    /// Waits out a shortage that keeps the process from starting, for a caller who would otherwise lose its input.
    pub fn await_start(&mut self, filter: &str, cancel: &Cancel) {
        const PAUSES: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };
        let may_pass = |error: &FilterError| match error {
            FilterError::NotStarted(cause) => is_shortage(cause) || cause.kind() == io::ErrorKind::WouldBlock,
            _ => false,
        };
        // Any other failure is ignored here, since it recurs when the filter is applied.
        let _ = PAUSES.retry(cancel, || self.process(filter).map(drop), may_pass);
    }

    fn evaluate(&mut self, filter: &str, input: &str) -> Result<Vec<Value>, FilterError> {
        let jq = self.process(filter)?;
        match jq.evaluate(input) {
            // Some of jq's functions leak, so earlier inputs may have used up its memory.
            Err(FilterError::Killed) if jq.inputs() > 1 => self.process(filter)?.evaluate(input),
            outputs => outputs,
        }
    }

    fn process(&mut self, filter: &str) -> Result<&mut Jq, FilterError> {
        let position = self.processes.iter().position(|(known, _)| known == filter);
        let mut known = position.map(|position| self.processes.remove(position));
        known.take_if(|(_, jq)| jq.has_ended());
        let entry = match known {
            Some(entry) => entry,
            None => (filter.to_owned(), Jq::start(filter, &self.environment)?),
        };
        if self.processes.len() == MAX_PROCESSES {
            // Each event meets the filters in the same order, so the one that was used least recently is needed next.
            self.processes.remove(fastrand::usize(..MAX_PROCESSES));
        }
        let last = self.processes.len();
        self.processes.push(entry);
        Ok(&mut self.processes[last].1)
    }
}

/// Describes the error without revealing a Secret. jq's errors quote the values that they are about.
pub fn discreet(error: &FilterError, kind: &str) -> String {
    match error {
        FilterError::Failed(_) if kind == "Secret" => {
            "failed, for a cause that may quote the Secret; try it on that with jq".to_owned()
        }
        _ => error.to_string(),
    }
}

/// jq 1.6 rounds every number to a double, also those that a filter leaves alone. This puts the exact ones back.
pub fn restore_numbers(filtered: &mut Value, original: &Value) {
    match (filtered, original) {
        (Value::Number(number), Value::Number(exact)) if number.as_f64() == exact.as_f64() => {
            number.clone_from(exact);
        }
        (Value::Array(items), Value::Array(originals)) => {
            for (item, original) in items.iter_mut().zip(originals) {
                restore_numbers(item, original);
            }
        }
        (Value::Object(fields), Value::Object(_)) => {
            for (key, value) in fields {
                restore_numbers(value, &original[key]);
            }
        }
        _ => {}
    }
}
