//! The plugin manager: finds registration sockets and hands their plugins to handlers.

mod core;
mod handler;
mod handshake;
mod reconciler;
mod tree;
mod watcher;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::base::threads::{NoAnswer, Pool, Probe, ask, tell};
use crate::telemetry::events::Events;
use reconciler::{Message, Reconciler};

pub use self::core::{Progress, SocketReport};
pub use handler::{Generation, HandlerError, Identity, Plugin, PluginHandler};
pub use tree::Survey;

/// Periods, deadlines and limits of a [`PluginManager`]. Start from the default and set what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The time between full passes, in which retries and repairs happen. Default: 1 s.
    pub reconcile_period: Duration,
    /// Whether a new or removed socket is dealt with at once, ahead of the next pass. Default: true.
    pub reconcile_on_event: bool,
    /// Whether handler calls about one plugin name wait for each other. Handlers that order their own work
    /// can do without, and then a hung plugin does not delay another instance of its name. Default: true.
    pub order_by_name: bool,
    /// How long one attempt waits for a socket to accept a connection. Default: 250 ms.
    pub connect_timeout: Duration,
    /// The deadline for GetInfo. Default: 5 s.
    pub get_info_timeout: Duration,
    /// The deadline for NotifyRegistrationStatus. Default: 5 s.
    pub notify_timeout: Duration,
    /// How long a [`HandlerError::Temporary`] is retried before the plugin is told. Default: 30 s.
    pub refuse_after: Duration,
    /// The wait after a first failure. It doubles with each further one. Default: 500 ms.
    pub initial_backoff: Duration,
    /// The longest wait between attempts. Default: 2 min.
    pub max_backoff: Duration,
    /// The most threads in the handshake pool, and in each handler's pool. Default: 256.
    pub max_pool_threads: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            reconcile_period: Duration::from_secs(1),
            reconcile_on_event: true,
            order_by_name: true,
            connect_timeout: Duration::from_millis(250),
            get_info_timeout: Duration::from_secs(5),
            notify_timeout: Duration::from_secs(5),
            refuse_after: Duration::from_secs(30),
            initial_backoff: Duration::from_millis(500),
            max_backoff: Duration::from_secs(120),
            max_pool_threads: 256,
        }
    }
}

/// Watches a directory for registration sockets, and registers each plugin with the handler for its type.
///
/// Clones control the same manager. See the [crate's page](crate) for an example.
#[derive(Clone)]
pub struct PluginManager {
    inbox: Sender<Message>,
    /// Holds the reconciler until `run` takes it.
    unstarted: Receiver<Reconciler>,
    max_pool_threads: u32,
}

impl PluginManager {
    /// A manager for the sockets at any depth under `registry_dir`. It touches nothing until it runs.
    pub fn new(registry_dir: impl Into<PathBuf>, options: Options) -> Self {
        Self::with_events(registry_dir.into(), options, Events::default())
    }

    pub(crate) fn with_events(registry_dir: PathBuf, options: Options, events: Events) -> Self {
        let max_pool_threads = options.max_pool_threads;
        let (inbox, messages) = unbounded();
        let (hold, unstarted) = bounded(1);
        let reconciler = Reconciler::new(registry_dir, options, events, inbox.clone(), messages);
        tell(&hold, reconciler);
        Self { inbox, unstarted, max_pool_threads }
    }

    /// Makes `handler` the consumer of new plugins of `plugin_type`, before or after [`run`](Self::run).
    ///
    /// A plugin whose type has no handler is refused, and is tried again as soon as a handler is added. Some
    /// plugins exit when they are refused, so add the handlers that you already have before you call `run`. If
    /// the type already had a handler, the earlier handler still deregisters the plugins that it registered.
    pub fn add_handler(&self, plugin_type: &str, handler: impl PluginHandler) {
        self.add_handler_on(Pool::new(plugin_type, self.max_pool_threads), plugin_type, handler);
    }

    pub(crate) fn add_handler_on(&self, pool: Pool, plugin_type: &str, handler: impl PluginHandler) {
        let consumer = reconciler::Consumer { handler: Arc::new(handler), pool };
        tell(&self.inbox, Message::AddHandler(plugin_type.to_owned(), consumer));
    }

    /// Creates the directory if it is missing, and reconciles on this thread until [`stop`](Self::stop).
    ///
    /// # Errors
    ///
    /// If the directory or the watcher's thread cannot be created, or the manager has been run before.
    pub fn run(&self) -> io::Result<()> {
        self.unstarted.try_recv().map_err(|_| io::Error::other("a plugin manager runs only once"))?.run()
    }

    /// Makes [`run`](Self::run) return, now or when it is called.
    ///
    /// Registered plugins are not deregistered, and are told nothing. Registrations under way are cancelled,
    /// and a handler call that has begun finishes on its own thread.
    pub fn stop(&self) {
        tell(&self.inbox, Message::Stop);
    }

    /// The watcher is asked through the reconciler.
    pub(crate) fn probes(&self) -> [Probe; 2] {
        let watcher = Probe::new("watcher", &self.inbox, Message::Survey).without_backlog();
        [Probe::new("reconciler", &self.inbox, Message::Ping), watcher]
    }

    pub(crate) fn sockets(&self) -> Result<Vec<SocketReport>, NoAnswer> {
        ask("reconciler", &self.inbox, Message::Report)
    }

    pub(crate) fn survey(&self) -> Result<Survey, NoAnswer> {
        ask("watcher", &self.inbox, Message::Survey)
    }
}
