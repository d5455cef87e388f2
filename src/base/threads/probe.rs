//! Finds out from outside whether owner threads still take messages.

use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};

use super::tell;

/// Waits for an owner's answer until a given time, and says whether it has come.
type Awaited = Box<dyn Fn(Instant) -> bool>;

pub struct Probe {
    pub name: &'static str,
    ask: Box<dyn Fn() -> Awaited + Send + Sync>,
    backlog: Option<Box<dyn Fn() -> usize + Send + Sync>>,
}

impl Probe {
    /// `question` should cost the owner next to nothing.
    pub fn new<M: Send + 'static, T: 'static>(
        name: &'static str,
        inbox: &Sender<M>,
        question: fn(Sender<T>) -> M,
    ) -> Self {
        let counted = inbox.clone();
        let inbox = inbox.clone();
        let ask = move || -> Awaited {
            let (reply, answer) = bounded(1);
            tell(&inbox, question(reply));
            Box::new(move |deadline| answer.recv_deadline(deadline).is_ok())
        };
        Self { name, ask: Box::new(ask), backlog: Some(Box::new(move || counted.len())) }
    }

    /// Leaves out the backlog. Use it for an owner whose questions go through another owner's inbox.
    pub fn without_backlog(self) -> Self {
        Self { backlog: None, ..self }
    }

    /// How many messages wait in the owner's inbox.
    pub fn backlog(&self) -> Option<usize> {
        self.backlog.as_ref().map(|count| count())
    }
}

/// Asks each owner one question, and keeps the questions that have not been answered yet.
pub struct PendingProbes(Vec<(&'static str, Awaited)>);

impl PendingProbes {
    pub fn begin(probes: &[Probe]) -> Self {
        Self(probes.iter().map(|probe| (probe.name, (probe.ask)())).collect())
    }

    /// Waits for up to `patience` more, and names the owners that have not answered.
    pub fn silent_after(&mut self, patience: Duration) -> Vec<&'static str> {
        let deadline = Instant::now() + patience;
        self.0.retain(|(_, has_answered)| !has_answered(deadline));
        self.0.iter().map(|(name, _)| *name).collect()
    }
}
