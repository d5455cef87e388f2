//! The reconciler thread: feeds [`State`] with messages and passes, and runs its tasks on the pools.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender, select, tick, unbounded};

use super::core::{Effect, FailureKind, Input, Outcome, State, Task};
use super::tree::Change;
use super::{Options, Plugin, PluginHandler, SocketReport, Survey, handshake, watcher};
use crate::base::threads::{Cancel, CancelOnDrop, Pool, TaskFailed, tell};
use crate::rpc::{Connection, SocketFile};
use crate::telemetry::events::Events;
use crate::telemetry::metrics::{self, Sample};

#[derive(Clone)]
pub struct Consumer {
    pub handler: Arc<dyn PluginHandler>,
    pub pool: Pool,
}

pub enum Message {
    Changed(Vec<Change>),
    /// The connection comes with an answer to GetInfo.
    Finished(PathBuf, Outcome, Option<Connection>),
    AddHandler(String, Consumer),
    Report(Sender<Vec<SocketReport>>),
    Survey(Sender<Survey>),
    Ping(Sender<()>),
    Stop,
}

/// What a socket's tasks pass on to each other, from GetInfo to the deregistration.
struct Attempt {
    wanted: Option<CancelOnDrop>,
    cancel: Cancel,
    connection: Option<Connection>,
    consumer: Option<Consumer>,
    began: Instant,
    /// The plugin's type, for the metrics. It is set only if the type has a handler, because plugins can make
    /// up any number of other types.
    handled_type: Option<String>,
}

impl Attempt {
    fn sample(&self, outcome: &Outcome) -> Option<Sample> {
        let plugin_type = self.handled_type.as_deref().unwrap_or("unknown").to_owned();
        let route = "Watcher";
        match outcome {
            Outcome::Registered => {
                Some(Sample::Registered { plugin_type, route, took: self.began.elapsed() })
            }
            // A socket that goes away has not failed.
            Outcome::Failed(failure) if !self.cancel.is_cancelled() => {
                let reason = match failure.kind {
                    FailureKind::Handshake => "handshake",
                    FailureKind::Temporary => "temporary",
                    FailureKind::Refused => "refused",
                };
                Some(Sample::RegistrationFailed { plugin_type, route, reason })
            }
            _ => None,
        }
    }
}

pub struct Reconciler {
    registry_dir: PathBuf,
    options: Arc<Options>,
    events: Events,
    inbox: Sender<Message>,
    messages: Receiver<Message>,
    state: State,
    files: HashMap<PathBuf, SocketFile>,
    attempts: HashMap<PathBuf, Attempt>,
    consumers: BTreeMap<String, Consumer>,
    handshakes: Pool,
}

impl Reconciler {
    pub fn new(
        registry_dir: PathBuf,
        options: Options,
        events: Events,
        inbox: Sender<Message>,
        messages: Receiver<Message>,
    ) -> Self {
        Self {
            state: State::new(&options),
            handshakes: Pool::new("handshake", options.max_pool_threads),
            files: HashMap::new(),
            attempts: HashMap::new(),
            consumers: BTreeMap::new(),
            options: Arc::new(options),
            registry_dir,
            events,
            inbox,
            messages,
        }
    }

    pub fn run(mut self) -> io::Result<()> {
        let root = std::path::absolute(&self.registry_dir)?;
        watcher::restore(&root)?;
        let (ask_watcher, questions) = unbounded();
        let period = self.options.reconcile_period;
        let events = self.events.clone();
        let inbox = self.inbox.clone();
        // This thread is joined, so it does not use `spawn_named`. A program that uses the library has not
        // called `exit_on_panic`, and learns of the watcher's panic from the error that `run` returns.
        let watcher = thread::Builder::new().name("watcher".to_owned()).spawn(move || {
            let report = |changes| tell(&inbox, Message::Changed(changes));
            watcher::run::<notify::INotifyWatcher>(root, period, &events, &questions, report);
        })?;

        let messages = self.messages.clone();
        let passes = tick(period);
        while !watcher.is_finished() {
            select! {
                recv(passes) -> _ => self.step(Input::Pass),
                recv(messages) -> message => match message {
                    Ok(Message::Changed(changes)) => {
                        for change in changes {
                            self.note(change);
                        }
                    }
                    Ok(Message::Finished(path, outcome, connection)) => self.finish(path, outcome, connection),
                    Ok(Message::AddHandler(plugin_type, consumer)) => {
                        self.consumers.insert(plugin_type.clone(), consumer);
                        self.step(Input::HandlerAdded(plugin_type));
                    }
                    Ok(Message::Report(reply)) => tell(&reply, self.state.report()),
                    Ok(Message::Survey(reply)) => tell(&ask_watcher, reply),
                    Ok(Message::Ping(reply)) => tell(&reply, ()),
                    // We hold a sender ourselves, so the inbox never closes.
                    Ok(Message::Stop) | Err(_) => break,
                },
            }
        }
        drop(ask_watcher);
        watcher.join().map_err(|_| io::Error::other("the watcher thread panicked"))
    }

    fn note(&mut self, change: Change) {
        match change {
            Change::Found(file, generation) => {
                let path = file.path().to_owned();
                self.files.insert(path.clone(), file);
                self.step(Input::Found(path, generation));
            }
            Change::Gone(path) => {
                self.files.remove(&path);
                self.step(Input::Gone(path));
            }
        }
    }

    fn finish(&mut self, path: PathBuf, outcome: Outcome, connection: Option<Connection>) {
        if let Some(attempt) = self.attempts.get_mut(&path) {
            attempt.connection = connection;
            if let Some(sample) = attempt.sample(&outcome) {
                metrics::record(sample);
            }
        }
        self.step(Input::Finished(path.clone(), outcome));
        if !self.state.is_in_use(&path) {
            self.attempts.remove(&path);
        }
    }

    fn step(&mut self, input: Input) {
        for effect in self.state.step(input, Instant::now()) {
            match effect {
                Effect::Start(path, task) => {
                    if self.start(&path, task).is_none() {
                        let failure =
                            handshake::broken("internal error: a handshake lost its socket".to_owned());
                        tell(&self.inbox, Message::Finished(path, Outcome::Failed(failure), None));
                    }
                }
                Effect::Cancel(path) => {
                    if let Some(attempt) = self.attempts.get_mut(&path) {
                        attempt.wanted = None;
                    }
                }
                Effect::Emit(event) => self.events.emit(event),
            }
        }
    }

    fn start(&mut self, path: &Path, task: Task) -> Option<()> {
        let options = self.options.clone();
        match task {
            Task::GetInfo => {
                let file = self.files.get(path)?.clone();
                let (wanted, cancel) = Cancel::pair();
                let attempt = Attempt {
                    wanted: Some(wanted),
                    cancel: cancel.clone(),
                    connection: None,
                    consumer: None,
                    began: Instant::now(),
                    handled_type: None,
                };
                self.attempts.insert(path.to_owned(), attempt);
                self.submit(&self.handshakes, path, move || {
                    match handshake::get_info(&file, &options, &cancel) {
                        Ok((identity, connection)) => (Outcome::Answered(identity), Some(connection)),
                        Err(failure) => (Outcome::Failed(failure), None),
                    }
                });
            }
            Task::Register { identity, generation, last_chance } => {
                let consumer = self.consumers.get(&identity.plugin_type).cloned();
                let attempt = self.attempts.get_mut(path)?;
                attempt.consumer.clone_from(&consumer);
                attempt.handled_type = consumer.is_some().then(|| identity.plugin_type.clone());
                let connection = attempt.connection.take()?;
                let cancel = attempt.cancel.clone();
                let plugin = Plugin { identity, generation, connection, cancel };
                match consumer {
                    Some(Consumer { handler, pool }) => self.submit(&pool, path, move || {
                        let result = handshake::register(&*handler, &plugin, last_chance, &options);
                        (result.map_or_else(Outcome::Failed, |()| Outcome::Registered), None)
                    }),
                    None => self.refuse_type(path, plugin),
                }
            }
            Task::Deregister(identity) => {
                let attempt = self.attempts.get_mut(path)?;
                // Cancelling tells the handler that the socket has gone, rather than that a handshake is being
                // undone.
                attempt.wanted = None;
                let Consumer { handler, pool } = attempt.consumer.take()?;
                self.submit(&pool, path, move || {
                    handler.deregister(&identity.name, &identity.endpoint);
                    (Outcome::Deregistered, None)
                });
            }
        }
        Some(())
    }

    fn refuse_type(&self, path: &Path, plugin: Plugin) {
        let known: Vec<_> = self.consumers.keys().collect();
        let reason =
            format!("there is no handler for type {:?}; use one of {known:?}", plugin.identity.plugin_type);
        let options = self.options.clone();
        self.submit(&self.handshakes, path, move || {
            (Outcome::Failed(handshake::refuse(&plugin, &reason, &options)), None)
        });
    }

    fn submit(
        &self,
        pool: &Pool,
        path: &Path,
        task: impl FnOnce() -> (Outcome, Option<Connection>) + Send + 'static,
    ) {
        let inbox = self.inbox.clone();
        let path = path.to_owned();
        pool.run(task, move |result| {
            let failed = |cause: TaskFailed| (Outcome::Failed(handshake::broken(cause.to_string())), None);
            let (outcome, connection) = result.unwrap_or_else(failed);
            tell(&inbox, Message::Finished(path, outcome, connection));
        });
    }
}
