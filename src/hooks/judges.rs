//! Asks the hooks whether a request for a grant is allowed. They run on the request's own thread, beside the queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::error::{FilterFailed, RunFailed};
use super::filter::Filters;
use super::metrics::Operations;
use super::owner::Message;
use super::tasks::{Ended, HookRun, Ran};
use super::webhooks::{Mailbox, Route};
use super::{Config, Stream, context};
use crate::base::secrets;
use crate::base::text::clipped;
use crate::base::threads::{NoAnswer, Turns, ask};
use crate::telemetry::events::{Event, Record, RequestSummary};

/// How long a request waits for one hook, however long that hook's own timeout is.
const PATIENCE: Duration = Duration::from_secs(30);
/// How much of the end of each stream is kept, to find the hook's message in.
const KEPT_BYTES: usize = 4096;

/// Why a request may not go on.
#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("the hook {hook} refuses it: {message}")]
    Refused { hook: String, message: String },
    /// A hook that has to allow it gave no answer.
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Silence(#[from] NoAnswer),
}

#[derive(Clone)]
pub struct Judges {
    mailbox: Mailbox,
    /// While it is false, requests do not depend on the hooks' owner.
    may_exist: Arc<AtomicBool>,
    config: Arc<Config>,
    turns: Arc<Turns>,
}

impl Judges {
    pub(super) fn new(mailbox: Mailbox, may_exist: Arc<AtomicBool>, config: Arc<Config>) -> Self {
        Self { mailbox, may_exist, config, turns: Arc::new(Turns::default()) }
    }

    /// Whether any hook takes requests, or may turn out to.
    pub fn may_exist(&self) -> bool {
        self.may_exist.load(SeqCst)
    }

    /// Tells the hooks of the request, and returns once each blocking binding has allowed it.
    pub fn ask(&self, request: RequestSummary) -> Result<(), Objection> {
        let uid = request.uid;
        let event = Arc::new(Record::from(Event::GrantRequested(request)));
        let judges = ask("hooks", &self.mailbox.0, |reply| Message::ListJudges(event.clone(), reply))?;
        let judges = judges.map_err(|RunFailed(error)| Objection::Failed(error))?;
        // One member's many requests must not fill a hook's line.
        let _turn = self.turns.wait(uid);
        judges.iter().try_for_each(|judge| self.ask_one(judge, &event))
    }

    fn ask_one(&self, judge: &Route, event: &Record) -> Result<(), Objection> {
        let hook = &judge.hook;
        let failed =
            |error| Objection::Failed(format!("the hook {hook} has to allow each request, and {error}"));
        let mut filters = Filters::new(self.config.runner.environment.clone());
        let context = context::of_filtered_event(&judge.binding, event, &mut filters);
        let Some(context) = context.map_err(|FilterFailed(error)| failed(error))? else { return Ok(()) };

        let mut refusal = None;
        let ran = self.mailbox.take_turn(judge, &context, Instant::now() + PATIENCE, |run| {
            let (ran, message) = self.run(run);
            refusal = message;
            ran
        });
        ran.map_err(|RunFailed(error)| failed(error))?;
        refusal.map_or(Ok(()), |message| Err(Objection::Refused { hook: hook.clone(), message }))
    }

    /// Returns the hook's message too if it refuses. A refusal is the hook's work, so it counts as a run that has
    /// succeeded.
    fn run(&self, run: HookRun) -> (Ran, Option<String>) {
        let mut tails = [Vec::new(), Vec::new()];
        let ran = run.run_watched(&mut |_| Ok(()), &mut |stream, chunk| {
            let tail = &mut tails[stream as usize];
            tail.extend(chunk);
            tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
        });
        let Ran::Ended(ended @ Ended { has_error_code: true, .. }) = ran else { return (ran, None) };
        let last_line = |stream: Stream| {
            let text =
                secrets::hide(&self.config.runner.secrets, &String::from_utf8_lossy(&tails[stream as usize]));
            text.trim().lines().last().map(|line| clipped(line.trim()))
        };
        let message = last_line(Stream::Stderr).or_else(|| last_line(Stream::Stdout));
        let message =
            message.unwrap_or_else(|| "it gave no reason; ask whoever keeps this machine".to_owned());
        (Ran::Ended(Ended { result: Ok(Operations::default()), ..ended }), Some(message))
    }
}
