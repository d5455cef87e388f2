//! One run of the throwaway host: the daemon's plugin manager and `kubelet.sock`, with kubelet's deadlines.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;

use super::admission::{Admission, Arrival};
use crate::base::layout::Layout;
use crate::base::threads::{Pool, spawn_named, tell};
use crate::check::rules::Violation;
use crate::daemon::clear_sockets;
use crate::plugins::csi::Csi;
use crate::plugins::devices::DevicePlugin;
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::plugins::registration::{HandlerError, Identity, Options, Plugin, PluginHandler, PluginManager};
use crate::rpc::protos::device_plugin::{Empty, REGISTER, RegisterRequest};
use crate::rpc::{Code, Server, Service, Status, StreamItem};
use crate::views::Route;

pub const TYPES: [&str; 3] = [DevicePlugin::TYPE, Csi::TYPE, Dra::TYPE];
const MAX_REGISTER_THREADS: u32 = 64;

pub enum News {
    /// A plugin has begun to register. An `Arrived` follows.
    Arriving,
    Arrived(Box<Arrival>),
    /// An item from the ListAndWatch stream of the arrival with this number.
    Listed(u64, StreamItem),
}

pub struct Host {
    pub manager: PluginManager,
    _server: Server,
}

impl Host {
    /// Gives device plugins the signs of a restart, as kubelet does.
    pub fn start(admission: &Admission, news: &Sender<News>) -> Result<Self> {
        let layout = Layout::new(&admission.root);
        let handler = RegistrationHandler { admission: admission.clone(), news: news.clone() };
        let options = Options {
            get_info_timeout: Duration::from_secs(1),
            reconcile_period: Duration::from_millis(100),
            max_backoff: Duration::from_secs(2),
            ..Options::default()
        };
        let manager = PluginManager::new(&layout.registry, options);
        for plugin_type in TYPES {
            manager.add_handler(plugin_type, handler.clone());
        }
        let socket = layout.register_socket();
        let dir = layout.device_plugins;
        clear_sockets(&dir)?;
        let service = Service::new(&Pool::new("register", MAX_REGISTER_THREADS))
            .unary(&REGISTER, move |call| handler.call(&dir, call));
        let server = service.serve(&socket, 0o777);
        let server = server.with_context(|| format!("cannot listen on {}", socket.display()))?;
        let runner = manager.clone();
        let run =
            move || runner.run().unwrap_or_else(|cause| log::error!("the plugin manager stopped: {cause}"));
        spawn_named("reconciler", run).context("cannot start a thread")?;
        Ok(Self { manager, _server: server })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.manager.stop();
    }
}

/// Judges the plugins of both routes: those that the watcher finds, and those that call Register.
#[derive(Clone)]
struct RegistrationHandler {
    admission: Admission,
    news: Sender<News>,
}

impl RegistrationHandler {
    fn admit(&self, mut arrival: Arrival) -> Result<(), Violation> {
        tell(&self.news, News::Arriving);
        self.admission.judge(&mut arrival);
        let refusal = arrival.verdicts.failures().next().map(|(_, reason)| reason.to_owned());
        tell(&self.news, News::Arrived(Box::new(arrival)));
        match refusal {
            Some(reason) => Err(Violation(reason)),
            None => Ok(()),
        }
    }

    fn call(&self, dir: &Path, request: RegisterRequest) -> Result<Empty, Status> {
        let identity = Identity {
            plugin_type: DevicePlugin::TYPE.to_owned(),
            name: request.resource_name,
            endpoint: PathBuf::from(request.endpoint),
            versions: vec![request.version],
        };
        let admitted = self.admit(Arrival::new(identity, Route::RegisterCall, dir.to_owned()));
        admitted.map(|()| Empty::new()).map_err(|refusal| Status::new(Code::UNKNOWN, refusal))
    }
}

impl PluginHandler for RegistrationHandler {
    /// Accepts every plugin. `register` judges all the rules, so that the report has every fault and not only the
    /// first.
    fn validate(&self, _: &Plugin) -> Result<(), HandlerError> {
        Ok(())
    }

    fn register(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        let arrival = Arrival::new(plugin.identity.clone(), Route::Watcher, plugin.socket().to_owned());
        self.admit(arrival).map_err(|Violation(reason)| HandlerError::Refused(reason))
    }

    /// There is nothing to do, since the manager's report shows that the plugin has gone.
    fn deregister(&self, _: &str, _: &Path) {}
}
