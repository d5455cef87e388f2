//! The thread around the grants' core. It turns messages into inputs, and carries the effects out.

mod looks;
mod records;
mod recovery;
mod tasks;
mod watches;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, never, select};

use super::core::{
    Amounts, Client, ClientId, Core, Effect, Input, Order, Release, Request, Settings, Side, Survey,
    Survivors,
};
use super::error::Refusal;
use super::parts::HeldDevices;
use super::record::{Asker, User};
use super::tasks::{Task, TaskContext};
use super::wants::Wants;
use super::{Acquired, Config, Peers};
use crate::base::threads::{NoAnswer, TaskFailed, alarm, ask, tell};
use crate::base::timestamp::Now;
use crate::dra;
use crate::plugins::devices::{self, Allocator};
use crate::rpc::Caller;
use crate::storage::objects::Key;
use crate::views::{CordonView, DeviceName};
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::{Cgroup, Running};
use looks::Count;
use tasks::TaskHandle;
use watches::Watches;

pub use tasks::Reporter;

pub type Reply<T> = Sender<Result<T, Refusal>>;

pub enum Message {
    Acquire(Box<AcquireCall>),
    Release(String, Release, Reply<Option<String>>),
    StartContainer(StartCall),
    AwaitReleases(Key, Reply<Option<String>>),
    Move(String, Side, Reply<Option<String>>),
    /// Sets a device's cordon, or lifts it. The reply is the channel on which the store's result will come.
    Cordon(DeviceName, Option<CordonView>, Sender<Receiver<anyhow::Result<()>>>),
    /// See [`look`].
    Look(Box<dyn FnOnce(&Core) + Send>),
    Ping(Sender<()>),
    Preferred {
        grant: String,
        resource: String,
        ids: Vec<String>,
        reply: Sender<HeldDevices>,
    },
    Reserved(String, Amounts, Sender<bool>),
    Done(String, Result<(Box<Task>, anyhow::Result<()>), TaskFailed>),
    Counted {
        grant: String,
        id: u64,
        count: Option<Count>,
    },
    Surveyed(Option<Survey>),
    /// A process has ended, or a client has hung up.
    WatchFired,
    /// An input that needs nothing of the owner.
    Input(Input),
}

/// Has the owner answer a question about its core, once that has taken all earlier messages.
pub fn look<T: Send + 'static>(
    owner: &Sender<Message>,
    question: impl FnOnce(&Core) -> T + Send + 'static,
) -> Result<T, NoAnswer> {
    ask("grants", owner, |reply| Message::Look(Box::new(move |core| tell(&reply, question(core)))))
}

pub struct AcquireCall {
    pub name: String,
    pub wants: Wants,
    pub time: Option<Duration>,
    pub user: User,
    pub caller: Caller,
    pub command: Option<Running>,
    /// Where the command waits.
    pub cgroup: Option<Cgroup>,
    pub asker: Asker,
    pub wait: Duration,
    pub wait_for_plugins: Duration,
    pub arrived: Instant,
    pub reply: Reply<Box<Acquired>>,
}

pub struct StartCall {
    pub grant: String,
    pub uid: u32,
    pub token: u64,
    pub container: String,
    pub process: Running,
    pub reply: Reply<Option<String>>,
}

/// A client that waits for the answer to its request to acquire.
struct Acquirer {
    caller: Caller,
    is_job: bool,
    reply: Reply<Box<Acquired>>,
}

pub struct Owner {
    core: Core,
    /// These wait for the core's next step.
    inputs: Vec<Input>,
    clients_seen: u64,
    acquirers: HashMap<ClientId, Acquirer>,
    other_clients: HashMap<ClientId, Reply<Option<String>>>,
    watches: Watches,
    /// By grant.
    tasks: HashMap<String, TaskHandle>,
    /// By resource.
    allocators: HashMap<String, Allocator>,
    vendor_specs: Arc<Catalog>,
    context: Arc<TaskContext>,
    peers: Peers,
    inbox: Sender<Message>,
}

impl Owner {
    pub fn new(
        config: &Config,
        context: Arc<TaskContext>,
        peers: Peers,
        daemon_user: User,
        inbox: Sender<Message>,
    ) -> io::Result<Self> {
        let settings = Settings {
            daemon_user,
            boot: context.boot.clone(),
            in_cluster: peers.storage.binder.is_in_cluster(),
            period: peers.period,
            timeout: context.timeout,
            start_timeout: peers.start_timeout,
            booted: context.booted,
            time_grace: config.time_grace,
        };
        Ok(Self {
            core: Core::new(settings, Now::read()),
            inputs: Vec::new(),
            clients_seen: 0,
            acquirers: HashMap::new(),
            other_clients: HashMap::new(),
            watches: Watches::new()?,
            tasks: HashMap::new(),
            allocators: HashMap::new(),
            vendor_specs: Arc::default(),
            context,
            peers,
            inbox,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        let resources = self.peers.resource_updates.clone();
        let dra_updates = self.peers.dra_updates.clone();
        let mut retry_hints = self.peers.retry_hints.clone();
        self.step();
        loop {
            let inbox = self.inbox.clone();
            self.watches.on_next(move || tell(&inbox, Message::WatchFired));

            let mut batch = Vec::new();
            select! {
                recv(messages) -> message => batch.extend(message),
                recv(resources) -> update => update.into_iter().for_each(|update| self.note_resource(update)),
                recv(dra_updates) -> update => update.into_iter().for_each(|update| self.note_dra(update)),
                recv(retry_hints) -> hint => match hint {
                    Ok(()) => self.inputs.push(Input::RetryHint),
                    // The binder has closed, as the daemon stops.
                    Err(_) => retry_hints = never(),
                },
                recv(alarm(self.core.next_alarm())) -> _ => {}
            }
            batch.extend(messages.try_iter().take(messages.len()));
            // These come first, because a client that has seen a device appear or a command end expects us to know.
            resources.try_iter().take(resources.len()).for_each(|update| self.note_resource(update));
            dra_updates.try_iter().take(dra_updates.len()).for_each(|update| self.note_dra(update));
            self.inputs.extend(self.watches.take_fired());
            batch.into_iter().for_each(|message| self.handle(message));
            self.step_if_needed();
        }
    }

    /// A step costs the whole length of the queue, and most messages only ask about it.
    fn step_if_needed(&mut self) {
        let now = Now::read();
        if self.inputs.is_empty() && self.core.next_alarm().is_none_or(|due| now.steady < due) {
            self.core.set_time(now);
        } else {
            self.step();
        }
    }

    fn step(&mut self) {
        for effect in self.core.step(self.inputs.drain(..), Now::read()) {
            self.carry_out(effect);
        }
        let has_outsiders = !self.core.withheld().outsiders().is_empty();
        self.context.has_outsiders.store(has_outsiders, Ordering::Relaxed);
    }

    fn note_resource(&mut self, devices::Update { name, resource, allocator }: devices::Update) {
        let plugin = allocator.as_ref().map(|allocator| allocator.options);
        match allocator {
            Some(allocator) => self.allocators.insert(name.clone(), allocator),
            None => self.allocators.remove(&name),
        };
        self.inputs.push(Input::Resource { name, resource, plugin });
    }

    fn handle(&mut self, message: Message) {
        match message {
            // An attempt could bind a volume claim for good, so none begins for a client that has gone.
            Message::Acquire(call) if call.caller.has_gone() => tell(&call.reply, Err(Refusal::withdrawn())),
            Message::Acquire(call) => {
                let reply = call.reply.clone();
                if let Err(cause) = self.take_acquire(*call) {
                    tell(&reply, Err(Refusal::CannotWatch(cause.to_string())));
                }
            }
            Message::Release(name, how, reply) => {
                let client = self.add_client(reply);
                self.inputs.push(Input::Order(name, client, Order::Release(how)));
            }
            Message::StartContainer(call) => self.take_container_start(call),
            Message::AwaitReleases(claim, reply) => {
                let client = self.add_client(reply);
                self.inputs.push(Input::AwaitReleases(client, claim));
            }
            Message::Move(name, side, reply) => {
                let client = self.add_client(reply);
                self.inputs.push(Input::Move(name, client, side));
            }
            Message::Cordon(device, cordon, reply) => {
                tell(&reply, records::store_cordon(&self.context.store, &device, cordon.as_ref()));
                self.inputs.push(cordon.map_or(Input::Uncordon(device), Input::Cordon));
            }
            Message::Look(answer) => {
                self.step_if_needed();
                answer(&self.core);
            }
            Message::Ping(reply) => tell(&reply, ()),
            Message::Preferred { grant, resource, ids, reply } => {
                if let Some(task) = self.tasks.get_mut(&grant) {
                    task.awaits_choice = Some(reply);
                }
                self.inputs.push(Input::Preferred { grant, resource, ids });
            }
            Message::Reserved(grant, amounts, reply) => {
                if let Some(task) = self.tasks.get_mut(&grant) {
                    task.awaits_limits = Some(reply);
                }
                self.inputs.push(Input::Reserved(grant, amounts));
            }
            Message::Done(name, report) => self.take_report(name, report),
            Message::Counted { grant, id, count } => {
                let survivors = count.map(|Count { listed, unlisted, oldest }| {
                    // If the watch fails, the next tick has another count.
                    let watched = oldest.and_then(|process| self.watches.add_process(&grant, process).ok());
                    Survivors { listed, unlisted, oldest: watched.map(|watched| watched.watch) }
                });
                self.inputs.push(Input::Counted { grant, id, survivors });
            }
            Message::Surveyed(survey) => {
                if let Some(survey) = &survey {
                    self.vendor_specs = survey.vendor_specs.clone().unwrap_or_default();
                }
                self.inputs.push(Input::Surveyed(survey));
            }
            Message::WatchFired => self.watches.note_call(),
            Message::Input(input) => self.inputs.push(input),
        }
    }

    fn next_client(&mut self) -> ClientId {
        self.clients_seen += 1;
        ClientId(self.clients_seen)
    }

    fn add_client(&mut self, reply: Reply<Option<String>>) -> ClientId {
        let client = self.next_client();
        self.other_clients.insert(client, reply);
        client
    }

    fn take_acquire(&mut self, call: AcquireCall) -> io::Result<()> {
        let AcquireCall {
            name,
            wants,
            time,
            user,
            caller,
            command,
            cgroup,
            asker,
            wait,
            wait_for_plugins,
            arrived,
            reply,
        } = call;
        let id = self.next_client();
        self.watches.add_client(&name, id, caller.clone())?;
        let command = command.map(|command| self.watches.add_process(&name, command)).transpose();
        let command = command.inspect_err(|_| self.watches.remove_client(id))?;
        let client = Client {
            id: Some(id),
            pid: caller.peer.pid,
            command,
            cgroup,
            asker,
            wait,
            wait_for_plugins,
            arrived,
        };
        self.acquirers.insert(id, Acquirer { caller, is_job: command.is_some(), reply });
        let mut request = Request::new(name, wants, user, Now::read(), Some(client));
        request.time = time;
        self.inputs.push(Input::Acquire(Box::new(request)));
        Ok(())
    }

    fn take_container_start(
        &mut self,
        StartCall { grant, uid, token, container, process, reply }: StartCall,
    ) {
        match self.watches.add_process(&grant, process) {
            Ok(process) => {
                let client = self.add_client(reply);
                let order = Order::StartContainer { uid, token, id: container, process };
                self.inputs.push(Input::Order(grant, client, order));
            }
            Err(cause) => tell(&reply, Err(Refusal::CannotWatch(cause.to_string()))),
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Acquired(client, answer) => {
                self.watches.remove_client(client);
                if let Some(Acquirer { reply, .. }) = self.acquirers.remove(&client) {
                    tell(&reply, answer);
                }
            }
            Effect::Answer(client, answer) => {
                if let Some(reply) = self.other_clients.remove(&client) {
                    tell(&reply, answer);
                }
            }
            Effect::Start(subject, step) => self.start_task(*subject, step),
            Effect::Cancel(grant) => self.tasks.get_mut(&grant).into_iter().for_each(TaskHandle::cancel),
            Effect::Chosen(grant, held) => {
                if let Some(reply) = self.tasks.get_mut(&grant).and_then(|task| task.awaits_choice.take()) {
                    tell(&reply, held);
                }
            }
            Effect::FitsLimits(grant, fits) => {
                if let Some(reply) = self.tasks.get_mut(&grant).and_then(|task| task.awaits_limits.take()) {
                    tell(&reply, fits);
                }
            }
            Effect::Unwatch(watch) => self.watches.remove_process(watch),
            Effect::CountSurvivors { grant, id, job } => {
                let inbox = self.inbox.clone();
                self.peers.pool.run(
                    move || looks::count_survivors(&job),
                    move |count| {
                        let count = count.unwrap_or(Some(Count::UNKNOWN));
                        tell(&inbox, Message::Counted { grant, id, count });
                    },
                );
            }
            Effect::EndIfUnstarted(container) => {
                self.peers.pool.run(move || looks::end_if_unstarted(&container), drop)
            }
            Effect::Survey(plan) => {
                let inbox = self.inbox.clone();
                let context = self.context.clone();
                let vendor_specs = self.vendor_specs.clone();
                self.peers.pool.run(
                    move || looks::survey(&plan, &context, &vendor_specs),
                    move |survey| tell(&inbox, Message::Surveyed(survey.ok().flatten())),
                );
            }
            Effect::LeaveLine(place) => self.peers.claims.leave_line(place),
            Effect::OrderOfLine(places) => self.peers.claims.set_order(places),
            Effect::EndOfClaims(grant, end) => self.peers.claims.set_end(grant, end),
            Effect::WithholdFromClaims(devices) => self.peers.claims.withhold(devices),
            Effect::CheckOutsiders(known) => {
                let context = self.context.clone();
                // If the check fails, the next tick has another.
                self.peers.pool.run(move || context.outsiders.check(known), drop);
            }
            Effect::StoreTicket { ticket, can_wait } => {
                records::store_ticket(&self.context.store, &ticket, can_wait)
            }
            Effect::DropTicket(name) => records::drop_ticket(&self.context.store, name),
            Effect::StoreRecentUse(all) => self.context.history.note_recent_use(all),
            Effect::Emit(event) => self.peers.events.emit(event),
            Effect::Debug(line) => log::debug!("{line}"),
            Effect::StoreResource { name, exists } => self.context.store.note_resource(&name, exists),
            Effect::ResourceChanged { name, resource } => {
                self.context.device_files.note_resource(&name, resource)
            }
            Effect::ResourceUnused { name, expires_at } => self.peers.devices.let_expire(name, expires_at),
            Effect::LetGoOfResourceFiles(id) => self.context.device_files.let_go_of_resources(id),
            Effect::LetGoOfAllFiles(id) => self.context.device_files.let_go(id),
        }
    }

    fn note_dra(&mut self, update: dra::Update) {
        let input = match update {
            dra::Update::Uuids(driver, uuids) => return self.context.device_files.note_uuids(driver, uuids),
            dra::Update::DriversWithUuids(names) => return self.context.device_files.keep_uuids_of(names),
            dra::Update::Driver(name, health) => Input::DraDriver { name, health },
            dra::Update::Classes(names) => Input::DeviceClasses(names),
            dra::Update::Called(place) => Input::Called(place),
            dra::Update::Expected(place, start) => Input::Expected(place, start),
            dra::Update::RetryHint => Input::RetryHint,
        };
        self.inputs.push(input);
    }
}
