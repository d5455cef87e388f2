//! Starts the owner threads, each after those that it needs.

use anyhow::{Context, Result};
use crossbeam_channel::{Sender, bounded, unbounded};

use super::control::{self, Control, ToMain};
use super::stored::{Stored, boot_id, mirror};
use super::{Config, api, storage};
use crate::base::layout::Layout;
use crate::base::threads::{Pool, Probe, tell};
use crate::base::timestamp::Timestamp;
use crate::dra::{self, Claims};
use crate::grants::{self, Grants, Peers};
use crate::hooks::blocking::Blockers;
use crate::hooks::{self, Hooks};
use crate::kube::server::{Listener, Port};
use crate::kube::{Cluster, Supply};
use crate::plugins::csi::{self, Csi};
use crate::plugins::devices::{DevicePlugin, Devices, Update};
use crate::plugins::dra::Dra;
use crate::plugins::instances::{Protocol, Settings};
use crate::plugins::registration::{Options, PluginManager};
use crate::store::history::{Bounds, History};
use crate::store::{Change, Contents, Store};
use crate::telemetry::events::Journal;
use crate::telemetry::metrics::Recorder;
use crate::volume_driver::{self, VolumeDriver};

/// While the API server is away, events beyond this many are not published.
const MAX_UNPUBLISHED_EVENTS: usize = 256;

/// Starts the owners. Every handler is in place before the first handshake, because a refusal kills some plugins.
///
/// It also returns the built-in API's listener, which is there before any hook can run.
pub fn start(
    config: &Config,
    api_port: Option<Port>,
    main: Sender<ToMain>,
) -> Result<(Control, Option<Listener>)> {
    const NO_THREAD: &str = "cannot start the daemon's threads";
    let layout = Layout::new(&config.root_dir);
    let (store, stored) = Store::open(&config.state_dir, mirror(&config.run_dir)?, catch_up, Stored::read)?;
    let boot = boot_id()?;
    let recorder = Recorder::start().context(NO_THREAD)?;
    let (subscriber, feed) = unbounded();
    let (outlet, logged) = bounded(MAX_UNPUBLISHED_EVENTS);
    let bounds = Bounds { grants: config.history_limit, events: Journal::KEPT };
    let (history, mut past) =
        History::start(&config.state_dir, bounds, store.clone(), stored.ended).context(NO_THREAD)?;
    let for_events = history.clone();
    let store_events = move |events| for_events.add_events(events);
    let journal = Journal::start(subscriber, outlet, std::mem::take(&mut past.events), store_events)
        .context(NO_THREAD)?;
    let events = journal.events();
    let node = &config.published_node;
    let join = |file| Cluster::start(file, &config.kube, node, &stored.cluster, &store, &events, logged);
    let mut cluster = config.kubeconfig.as_deref().map(join).transpose()?;
    // The storage objects are a cluster's only if the daemon joins one. The built-in API shows the binder's own.
    let (storage, retry_hints) =
        stored.volumes.start(config, &store, &boot, &events, cluster.as_ref()).context(NO_THREAD)?;
    let mut listener = None;
    if let Some(port) = api_port {
        let has_holders = stored.cluster.has_marks;
        let (server, built_in) =
            api::start(config, &port, stored.api, has_holders, &store, &storage.binder).context(NO_THREAD)?;
        cluster = Some(built_in);
        listener = Some(port.serve(&server, &config.run_dir)?);
    }
    // The manager need not order by name, since each handler's owner thread puts its own work in order.
    let options = Options { order_by_name: false, ..config.manager.clone() };
    let manager = PluginManager::with_events(layout.registry.clone(), options, events.clone());
    let new_pool = |name| Pool::new(name, config.manager.max_pool_threads);
    let devices_pool = new_pool("devices-pool");
    let csi_pool = new_pool("csi-pool");
    let dra_pool = new_pool("dra-pool");
    let grants_pool = new_pool("grants-pool");
    let storage_pool = new_pool("storage-pool");
    let hooks_pool = new_pool("hooks-pool");

    let (blockers, releases) = Blockers::pair();
    let peers = hooks::Peers {
        feed,
        releases,
        cluster: cluster.clone(),
        events: events.clone(),
        store: store.clone(),
        pool: hooks_pool,
    };
    let hooks = Hooks::start(&config.hooks, stored.hooks, peers).context(NO_THREAD)?;

    let (to_grants, resource_updates) = unbounded();
    let announce = announce_resources(to_grants, cluster.clone());
    let devices = Devices::start(&devices_pool, config.handlers, &events, announce).context(NO_THREAD)?;
    let csi_settings = Settings { greeting_timeout: config.csi_timeout, ..config.handlers };
    let endpoints = config.controller_endpoints.clone();
    let announce = storage::announce_drivers(storage.clone(), cluster.clone());
    let csi = csi::start(&csi_pool, csi_settings, &events, endpoints, announce).context(NO_THREAD)?;
    let (to_grants, dra_updates) = unbounded();
    let peers = dra::Peers {
        config: config.dra,
        cluster: cluster.clone(),
        store: store.clone(),
        boot: boot.clone(),
        cdi_dirs: config.grants.spec_dirs().into(),
        pool: dra_pool.clone(),
        events: events.clone(),
        updates: to_grants,
    };
    let claims = Claims::start(config.handlers, stored.claims, peers).context(NO_THREAD)?;
    let run_dir = config.run_dir.clone();
    let period = config.manager.reconcile_period;
    let peers = Peers {
        devices: devices.clone(),
        resource_updates,
        claims: claims.clone(),
        dra_updates,
        cluster: cluster.clone(),
        storage: storage.clone(),
        retry_hints,
        store: store.clone(),
        history: history.clone(),
        judges: hooks.judges.clone(),
        boot: boot.clone(),
        pool: grants_pool,
        storage_pool,
        events,
        run_dir,
        period,
        start_timeout: config.engine_grace_period,
    };
    let grants = Grants::start(&config.grants, stored.grants, past, blockers, peers)?;
    let peers = volume_driver::Peers {
        binder: storage.binder.clone(),
        grants: grants.clone(),
        store: store.clone(),
        pool: new_pool("engines-pool"),
        boot,
        node_name: config.node.name.clone(),
        grace_period: config.engine_grace_period,
    };
    // Even without its socket, it takes back what it has mounted earlier.
    let is_needed = config.volume_driver_socket.is_some() || !stored.engine_volumes.is_empty();
    let volume_driver = is_needed
        .then(|| VolumeDriver::start(stored.engine_volumes, peers))
        .transpose()
        .context(NO_THREAD)?;
    manager.add_handler_on(devices_pool, DevicePlugin::TYPE, devices.admitter.clone());
    manager.add_handler_on(csi_pool, Csi::TYPE, csi.clone());
    manager.add_handler_on(dra_pool, Dra::TYPE, claims.admitter.clone());

    let mut probes = vec![Probe::new("main", &main, ToMain::Report), journal.probe(), recorder.probe()];
    probes.extend([
        devices.probe(),
        csi.probe("csi"),
        claims.probe(),
        storage.binder.probe(),
        storage.volumes.probe(),
        hooks.probe(),
        store.probe(),
        history.probe(),
    ]);
    probes.extend(grants.probes().into_iter().chain(volume_driver.as_ref().map(VolumeDriver::probe)));
    probes.extend(manager.probes().into_iter().chain(cluster.as_ref().map(Cluster::probe)));
    let socket = control::socket_path(&config.run_dir);
    let started = Timestamp::now();
    let control = Control {
        layout,
        socket,
        state_dir: config.state_dir.clone(),
        cdi_dir: config.grants.cdi_dir.clone(),
        started,
        manager,
        devices,
        csi,
        claims,
        cluster,
        grants,
        hooks,
        storage,
        volume_driver,
        volume_driver_socket: config.volume_driver_socket.clone(),
        store,
        history,
        journal,
        recorder,
        main,
        probes,
    };
    Ok((control, listener))
}

fn announce_resources(grants: Sender<Update>, cluster: Option<Cluster>) -> impl Fn(Update) {
    move |update| {
        let served = update.resource.as_ref().filter(|resource| resource.is_active());
        let supply = served
            .map(|resource| Supply { capacity: resource.capacity(), allocatable: resource.allocatable() });
        if let Some(cluster) = &cluster {
            cluster.publish_resource(&update.name, supply);
        }
        tell(&grants, update);
    }
}

fn catch_up(store: &Contents, mirror: &Contents) -> Result<Vec<Change>> {
    let mut changes = grants::catch_up(store, mirror)?;
    changes.push(volume_driver::catch_up(store, mirror)?);
    Ok(changes)
}
