//! A host for Kubernetes node plugins, without kubelet.
//!
//! The library is the daemon's [`PluginManager`]. It watches a directory for registration sockets, does the
//! handshake, and passes each plugin to the [`PluginHandler`] for its type, which can be a type of your own:
//!
//! ```
//! use std::path::Path;
//! use std::sync::mpsc::{Sender, channel};
//!
//! use nodeplug::{HandlerError, Options, Plugin, PluginHandler, PluginManager};
//!
//! struct Sensors(Sender<String>);
//!
//! impl PluginHandler for Sensors {
//!     fn validate(&self, plugin: &Plugin) -> Result<(), HandlerError> {
//!         if plugin.versions().iter().any(|version| version == "v1") {
//!             Ok(())
//!         } else {
//!             Err(HandlerError::Refused("only v1 is supported".into()))
//!         }
//!     }
//!
//!     fn register(&self, plugin: &Plugin) -> Result<(), HandlerError> {
//!         let _ = self.0.send(format!("{} came", plugin.name()));
//!         Ok(())
//!     }
//!
//!     fn deregister(&self, name: &str, _endpoint: &Path) {
//!         let _ = self.0.send(format!("{name} went"));
//!     }
//! }
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let registry = tempfile::tempdir()?;
//! let (sender, news) = channel();
//! let manager = PluginManager::new(registry.path(), Options::default());
//! manager.add_handler("SensorPlugin", Sensors(sender));
//! let runner = manager.clone();
//! let running = std::thread::spawn(move || runner.run());
//!
//! // A SensorPlugin named "thermometer" listens on a socket in the directory, and later removes it.
//! # use nodeplug::rpc::protos::plugin_registration::*;
//! # let info = PluginInfo {
//! #     type_: "SensorPlugin".into(),
//! #     name: "thermometer".into(),
//! #     supported_versions: vec!["v1".into()],
//! #     ..Default::default()
//! # };
//! # let plugin = nodeplug::rpc::Service::new(&nodeplug::threads::Pool::new("plugin", 1))
//! #     .unary(&GET_INFO, move |_| Ok(info.clone()))
//! #     .unary(&NOTIFY_REGISTRATION_STATUS, |_| Ok(Default::default()))
//! #     .serve(&registry.path().join("thermometer.sock"), 0o600)?;
//! let patience = std::time::Duration::from_secs(20);
//! assert_eq!(news.recv_timeout(patience)?, "thermometer came");
//! # drop(plugin);
//! assert_eq!(news.recv_timeout(patience)?, "thermometer went");
//!
//! manager.stop();
//! running.join().expect("the manager does not panic")?;
//! # Ok(())
//! # }
//! ```

// The hidden modules serve the binary and the tests. They are not part of the library's API.
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod rpc;

mod base;
mod check;
mod daemon;
mod dra;
mod grants;
mod hooks;
mod install;
mod kube;
mod plugins;
mod share;
mod storage;
mod store;
mod telemetry;
mod views;
mod volume_driver;
mod workloads;

#[doc(hidden)]
pub use base::threads;
#[doc(hidden)]
pub use dra::allocate_among;
pub use plugins::registration::{HandlerError, Options, Plugin, PluginHandler, PluginManager};
