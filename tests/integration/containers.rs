//! Grants follow containers. These tests play the runtime; `tests/system` has the real one.

use std::fs::{self, File};
use std::process::Command;

use nodeplug::rpc::Code;
use serde_json::{Value, json};

use crate::support::*;

struct Container {
    init: Process,
    hook: Process,
}

impl Container {
    /// Starts a process, and runs the hook of these edits for it.
    fn create(host: &Host, edits: &Value, id: &str) -> Self {
        let init = Process::spawn(Command::new("sleep").arg("600"), &host.scratch(""));
        let state =
            json!({"ociVersion": "1.0.2", "id": id, "status": "creating", "pid": init.pid(), "bundle": "/"});
        fs::write(host.scratch(id), state.to_string()).unwrap();
        let hook = &edits["hooks"][0];
        let mut command = Command::new(hook["path"].as_str().unwrap());
        command.args(hook["args"].as_array().unwrap()[1..].iter().map(|argument| argument.as_str().unwrap()));
        command.env_clear().stdin(File::open(host.scratch(id)).unwrap());
        Self { init, hook: Process::spawn(&mut command, &host.scratch("")) }
    }

    #[track_caller]
    fn starts(mut self) -> Self {
        assert_eq!(self.hook.exit_code(), Some(0));
        self
    }

    #[track_caller]
    fn fails(mut self, cause: &str) {
        assert_eq!(self.hook.exit_code(), Some(1));
        assert_mentions(self.hook.output(), &[cause]);
    }
}

#[test]
fn a_released_grant_keeps_its_devices_until_its_last_container_is_gone() {
    let (mut host, plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    host.acquire("job", 1);
    let edits = host.edits("job");
    let [first, second] = ["first", "second"].map(|id| Container::create(&host, &edits, id).starts());
    assert_eq!(plugin.answered(), ["Allocate a", "PreStart a", "PreStart a"]);

    assert_mentions(host.cli(&["release", "job"]).stderr, &["container first, container second", "--force"]);
    assert_eq!(host.cdi_files(), 0);
    Container::create(&host, &edits, "late").fails("has been released");
    host.start();
    host.serves(&host.registry("gpu"));
    drop(first);
    host.cli(&["acquire", "other", &gpus(1)]).fails(1, &["released, in use by container second"]);
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["still in use by container second"]);
    assert!(host.events("GrantReleased").is_empty());
    drop(second);
    host.holds_nothing();
}

#[test]
fn a_grant_outlives_its_containers_and_force_ends_them() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    drop(Container::create(&host, &host.edits("job"), "ended").starts());
    let mut running = Container::create(&host, &host.edits("job"), "running").starts();
    let grant = host.grant_is("job", "Ready");
    assert_eq!(json!([grant["containers"][0]["id"], grant["containers"][1]]), json!(["running", null]));

    host.text(&["release", "job", "--force"]);
    assert!(!running.init.is_running());
    host.holds_nothing();
}

#[test]
fn a_container_made_from_an_earlier_grant_of_the_name_fails() {
    let (host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
    host.acquire("job", 1);
    let stale = host.edits("job");
    host.text(&["release", "job"]);
    Container::create(&host, &stale, "orphan").fails("there is no grant \"job\"");
    host.acquire("other", 1);
    host.acquire("job", 1);
    Container::create(&host, &stale, "stale").fails("has changed since");
}

#[test]
fn a_failed_pre_start_stops_the_container_and_keeps_the_grant() {
    let host = Host::running(&[]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]).failing("PreStartContainer", Code::INTERNAL));
    host.acquire("job", 1);
    Container::create(&host, &host.edits("job"), "first").fails("PreStartContainer failed");
    plugin.mend();
    Container::create(&host, &host.edits("job"), "second").starts();
}

#[test]
fn the_daemon_logs_a_refusal_since_crun_discards_what_the_hook_prints() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    let edits = host.edits("job");
    host.text(&["release", "job"]);
    Container::create(&host, &edits, "orphan").fails("there is no grant");
    let event = eventually(|| host.events("ContainerRefused"), |events| events.len() == 1).remove(0);
    assert_eq!(json!([event["name"], event["container"]]), json!(["job", "orphan"]));
    let line = "refused to start the container orphan with the grant job: there is no grant";
    eventually(|| host.daemon().output(), |log| log.contains(line));
}

#[test]
fn a_container_that_crun_has_restored_keeps_the_devices_though_no_hook_ran() {
    let (host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
    let restore = |grant: &str| {
        host.acquire(grant, 1);
        let init = Process::spawn(Command::new("sleep").arg("600"), &host.scratch(""));
        host.restore_with_crun(grant, &init);
        init
    };
    let (patient, mut forced) = (restore("job"), restore("jobs"));

    assert_mentions(host.cli(&["release", "job"]).stderr, &["container of-job", "--force"]);
    host.cli(&["acquire", "other", &gpus(1)]).fails(1, &["in use by container of-job"]);
    host.text(&["release", "jobs", "--force"]);
    assert!(!forced.is_running());
    drop(patient);
    host.holds_nothing();
}

#[test]
fn a_container_needs_no_plugin_unless_that_asked_for_pre_start() {
    let host = Host::running(&[]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]).without_pre_start());
    host.acquire("job", 1);
    Container::create(&host, &host.edits("job"), "first").starts();
    assert_eq!(plugin.answered(), ["Allocate a"]);
    drop(plugin);
    host.has_no_plugins();
    Container::create(&host, &host.edits("job"), "second").starts();
}

#[test]
fn the_hook_sits_out_a_restart_of_the_daemon_and_the_plugin() {
    let (mut host, plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    host.daemon = None;
    drop(plugin);
    let container = Container::create(&host, &host.edits("job"), "patient");
    host.start();
    host.cli(&["wait", "job", "--timeout=0s"]).fails(1, &["needs PreStartContainer"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    container.starts();
    assert_eq!(plugin.answered(), ["PreStart a"]);
}

#[test]
fn a_release_does_not_wait_for_a_hung_pre_start() {
    let host = Host::running(&["--allocate-timeout=1h"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]).hanging("PreStartContainer"));
    host.acquire("job", 1);
    let containers = ["first", "second"].map(|id| Container::create(&host, &host.edits("job"), id));
    plugin.await_calls("PreStartContainer", 1);
    host.text(&["release", "job"]);
    containers.into_iter().for_each(|container| container.fails("acquire it"));
    host.holds_nothing();
}

#[test]
fn a_standing_grant_keeps_a_lost_device_while_a_container_runs_with_it() {
    let (host, plugin) = Host::with_gpus(&[&format!("--grant=web,device={GPU}=1")], &["a"]);
    host.text(&["wait"]);
    let container = Container::create(&host, &host.edits("web"), "first").starts();
    plugin.offer(&["b"]);
    assert_eq!(ids(&host.grant_is("web", "Preparing")), ["a"]);
    drop(container);
    assert_eq!(ids(&host.grant_is("web", "Ready")), ["b"]);
}
