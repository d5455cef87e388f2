//! What kubelet requires of a plugin before it accepts the plugin. These checks block, so they run on a pool.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::rules::{Rule, Verdicts};
use crate::base::error::Invalid;
use crate::base::layout::{KUBELET_ROOT, Layout};
use crate::base::text::is_dns_name;
use crate::base::threads::Cancel;
use crate::check::rules::Violation;
use crate::kube::is_valid_label;
use crate::plugins::csi::{Csi, NodeInfo};
use crate::plugins::devices::{Allocator, DevicePlugin, resolve_endpoint};
use crate::plugins::dra::Dra;
use crate::plugins::instances::{DialError, Protocol};
use crate::plugins::registration::Identity;
use crate::rpc::Connection;
use crate::views::Route;

const MAX_SOCKET_PATH: usize = 107;
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);

/// How to reach a plugin that has been accepted.
pub enum Contact {
    Device(Allocator),
    Csi(Connection),
    /// Its endpoint, which need not be up yet.
    Dra(PathBuf),
}

/// One attempt of a plugin to register.
pub struct Arrival {
    pub identity: Identity,
    pub route: Route,
    /// The socket by which the host knows of the plugin.
    pub socket: PathBuf,
    pub verdicts: Verdicts,
    /// `None` if the plugin was refused.
    pub contact: Option<Contact>,
}

#[derive(Clone)]
pub struct Admission {
    pub root: PathBuf,
    pub timeout: Duration,
    pub cancel: Cancel,
}

impl Arrival {
    pub fn new(identity: Identity, route: Route, socket: PathBuf) -> Self {
        Self { identity, route, socket, verdicts: Verdicts::default(), contact: None }
    }
}

impl Admission {
    pub fn judge(&self, arrival: &mut Arrival) {
        arrival.contact = match &*arrival.identity.plugin_type {
            DevicePlugin::TYPE => self.device_plugin(arrival),
            Csi::TYPE => self.csi_driver(arrival),
            Dra::TYPE => self.check_identity::<Dra>(arrival).map(Contact::Dra),
            _ => None,
        };
    }

    fn device_plugin(&self, arrival: &mut Arrival) -> Option<Contact> {
        let endpoint = self.check_identity::<DevicePlugin>(arrival)?;
        let connection = self.connect(arrival, &endpoint, CONNECT_PATIENCE)?;
        let options = DevicePlugin::greet(&connection, self.timeout, &self.cancel);
        let options =
            arrival.verdicts.step(Rule::Options, options, |_| "GetDevicePluginOptions answers".into())?;
        Some(Contact::Device(Allocator { resource: arrival.identity.name.clone(), connection, options }))
    }

    fn csi_driver(&self, arrival: &mut Arrival) -> Option<Contact> {
        let endpoint = self.check_identity::<Csi>(arrival)?;
        // kubelet makes one attempt.
        let connection = self.connect(arrival, &endpoint, Duration::ZERO)?;
        let info = Csi::greet(&connection, self.timeout, &self.cancel).and_then(with_valid_topology);
        arrival.verdicts.step(Rule::NodeInfo, info, |info| format!("the node ID is {:?}", info.node_id))?;
        Some(Contact::Csi(connection))
    }

    /// Returns the endpoint, if that and the name and the versions are valid.
    fn check_identity<P: Protocol>(&self, arrival: &mut Arrival) -> Option<PathBuf> {
        let endpoint = self.endpoint(arrival);
        let Arrival { identity: Identity { name, versions, .. }, verdicts, .. } = arrival;
        // The API server has stricter rules for a driver's name than the daemon has.
        let is_publishable = P::TYPE == DevicePlugin::TYPE || is_dns_name(&name.to_lowercase());
        let unpublishable = || Invalid(format!("the driver name {name:?} is not a DNS name"));
        let named = P::check_name(name).and_then(|()| is_publishable.then_some(()).ok_or_else(unpublishable));
        let named = verdicts.step(Rule::Name, named, |()| "it is valid".into());
        let version = verdicts
            .step(Rule::Version, P::choose_version(versions), |version| format!("it speaks {version}"));
        let endpoint =
            verdicts.step(Rule::Endpoint, endpoint, |path| self.under_kubelet(path).display().to_string());
        named.and(version).and(endpoint)
    }

    fn endpoint(&self, arrival: &mut Arrival) -> Result<PathBuf, Violation> {
        let given = &arrival.identity.endpoint;
        let endpoint = match arrival.route {
            Route::RegisterCall => {
                let dir = Layout::new(&self.root).device_plugins;
                arrival.socket = resolve_endpoint(&dir, &given.to_string_lossy())?;
                arrival.socket.clone()
            }
            _ if given.is_relative() => {
                return Err(Violation(format!("the endpoint {given:?} is not an absolute path")));
            }
            _ if given.starts_with(&self.root) => given.clone(),
            // A plugin in a container names the path that its host would have under kubelet.
            _ => given.strip_prefix(KUBELET_ROOT).map_or_else(|_| given.clone(), |rest| self.root.join(rest)),
        };
        for path in [&arrival.socket, &endpoint].map(|socket| self.under_kubelet(socket)) {
            let size = path.as_os_str().len();
            if size > MAX_SOCKET_PATH {
                let path = path.display();
                return Err(Violation(format!(
                    "{path} has {size} bytes, and kubelet can reach only {MAX_SOCKET_PATH}"
                )));
            }
        }
        Ok(endpoint)
    }

    fn under_kubelet(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.root)
            .map_or_else(|_| path.to_owned(), |rest| Path::new(KUBELET_ROOT).join(rest))
    }

    fn connect(&self, arrival: &mut Arrival, endpoint: &Path, patience: Duration) -> Option<Connection> {
        let connection = self.reach(endpoint, patience);
        arrival
            .verdicts
            .step(Rule::ServesFirst, connection, |_| "its endpoint answers as it registers".into())
    }

    /// Connects to the endpoint and pings it. An accepted connection is not enough, since a socket can listen long
    /// before its server runs.
    pub fn reach(&self, endpoint: &Path, patience: Duration) -> Result<Connection, Violation> {
        let connection = Connection::to_path(endpoint, patience.min(self.timeout), &self.cancel);
        let connection = connection.map_err(|error| Violation(error.to_string()))?;
        match connection.ping(patience.max(CONNECT_PATIENCE).min(self.timeout), &self.cancel) {
            Err(error) if error.is_unanswered() => {
                Err(Violation(format!("at {}, {error}", endpoint.display())))
            }
            _ => Ok(connection),
        }
    }
}

/// Checks the topology. kubelet labels the Node with it, and fails the registration if it cannot.
fn with_valid_topology(info: NodeInfo) -> Result<NodeInfo, DialError> {
    match info.topology.iter().find(|(key, value)| !is_valid_label(key, value)) {
        Some((key, value)) => {
            Err(DialError::Unusable(format!("the topology {key}={value} is not a valid label")))
        }
        None => Ok(info),
    }
}
