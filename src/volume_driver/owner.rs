//! The thread that keeps the volumes' records, runs each volume's tasks in order, and looks for forgotten mounts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, select};

use super::core::Record;
use super::podman;
use super::tasks::{Task, TaskContext, is_running};
use crate::base::queues::SerialQueue;
use crate::base::threads::{Pool, alarm, tell};
use crate::storage::volumes::Containers;

const LOOKS_PER_GRACE_PERIOD: u32 = 3;

type Work = Box<dyn FnOnce(&mut Task) + Send>;

pub enum Message {
    Run(String, Work),
    Saved(Record),
    Done(String),
    /// With the problems that the look has found.
    Looked(Vec<String>),
    /// A volume with no record gets an empty one.
    Record(String, Sender<Record>),
    Records(Sender<Vec<Record>>),
    Problems(Sender<Vec<String>>),
}

pub struct Owner {
    /// By the volume's name.
    records: BTreeMap<String, Record>,
    tasks: SerialQueue<String, Work>,
    /// It is unset while nothing is mounted, and during a look.
    next_look: Option<Instant>,
    is_looking: bool,
    problems: Vec<String>,
    context: Arc<TaskContext>,
    pool: Pool,
    inbox: Sender<Message>,
}

impl Owner {
    pub fn new(mut records: Vec<Record>, context: TaskContext, pool: Pool, inbox: Sender<Message>) -> Self {
        for mounted in records.iter_mut().filter_map(|record| record.mounted.as_mut()) {
            // The grant of an earlier boot is released by itself, and its record goes at the first look.
            if mounted.boot != context.boot {
                mounted.mounts.clear();
                mounted.path = None;
            }
            for mount in mounted.mounts.values_mut() {
                mount.grace_ends = Some(Instant::now() + context.grace_period);
            }
        }
        let mut owner = Self {
            records: records.into_iter().map(|record| (record.name.clone(), record)).collect(),
            tasks: SerialQueue::default(),
            next_look: None,
            is_looking: false,
            problems: Vec::new(),
            context: Arc::new(context),
            pool,
            inbox,
        };
        // A record with no path is of an earlier boot, or of a first mount that a crash has cut off.
        for record in
            owner.records.values().filter(|record| record.mounted.is_some() && record.path().is_none())
        {
            owner.tasks.push(vec![record.name.clone()], Box::new(|task| drop(task.take_back(false))));
        }
        owner
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            self.start_tasks();
            self.plan_look();
            select! {
                recv(messages) -> message => message.into_iter().for_each(|message| self.handle(message)),
                recv(alarm(self.next_look)) -> _ => self.start_look(),
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Run(name, work) => self.tasks.push(vec![name], work),
            Message::Saved(record) if record.is_empty() => drop(self.records.remove(&record.name)),
            Message::Saved(record) => drop(self.records.insert(record.name.clone(), record)),
            Message::Done(name) => self.tasks.finish(&[name]),
            Message::Looked(problems) => {
                self.is_looking = false;
                self.problems = problems;
            }
            Message::Record(name, reply) => tell(&reply, self.record(&name)),
            Message::Records(reply) => tell(&reply, self.records.values().cloned().collect()),
            Message::Problems(reply) => tell(&reply, self.problems.clone()),
        }
    }

    fn record(&self, name: &str) -> Record {
        self.records.get(name).cloned().unwrap_or_else(|| Record::new(name.to_owned()))
    }

    fn start_tasks(&mut self) {
        for (names, work) in self.tasks.start_ready() {
            let name = names.concat();
            let for_records = self.inbox.clone();
            let announce = Box::new(move |record| tell(&for_records, Message::Saved(record)));
            let mut task = Task { context: self.context.clone(), record: self.record(&name), announce };
            let inbox = self.inbox.clone();
            self.pool.run(move || work(&mut task), move |_| tell(&inbox, Message::Done(name)));
        }
    }

    fn plan_look(&mut self) {
        if self.next_look.is_some() || self.is_looking {
            return;
        }
        if self.records.values().any(|record| record.mounted.is_some()) {
            self.next_look = Some(Instant::now() + self.context.grace_period / LOOKS_PER_GRACE_PERIOD);
        } else {
            self.problems.clear();
        }
    }

    fn start_look(&mut self) {
        self.next_look = None;
        self.is_looking = true;
        let records =
            self.records.values().filter(|record| !self.tasks.is_busy(&record.name)).cloned().collect();
        let context = self.context.clone();
        let for_tasks = self.inbox.clone();
        let inbox = self.inbox.clone();
        self.pool.run(
            move || look(records, &context, &for_tasks),
            move |problems| tell(&inbox, Message::Looked(problems.unwrap_or_default())),
        );
    }
}

/// Has each volume taken back that its engine has forgotten, and returns the problems with that. It holds no volume,
/// because Podman calls the driver while it is asked.
fn look(mut records: Vec<Record>, context: &TaskContext, inbox: &Sender<Message>) -> Vec<String> {
    let now = Instant::now();
    records.retain(|record| {
        record.mounted.as_ref().is_some_and(|it| !it.has_mount_that_counts(now, is_running))
    });
    if records.is_empty() {
        return Vec::new();
    }
    let containers = match Containers::read() {
        Ok(containers) => containers,
        Err(cause) => {
            return vec![format!("cannot look for the containers that have volumes: {cause}; mount /proc")];
        }
    };
    let mut problems = Vec::new();
    for record in records {
        let name = record.name.clone();
        if record.path().is_some_and(|path| containers.have(path.as_ref())) {
            continue;
        }
        let is_podmans = record.mounted.as_ref().is_some_and(|mounted| mounted.is_podmans());
        match if is_podmans { podman::let_go(&name, context.grace_period) } else { Ok(true) } {
            Ok(false) => {}
            Ok(true) => {
                // If Podman has mounted it again meanwhile, the record has changed.
                let work = move |task: &mut Task| drop(task.take_back(task.record == record));
                tell(inbox, Message::Run(name, Box::new(work)));
            }
            Err(cause) => problems.push(format!(
                "the volume {name} is mounted for Podman, and no container has it; run `podman volume unmount {name}`, \
                 since the daemon cannot: {cause:#}"
            )),
        }
    }
    problems
}
