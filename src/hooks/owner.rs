//! The thread around the hooks' core. It turns messages into inputs, and carries the effects out.
//!
//! It wakes only for a message, a schedule or a wait that ends.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, never, select};
use prometheus::proto::MetricFamily;

use super::blocking::{Notify, Request};
use super::config::Watched;
use super::core::{Call, Core, Effect, Input, RunSpec, Scan, Settings};
use super::discovery::{self, HookFile};
use super::error::RunFailed;
use super::event_filter::EventFilters;
use super::filter::Filters;
use super::inotify::Watch;
use super::judges::Judges;
use super::tasks::{HookRun, Ran};
use super::watches::{Hub, follow};
use super::webhooks::{self, Mailbox, Route, Routes, TurnReply, Webhooks};
use super::{Config, Peers, Report, Stored, record};
use crate::base::threads::{Cancel, CancelOnDrop, TaskFailed, alarm, tell};
use crate::base::timestamp::Now;
use crate::kube::Cluster;
use crate::telemetry::events::Record;
use crate::views::Blocker;

pub enum Message {
    /// An input that needs nothing of the owner.
    Input(Input),
    FilesChanged,
    ListJudges(Arc<Record>, Sender<Result<Vec<Route>, RunFailed>>),
    Scanned(Result<Scan, TaskFailed>),
    Webhooks(webhooks::Call),
    Report(Sender<Report>),
    GatherRuns(Sender<Vec<MetricFamily>>),
    GatherWritten(Sender<Vec<MetricFamily>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

/// Those who wait for an answer, by the numbers under which the core knows them.
#[derive(Default)]
struct Askers {
    count: u64,
    for_blockers: HashMap<u64, Sender<Vec<Blocker>>>,
    for_judges: HashMap<u64, Sender<Result<Vec<Route>, RunFailed>>>,
    for_closing: HashMap<u64, Sender<()>>,
    for_turns: HashMap<u64, TurnReply>,
    for_routes: Vec<RoutesAsker>,
    for_the_end: Option<Sender<()>>,
}

/// Waits for routes that differ from those it has seen.
struct RoutesAsker {
    seen: Option<Arc<Routes>>,
    reply: Sender<Arc<Routes>>,
}

impl Askers {
    fn next_number(&mut self) -> u64 {
        self.count += 1;
        self.count
    }
}

pub struct Owner {
    core: Core,
    /// These wait for the core's next step.
    inputs: Vec<Input>,
    askers: Askers,
    /// By grant ID.
    released_grants: HashMap<u64, Notify>,
    /// Closing one of these pipes ends its call.
    calls: HashMap<Call, PipeWriter>,
    filters: EventFilters,
    /// By the mirror's ID.
    followers: HashMap<u64, CancelOnDrop>,
    directory_watch: Option<Watch>,
    awaits_change: bool,
    /// It is unset without an API server.
    hub: Option<Hub>,
    webhooks: Option<Webhooks>,
    /// What [`Core::may_take_requests`] has last said.
    may_take_requests: Arc<AtomicBool>,
    config: Arc<Config>,
    peers: Peers,
    inbox: Sender<Message>,
}

impl Owner {
    pub fn new(config: &Config, stored: Stored, peers: Peers, inbox: Sender<Message>) -> Result<Self> {
        let start_hub =
            |cluster: &Cluster| Hub::start(cluster.api.clone().for_hooks(), cluster.config.retries);
        let hub = peers.cluster.as_ref().map(start_hub).transpose()?;
        let webhooks = match (&config.webhooks, &peers.cluster, &hub) {
            (Some(config), Some(cluster), Some(hub)) if cluster.built_in().is_none() => {
                Some(Webhooks::start(config, cluster, hub, Mailbox(inbox.clone()))?)
            }
            _ => None,
        };
        let settings = Settings {
            policy: config.policy,
            means: config.means,
            hooks_dir: config.runner.hooks_dir.clone(),
            run_timeout: config.runner.timeout,
            stop_timeout: config.stop_timeout,
            max_reviews: webhooks.as_ref().and(config.webhooks.as_ref()).map(|it| it.max_runs),
        };
        let for_filters = inbox.clone();
        let report = move |hook, offer, verdict| {
            tell(&for_filters, Message::Input(Input::Filtered(hook, offer, verdict)))
        };
        Ok(Self {
            core: Core::new(settings, stored.0, Now::read())?,
            inputs: Vec::new(),
            askers: Askers::default(),
            released_grants: HashMap::new(),
            calls: HashMap::new(),
            filters: EventFilters::new(config.runner.environment.clone(), Arc::new(report)),
            followers: HashMap::new(),
            directory_watch: None,
            awaits_change: false,
            hub,
            webhooks,
            // Until the first scan, any hook may be there.
            may_take_requests: Arc::new(AtomicBool::new(true)),
            config: Arc::new(config.clone()),
            peers,
            inbox,
        })
    }

    pub fn judges(&self) -> Judges {
        Judges::new(Mailbox(self.inbox.clone()), self.may_take_requests.clone(), self.config.clone())
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        let feed = self.peers.feed.clone();
        let mut requests = self.peers.releases.requests.clone();
        loop {
            self.step();
            let mut batch = Vec::new();
            select! {
                recv(feed) -> event => self.inputs.extend(event.map(Input::Event)),
                recv(requests) -> request => match request {
                    Ok(request) => self.take_request(request),
                    // The grants have failed to start, so the daemon is about to end.
                    Err(_) => requests = never(),
                },
                recv(messages) -> message => batch.extend(message),
                recv(alarm(self.core.next_alarm())) -> _ => {}
            }
            batch.extend(messages.try_iter().take(messages.len()));
            // These come first, because a client that has seen an event expects us to know of it.
            self.inputs.extend(feed.try_iter().take(feed.len()).map(Input::Event));
            batch.into_iter().for_each(|message| self.handle(message));
        }
    }

    fn step(&mut self) {
        for input in &self.inputs {
            if let Some(call) = input.ended_call() {
                self.calls.remove(&call);
            }
        }
        let effects = self.core.step(self.inputs.drain(..), Now::read());
        self.peers.releases.blockers_may_exist.store(self.core.may_block_releases(), SeqCst);
        self.may_take_requests.store(self.core.may_take_requests(), SeqCst);
        effects.into_iter().for_each(|effect| self.carry_out(effect));

        let routes = self.core.routes();
        let is_behind =
            |asker: &mut RoutesAsker| asker.seen.as_ref().is_none_or(|seen| !Arc::ptr_eq(seen, routes));
        for asker in self.askers.for_routes.extract_if(.., is_behind) {
            tell(&asker.reply, routes.clone());
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Input(input) => self.inputs.push(input),
            Message::FilesChanged => {
                self.awaits_change = false;
                self.inputs.push(Input::FilesChanged);
            }
            Message::ListJudges(event, reply) => {
                let asker = self.askers.next_number();
                self.askers.for_judges.insert(asker, reply);
                self.inputs.push(Input::ListJudges { asker, event });
            }
            Message::Scanned(scanned) => {
                let scanned =
                    scanned.map(|scan| Scan { is_watched: self.await_change() && scan.is_watched, ..scan });
                self.inputs.push(Input::Scanned(scanned));
            }
            Message::Webhooks(call) => self.take_call(call),
            Message::Report(reply) => self.answer(&reply, Core::report),
            Message::GatherRuns(reply) => self.answer(&reply, |core| core.metrics_of_runs().gather()),
            Message::GatherWritten(reply) => self.answer(&reply, |core| core.written_metrics().gather()),
            Message::Ping(reply) => tell(&reply, ()),
            Message::Close(reply) => {
                self.askers.for_the_end = Some(reply);
                self.inputs.push(Input::Close);
            }
        }
    }

    fn answer<T>(&mut self, reply: &Sender<T>, question: impl FnOnce(&Core) -> T) {
        self.step();
        tell(reply, question(&self.core));
    }

    fn take_request(&mut self, request: Request) {
        let asker = self.askers.next_number();
        self.inputs.push(match request {
            Request::List(reply) => {
                self.askers.for_blockers.insert(asker, reply);
                Input::ListBlockers { asker }
            }
            Request::Run(grant, notify, reply) => {
                self.askers.for_blockers.insert(asker, reply);
                self.released_grants.insert(grant.id, notify);
                Input::RunBlockers { asker, grant }
            }
            Request::Close(grant_id, reply) => {
                self.askers.for_closing.insert(asker, reply);
                self.released_grants.remove(&grant_id);
                Input::CloseRelease { asker, grant_id }
            }
        });
    }

    fn take_call(&mut self, call: webhooks::Call) {
        match call {
            webhooks::Call::Routes(seen, reply) => self.askers.for_routes.push(RoutesAsker { seen, reply }),
            webhooks::Call::Turn(request, reply) => {
                let asker = self.askers.next_number();
                self.askers.for_turns.insert(asker, reply);
                self.inputs.push(Input::ReviewRequested(asker, request));
            }
            webhooks::Call::Ended(asker, ran) => self.inputs.push(Input::ReviewEnded(asker, ran)),
            webhooks::Call::Registered(registrations) => self.inputs.push(Input::Registered(registrations)),
            webhooks::Call::Withdrawn => self.inputs.push(Input::Withdrawn),
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Scan { is_first } => self.scan(is_first),
            Effect::AskConfig { serial, file } => self.ask_config(serial, file),
            Effect::Run { queue, run } => self.start_run(queue, run),
            Effect::Review(asker, run) => self.give_turn(asker, run),
            Effect::Stop(call) => drop(self.calls.remove(&call)),
            Effect::SetFilter(hook, config) => {
                if let Err(cause) = self.filters.set(&hook, config) {
                    self.note_missing_thread(hook, None, cause);
                }
            }
            Effect::Filter(hook, offer) => self.filters.offer(&hook, offer),
            Effect::Follow { hook, mirror, watched } => self.follow(hook, mirror, watched),
            Effect::Unfollow { mirror } => drop(self.followers.remove(&mirror)),
            Effect::Register(plan) => {
                self.webhooks.iter().for_each(|webhooks| webhooks.register(plan.clone()))
            }
            Effect::Withdraw => self.webhooks.iter().for_each(Webhooks::withdraw),
            Effect::Blockers { asker, blockers } => {
                if let Some(reply) = self.askers.for_blockers.remove(&asker) {
                    tell(&reply, blockers);
                }
            }
            Effect::Judges { asker, judges } => {
                if let Some(reply) = self.askers.for_judges.remove(&asker) {
                    tell(&reply, judges);
                }
            }
            Effect::ReleaseClosed { asker } => {
                if let Some(reply) = self.askers.for_closing.remove(&asker) {
                    tell(&reply, ());
                }
            }
            Effect::TellGrant(grant_id, news) => {
                if let Some(notify) = self.released_grants.get(&grant_id) {
                    notify(news);
                }
            }
            Effect::SaveBlockers { present, gone } => {
                let store = self.peers.store.clone();
                self.run_task(
                    move || record::save(&store, present, gone),
                    |saved| Input::Saved(saved.unwrap_or_else(|cause| Err(cause.into()))),
                );
            }
            Effect::Emit(event) => self.peers.events.emit(event),
            Effect::Log(level, line) => log::log!(level, "{line}"),
            Effect::Closed => self.askers.for_the_end.take().iter().for_each(|reply| tell(reply, ())),
        }
    }

    fn run_task<T>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
        input: impl FnOnce(Result<T, TaskFailed>) -> Input + Send + 'static,
    ) {
        let inbox = self.inbox.clone();
        self.peers.pool.run(task, move |result| tell(&inbox, Message::Input(input(result))));
    }

    fn scan(&mut self, is_first: bool) {
        if self.directory_watch.is_none() {
            self.directory_watch = Watch::new().ok();
        }
        let watch = self.directory_watch.clone();
        let config = self.config.clone();
        let scan = move || {
            if is_first {
                config.runner.clear_up();
            }
            watch.iter().for_each(Watch::forget_changes);
            let mut is_watched = true;
            let add_watch = &mut |path: &_| is_watched &= watch.as_ref().is_some_and(|watch| watch.add(path));
            let found = discovery::Directory(config.runner.hooks_dir.clone()).find(add_watch);
            Scan { found, is_watched }
        };
        let inbox = self.inbox.clone();
        self.peers.pool.run(scan, move |scanned| tell(&inbox, Message::Scanned(scanned)));
    }

    /// Returns whether the next change among the files will be reported.
    fn await_change(&mut self) -> bool {
        if let Some(watch) = self.directory_watch.as_ref().filter(|_| !self.awaits_change) {
            let inbox = self.inbox.clone();
            self.awaits_change = watch.on_change(move || tell(&inbox, Message::FilesChanged)).is_ok();
        }
        self.awaits_change
    }

    /// Returns the end of the pipe that the call is to watch.
    fn begin_call(&mut self, call: Call) -> Result<PipeReader, RunFailed> {
        let (stop, wanted) = io::pipe().map_err(|cause| {
            RunFailed(format!("cannot start it: {cause}; raise the daemon's limit on open files"))
        })?;
        self.calls.insert(call, wanted);
        Ok(stop)
    }

    fn ask_config(&mut self, serial: u64, file: HookFile) {
        let stop = self.begin_call(Call::Config(serial));
        let config = self.config.clone();
        let hook = file.name.clone();
        self.run_task(
            move || config.runner.load(&file, &stop?),
            move |answer| Input::Answered {
                hook,
                serial,
                answer: answer.unwrap_or_else(|cause| Err(cause.into())),
            },
        );
    }

    fn prepare_run(&mut self, call: Call, spec: RunSpec) -> Result<HookRun, RunFailed> {
        Ok(HookRun {
            spec,
            settings: self.config.clone(),
            api: self.hub.as_ref().map(|hub| hub.api.clone()),
            stop: self.begin_call(call)?,
            is_dry_run: false,
        })
    }

    fn start_run(&mut self, queue: String, spec: Result<RunSpec, RunFailed>) {
        let run = spec.and_then(|spec| self.prepare_run(Call::Queue(queue.clone()), spec));
        self.run_task(
            move || run.map_or_else(Ran::failed, |run| run.run(&mut |_| Ok(()))),
            |ran| Input::Ran(queue, ran.unwrap_or_else(|cause| Ran::failed(cause.into()))),
        );
    }

    fn give_turn(&mut self, asker: u64, spec: Result<RunSpec, RunFailed>) {
        let Some(reply) = self.askers.for_turns.remove(&asker) else { return };
        let answer = spec.and_then(|spec| {
            // Dropping the turn tells the core that the review has ended, even if it cannot begin.
            let turn = Mailbox(self.inbox.clone()).turn(asker);
            Ok((turn, self.prepare_run(Call::Review(asker), spec)?))
        });
        tell(&reply, answer);
    }

    fn follow(&mut self, hook: String, mirror: u64, watched: Arc<Watched>) {
        let Some(hub) = &self.hub else { return };
        let (wanted, cancel) = Cancel::pair();
        let filters = Filters::new(self.config.runner.environment.clone());
        let inbox = self.inbox.clone();
        let name = hook.clone();
        let report =
            move |report| tell(&inbox, Message::Input(Input::Watched { hook: name.clone(), mirror, report }));
        match follow(watched, hub, filters, cancel, Box::new(report)) {
            Ok(()) => drop(self.followers.insert(mirror, wanted)),
            Err(cause) => self.note_missing_thread(hook, Some(mirror), cause),
        }
    }

    fn note_missing_thread(&self, hook: String, mirror: Option<u64>, cause: io::Error) {
        let error = TaskFailed::NoThread(cause).into();
        tell(&self.inbox, Message::Input(Input::NoThread { hook, mirror, error }));
    }
}
