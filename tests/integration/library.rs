//! The plugin manager, embedded with a handler of one's own.

use std::path::Path;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use nodeplug::{HandlerError, Options, Plugin, PluginHandler, PluginManager};
use tempfile::TempDir;

use crate::support::*;

/// Reports its calls, and misbehaves for the plugins named `panics` and `slow`.
struct Recorder(Sender<String>);

impl PluginHandler for Recorder {
    fn validate(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        assert_ne!(plugin.name(), "panics");
        Ok(())
    }

    fn register(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        self.0.send(format!("register {} {}", plugin.name(), plugin.endpoint().display())).unwrap();
        until(|| plugin.name() != "slow" || plugin.is_cancelled());
        Ok(())
    }

    fn deregister(&self, name: &str, endpoint: &Path) {
        self.0.send(format!("deregister {name} {}", endpoint.display())).unwrap();
    }
}

struct Embedded {
    manager: PluginManager,
    registry: TempDir,
    running: thread::JoinHandle<std::io::Result<()>>,
}

impl Embedded {
    fn start() -> Self {
        let mut options = Options::default();
        (options.reconcile_period, options.refuse_after) = (Duration::from_secs(3600), Duration::ZERO);
        let registry = TempDir::new().unwrap();
        let manager = PluginManager::new(registry.path(), options);
        let runner = manager.clone();
        Self { manager, registry, running: thread::spawn(move || runner.run()) }
    }

    fn add_recorder(&self) -> Receiver<String> {
        let (calls, recorded) = unbounded();
        self.manager.add_handler("Sensor", Recorder(calls));
        recorded
    }

    fn plugin(&self, name: &str) -> Fake {
        Fake::new("Sensor", name, &["v1"]).endpoint("tcp:9").at(&self.registry.path().join(name))
    }
}

#[test]
fn a_handler_added_late_gets_the_plugins_that_were_waiting() {
    let embedded = Embedded::start();
    let plugin = embedded.plugin("early");
    assert_mentions(plugin.first_verdict().unwrap_err(), &["no handler"]);
    let calls = embedded.add_recorder();
    assert_eq!(calls.recv_timeout(PATIENCE).unwrap(), "register early tcp:9");
    eventually(|| plugin.verdicts(), |verdicts| verdicts.last() == Some(&Ok(())));

    let _successor = embedded.add_recorder();
    drop(plugin);
    assert_eq!(calls.recv_timeout(PATIENCE).unwrap(), "deregister early tcp:9");
}

#[test]
fn a_handler_that_panics_or_blocks_fails_only_that_plugin() {
    let embedded = Embedded::start();
    let calls = embedded.add_recorder();
    let slow = embedded.plugin("slow");
    assert_eq!(calls.recv_timeout(PATIENCE).unwrap(), "register slow tcp:9");
    assert_mentions(embedded.plugin("panics").first_verdict().unwrap_err(), &["panicked"]);
    let good = embedded.plugin("good");
    assert_eq!(good.first_verdict(), Ok(()));

    drop(slow);
    let next = [(); 2].map(|()| calls.recv_timeout(PATIENCE).unwrap());
    assert_eq!(next, ["register good tcp:9", "deregister slow tcp:9"]);
}

#[test]
fn stopping_releases_the_handlers_and_is_final() {
    let embedded = Embedded::start();
    let calls = embedded.add_recorder();
    embedded.manager.stop();
    embedded.running.join().unwrap().unwrap();
    assert!(calls.recv_timeout(PATIENCE).unwrap_err().is_disconnected());
    assert_mentions(embedded.manager.run().unwrap_err(), &["only once"]);
}
