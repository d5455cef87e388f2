//! The Kubernetes API: the built-in server, a client for it and for a cluster's, and what this machine publishes there.

mod api;
mod api_path;
mod connector;
mod credentials;
mod error;
mod exec;
pub mod json;
mod kinds;
mod kubeconfig;
mod labels;
mod meta;
mod publish;
mod record;
pub mod server;
mod size;
pub mod tls;
mod trust;
mod watch;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::base::error::Denied;
use crate::base::linux::users::is_admin;
use crate::base::text::is_dns_name;
use crate::base::threads::{Backoff, NoAnswer, Probe, ask, spawn_named, tell};
use crate::store::Store;
use crate::telemetry::events::{Events, Record};
use crate::views::ClusterView;
use api::Reader;
use credentials::{Credentials, read_kubeconfig};
use kubeconfig::Kubeconfig;
use publish::{Message, Notice, Publisher};
use server::Server;
use watch::Watch;

pub use api::{Api, List, MAX_ATTEMPTS, despite_conflicts, is_older, version_of};
pub use api_path::ApiPath;
pub use error::{ApiError, CONFLICT, GONE, INVALID, NOT_FOUND, NotJoined};
pub use json::{check_node_count, items};
pub use kinds::ServedKind;
#[cfg(test)]
pub use labels::selects;
pub use labels::{Labels, Node, is_valid_label};
pub use meta::{
    Annotated, DEFAULT_NAMESPACE, check_namespace, check_object_name, new_uid, now, text, time_of,
};
pub use publish::{CsiEntry, Supply};
pub use record::Stored;
pub use size::{Resources, Size};
pub use watch::Change;

/// The [`mark`] on a volume claim or resource claim that a grant holds.
pub const IN_USE: &str = "in-use";
const DOMAIN: &str = ".nodeplug.local";
/// The node's name followed by [`DOMAIN`] must be valid as the prefix of a finalizer.
const MAX_NODE_NAME: usize = 253 - DOMAIN.len();

#[derive(Clone)]
pub struct Config {
    pub timeout: Duration,
    pub heartbeat_period: Duration,
    /// How long a grant waits for the cluster to bind its claims.
    pub bind_timeout: Duration,
    pub group_namespaces: Vec<String>,
    pub retries: Backoff,
}

/// Returns the server's URL. It sends nothing, and runs no exec plugin.
pub fn check_kubeconfig(file: &Path, node: &Node) -> Result<String> {
    Ok(kubeconfig_for(file, node)?.server.url)
}

/// Returns a client by which a command reaches the daemon's built-in API.
pub fn connect_to_built_in(kubeconfig: &Path) -> Result<Api> {
    const TIMEOUT: Duration = Duration::from_secs(15);
    let config = read_kubeconfig(kubeconfig)?;
    let server = config.server.url.as_str().into();
    let mut api =
        Api::over_network(server, Credentials::start(kubeconfig.to_owned(), config, TIMEOUT)?, TIMEOUT);
    api.is_for_command = true;
    Ok(api)
}

fn kubeconfig_for(file: &Path, Node { name, .. }: &Node) -> Result<Kubeconfig> {
    ensure!(
        is_dns_name(name) && name.len() <= MAX_NODE_NAME,
        "{name:?} cannot name a Node; give --node-name up to {MAX_NODE_NAME} lower-case letters and digits, \
         with '-' or '.' between them"
    );
    read_kubeconfig(file)
}

/// Returns the name for the built-in API's Node. A host name that Kubernetes would refuse must not stop the daemon.
pub fn valid_node_name(name: &str) -> String {
    if is_dns_name(name) && name.len() <= MAX_NODE_NAME {
        return name.to_owned();
    }
    let plain = name.chars().take(MAX_NODE_NAME).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
    let plain = plain.collect::<String>().trim_matches('-').to_ascii_lowercase();
    if plain.is_empty() { "localhost".to_owned() } else { plain }
}

/// Whether this daemon may act for its Node.
#[derive(Clone, Default, PartialEq)]
pub enum Membership {
    #[default]
    Joining,
    /// Holds the Node's labels. The daemon stays joined through an outage.
    Joined(Labels),
    Barred(String),
}

impl Membership {
    pub fn labels(&self) -> Result<&Labels, NotJoined> {
        match self {
            Self::Joined(labels) => Ok(labels),
            Self::Joining => Err(NotJoined::Joining),
            Self::Barred(reason) => Err(NotJoined::Barred(reason.clone())),
        }
    }
}

/// A handle on the API server, which is a cluster's or the built-in one, and on the thread that publishes there.
#[derive(Clone)]
pub struct Cluster {
    pub api: Api,
    pub node_name: Arc<str>,
    pub config: Arc<Config>,
    publisher: PublisherHandle,
}

#[derive(Clone)]
enum PublisherHandle {
    Thread(Sender<Message>),
    /// The built-in server keeps its Node current by itself, and needs no Lease.
    BuiltIn(Server),
}

impl Cluster {
    /// Nothing is written before [`Self::join`]. `records` are published as Events.
    pub fn start(
        file: &Path,
        config: &Config,
        node: &Node,
        stored: &Stored,
        store: &Store,
        events: &Events,
        records: Receiver<Arc<Record>>,
    ) -> Result<Self> {
        let kubeconfig = kubeconfig_for(file, node)?;
        let holder = stored.holder(&node.name, store)?;
        let start = || -> io::Result<Self> {
            let server = kubeconfig.server.url.as_str().into();
            let credentials = Credentials::start(file.to_owned(), kubeconfig, config.timeout)?;
            let (publisher, messages) = unbounded();
            let cluster = Self {
                api: Api::over_network(server, credentials, config.timeout),
                node_name: node.name.as_str().into(),
                config: Arc::new(config.clone()),
                publisher: PublisherHandle::Thread(publisher.clone()),
            };
            let owner =
                Publisher::new(cluster.clone(), publisher, node.labels.clone(), holder, events.clone())?;
            spawn_named("cluster", move || owner.run(&messages))?;
            publish::start_events(cluster.clone(), records)?;
            Ok(cluster)
        };
        start().context("cannot start the cluster's threads")
    }

    pub fn of_built_in(server: Server, config: &Config) -> Self {
        Self {
            api: Api::of_built_in(server.clone()),
            node_name: server.node_name().clone(),
            config: Arc::new(config.clone()),
            publisher: PublisherHandle::BuiltIn(server),
        }
    }

    /// Returns `None` for the server of a cluster.
    pub fn built_in(&self) -> Option<&Server> {
        match &self.publisher {
            PublisherHandle::BuiltIn(server) => Some(server),
            PublisherHandle::Thread(_) => None,
        }
    }

    /// Starts to publish in a cluster. Once the daemon has joined one, the binder removes the marks that no grant needs,
    /// so every stored grant must have made its needs known before this call. The built-in server needs no joining.
    pub fn join(&self) {
        if let PublisherHandle::Thread(publisher) = &self.publisher {
            tell(publisher, Message::Join);
        }
    }

    pub fn probe(&self) -> Probe {
        match &self.publisher {
            PublisherHandle::Thread(publisher) => Probe::new("cluster", publisher, Message::Report),
            PublisherHandle::BuiltIn(server) => server.probe(),
        }
    }

    /// Returns `None` for the built-in server, which has a view of its own.
    pub fn view(&self) -> Result<Option<ClusterView>, NoAnswer> {
        match &self.publisher {
            PublisherHandle::Thread(publisher) => ask("cluster", publisher, Message::Report).map(Some),
            PublisherHandle::BuiltIn(_) => Ok(None),
        }
    }

    fn notify(&self, notice: Notice) {
        match &self.publisher {
            PublisherHandle::Thread(publisher) => tell(publisher, Message::Notice(notice)),
            PublisherHandle::BuiltIn(server) => server.notify(notice),
        }
    }

    /// `supply` is `None` once no plugin serves the resource.
    pub fn publish_resource(&self, name: &str, supply: Option<Supply>) {
        self.notify(Notice::Resource(name.to_owned(), supply));
    }

    pub fn publish_driver(&self, name: &str, entry: Option<CsiEntry>) {
        self.notify(Notice::Driver(name.to_owned(), entry));
    }

    /// `listener` gets each change, and must not block.
    pub fn follow_membership(&self, listener: impl Fn(Membership) + Send + 'static) {
        self.notify(Notice::Listen(Box::new(listener)));
    }

    /// Has `status` show the error, until the same `topic` is reported without one.
    pub fn report(&self, topic: String, error: Option<ApiError>) {
        self.notify(Notice::Trouble(topic, error));
    }

    /// Starts a thread that follows the collection. `deliver` must not block.
    pub fn watch<T: 'static>(
        &self,
        path: ApiPath,
        read: impl Reader<T> + Send + 'static,
        deliver: impl Fn(Change<T>) + Send + 'static,
    ) -> io::Result<()> {
        let (cluster, topic) = (self.clone(), format!("cannot follow the cluster's {path}"));
        let deliver = move |change| {
            match &change {
                Change::Interrupted(error) => cluster.report(topic.clone(), Some(error.clone())),
                Change::Listed(_) | Change::Resumed => cluster.report(topic.clone(), None),
                Change::Put(_) | Change::Deleted(_) => {}
            }
            deliver(change);
        };
        let watch = Watch {
            api: self.api.clone(),
            path,
            read: Box::new(read),
            retries: self.config.retries,
            deliver,
        };
        spawn_named("watch", move || watch.run())
    }

    /// Checks that the user may use the namespace. The daemon's credentials reach every namespace, and the members of
    /// the control group have no credentials of their own.
    pub fn check_access(&self, uid: u32, namespace: &str) -> Result<(), Denied> {
        if is_admin(uid) || self.config.group_namespaces.iter().any(|open| open == namespace) {
            return Ok(());
        }
        Err(Denied(format!(
            "only root and the daemon's user may use the claims in the namespace {namespace}; \
             run this with sudo, or add it to the daemon's --group-namespaces"
        )))
    }
}

/// The name of a finalizer or an annotation that only this node writes.
pub fn mark(node: &str, what: &str) -> String {
    format!("{node}{DOMAIN}/{what}")
}

/// The reverse of [`mark`].
pub fn node_behind<'a>(mark: &'a str, what: &str) -> Option<&'a str> {
    mark.strip_suffix(what)?.strip_suffix('/')?.strip_suffix(DOMAIN)
}
