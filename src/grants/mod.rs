//! Grants: named, durable holds on devices, resource claims and volumes, which container runtimes see as CDI devices.

mod allocation;
mod catch_up;
mod claims;
mod dues;
mod environment;
mod job;
mod mounts;
mod numa;
mod owner;
mod part;
mod patience;
mod record;
mod replicas;
mod restored;
mod spec;
mod stock;
mod syntax;
mod task;
mod turns;
mod wants;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::base::files::advice;
use crate::base::linux::processes;
use crate::base::linux::users::is_admin;
use crate::base::text::clipped;
use crate::base::threads::{NoAnswer, Pool, Probe, ask, spawn_owner, tell};
use crate::dra::{self, Claims};
use crate::hooks::blocking::Blockers;
use crate::kube::Cluster;
use crate::plugins::devices::{Devices, Update};
use crate::rpc::protos::control::{AcquireRequest, ReleaseRequest, StartContainerRequest};
use crate::rpc::{Caller, Code, Status};
use crate::storage::objects::Key;
use crate::store::{Contents, Store, Table};
use crate::telemetry::events::{Event, Events};
use crate::views::GrantView;
use crate::workloads::cdi::SpecDir;
use crate::workloads::device_files::DeviceFiles;
use crate::workloads::jobs::{Mark, Running};
use environment::Environment;
use owner::{Client, Message, Order, Owner, Request};
use record::{Grant, User};
use task::{Release, Workshop};
use wants::VolumeWants;

pub use allocation::Allocation;
pub use catch_up::catch_up;
pub use mounts::Storage;
pub use syntax::{parse_count, parse_group, parse_id, parse_standing, parse_volume};
pub use wants::{Wants, check_grant_name};

const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
/// How long the deletion of a claim waits for the release of its grants.
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Config {
    pub cdi_dir: PathBuf,
    pub vendor_cdi_dirs: Vec<PathBuf>,
    pub crun_dir: PathBuf,
    /// In the order declared.
    pub standing: Vec<(String, Wants)>,
    /// Its members may start containers with the standing grants.
    pub control_group: Option<u32>,
    pub allocate_timeout: Duration,
}

/// What the store holds about grants.
pub struct Stored {
    grants: Vec<Grant>,
    resources: Vec<String>,
}

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        let grants = contents.records(Table::Grants, |record| serde_json::from_str(record))?;
        Ok(Self { grants, resources: contents.resources()? })
    }

    pub fn holds_claims_of_a_cluster(&self) -> bool {
        self.grants
            .iter()
            .any(|grant| grant.claims().is_some() || grant.volumes().is_some_and(|it| it.in_cluster))
    }
}

pub struct Acquired {
    pub grant: GrantView,
    /// This and the mark are only for a job.
    pub environment: Environment,
    pub mark: Option<Mark>,
}

/// For each resource, the grant that holds each device.
pub type Holders = HashMap<String, BTreeMap<String, String>>;

type Reply<T> = Sender<Result<T, Status>>;

/// The way to the grants' owner thread. Requests block until they are done.
pub struct Grants {
    owner: Sender<Message>,
    workshop: Arc<Workshop>,
    cluster: Option<Cluster>,
    events: Events,
}

/// What the grants' owner takes from the rest of the daemon.
pub struct Surroundings {
    pub devices: Devices,
    pub updates: Receiver<Update>,
    pub claims: Claims,
    pub claim_updates: Receiver<dra::Update>,
    pub cluster: Option<Cluster>,
    pub storage: Storage,
    /// Ready when a request that was refused its volumes might now have them.
    pub openings: Receiver<()>,
    pub store: Store,
    pub boot: String,
    pub pool: Pool,
    /// For the grants that have volumes or resource claims, so that a driver that hangs keeps no device from anyone.
    pub storage_pool: Pool,
    pub events: Events,
    pub run_dir: PathBuf,
    pub period: Duration,
}

impl Grants {
    /// Returns once the CDI directory agrees with the store.
    pub fn start(
        config: &Config,
        stored: Stored,
        blockers: Blockers,
        surroundings: Surroundings,
    ) -> Result<Self> {
        let for_json = |path: &Path| {
            let problem = || format!("{} is not UTF-8, as CDI needs; choose another path", path.display());
            path.to_str().map(str::to_owned).with_context(problem)
        };
        let others = config.vendor_cdi_dirs.iter().filter(|dir| **dir != config.cdi_dir);
        let vendor_dirs: Vec<_> = others.chain([&config.cdi_dir]).cloned().collect();
        let workshop = Arc::new(Workshop {
            store: surroundings.store.clone(),
            blockers,
            specs: SpecDir(config.cdi_dir.clone()),
            device_files: DeviceFiles::start(vendor_dirs.clone(), &surroundings.run_dir, &stored.resources)
                .context("cannot start a thread")?,
            vendor_dirs,
            crun_dir: config.crun_dir.clone(),
            program: for_json(&std::env::current_exe().context("cannot find our own program; mount /proc")?)?,
            run_dir: for_json(&surroundings.run_dir)?,
            boot: surroundings.boot.clone(),
            timeout: config.allocate_timeout,
        });
        let ((inbox, messages), cluster) = (unbounded(), surroundings.cluster.clone());
        let events = surroundings.events.clone();
        let mut owner = Owner::new(workshop.clone(), surroundings, inbox.clone())?;
        owner.recover(stored, config)?;
        spawn_owner("grants", move || owner.run(&messages)).context("cannot start the grants' thread")?;
        Ok(Self { owner: inbox, workshop, cluster, events })
    }

    /// Takes the standing grants and the control group from `config`. The work that follows may still be under
    /// way on return.
    pub fn redeclare(&self, config: &Config) {
        tell(
            &self.owner,
            Message::Redeclare { standing: config.standing.clone(), control_group: config.control_group },
        );
    }

    pub fn probes(&self) -> [Probe; 2] {
        [Probe::new("grants", &self.owner, Message::Ping), self.workshop.device_files.probe()]
    }

    /// What an operator should look at, beside single grants.
    pub fn problem(&self) -> Option<String> {
        let program = &self.workshop.program;
        (!Path::new(program).exists()).then(|| {
            format!("{program} is gone, so no container can start with a grant; put it back, or restart the daemon")
        })
    }

    pub fn acquire(&self, caller: Caller, request: &AcquireRequest) -> Result<Acquired, Status> {
        let invalid = |error| Status::new(Code::INVALID_ARGUMENT, error);
        check_grant_name(&request.name).map_err(invalid)?;
        let volumes = VolumeWants::new(&request.volumes, request.fs_group).map_err(invalid)?;
        let wants = Wants::new(&request.devices, volumes, &request.claims).map_err(invalid)?;
        if request.tied_to_caller {
            environment::check_variables(&wants).map_err(invalid)?;
        }
        if let Some(cluster) = &self.cluster {
            let allowed =
                wants.namespaces().try_for_each(|namespace| cluster.check_access(caller.peer.uid, namespace));
            allowed.map_err(|error| Status::new(Code::PERMISSION_DENIED, error))?;
        }
        let command = request
            .tied_to_caller
            .then(|| follow(caller.peer.pid, Some(caller.peer.uid), "the command"))
            .transpose()?;
        let user = User::look_up(caller.peer.uid);
        let wait = Duration::from_millis(request.wait_millis).min(LONGEST_WAIT);
        self.request(|reply| {
            let client = Client { caller, reply, command, wait, arrived: Instant::now() };
            Message::Acquire(Request::new(request.name.clone(), wants, user, Some(client)).into())
        })
    }

    /// Returns a notice, unless the grant was there and its devices are now free.
    pub fn release(&self, caller: &Caller, request: ReleaseRequest) -> Result<Option<String>, Status> {
        check_grant_name(&request.name).map_err(|error| Status::new(Code::INVALID_ARGUMENT, error))?;
        let (uid, ReleaseRequest { name, force, abandon, skip_hooks, .. }) = (caller.peer.uid, request);
        let how = Release { force, abandon, skip_hooks, is_by_admin: is_admin(uid) };
        self.request(|reply| Message::Order(name, Order::Release { uid, how, reply }))
    }

    /// Waits a while for the releases that are under way of grants with this claim, as after a `run`.
    pub fn await_releases(&self, claim: Key) {
        let (reply, settled) = bounded(1);
        tell(&self.owner, Message::AwaitReleases(claim, reply));
        let _ = settled.recv_timeout(RELEASE_PATIENCE);
    }

    /// A refusal is announced too, since crun discards what the hook prints.
    pub fn start_container(&self, caller: &Caller, request: StartContainerRequest) -> Result<(), Status> {
        let (name, container, is_last) =
            (clipped(&request.name), clipped(&request.container_id), request.is_last);
        self.ask_to_start(caller, request).inspect_err(|refusal| {
            // The hook tries again after ABORTED.
            if refusal.code() != Code::ABORTED || is_last {
                self.events.emit(Event::ContainerRefused {
                    name,
                    container,
                    error: refusal.message().to_owned(),
                });
            }
        })
    }

    fn ask_to_start(&self, caller: &Caller, request: StartContainerRequest) -> Result<(), Status> {
        let shares_namespace = caller.peer.pid == Some(request.caller_pid);
        // Root's runtime starts containers as any user.
        let owner = Some(caller.peer.uid).filter(|uid| !is_admin(*uid));
        let process =
            follow(Some(request.container_pid).filter(|_| shares_namespace), owner, "the container")?;
        let (uid, grant_id, id) = (caller.peer.uid, request.id, clipped(&request.container_id));
        self.request(|reply| Message::Order(request.name, Order::Start { uid, grant_id, id, process, reply }))
    }

    /// The grants and waiting requests of this name, or all, sorted by name.
    pub fn list(&self, name: Option<&str>) -> Result<Vec<GrantView>, NoAnswer> {
        ask("grants", &self.owner, |reply| Message::List(name.map(str::to_owned), reply))
    }

    pub fn holders(&self) -> Result<Holders, NoAnswer> {
        ask("grants", &self.owner, Message::Holders)
    }

    fn request<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Status> {
        let (reply, answer) = bounded(1);
        tell(&self.owner, message(reply));
        answer.recv().unwrap_or_else(|_| Err(Status::new(Code::CANCELLED, "the request was withdrawn")))
    }
}

/// The process must be the `owner`'s, since the daemon may come to move it and to kill it.
fn follow(pid: Option<i32>, owner: Option<u32>, what: &str) -> Result<Running, Status> {
    let refuse = |why: String| Status::new(Code::FAILED_PRECONDITION, format!("cannot follow {what}: {why}"));
    let unknown = |cause| {
        refuse(format!("{cause}; {}", advice(&cause, "the daemon needs Linux 5.3, and must see it in /proc")))
    };
    let pid = pid.ok_or_else(|| {
        refuse("it is started from another PID namespace; start it from the daemon's".into())
    })?;
    let process = Running::find(pid).map_err(unknown)?;
    let is_theirs = owner.map_or(Ok(true), |uid| processes::belongs_to(pid, uid));
    // A process that still runs after that look has kept its number throughout.
    let process = process
        .filter(|it| !it.has_ended())
        .ok_or_else(|| refuse(format!("process {pid} is not running")))?;
    if !is_theirs.map_err(unknown)? {
        return Err(Status::new(
            Code::PERMISSION_DENIED,
            format!("cannot follow {what}: process {pid} is another user's"),
        ));
    }
    Ok(process)
}
