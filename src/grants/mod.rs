//! Grants: named, durable holds on devices, resource claims and volumes, which container runtimes see as CDI devices.

mod allocation;
mod catch_up;
mod core;
mod engines;
mod environment;
mod error;
mod limits;
mod outsiders;
mod owner;
mod parts;
mod record;
mod sharing;
mod spec;
mod syntax;
mod tasks;
mod waiting_jobs;
mod wants;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use glob::Pattern;

use self::core::{Declared, Input, Release};
use crate::base::files::advice;
use crate::base::linux::processes;
use crate::base::threads::{NoAnswer, Pool, Probe, spawn_named, tell};
use crate::base::timestamp::Boot;
use crate::dra::{self, Claims};
use crate::hooks::Judges;
use crate::hooks::blocking::Blockers;
use crate::kube::Cluster;
use crate::plugins::devices::{Devices, Update};
use crate::rpc::protos::control::{AcquireRequest, ReleaseRequest};
use crate::rpc::{Caller, Peer, Status};
use crate::storage::objects::Key;
use crate::store::history::{History, Past};
use crate::store::{Contents, Store, Table};
use crate::telemetry::events::Events;
use crate::views::{CordonView, GrantView};
use crate::workloads::cdi::SpecDir;
use crate::workloads::device_files::DeviceFiles;
use crate::workloads::jobs::{Mark, Running};
use environment::Environment;
use error::Refusal;
use outsiders::Search;
use owner::{AcquireCall, Message, Owner, Reply, look};
use record::{Asker, Grant, Ticket, User};
use tasks::TaskContext;

pub use self::core::{Side, Withheld};
pub use allocation::Allocation;
pub use catch_up::catch_up;
pub use limits::{LONGEST_TIME, Limit, Limits, parse_limit, parse_time, warning_before};
pub use parts::Storage;
pub use syntax::{
    REQUEST_KEYS, narrow, parse_count, parse_group, parse_id, parse_request, parse_standing, parse_volume,
};
pub use wants::{Wants, check_grant_name};

pub struct Config {
    pub cdi_dir: PathBuf,
    pub vendor_cdi_dirs: Vec<PathBuf>,
    pub crun_dir: PathBuf,
    /// In the order declared.
    pub standing: Vec<(String, Wants)>,
    /// Its members may start containers with the standing grants.
    pub control_group: Option<u32>,
    pub limits: Limits,
    /// The names of processes that may use devices without a grant.
    pub ignored_processes: Vec<Pattern>,
    pub allocate_timeout: Duration,
    /// How long after SIGTERM a grant whose time is up gets SIGKILL.
    pub time_grace: Duration,
}

impl Config {
    /// All the directories that may hold CDI specs, with the least important first.
    pub fn spec_dirs(&self) -> Vec<PathBuf> {
        let others = self.vendor_cdi_dirs.iter().filter(|dir| **dir != self.cdi_dir);
        others.chain([&self.cdi_dir]).cloned().collect()
    }

    fn declared(&self) -> Declared {
        Declared {
            standing: self.standing.clone(),
            control_group: self.control_group,
            limits: self.limits.clone(),
        }
    }

    fn standing_names(&self) -> impl Iterator<Item = String> {
        self.standing.iter().map(|(name, _)| name.clone())
    }
}

/// What the store holds about grants.
pub struct Stored {
    grants: Vec<Grant>,
    resources: Vec<String>,
    tickets: Vec<Ticket>,
    cordons: Vec<CordonView>,
}

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        Ok(Self {
            grants: contents.records(Table::Grants, |record| serde_json::from_str(record))?,
            resources: contents.resources()?,
            tickets: contents.records(Table::Queue, |record| serde_json::from_str(record))?,
            cordons: contents.records(Table::Cordons, |record| serde_json::from_str(record))?,
        })
    }

    pub fn holds_claims_of_a_cluster(&self) -> bool {
        self.grants
            .iter()
            .any(|grant| grant.claims().is_some() || grant.volumes().is_some_and(|part| part.in_cluster))
    }
}

pub struct Acquired {
    pub grant: GrantView,
    /// The environment and the mark are only for a job.
    pub environment: Environment,
    pub mark: Option<Mark>,
    /// What a container must present to start with it.
    pub token: u64,
    /// Where its volumes are on the host.
    pub host_paths: Vec<String>,
}

/// For each resource, the grant that holds each device.
pub type Holders = HashMap<String, BTreeMap<String, String>>;

/// The handle of the grants' owner thread. Requests block until they are done.
#[derive(Clone)]
pub struct Grants {
    owner: Sender<Message>,
    context: Arc<TaskContext>,
    cluster: Option<Cluster>,
    claims: Claims,
    judges: Judges,
    events: Events,
    daemon_user: User,
    started: Instant,
}

/// What the grants' owner takes from the rest of the daemon.
pub struct Peers {
    pub devices: Devices,
    pub resource_updates: Receiver<Update>,
    pub claims: Claims,
    pub dra_updates: Receiver<dra::Update>,
    pub cluster: Option<Cluster>,
    pub storage: Storage,
    /// Ready when a request that was refused its volumes might now have them.
    pub retry_hints: Receiver<()>,
    pub store: Store,
    pub history: History,
    pub judges: Judges,
    pub boot: String,
    pub pool: Pool,
    /// The pool for grants that have volumes or resource claims. It is separate, so that a driver that hangs delays
    /// no request for devices.
    pub storage_pool: Pool,
    pub events: Events,
    pub run_dir: PathBuf,
    pub period: Duration,
    /// How long an engine has to start a container that it has created with a grant of its own.
    pub start_timeout: Duration,
}

impl Grants {
    /// Returns once the CDI directory agrees with the store.
    pub fn start(
        config: &Config,
        stored: Stored,
        past: Past,
        blockers: Blockers,
        peers: Peers,
    ) -> Result<Self> {
        let for_json = |path: &Path| {
            let problem = || format!("{} is not UTF-8, as CDI needs; choose another path", path.display());
            path.to_str().map(str::to_owned).with_context(problem)
        };
        let vendor_dirs = config.spec_dirs();
        let (inbox, messages) = unbounded();
        let device_files = DeviceFiles::start(vendor_dirs.clone(), &peers.run_dir, &stored.resources)
            .context("cannot start a thread")?;
        let outsiders = Search {
            ignored: config.ignored_processes.clone(),
            files: device_files.clone(),
            devices: peers.devices.clone(),
            claims: peers.claims.clone(),
            owner: inbox.clone(),
        };
        let context = Arc::new(TaskContext {
            store: peers.store.clone(),
            history: peers.history.clone(),
            blockers,
            specs: SpecDir(config.cdi_dir.clone()),
            device_files,
            outsiders,
            has_outsiders: false.into(),
            vendor_dirs,
            crun_dir: config.crun_dir.clone(),
            program: for_json(&std::env::current_exe().context("cannot find our own program; mount /proc")?)?,
            run_dir: for_json(&peers.run_dir)?,
            boot: peers.boot.clone(),
            booted: Boot::read(),
            timeout: config.allocate_timeout,
        });
        let judges = peers.judges.clone();
        let cluster = peers.cluster.clone();
        let claims = peers.claims.clone();
        claims.note_standing(config.standing_names());
        let events = peers.events.clone();
        let daemon_user = User::look_up(rustix::process::geteuid().as_raw());
        let mut owner = Owner::new(config, context.clone(), peers, daemon_user.clone(), inbox.clone())?;
        owner.recover(stored, past, config)?;
        waiting_jobs::clean_up_after_crash(&context.run_dir);
        spawn_named("grants", move || owner.run(&messages)).context("cannot start the grants' thread")?;
        Ok(Self {
            owner: inbox,
            context,
            cluster,
            claims,
            judges,
            events,
            daemon_user,
            started: Instant::now(),
        })
    }

    /// Takes the standing grants, the limits and the control group from `config`. The work that follows may still be
    /// under way on return.
    pub fn redeclare(&self, config: &Config) {
        self.claims.note_standing(config.standing_names());
        tell(&self.owner, Message::Input(Input::Redeclare(config.declared())));
    }

    pub fn probes(&self) -> [Probe; 2] {
        [Probe::new("grants", &self.owner, Message::Ping), self.context.device_files.probe()]
    }

    /// The path of the daemon's own program.
    pub fn program(&self) -> &str {
        &self.context.program
    }

    /// Describes a problem that an operator should look at, and that is not about a single grant.
    pub fn problem(&self) -> Option<String> {
        let program = &self.context.program;
        (!Path::new(program).exists()).then(|| {
            format!("{program} is gone, so no container can start with a grant; put it back, or restart the daemon")
        })
    }

    pub fn acquire(&self, caller: Caller, request: &AcquireRequest) -> Result<Box<Acquired>, Status> {
        self.acquire_as(Asker::User, caller, request)
    }

    fn acquire_as(
        &self,
        asker: Asker,
        caller: Caller,
        request: &AcquireRequest,
    ) -> Result<Box<Acquired>, Status> {
        check_grant_name(&request.name)?;
        let wants = Wants::of(request)?;
        if request.tied_to_caller && asker == Asker::User {
            environment::check_variables(&wants)?;
        }
        if let Some(cluster) = &self.cluster {
            for namespace in wants.guarded_namespaces(cluster.built_in().is_none()) {
                cluster.check_access(caller.peer.uid, namespace)?;
            }
        }
        if asker != Asker::VolumeDriver {
            self.ask_hooks(&request.name, caller.peer.uid, &wants, time_of(request))?;
        }
        self.check_known_outsiders()?;
        let arrived = Instant::now();
        let answer = self.ask_to_acquire(asker, caller.clone(), request, wants.clone(), arrived);
        // The user may have made a DeviceClass of that name a moment ago.
        if let Err(Refusal::NoSuchResource { name, .. }) = &answer {
            match self.claims.look_for_class(name) {
                Ok(true) => return Ok(self.ask_to_acquire(asker, caller, request, wants, arrived)?),
                Err(failure) if dra::is_class_name(name) => {
                    let error = format!("cannot look for the device class {name}: {failure}");
                    return Err(Refusal::Failed(error).into());
                }
                _ => {}
            }
        }
        Ok(answer?)
    }

    fn ask_to_acquire(
        &self,
        asker: Asker,
        caller: Caller,
        request: &AcquireRequest,
        wants: Wants,
        arrived: Instant,
    ) -> Result<Box<Acquired>, Refusal> {
        let Peer { uid, pid, .. } = caller.peer;
        let command =
            if request.tied_to_caller { Some(follow(pid, Some(uid), "the command")?) } else { None };
        let name = request.name.clone();
        let user = self.user(uid);
        let wait = Duration::from_millis(request.wait_millis).min(LONGEST_TIME);
        let cgroup = match &command {
            Some(command) if asker == Asker::User => self.receive_job(&name, command, wait)?,
            _ => None,
        };
        let call = |reply| AcquireCall {
            name,
            wants,
            time: time_of(request),
            user,
            caller,
            command,
            cgroup: cgroup.clone(),
            asker,
            wait,
            wait_for_plugins: self.wait_for_plugins(asker),
            arrived,
            reply,
        };
        let answer = self.request(|reply| Message::Acquire(Box::new(call(reply))));
        if let Some(cgroup) = &cgroup {
            if answer.is_err() {
                self.leave_cgroup(&request.name, pid, cgroup);
            }
            self.unlink_cgroup(cgroup);
        }
        answer
    }

    /// Releases a grant. Returns a notice, unless the grant was there and its devices have become free.
    pub fn release(&self, caller: &Caller, request: ReleaseRequest) -> Result<Option<String>, Status> {
        let ReleaseRequest { name, force, abandon, skip_hooks, .. } = request;
        check_grant_name(&name)?;
        let how = Release { uid: Some(caller.peer.uid), force, abandon, skip_hooks, terminate: false };
        Ok(self.request(|reply| Message::Release(name, how, reply))?)
    }

    /// Waits for the grants with this volume claim that are about to be released, such as the grant of a `run` that
    /// has ended. It waits no longer than a request to acquire would.
    pub fn await_releases(&self, claim: Key) {
        let (reply, settled) = bounded(1);
        tell(&self.owner, Message::AwaitReleases(claim, reply));
        let _ = settled.recv_timeout(self.context.timeout);
    }

    /// The grants and waiting requests of this name, or all, sorted by name.
    pub fn list(&self, name: Option<&str>) -> Result<Vec<GrantView>, NoAnswer> {
        let name = name.map(str::to_owned);
        look(&self.owner, move |core| core.views(name.as_deref()))
    }

    /// Those of this resource, or of all.
    pub fn holders(&self, resource: Option<&str>) -> Result<Holders, NoAnswer> {
        let resource = resource.map(str::to_owned);
        look(&self.owner, move |core| core.holders(resource.as_deref()))
    }

    /// It may block on a directory service.
    fn user(&self, uid: u32) -> User {
        if uid == self.daemon_user.uid { self.daemon_user.clone() } else { User::look_up(uid) }
    }

    fn request<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Refusal> {
        let (reply, answer) = bounded(1);
        tell(&self.owner, message(reply));
        answer.recv().unwrap_or_else(|_| Err(Refusal::withdrawn()))
    }
}

fn time_of(request: &AcquireRequest) -> Option<Duration> {
    request.time_millis.map(|millis| Duration::from_millis(millis).min(LONGEST_TIME))
}

/// Starts following a process. The process must be the `owner`'s, since the daemon may later move it and kill it.
fn follow(pid: Option<i32>, owner: Option<u32>, what: &str) -> Result<Running, Refusal> {
    let refuse = |why: String| Refusal::Failed(format!("cannot follow {what}: {why}"));
    let unknown = |cause| {
        refuse(format!("{cause}; {}", advice(&cause, "the daemon needs Linux 5.3, and must see it in /proc")))
    };
    let pid = pid.ok_or_else(|| {
        refuse("it is started from another PID namespace; start it from the daemon's".into())
    })?;
    let process = Running::find(pid).map_err(unknown)?;
    let is_theirs = owner.map_or(Ok(true), |uid| processes::belongs_to(pid, uid));
    // If the process still runs after its owner was checked, its PID has not passed to another process meanwhile.
    let process = process
        .filter(|process| !process.has_ended())
        .ok_or_else(|| refuse(format!("process {pid} is not running")))?;
    if !is_theirs.map_err(unknown)? {
        return Err(Refusal::Denied(format!("cannot follow {what}: process {pid} is another user's")));
    }
    Ok(process)
}
