//! What the webhooks' threads and the hooks' owner say to each other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};
use serde::de::DeserializeOwned;

use super::registrar::Registrations;
use super::routes::{Route, Routes};
use crate::base::text::{clipped, decoded};
use crate::base::threads::tell;
use crate::hooks::error::RunFailed;
use crate::hooks::owner::Message;
use crate::hooks::run::Responses;
use crate::hooks::tasks::{HookRun, Ran};
use crate::kube::check_node_count;

/// The owner answers at a request's deadline, and that answer needs a moment to arrive.
const ANSWER_DELAY: Duration = Duration::from_millis(100);
const NO_ANSWER: &str = "the daemon's hooks thread does not answer; if this lasts, restart the daemon";

pub enum Call {
    /// Asks for the routes. The answer comes once they differ from the given ones.
    Routes(Option<Arc<Routes>>, Sender<Arc<Routes>>),
    Turn(WebhookRequest, TurnReply),
    /// Sent at the end of every turn. It holds no run if the turn was not used.
    Ended(u64, Option<Ran>),
    Registered(Registrations),
    Withdrawn,
}

/// A request for a turn. The owner answers by the deadline.
pub struct WebhookRequest {
    pub route: Route,
    pub context: String,
    pub deadline: Instant,
}

pub type TurnReply = Sender<Result<(Turn, HookRun), RunFailed>>;

/// Permission for one run. It counts against the hook's limit until it is dropped.
pub struct Turn {
    mailbox: Mailbox,
    id: u64,
    ran: Option<Ran>,
}

#[derive(Clone)]
pub struct Mailbox(pub Sender<Message>);

impl Mailbox {
    pub fn tell(&self, call: Call) {
        tell(&self.0, Message::Webhooks(call));
    }

    pub fn turn(&self, id: u64) -> Turn {
        Turn { mailbox: self.clone(), id, ran: None }
    }

    /// Waits for the hooks that are loading, if `find` needs them.
    pub(super) fn find<T>(&self, deadline: Instant, find: impl Fn(&Routes) -> Option<T>) -> Option<T> {
        let mut seen = None;
        loop {
            let (reply, answer) = bounded(1);
            self.tell(Call::Routes(seen, reply));
            let routes = answer.recv_deadline(deadline).ok()?;
            match find(&routes) {
                None if !routes.is_complete => seen = Some(routes),
                found => return found,
            }
        }
    }

    /// Runs the hook on this thread. `read` sees what it has written, even if it has failed. An error of `read`
    /// fails the run before its patches are applied.
    pub(super) fn run(
        &self,
        route: &Route,
        context: &str,
        deadline: Instant,
        is_dry_run: bool,
        read: &mut dyn FnMut(&Responses) -> Result<(), RunFailed>,
    ) -> Result<(), RunFailed> {
        self.take_turn(route, context, deadline, |run| HookRun { is_dry_run, ..run }.run(read))
    }

    /// Waits for the hook's turn, in which `carry_out` is to run it on this thread.
    pub fn take_turn(
        &self,
        route: &Route,
        context: &str,
        deadline: Instant,
        mut carry_out: impl FnMut(HookRun) -> Ran,
    ) -> Result<(), RunFailed> {
        loop {
            let (reply, answer) = bounded(1);
            let request = WebhookRequest { route: route.clone(), context: context.into(), deadline };
            self.tell(Call::Turn(request, reply));
            let answer =
                answer.recv_deadline(deadline + ANSWER_DELAY).map_err(|_| RunFailed(NO_ANSWER.to_owned()))?;
            let (mut turn, run) = answer?;
            // A run is stale if the hook has been edited. The next turn then comes once it has loaded again.
            if let Ran::Ended(ended) = turn.ran.insert(carry_out(run)) {
                return ended.result.as_ref().map(drop).map_err(RunFailed::clone);
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.mailbox.tell(Call::Ended(self.id, self.ran.take()));
    }
}

/// Reads the first JSON value in a file that a hook has written.
pub(super) fn first_value<T: DeserializeOwned>(
    variable: &str,
    written: &Result<Vec<u8>, RunFailed>,
) -> Result<T, RunFailed> {
    let written = decoded(written.as_deref().map_err(RunFailed::clone)?);
    let written = written.map_err(|cause| RunFailed(format!("its {variable} is wrong: {cause}")))?;
    if written.trim_ascii().is_empty() {
        return Err(RunFailed(format!("it wrote nothing to {variable}; have it write its answer there")));
    }
    check_node_count(written.as_bytes())
        .map_err(|cause| RunFailed(format!("its {variable} is wrong: {cause}")))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&written)).map_err(|cause| {
        RunFailed(format!("its {variable} is wrong: {}; correct that JSON", clipped(&cause.to_string())))
    })
}
