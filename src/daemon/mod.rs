//! Wires the daemon's threads together, in start-up order.

mod api;
pub mod control;
pub mod heap;
mod locks;
mod monitoring;
mod owners;
mod reload;
mod sockets;
mod storage;
mod stored;
mod systemd;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, after, bounded, never, select, tick, unbounded};
use rustix::process::{Gid, Resource, Rlimit, getrlimit, setrlimit};

use crate::base::layout::Layout;
use crate::base::threads::{Cancel, Pool, spawn_named, tell};
use crate::daemon::control::{FlagReport, ToMain};
use crate::dra;
use crate::grants;
use crate::hooks;
use crate::kube;
use crate::kube::Node;
use crate::kube::server::{self, Listener};
use crate::plugins::csi::ControllerEndpoints;
use crate::plugins::instances::Settings;
use crate::plugins::registration::Options;
use crate::rpc::Service;
use crate::store::StagedBackup;
use crate::telemetry::events::Event;
use crate::telemetry::logging;
use crate::volume_driver;
use monitoring::{Monitoring, Port};
use reload::{Parts, Reloader, Reread};

pub use locks::Locks;
pub use reload::{LIVE_FLAGS, Written};
pub use sockets::{clear_sockets, remove_socket};
pub use stored::{Stored, mirror};
pub use systemd::report_ready;

/// Sockets are repaired only in every few periods, since a deleted socket is too rare to be worth more wake-ups.
const PERIODS_PER_REPAIR: u32 = 5;

pub struct Config {
    pub root_dir: PathBuf,
    pub run_dir: PathBuf,
    pub state_dir: PathBuf,
    pub manager: Options,
    pub handlers: Settings,
    pub csi_timeout: Duration,
    pub controller_endpoints: ControllerEndpoints,
    /// By driver.
    pub default_fs_types: HashMap<String, String>,
    /// The node as the node affinity of volumes sees it.
    pub node: Node,
    /// The node as a cluster sees it.
    pub published_node: Node,
    /// The file that names the cluster, if the daemon joins one.
    pub kubeconfig: Option<PathBuf>,
    /// Where the built-in API listens. It is unset if that is off, or if the daemon joins a cluster.
    pub api_address: Option<SocketAddr>,
    pub kube: kube::Config,
    pub dra: dra::Config,
    pub grants: grants::Config,
    /// How many grants that have ended the history keeps.
    pub history_limit: u32,
    pub hooks: hooks::Config,
    pub volume_driver_socket: Option<PathBuf>,
    pub engine_grace_period: Duration,
    pub control_group: Option<Gid>,
    pub metrics_address: Option<SocketAddr>,
    pub logging: logging::Settings,
    pub trace: bool,
    pub written: Written,
}

/// The daemon's end of the thread that takes its signals.
pub struct Signals {
    pub stop: Cancel,
    pub hang_ups: Receiver<()>,
    /// A duration sent here asks for that much more time to stop in.
    pub extensions: Sender<Duration>,
}

/// Why the daemon has stopped.
#[derive(PartialEq)]
pub enum Ending {
    Stop,
    /// A backup has replaced the store, and the daemon is to start again.
    Restart,
}

/// Runs until it is told to stop, and reloads at each hang-up. `check_restart` fails if a new start would.
pub fn serve(
    config: &Config,
    signals: &Signals,
    reread: Reread,
    check_restart: &dyn Fn() -> Result<()>,
) -> Result<Ending> {
    let Signals { stop, hang_ups, extensions } = signals;
    let _locks = Locks::of_daemon(config)?;
    let port = config.metrics_address.map(Port::bind).transpose()?;
    let api_port =
        config.api_address.map(|address| server::Port::bind(address, &config.state_dir)).transpose()?;
    raise_descriptor_limit();
    raise_locked_memory_limit();
    heap::use_few_arenas();
    heap::keep_trim_threshold_low();
    let (inbox, messages) = unbounded();
    // Each admitted request can have a thread, since followers of events and requests that wait each keep theirs.
    let request_pools = ["pod-resources", "control"].map(|name| Pool::new(name, Service::MAX_REQUESTS));
    let (control, api) = owners::start(config, api_port, inbox)?;
    let control = Arc::new(control);
    // This comes before the control socket, by which `nodeplug wait` tells an engine that it may start.
    let for_engines = config.volume_driver_socket.clone().zip(control.volume_driver.clone());
    let mut for_engines = for_engines.map(|(path, driver)| volume_driver::Socket::open(path, driver));
    let [mut register, mut pod_resources, mut runtimes, mut clients] =
        sockets::open_all(config, &control, request_pools)?;
    let events = control.journal.events();
    events.emit(Event::DaemonStarted { version: env!("CARGO_PKG_VERSION") });

    let (ended, manager_ended) = bounded(1);
    let manager = control.manager.clone();
    spawn_named("reconciler", move || tell(&ended, manager.run())).context("cannot start the reconciler")?;
    if let Some(cluster) = &control.cluster {
        cluster.join();
    }
    let mut monitoring = Monitoring::start(&control, port)?;
    systemd::start_watchdog(control.clone()).context("cannot start the watchdog's thread")?;
    report_ready();

    let mut flags = Reloader::new(config, reread);
    let repairs = tick(config.manager.reconcile_period * PERIODS_PER_REPAIR);
    let mut stop = stop.signal().clone();
    let mut hooks_ended = never();
    let mut patience_ended = never();
    let mut ending = Ending::Stop;
    let api_problem = || api.as_ref().and_then(Listener::problem);
    loop {
        let parts = Parts {
            control: &control,
            for_members: [&mut clients, &mut runtimes],
            monitoring: &mut monitoring,
        };
        select! {
            recv(repairs) -> _ => {
                restore_directories(&control.layout);
                for socket in [&mut register, &mut pod_resources, &mut runtimes, &mut clients] {
                    socket.repair(&events);
                }
                monitoring.repair();
                for_engines.iter_mut().for_each(volume_driver::Socket::repair);
                api.iter().for_each(Listener::repair);
                heap::return_free_memory();
            }
            recv(hang_ups) -> _ => {
                // The outcome is reported as an event.
                let _ = flags.reload(parts);
            }
            recv(messages) -> message => match message? {
                ToMain::Reload(reply) => tell(&reply, flags.reload(parts)),
                ToMain::Restore(reply) => {
                    let checked = check_restart();
                    if checked.is_ok() {
                        ending = Ending::Restart;
                        // A channel that has no sender is always ready, so the loop stops as it does at a signal.
                        stop = bounded(0).1;
                    }
                    tell(&reply, checked);
                }
                ToMain::Report(reply) => tell(&reply, FlagReport {
                    reload_failed: flags.error.is_some(),
                    needs_restart: !flags.needs_restart.is_empty(),
                    problems: flags.problems()
                        .chain(monitoring.problem.clone())
                        .chain(api_problem())
                        .chain(for_engines.as_ref().and_then(volume_driver::Socket::problem))
                        .collect(),
                }),
            },
            // Hooks that are under way may still need the daemon.
            recv(stop) -> _ => {
                let Some((ended, patience)) = control.hooks.close() else { break };
                if ending == Ending::Stop {
                    tell(extensions, patience);
                    systemd::report_stopping(patience);
                }
                stop = never();
                hooks_ended = ended;
                patience_ended = after(patience);
            }
            recv(hooks_ended) -> _ => break,
            recv(patience_ended) -> _ => break,
            recv(manager_ended) -> result => return result?.context("the plugin manager stopped").map(|()| Ending::Stop),
        }
    }
    // Nothing is logged here, since that would block if nobody reads the log.
    drop(for_engines);
    control.manager.stop();
    control.storage.binder.close();
    control.journal.flush();
    control.history.close();
    control.store.close();
    if ending == Ending::Restart {
        StagedBackup::in_dir(&config.state_dir).put_in_place(mirror(&config.run_dir)?)?;
    }
    Ok(if signals.stop.is_cancelled() { Ending::Stop } else { ending })
}

fn restore_directories(layout: &Layout) {
    for (dir, create) in layout.directories().into_iter().filter(|(dir, _)| !dir.exists()) {
        // Where the loss stops plugins from registering, the watcher or a socket's repair reports it.
        if let Err(cause) = create(dir) {
            log::debug!("cannot create {}: {cause}", dir.display());
        }
    }
}

/// Before Linux 5.11, each job's device filter counts as root's locked memory, and the usual 64 KiB hold only a few.
fn raise_locked_memory_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Memlock);
    let raise_to = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    // Only root may go past the hard limit. If a filter cannot be loaded, `status` or the job reports that.
    let _ = raise_to(None).or_else(|_| raise_to(maximum));
}

/// Raises the soft limit, which is usually 1,024, since each plugin takes up to four descriptors.
fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        log::warn!(
            "cannot raise the limit on open files: {cause}; raise it yourself for more than 200 plugins"
        );
    }
}
