//! The daemon's answers to clients: the control socket, the runtime's socket and the PodResources API.

mod api_objects;
pub mod client;
mod detach;
mod devices;
mod engines;
mod gauges;
mod health;
mod history;
mod installs;
mod plugins;
mod pod_resources;
mod runtime;
mod status;
mod storage;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crossbeam_channel::Sender;
use serde::Serialize;

use crate::base::error::Denied;
use crate::base::layout::Layout;
use crate::base::linux::users::is_admin;
use crate::base::threads::{NoAnswer, Pool, Probe, Turns, ask};
use crate::base::timestamp::Timestamp;
use crate::dra::Claims;
use crate::grants::{Grants, Side, Storage};
use crate::hooks::Hooks;
use crate::kube::Cluster;
use crate::plugins::csi::Csi;
use crate::plugins::devices::Devices;
use crate::plugins::instances::Admitter;
use crate::plugins::registration::PluginManager;
use crate::rpc::protos::control::{
    ACQUIRE, APPLY, AcquireResponse, CORDON, DELETE, DETACH, DRY_RUN, EVENTS, EventsRequest, EventsResponse,
    GET, GetRequest, GetResponse, HISTORY, MOVE, MoveResponse, RELEASE, RELOAD, RESTORE, ReleaseResponse,
    ReloadResponse, RestoreResponse, START_CONTAINER, STATUS, StartContainerResponse, StatusResponse, USAGE,
};
use crate::rpc::{Admission, Caller, Code, Service, Status};
use crate::storage::objects::{Kind, manifest};
use crate::store::Store;
use crate::store::history::History;
use crate::telemetry::events::Journal;
use crate::telemetry::metrics::Recorder;
use crate::volume_driver::VolumeDriver;
use crate::workloads::jobs::{self, Cgroup};
use api_objects::api_kind_named;

pub use health::describe_silence;

pub fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("control.sock")
}

/// A message for the daemon's main thread, which owns its sockets and its flags.
pub enum ToMain {
    Reload(Sender<anyhow::Result<ReloadResponse>>),
    /// Stop, put the staged backup in the store's place, and start again.
    Restore(Sender<anyhow::Result<()>>),
    Report(Sender<FlagReport>),
}

/// How the flags in use compare with those that were asked for.
pub struct FlagReport {
    pub reload_failed: bool,
    pub needs_restart: bool,
    pub problems: Vec<String>,
}

/// The owners that the control socket reports on.
pub struct Control {
    pub layout: Layout,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub cdi_dir: PathBuf,
    pub started: Timestamp,
    pub manager: PluginManager,
    pub devices: Devices,
    pub csi: Admitter<Csi>,
    pub claims: Claims,
    pub cluster: Option<Cluster>,
    pub grants: Grants,
    pub hooks: Hooks,
    pub storage: Storage,
    pub volume_driver: Option<VolumeDriver>,
    pub volume_driver_socket: Option<PathBuf>,
    pub store: Store,
    pub history: History,
    pub journal: Journal,
    pub recorder: Recorder,
    pub main: Sender<ToMain>,
    /// One for each owner thread.
    pub probes: Vec<Probe>,
}

impl Control {
    pub fn service(self: &Arc<Self>, pool: &Pool, admission: Admission) -> Service {
        let turns = Arc::new(Turns::default());
        let for_jobs = pool.clone();
        Service::admitting(pool, admission)
            .on_connection(move |peer| {
                if peer.pid.is_some_and(jobs::has_announced_job) {
                    for_jobs.run(Cgroup::expect_a_move, drop);
                }
            })
            // The limit is doubled, since JSON has quotes where YAML has none.
            .with_request_limit(2 * manifest::MAX_BYTES as i32)
            .unary_by_caller(&APPLY, {
                let control = self.clone();
                let turns = turns.clone();
                move |caller, request| {
                    let _turn = turns.wait(caller.peer.uid);
                    control.apply(&caller, &request, false)
                }
            })
            .unary_by_caller(&DRY_RUN, {
                let control = self.clone();
                let turns = turns.clone();
                move |caller, request| {
                    let _turn = turns.wait(caller.peer.uid);
                    control.apply(&caller, &request, true)
                }
            })
            .unary_by_caller(&DETACH, {
                let control = self.clone();
                let turns = turns.clone();
                move |caller, request| {
                    let _turn = turns.wait(caller.peer.uid);
                    control.detach(&caller, &request)
                }
            })
            .unary_by_user(&HISTORY, {
                let control = self.clone();
                let turns = turns.clone();
                move |uid, request| {
                    let _turn = turns.wait(uid);
                    control.history_page(request)
                }
            })
            .unary_by_user(&USAGE, {
                let control = self.clone();
                let turns = turns.clone();
                move |uid, request| {
                    let _turn = turns.wait(uid);
                    control.usage(request)
                }
            })
            .unary_by_user(&CORDON, {
                let control = self.clone();
                move |uid, request| control.cordon(uid, request)
            })
            .unary_by_user(&MOVE, {
                let control = self.clone();
                move |uid, request| {
                    require_admin(uid, "move a request")?;
                    let side = if request.to_front { Side::Front } else { Side::Back };
                    control.grants.move_request(&request.name, side).map(|()| MoveResponse::new())
                }
            })
            .unary_by_caller(&DELETE, {
                let control = self.clone();
                move |caller, request| control.delete(&caller, &request)
            })
            .unary_by_user(&STATUS, {
                let control = self.clone();
                let turns = turns.clone();
                move |uid, _| {
                    let _turn = turns.wait(uid);
                    Ok(StatusResponse { status: json(control.status(uid)?)?, ..Default::default() })
                }
            })
            .unary_by_caller(&GET, {
                let control = self.clone();
                move |caller, request| {
                    let _turn = turns.wait(caller.peer.uid);
                    control.get(&caller, &request)
                }
            })
            .unary(&EVENTS, {
                let control = self.clone();
                move |request| control.events(&request)
            })
            .unary_by_caller(&ACQUIRE, {
                let control = self.clone();
                move |caller, request| {
                    let acquired = control.grants.acquire(caller, &request)?;
                    Ok(AcquireResponse {
                        grant: json(acquired.grant)?,
                        env: acquired.environment.set,
                        unset: acquired.environment.unset,
                        mark: acquired.mark.map(|mark| mark.0),
                        ..Default::default()
                    })
                }
            })
            .unary_by_caller(&RELEASE, {
                let control = self.clone();
                move |caller, request| {
                    let notice = control.grants.release(&caller, request)?.unwrap_or_default();
                    Ok(ReleaseResponse { notice, ..Default::default() })
                }
            })
            .unary_by_caller(&RELOAD, {
                let control = self.clone();
                move |caller, _| control.reload(&caller)
            })
            .unary_by_caller(&RESTORE, {
                let control = self.clone();
                move |caller, _| control.restore(&caller)
            })
            .unary_by_caller(&START_CONTAINER, {
                let control = self.clone();
                move |caller, request| {
                    control.grants.start_container(&caller, &request)?;
                    Ok(StartContainerResponse::new())
                }
            })
    }

    fn get(
        &self,
        caller: &Caller,
        GetRequest { kind, name, .. }: &GetRequest,
    ) -> Result<GetResponse, Status> {
        if let Some(kind) = api_kind_named(kind) {
            return Ok(GetResponse {
                items: self.api_objects(caller.peer.uid, kind, name)?,
                ..Default::default()
            });
        }
        let only = Some(name.as_str()).filter(|name| !name.is_empty());
        let wanted = |candidate: &str| only.is_none_or(|name| name == candidate);
        let items: Vec<_> = match kind.as_str() {
            "plugins" => {
                let plugins = self.plugins(self.manager.survey()?.ignored)?.into_iter();
                let socket = self.layout.root.join(name);
                plugins
                    .filter(|plugin| wanted(&plugin.name) || Path::new(&plugin.socket) == socket)
                    .map(json)
                    .collect::<Result<_, _>>()?
            }
            "devices" => {
                self.grants.look_for_outsiders(only);
                self.resource_views(only)?.into_iter().map(json).collect::<Result<_, _>>()?
            }
            "grants" => self.grants.list(only)?.into_iter().map(json).collect::<Result<_, _>>()?,
            "queue" => self.grants.queue(only)?.into_iter().map(json).collect::<Result<_, _>>()?,
            "hooks" => {
                let hooks = self.hooks.report()?.hooks.into_iter();
                hooks.filter(|hook| wanted(&hook.name)).map(json).collect::<Result<_, _>>()?
            }
            other => {
                let unknown = || {
                    let error = format!("unknown kind {kind:?}; see `nodeplug get --help`");
                    Status::new(Code::INVALID_ARGUMENT, error)
                };
                let objects = self.objects(caller, Kind::from_short(other).ok_or_else(unknown)?, name)?;
                objects.into_iter().map(json).collect::<Result<_, _>>()?
            }
        };
        if items.is_empty() && !name.is_empty() {
            let message = format!("{name:?} is not among the {kind}; `nodeplug get {kind}` lists them");
            return Err(Status::new(Code::NOT_FOUND, message));
        }
        Ok(GetResponse { items, ..Default::default() })
    }

    fn reload(&self, caller: &Caller) -> Result<ReloadResponse, Status> {
        self.ask_main_as_admin(caller, "reload it", ToMain::Reload)
    }

    fn restore(&self, caller: &Caller) -> Result<RestoreResponse, Status> {
        self.ask_main_as_admin(caller, "restore a backup", ToMain::Restore).map(|()| RestoreResponse::new())
    }

    fn ask_main_as_admin<T>(
        &self,
        caller: &Caller,
        action: &str,
        message: fn(Sender<anyhow::Result<T>>) -> ToMain,
    ) -> Result<T, Status> {
        require_admin(caller.peer.uid, action)?;
        ask("main", &self.main, message)?
            .map_err(|error| Status::new(Code::FAILED_PRECONDITION, format!("{error:#}")))
    }

    pub fn flag_report(&self) -> Result<FlagReport, NoAnswer> {
        ask("main", &self.main, ToMain::Report)
    }

    fn events(&self, request: &EventsRequest) -> Result<EventsResponse, Status> {
        if request.wait {
            self.journal.wait_for(request.from);
        }
        let page = self.journal.read(request.from)?;
        Ok(EventsResponse { events: page.records, next: page.next, ..Default::default() })
    }
}

fn require_admin(uid: u32, action: &str) -> Result<(), Denied> {
    if is_admin(uid) {
        return Ok(());
    }
    Err(Denied(format!("only root and the daemon's user may {action}; run this with sudo")))
}

fn json(value: impl Serialize) -> Result<String, Status> {
    serde_json::to_string(&value).map_err(|cause| Status::new(Code::INTERNAL, cause))
}
