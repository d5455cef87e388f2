//! Plays the owner, the tasks and the clients for the core, and checks its invariants from the effects alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::base::testing::{Transcript, assert_can_sleep};
use crate::base::timestamp::{Boot, Now};
use crate::dra::ClassNames;
use crate::grants::core::*;
use crate::grants::error::{OverLimit, Refusal, StepError};
use crate::grants::record::{Asker, Grant, PendingHooks, Phase, Ticket, User};
use crate::grants::spec::Spec;
use crate::grants::wants::Wants;
use crate::grants::{LONGEST_TIME, Limits, parse_limit, parse_standing};
use crate::hooks::blocking::News;
use crate::plugins::devices::{PluginOptions, Resource};
use crate::storage::objects::{Key, Kind};
use crate::telemetry::events::Event;
use crate::views::{Blocker, CordonView, DeviceName, OutsiderView};
use crate::workloads::jobs::{DeviceNumber, Job, Mark, Process};

pub const RESOURCE: &str = "x/gpu";

pub struct World {
    core: Core,
    now: Now,
    declared: Declared,
    /// What the store holds of the queue, by name.
    tickets: BTreeMap<String, Ticket>,
    /// The devices that are withheld, each with the reason.
    withheld: BTreeSet<(String, &'static str)>,
    numbers_used: u64,
    /// Those that have no answer yet, each with the name of its grant.
    clients: BTreeMap<ClientId, String>,
    watches: BTreeMap<WatchId, (String, Process)>,
    tasks: BTreeMap<String, (Subject, Step)>,
    /// By grant name, the ID of the latest grant.
    ids: BTreeMap<String, u64>,
    /// By device, the grant whose task has been told that it has it.
    holders: BTreeMap<String, String>,
    /// The containers that have started and still run, each with its grant.
    containers: Vec<(String, Process)>,
    /// The grants whose jobs have processes.
    jobs: BTreeSet<String>,
    /// The places that `dra` has been told of, each with the name of its grant.
    line: BTreeMap<u64, String>,
    counts: Vec<(String, u64)>,
    is_surveying: bool,
    pub transcript: Transcript,
}

/// `root`, or a member such as `u1`.
pub fn user(name: &str) -> User {
    let uid = name.strip_prefix('u').map_or(0, |number| 4_000_000 + number.parse::<u32>().unwrap());
    User { uid, name: name.to_owned(), groups: Vec::new() }
}

pub fn new_core(now: Now, period: Duration) -> Core {
    let settings = Settings {
        daemon_user: user("root"),
        boot: "boot".to_owned(),
        booted: Boot(now.steady),
        in_cluster: false,
        period,
        timeout: Duration::from_secs(30),
        start_timeout: Duration::from_secs(30),
        time_grace: Duration::from_secs(30),
    };
    Core::new(settings, now)
}

pub fn client(id: ClientId, command: Option<Watched>, wait: Duration, now: Now) -> Client {
    Client {
        id: Some(id),
        pid: None,
        command,
        cgroup: None,
        asker: Asker::User,
        wait,
        wait_for_plugins: Duration::ZERO,
        arrived: now.steady,
    }
}

/// The words are those of a `--grant` flag. A bare number is a count of devices.
pub fn wants(words: &str) -> Wants {
    let is_count = |word: &str| word.parse::<u32>().is_ok();
    let items = words
        .split(',')
        .map(|it| if is_count(it) { format!("device={RESOURCE}={it}") } else { it.to_owned() });
    parse_standing(&format!("g,{}", Vec::from_iter(items).join(","))).unwrap().1
}

fn device(id: String) -> DeviceName {
    DeviceName { resource: RESOURCE.to_owned(), id }
}

fn outsider(id: String) -> Outsider {
    let view = OutsiderView {
        resource: RESOURCE.to_owned(),
        path: format!("/dev/{id}"),
        id: Some(id),
        pid: 1,
        name: "cat".to_owned(),
        user: "u1".to_owned(),
    };
    Outsider { view, number: DeviceNumber { is_block: false, major: 1, minor: 1 } }
}

pub fn spec() -> Option<Spec> {
    Some(Spec { warnings: Vec::new(), lack: None, catalog: None, loose_paths: [].into(), environment: None })
}

impl World {
    /// It has the devices `a` to `d`.
    pub fn new() -> Self {
        let now = Now::read();
        let mut world = Self {
            core: new_core(now, Duration::from_secs(1)),
            declared: Declared::default(),
            tickets: BTreeMap::new(),
            withheld: BTreeSet::new(),
            now,
            numbers_used: 0,
            clients: BTreeMap::new(),
            watches: BTreeMap::new(),
            tasks: BTreeMap::new(),
            ids: BTreeMap::new(),
            holders: BTreeMap::new(),
            containers: Vec::new(),
            jobs: BTreeSet::new(),
            line: BTreeMap::new(),
            counts: Vec::new(),
            is_surveying: false,
            transcript: Transcript::default(),
        };
        world.play("list abcd");
        world
    }

    /// A command that does not apply at this moment only lets the core take a step.
    pub fn play(&mut self, command: &str) {
        self.transcript.note_command(command);
        let input = self.input(&Vec::from_iter(command.split(' ')));
        for effect in self.core.step(input, self.now) {
            self.take(effect);
        }
        let booked = self.core.holders(None).remove(RESOURCE).unwrap_or_default();
        assert_eq!(booked, self.holders, "the core books what its tasks have been told, and no more");
        for name in self.line.values() {
            assert!(
                !self.core.views(Some(name)).is_empty(),
                "no devices are kept for {name} once it has gone"
            );
        }
        assert_can_sleep(self.core.next_alarm(), self.now);
    }

    pub fn names_with_tasks(&self) -> Vec<String> {
        self.tasks.keys().cloned().collect()
    }

    /// The names of the requests that are in the line for DRA devices, in its order.
    pub fn line(&self) -> String {
        self.line.values().cloned().collect()
    }

    /// Whether no grant, request, task or watch is left.
    pub fn is_empty(&self) -> bool {
        self.core.views(None).is_empty()
            && self.clients.is_empty()
            && self.watches.is_empty()
            && self.holders.is_empty()
            && self.line.is_empty()
            && self.tickets.is_empty()
            && self.core.deadlines.is_empty()
    }

    /// The waiting requests in order. Each has the seconds until its expected start, if that is known.
    pub fn queue(&self) -> String {
        let describe = |view: crate::views::GrantView| {
            let start =
                view.expected_start.map(|start| format!("+{}", start.since(self.now.timestamp()).as_secs()));
            view.name + &start.unwrap_or_default()
        };
        Vec::from_iter(self.core.waiting_views(None).into_iter().map(describe)).join(" ")
    }

    /// Starts a new core from what the store would hold. No task may be in flight, and no process may run.
    fn restart(&mut self) {
        let grants = self.core.records(&self.ids.values().copied().collect());
        let booted = self.core.settings.booted;
        let recent_use = self.core.shares.recent_use(self.now);
        self.core = new_core(self.now, Duration::from_secs(1));
        self.core.settings.booted = booted;
        self.core.declare(self.declared.clone(), &[RESOURCE.to_owned()], recent_use);
        for grant in grants {
            let name = grant.name.clone();
            self.core
                .take_up(StoredGrant {
                    grant,
                    running: Vec::new(),
                    has_lost_a_mount: false,
                    last_alive: None,
                })
                .unwrap();
            self.core.restore_spec(&name, spec());
        }
        for ticket in self.tickets.values() {
            self.core.take_up_ticket(serde_json::from_value(serde_json::json!(ticket)).unwrap(), true);
        }
        self.core.resume();
        self.clients.clear();
        self.is_surveying = false;
    }

    fn input(&mut self, words: &[&str]) -> Option<Input> {
        let name = words.get(1).map(|name| (*name).to_owned()).unwrap_or_default();
        let has = |word| words.contains(&word);
        Some(match words[0] {
            "list" => {
                let plugin = PluginOptions {
                    pre_start_required: false,
                    get_preferred_allocation_available: has("asks"),
                };
                Input::Resource {
                    name: RESOURCE.into(),
                    resource: Some(Resource::of_letters(&name)),
                    plugin: Some(plugin),
                }
            }
            "unplug" => {
                let resource = Resource::without_plugin(self.now.steady + Duration::from_secs(300));
                Input::Resource { name: RESOURCE.into(), resource: Some(resource), plugin: None }
            }
            "classes" => {
                let class = words.get(1).map(|extended_name| ("fpga", *extended_name));
                Input::DeviceClasses(ClassNames::of(class))
            }
            "call" => Input::Called(*self.line.iter().find(|(_, of)| **of == name)?.0),
            "declare" => {
                self.declared.standing = Vec::from_iter(words.get(2).map(|words| (name, wants(words))));
                Input::Redeclare(self.declared.clone())
            }
            "limit" => {
                self.declared.limits =
                    Limits(words[1..].iter().map(|flag| parse_limit(flag).unwrap()).collect());
                Input::Redeclare(self.declared.clone())
            }
            "acquire" | "run" => {
                let value = |key| words.iter().find_map(|word| word.strip_prefix(key));
                let command = (words[0] == "run").then(|| self.watch(&name));
                let wait = if has("forever") {
                    LONGEST_TIME
                } else {
                    Duration::from_secs(if has("wait") { 60 } else { 0 })
                };
                let client = client(self.client(&name), command, wait, self.now);
                let user = user(value("by=").unwrap_or("root"));
                let mut request = Request::new(name, wants(words[2]), user, self.now, Some(client));
                request.time = value("for=").map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
                Input::Acquire(request.into())
            }
            "move" => {
                Input::Move(name, self.client("move"), if has("first") { Side::Front } else { Side::Back })
            }
            "cordon" => {
                self.withheld.insert((name.clone(), "cordon"));
                Input::Cordon(CordonView {
                    device: device(name),
                    reason: String::new(),
                    since: self.now.timestamp(),
                })
            }
            "uncordon" => {
                self.withheld.remove(&(name.clone(), "cordon"));
                Input::Uncordon(device(name))
            }
            "intrude" => {
                self.withheld.insert((name.clone(), "outsider"));
                Input::OutsidersFound(vec![outsider(name)])
            }
            "leave" => {
                self.withheld.remove(&(name.clone(), "outsider"));
                Input::OutsidersGone(vec![outsider(name)])
            }
            "reserve" => {
                self.tasks.get(&name).filter(|(_, step)| matches!(step, Step::Acquire { .. }))?;
                let count = words[2].parse().unwrap();
                Input::Reserved(name, [ANY_DRA, "fpga"].map(|of| (of.to_owned(), count)).into())
            }
            "restart" => {
                self.restart();
                return self.input(&["list", "abcd"]);
            }
            "release" => {
                let how = Release { uid: Some(0), force: has("force"), ..Release::default() };
                Input::Order(name.clone(), self.client(&name), Order::Release(how))
            }
            "start" => {
                let token = *self.ids.get(&name)?;
                let order =
                    Order::StartContainer { uid: 0, token, id: String::new(), process: self.watch(&name) };
                Input::Order(name.clone(), self.client(&name), order)
            }
            "delete" => Input::AwaitReleases(self.client("delete"), Key::new(Kind::Claim, "", &name)),
            "hangup" => Input::ClientGone(name.clone(), *self.clients.iter().find(|(_, of)| **of == name)?.0),
            "exit" => {
                let (watch, (_, process)) = self.watches.extract_if(.., |_, (of, _)| *of == name).next()?;
                self.containers.retain(|(_, container)| *container != process);
                Input::ProcessEnded(name, watch)
            }
            "count" => {
                let (grant, id) = self.counts.extract_if(.., |(of, _)| *of == name).next()?;
                let survivors = has("some")
                    .then(|| Survivors { oldest: Some(self.watch(&name).watch), ..Default::default() });
                if survivors.is_none() && self.ids[&name] == id {
                    self.jobs.remove(&name);
                }
                Input::Counted { grant, id, survivors }
            }
            "prefer" => {
                let Step::Acquire { questions, .. } = &mut self.tasks.get_mut(&name)?.1 else { return None };
                let resource = questions.pop()?.resource;
                Input::Preferred { grant: name, resource, ids: words[2].chars().map(String::from).collect() }
            }
            "free" => {
                let (Subject { grant, .. }, step) = self.tasks.get_mut(&name)?;
                let is_tearing_down =
                    matches!(step, Step::FinishRelease | Step::Release { is_in_use: false, .. });
                if !is_tearing_down || !grant.needs_drivers() || !grant.has_devices() {
                    return None;
                }
                grant.drop_devices();
                self.holders.retain(|_, holder| *holder != name);
                Input::DevicesFreed(name)
            }
            "ok" | "fail" | "lack" | "few" | "over" | "stick" | "block" => {
                Input::Done(name.clone(), self.end_task(&name, words[0])?.into())
            }
            "hook" => Input::FromHooks { id: *self.ids.get(&name)?, grant: name, news: News::Progress },
            "hint" => Input::RetryHint,
            "survey" => {
                std::mem::take(&mut self.is_surveying).then_some(())?;
                let intact = self.ids.keys().filter(|grant| **grant != name).cloned().collect();
                Input::Surveyed(Some(Survey { vendor_specs: None, intact, unmounted: Default::default() }))
            }
            "sleep" => {
                self.now = self.now.after(Duration::from_secs(name.parse().unwrap()));
                return None;
            }
            other => panic!("there is no command {other}"),
        })
    }

    /// With `lack` or `few` the failure may pass. With `stick` an attempt is not undone. With `block` hooks remain.
    fn end_task(&mut self, name: &str, ending: &str) -> Option<Outcome> {
        let (Subject { grant, spec, .. }, step) = self.tasks.remove(name)?;
        let mut progress =
            Progress { grant, spec, is_gone: false, awaits_hooks: false, restored: Vec::new() };
        let result = match ending {
            "ok" | "block" => Ok(()),
            "lack" => Err(StepError::Passing("lack".to_owned())),
            "over" => Err(StepError::OverLimit(OverLimit)),
            "few" => Err(StepError::TooFewDevices("few".to_owned())),
            _ => Err(StepError::Lasting("fault".to_owned())),
        };
        let grant = &mut progress.grant;
        match (step, &result) {
            (Step::Acquire { .. }, Ok(())) => {
                grant.phase = Phase::Held;
                grant.timing.began_millis = self.core.settings.booted.millis_to(self.now.steady);
                grant.job = grant.command.map(|_| Job::Marked { mark: Mark(1), user: 0 });
                self.jobs.extend(grant.command.map(|_| name.to_owned()));
                progress.spec = self::spec();
            }
            (Step::Acquire { .. }, Err(_)) => progress.is_gone = ending != "stick",
            (Step::StartContainer(container), Ok(())) => {
                if self.watches.values().any(|(_, process)| *process == container.process) {
                    self.containers.push((name.to_owned(), container.process));
                }
                grant.containers.push(container);
            }
            (Step::Release { is_in_use, how }, _) => {
                grant.phase = Phase::Released;
                progress.spec = None;
                if how.force {
                    self.kill_users(grant);
                }
                if result.is_ok() && (how.force || !is_in_use) {
                    self.tear_down(&mut progress, ending);
                }
            }
            (Step::FinishRelease, Ok(())) => self.tear_down(&mut progress, ending),
            (Step::PrepareAgain | Step::WriteSpec, Ok(())) => progress.spec = self::spec(),
            _ => {}
        }
        if progress.is_gone {
            self.holders.retain(|_, holder| holder != name);
        }
        Some(Outcome { result, progress: Some(progress) })
    }

    fn kill_users(&mut self, grant: &mut Grant) {
        self.containers.retain(|(of, _)| *of != grant.name);
        self.jobs.remove(&grant.name);
        grant.command = None;
        grant.containers.clear();
    }

    fn tear_down(&mut self, progress: &mut Progress, ending: &str) {
        let name = &progress.grant.name;
        let is_in_use = self.jobs.contains(name) || self.containers.iter().any(|(of, _)| of == name);
        assert!(!is_in_use, "{name} is torn down while a process runs with it");
        progress.awaits_hooks = ending == "block";
        progress.is_gone = !progress.awaits_hooks;
        let remaining = vec![Blocker { hook: "wipe".to_owned(), binding: "wipe".to_owned() }];
        let pending = PendingHooks { released: self.now.timestamp(), remaining, skipped: Vec::new() };
        progress.grant.pending_hooks = progress.awaits_hooks.then_some(pending);
    }

    fn take(&mut self, effect: Effect) {
        match effect {
            Effect::Start(subject, step) => self.start_task(*subject, step),
            Effect::Chosen(name, held) => {
                self.holders.retain(|_, holder| *holder != name);
                self.hand_out(&name, held.keys());
                self.transcript.note(format!("{name} gets {}", String::from_iter(held.keys().cloned())));
                self.tasks.get_mut(&name).unwrap().0.grant.devices_of(RESOURCE).unwrap().held = held;
            }
            Effect::Acquired(client, answer) => self.answer(client, answer.map(|_| "granted")),
            Effect::Answer(client, answer) => {
                self.answer(client, answer.map(|notice| notice.map_or("done", |_| "notice")))
            }
            Effect::Cancel(name) => {
                assert!(self.tasks.contains_key(&name), "only a task in flight is cancelled");
                self.transcript.note(format!("{name} cancel"));
            }
            Effect::Unwatch(watch) => {
                let process = self.watches.remove(&watch).map(|(_, process)| process);
                assert!(
                    self.containers.iter().all(|(_, it)| Some(*it) != process),
                    "a container is watched while it runs"
                );
            }
            Effect::StoreTicket { ticket, .. } => drop(self.tickets.insert(ticket.name.clone(), *ticket)),
            Effect::DropTicket(name) => drop(self.tickets.remove(&name)),
            Effect::FitsLimits(name, fits) => {
                self.transcript.note(format!("{name} {}", if fits { "fits" } else { "exceeds" }))
            }
            Effect::Emit(Event::GrantExpiring { grant, .. }) => {
                self.transcript.note(format!("{} warned", grant.name))
            }
            Effect::LeaveLine(place) => assert!(self.line.remove(&place).is_some(), "a place is left once"),
            Effect::CountSurvivors { grant, id, .. } => self.counts.push((grant, id)),
            Effect::Survey(_) => {
                assert!(!std::mem::replace(&mut self.is_surveying, true), "surveys do not overlap")
            }
            Effect::ResourceUnused { .. } => {
                assert!(self.holders.is_empty(), "a resource with a holder is not forgotten");
                self.transcript.note("unused".to_owned());
            }
            _ => {}
        }
    }

    fn start_task(&mut self, subject: Subject, step: Step) {
        let name = subject.grant.name.clone();
        let ids: Vec<_> = subject.grant.devices().map(|(_, id)| id.clone()).collect();
        let words = match &step {
            Step::Acquire { turn, .. } => {
                let of_plugin = subject.grant.wants.devices.get(RESOURCE);
                assert_eq!(ids.len(), of_plugin.map_or(0, |want| want.total()));
                if subject.grant.claims().is_some() {
                    self.line.insert(turn.place, name.clone());
                }
                assert!(
                    self.withheld.iter().all(|(id, _)| !ids.contains(id)),
                    "a withheld device is not handed out"
                );
                self.hand_out(&name, &ids);
                self.check_limit(&subject.grant);
                self.ids.insert(name.clone(), subject.grant.id);
                format!("acquire {}", ids.concat())
            }
            Step::StartContainer(_) => "container".to_owned(),
            Step::Release { how, .. } if how.terminate => "terminate".to_owned(),
            Step::Release { how, .. } if how.force => "kill".to_owned(),
            Step::Release { .. } => "release".to_owned(),
            Step::FinishRelease => "finish".to_owned(),
            Step::PrepareAgain => "prepare".to_owned(),
            Step::WriteSpec => "spec".to_owned(),
            Step::Save => "save".to_owned(),
        };
        self.transcript.note(format!("{name} {}", words.trim()));
        assert!(self.tasks.insert(name, (subject, step)).is_none(), "a grant has one task in flight");
    }

    fn check_limit(&self, grant: &Grant) {
        let limits = self.declared.limits.devices_of(&grant.user);
        let Some((_, most)) =
            limits.iter().find(|(name, _)| *name == RESOURCE).filter(|_| grant.has_devices())
        else {
            return;
        };
        let counts = |holder: &&String| {
            self.core
                .grants
                .get(holder)
                .is_some_and(|it| it.grant.user.uid == grant.user.uid && !it.grant.standing)
        };
        assert!(
            grant.standing || self.holders.values().filter(counts).count() <= *most,
            "no limit is passed"
        );
    }

    fn hand_out<'a>(&mut self, grant: &str, ids: impl IntoIterator<Item = &'a String>) {
        for id in ids {
            assert_eq!(
                self.holders.insert(id.clone(), grant.to_owned()),
                None,
                "the device {id} has one holder"
            );
        }
    }

    fn answer(&mut self, client: ClientId, answer: Result<&str, Refusal>) {
        let name = self.clients.remove(&client).expect("a client is answered once");
        let words = answer.map_or_else(|refusal| format!("{refusal:?}"), str::to_owned);
        self.transcript.note(format!("{name}: {}", words.split(['(', ' ']).next().unwrap()));
    }

    fn client(&mut self, name: &str) -> ClientId {
        self.numbers_used += 1;
        self.clients.insert(ClientId(self.numbers_used), name.to_owned());
        ClientId(self.numbers_used)
    }

    fn watch(&mut self, name: &str) -> Watched {
        self.numbers_used += 1;
        let watched =
            Watched { process: Process::new(1, self.numbers_used), watch: WatchId(self.numbers_used) };
        self.watches.insert(watched.watch, (name.to_owned(), watched.process));
        watched
    }
}
