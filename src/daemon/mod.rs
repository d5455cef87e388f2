//! Wires the daemon's threads together, in start-up order.

mod claim;
mod sockets;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, bounded, select, tick, unbounded};
use rustix::process::{Gid, Resource, Rlimit, getrlimit, setrlimit};

use crate::control::{self, Control};
use crate::csi::Csi;
use crate::devices::{DevicePlugin, Devices};
use crate::dra::Dra;
use crate::events::{Event, Journal};
use crate::grants::{self, Grants, Surroundings};
use crate::instances::{self, Protocol, Settings};
use crate::layout::{self, Layout};
use crate::registration::{Options, PluginManager};
use crate::rpc::Service;
use crate::threads::{Pool, spawn_owner, tell};
use crate::timestamp::Timestamp;
use claim::Claim;
use sockets::{Listener, Served};

/// A deleted socket is rare, so it is not worth a wake-up in every period.
const PERIODS_PER_REPAIR: u32 = 5;

pub struct Config {
    pub root_dir: PathBuf,
    pub run_dir: PathBuf,
    pub manager: Options,
    pub handlers: Settings,
    pub csi_timeout: Duration,
    pub grants: grants::Config,
    pub control_group: Option<Gid>,
}

/// Runs until `stop` is ready.
pub fn serve(config: &Config, stop: &Receiver<()>) -> Result<()> {
    let _claim = Claim::take(config)?;
    raise_descriptor_limit();
    let control = Arc::new(start_owners(config)?);
    let mut sockets = open_sockets(config, &control)?;
    let events = control.journal.events();
    events.emit(Event::DaemonStarted { version: env!("CARGO_PKG_VERSION") });

    let (ended, manager_ended) = bounded(1);
    let manager = control.manager.clone();
    spawn_owner("reconciler", move || tell(&ended, manager.run())).context("cannot start the reconciler")?;

    let repairs = tick(config.manager.reconcile_period * PERIODS_PER_REPAIR);
    loop {
        select! {
            recv(repairs) -> _ => {
                restore_directories(&control.layout);
                sockets.iter_mut().for_each(|socket| socket.repair(&events));
            }
            recv(stop) -> _ => break,
            recv(manager_ended) -> result => return result?.context("the plugin manager stopped"),
        }
    }
    // Nothing is logged here: with nobody reading the log, that would block.
    control.manager.stop();
    control.grants.close();
    Ok(())
}

fn restore_directories(layout: &Layout) {
    for (dir, create) in layout.directories().into_iter().filter(|(dir, _)| !dir.exists()) {
        // Where the loss stops plugins from registering, the watcher or a socket's repair reports it.
        if let Err(cause) = create(dir) {
            log::debug!("cannot create {}: {cause}", dir.display());
        }
    }
}

/// Each plugin takes up to four descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        log::warn!(
            "cannot raise the limit on open files: {cause}; raise it yourself for more than 200 plugins"
        );
    }
}

/// Every handler is in place before the first handshake, because a refusal kills some plugins.
fn start_owners(config: &Config) -> Result<Control> {
    const NO_THREAD: &str = "cannot start the daemon's threads";
    let layout = Layout::new(&config.root_dir);
    let journal = Journal::start().context(NO_THREAD)?;
    let events = journal.events();
    // Each handler's owner thread puts its work in order.
    let options = Options { order_by_name: false, ..config.manager.clone() };
    let manager = PluginManager::with_events(layout.registry.clone(), options, events.clone());
    let [devices_pool, csi_pool, dra_pool, grants_pool] =
        ["devices-pool", "csi-pool", "dra-pool", "grants-pool"]
            .map(|name| Pool::new(name, config.manager.max_pool_threads));

    let (to_grants, updates) = unbounded();
    let devices = Devices::start(&devices_pool, config.handlers, &events, to_grants).context(NO_THREAD)?;
    let csi_settings = Settings { greeting_timeout: config.csi_timeout, ..config.handlers };
    let csi = instances::start::<Csi>("csi", &csi_pool, csi_settings, &events).context(NO_THREAD)?;
    let dra = instances::start::<Dra>("dra", &dra_pool, config.handlers, &events).context(NO_THREAD)?;
    let (run_dir, period) = (config.run_dir.clone(), config.manager.reconcile_period);
    let surroundings =
        Surroundings { devices: devices.clone(), updates, pool: grants_pool, events, run_dir, period };
    let grants = Grants::start(&config.grants, surroundings)?;
    manager.add_handler_on(devices_pool, DevicePlugin::TYPE, devices.admitter.clone());
    manager.add_handler_on(csi_pool, Csi::TYPE, csi.clone());
    manager.add_handler_on(dra_pool, Dra::TYPE, dra.clone());
    Ok(Control { layout, started: Timestamp::now(), manager, devices, csi, dra, grants, journal })
}

/// The control socket comes last, so a daemon that answers clients also answers plugins.
fn open_sockets(config: &Config, control: &Arc<Control>) -> Result<[Served; 3]> {
    // As for kubelet's sockets, the umask and the directory decide who may connect.
    const UNRESTRICTED: u32 = 0o777;
    let layout = &control.layout;
    let service = |make: fn(&Arc<Control>, &Pool) -> Service| -> Box<dyn Fn() -> Service> {
        // A thread for every request admitted, since followers of events and requests that wait each keep one.
        let (control, pool) = (control.clone(), Pool::new("control", Service::MAX_REQUESTS));
        Box::new(move || make(&control, &pool))
    };
    let register = Listener {
        path: layout.register_socket(),
        mode: UNRESTRICTED,
        group: None,
        create_dir: layout::create_plugin_dir,
        service: service(|control, _| control.devices.register_service(&control.layout.device_plugins)),
    };
    let pod_resources = Listener {
        path: layout.pod_resources_socket(),
        mode: UNRESTRICTED,
        group: None,
        create_dir: layout::create_dir,
        service: service(Control::pod_resources_service),
    };
    let clients = Listener {
        path: control::socket_path(&config.run_dir),
        mode: 0o600,
        group: config.control_group,
        create_dir: layout::create_open_dir,
        service: service(Control::service),
    };

    claim::remove(&pod_resources.path)?;
    claim::remove(&clients.path)?;
    let pod_resources = pod_resources.open()?;
    // Bind at once after this: a plugin that notices calls Register, and some exit if that fails.
    claim::clear_sockets(&layout.device_plugins)?;
    claim::remove(&register.path)?;
    Ok([register.open()?, pod_resources, clients.open()?])
}
