//! What the plugin manager asks of the consumer of one plugin type.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::threads::Cancel;
use crate::rpc::Connection;
use crate::telemetry::events::Subject;

/// The consumer of one plugin type.
///
/// Calls come from the handler's own pool of threads, and may block. Calls about different plugin names
/// overlap. Calls about one name do not, unless [`Options::order_by_name`](super::Options::order_by_name) is
/// off. Several plugins may be registered under one name, even with one endpoint, and each successful
/// `register` is matched by exactly one `deregister` while the manager runs.
pub trait PluginHandler: Send + Sync + 'static {
    /// Checks the plugin's name, endpoint and versions, and changes nothing.
    fn validate(&self, plugin: &Plugin) -> Result<(), HandlerError>;

    /// Takes a validated plugin into use. After a failure there is no `deregister`, so undo partial work.
    fn register(&self, plugin: &Plugin) -> Result<(), HandlerError>;

    /// Stops using a plugin, because its registration socket has gone or it could not be told that it is
    /// registered.
    fn deregister(&self, name: &str, endpoint: &Path);
}

/// Why a handler does not take a plugin. Either way, the manager tries again later.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HandlerError {
    /// The plugin is told at once. Some plugins exit when they are refused.
    #[error("{0}")]
    Refused(String),
    /// A fault that may pass. The plugin is told only once it has lasted for
    /// [`Options::refuse_after`](super::Options::refuse_after).
    #[error("{0}")]
    Temporary(String),
}

/// A plugin that is being registered, as it describes itself.
pub struct Plugin {
    pub(crate) identity: Identity,
    pub(crate) generation: Generation,
    /// The connection to the registration socket.
    pub(crate) connection: Connection,
    pub(crate) cancel: Cancel,
}

impl Plugin {
    /// The name of the plugin's driver or resource.
    pub fn name(&self) -> &str {
        &self.identity.name
    }

    /// Where the plugin serves its own API: the path that it gave, or else its registration socket.
    pub fn endpoint(&self) -> &Path {
        &self.identity.endpoint
    }

    /// The API versions that the plugin supports, in its own order.
    pub fn versions(&self) -> &[String] {
        &self.identity.versions
    }

    /// The registration socket.
    pub fn socket(&self) -> &Path {
        self.connection.file().path()
    }

    /// Whether the socket has been removed or replaced, or the manager has stopped. Slow work should end.
    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }
}

/// A plugin's answer to GetInfo.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub plugin_type: String,
    pub name: String,
    pub endpoint: PathBuf,
    pub versions: Vec<String>,
}

impl Identity {
    pub fn subject(&self) -> Subject {
        let endpoint = self.endpoint.display().to_string();
        Subject { plugin_type: self.plugin_type.clone(), name: self.name.clone(), endpoint }
    }
}

/// Names one arrival of a plugin. Later arrivals compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

impl Generation {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
