//! What the webhooks' threads and the hooks' owner say to each other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};
use serde::de::DeserializeOwned;

use super::registrar::Registrations;
use super::routes::{Route, Routes};
use crate::base::text::{clipped, decoded};
use crate::base::threads::tell;
use crate::hooks::job::{Job, Ran};
use crate::hooks::owner::Message;
use crate::hooks::run::Responses;

/// Only in the moments in which a hook is loading.
const LOOK_PERIOD: Duration = Duration::from_millis(20);
const NO_ANSWER: &str = "the daemon's hooks thread does not answer; if this lasts, restart the daemon";

pub enum Call {
    Routes(Sender<Arc<Routes>>),
    Petition(Petition),
    /// It follows every turn. There is no run if the turn was not taken.
    Ended(u64, Option<Ran>),
    Registered(Registrations),
    Withdrawn,
}

/// A request for a turn. The owner answers by the deadline.
pub struct Petition {
    pub route: Route,
    pub context: String,
    pub deadline: Instant,
    pub reply: Sender<Result<(Turn, Job), String>>,
}

/// Counts against the hook's limit until it is dropped.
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
        loop {
            let (reply, answer) = bounded(1);
            self.tell(Call::Routes(reply));
            let routes = answer.recv_deadline(deadline).ok()?;
            match find(&routes) {
                None if !routes.is_complete && Instant::now() < deadline => std::thread::sleep(LOOK_PERIOD),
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
        (deadline, is_dry_run): (Instant, bool),
        read: &mut dyn FnMut(&Responses) -> Result<(), String>,
    ) -> Result<(), String> {
        loop {
            let (reply, answer) = bounded(1);
            self.tell(Call::Petition(Petition {
                route: route.clone(),
                context: context.into(),
                deadline,
                reply,
            }));
            let (mut turn, job) =
                answer.recv_deadline(deadline + LOOK_PERIOD * 5).map_err(|_| NO_ANSWER)??;
            // Otherwise it has been edited, and the next turn comes once it has loaded again.
            if let Ran::Ended(ended) = turn.ran.insert(Job { is_dry_run, ..job }.run(read)) {
                return ended.result.as_ref().map(drop).map_err(String::clone);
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
    written: &Result<Vec<u8>, String>,
) -> Result<T, String> {
    let written = decoded(written.as_deref().map_err(String::clone)?);
    let written = written.map_err(|cause| format!("its {variable} is wrong: {cause}"))?;
    if written.trim_ascii().is_empty() {
        return Err(format!("it wrote nothing to {variable}; have it write its answer there"));
    }
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&written)).map_err(|cause| {
        format!("its {variable} is wrong: {}; correct that JSON", clipped(&cause.to_string()))
    })
}
