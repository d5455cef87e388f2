//! `nodeplug-runtime`, with a script in the place of runc. `tests/system/engines` has the real ones.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const RUNTIME: &str = env!("CARGO_BIN_EXE_nodeplug-runtime");
const ONE_GPU: &str = "device=example.com/gpu=1";
/// As runc does at `create`, it starts a process, runs any first hook for it, and leaves it running.
const RUNC: &str = r#"cd "$OLDPWD"
    echo "$@" >arguments
    case "$*" in *delete*) exec kill "$(cat pid)" ;; esac
    [ ! -e fails ] || exit 7
    [ ! -e meanwhile ] || sh meanwhile
    touch exec.fifo; sleep 600 <exec.fifo >/dev/null 2>&1 & echo $! >pid
    hook=$(jq -r '.hooks.createRuntime[0] // empty | [.path, .args[1:][]] | @sh' config.json)
    echo "{\"id\": \"${PWD##*/}\", \"pid\": $!}" | eval "${hook:-true}" || { kill $!; exit 1; }"#;

/// Its process is killed when it is dropped.
struct Bundle(PathBuf);

impl Bundle {
    fn new(host: &Host, id: &str, annotations: Value) -> Self {
        if !host.scratch("hooks/.bin/runc").exists() {
            host.script(".bin/runc", RUNC);
        }
        let dir = host.scratch(id);
        fs::create_dir_all(&dir).unwrap();
        let config = json!({ "process": { "env": ["PATH=/bin"] }, "annotations": annotations });
        fs::write(dir.join("config.json"), format!("{config:#}")).unwrap();
        Self(dir)
    }

    fn asking(host: &Host, id: &str, request: &str) -> Self {
        Self::new(host, id, json!({ "nodeplug.local/request": request }))
    }

    fn command(&self, host: &Host, verb: &str) -> Command {
        let id = self.0.file_name().unwrap().to_str().unwrap();
        let mut command = command(
            RUNTIME,
            &["--log", "log.json", "--log-format", "json", verb, "--bundle", ".", "--pid-file", "pid", id],
        );
        command.env("NODEPLUG_FLAGFILE", host.scratch("nodeplug.flags")).current_dir(&self.0);
        command.env("PATH", format!("{}:/usr/bin:/bin", host.scratch("hooks/.bin").display()));
        command
    }

    fn create(&self, host: &Host) -> Run {
        Run::of(&mut self.command(host, "create"))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file)).unwrap_or_default()
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        if let Ok(pid) = self.read("pid").trim().parse() {
            let _ = rustix::process::kill_process(
                rustix::process::Pid::from_raw(pid).unwrap(),
                rustix::process::Signal::KILL,
            );
        }
    }
}

#[test]
fn a_container_has_its_grant_for_as_long_as_it_runs() {
    let mut host = Host::running(&[NO_PASSES]);
    let plugin = host
        .plug("gpu", Fake::device(GPU, &["a", "b"]).with_files(&[("a", "/dev/zero"), ("b", "/dev/full")]));
    let [first, second] = ["first", "second"].map(|id| Bundle::asking(&host, id, ONE_GPU));
    for (bundle, verb, minor) in [(&first, "create", 5), (&second, "run", 7)] {
        Run::of(&mut bundle.command(&host, verb)).succeeds();
        let config: Value = serde_json::from_str(&bundle.read("config.json")).unwrap();
        assert_eq!(
            [&config["linux"]["devices"][0]["minor"], &config["linux"]["resources"]["devices"][0]["minor"]],
            [minor; 2]
        );
    }
    assert_eq!(
        first.read("arguments"),
        "--log log.json --log-format json create --bundle . --pid-file pid first\n"
    );
    assert_eq!(plugin.answered(), ["Allocate a", "PreStart a", "Allocate b", "PreStart b"]);

    first.create(&host).fails(1, &["has the devices of an earlier start"]);
    let third = Bundle::asking(&host, "third", ONE_GPU);
    third.create(&host).fails(1, &["0 of 2 devices free", "container-first-"]);
    let logged: Value = serde_json::from_str(&third.read("log.json")).unwrap();
    assert_eq!(logged["level"], "error");
    assert_mentions(&logged["msg"], &["nodeplug: ", "add wait=TIME"]);
    assert_eq!(
        (third.read("arguments"), &host.events("ContainerRefused")[0]["container"]),
        (String::new(), &json!("third"))
    );

    host.daemon = None;
    drop(first);
    host.start();
    third.create(&host).succeeds();
    let holders: Vec<_> =
        host.get("grants").iter().map(|it| json!([it["containers"][0]["id"], ids(it)])).collect();
    assert_eq!(holders, [json!(["second", ["b"]]), json!(["third", ["a"]])]);
    drop((second, third));
    host.holds_nothing();
}

#[test]
fn a_refusal_has_no_words_that_an_engine_would_take_to_be_about_the_command() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let refuse = "echo 'open a: no such file or directory, b: Permission denied' >&2; exit 1";
    host.add_hook("policy", &on_events("GrantRequested", "blocking: true"), refuse);
    let bundle = Bundle::asking(&host, "refused", ONE_GPU);
    bundle.create(&host).fails(1, &["open a: it does not exist, b: access is not allowed"]);
    assert_mentions(bundle.read("log.json"), &["open a: it does not exist"]);
}

#[test]
fn a_start_that_fails_halfway_leaves_nothing() {
    let (host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    let failing = Bundle::asking(&host, "failing", ONE_GPU);
    fs::write(failing.0.join("fails"), "").unwrap();
    assert_eq!(failing.create(&host).code, Some(7));
    host.holds_nothing();

    let late = Bundle::asking(&host, "late", ONE_GPU);
    let release = format!("{PROGRAM} release $(jq -r '.annotations[\"nodeplug.local/grant\"]' config.json)");
    fs::write(late.0.join("meanwhile"), release).unwrap();
    late.create(&host).fails(1, &["has been released"]);
    assert_eq!(late.read("arguments"), "--log log.json --log-format json delete --force late\n");
    host.holds_nothing();

    host.acquire("holder", 1);
    let waiting = Bundle::asking(&host, "waiting", &format!("{ONE_GPU},wait=3m"));
    let runtime = Process::spawn(&mut waiting.command(&host, "create"), &host.scratch(""));
    eventually(|| host.get("grants"), |grants| grants.len() == 2);
    drop(runtime);
    host.text(&["release", "holder"]);
    host.holds_nothing();
}

#[test]
fn a_crash_while_a_container_is_created_leaves_it_with_its_grant_or_unstarted() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    for (id, is_lost) in [("kept", false), ("lost", true)] {
        let bundle = Bundle::asking(&host, id, ONE_GPU);
        fs::write(bundle.0.join("meanwhile"), "until [ -e go ]; do sleep 0.01; done").unwrap();
        let mut runtime = Process::spawn(&mut bundle.command(&host, "create"), &host.scratch(""));
        until(|| !bundle.read("arguments").is_empty());
        // The store answers this only after the commits before it.
        host.text(&["status"]);
        host.daemon = None;
        if is_lost {
            let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
            store.execute_batch("DELETE FROM holds; DELETE FROM grants").unwrap();
        }
        host.start();
        fs::write(bundle.0.join("go"), "").unwrap();
        assert_eq!(runtime.exit_code(), Some(i32::from(is_lost)));
        assert_eq!(bundle.read("arguments").contains("delete --force"), is_lost);
        assert_eq!(host.get("grants").len(), usize::from(!is_lost));
        drop(bundle);
        host.holds_nothing();
        eventually(|| host.get("devices"), |resources| resources[0]["free"] == 1);
    }
}

#[test]
fn a_container_that_is_never_started_is_ended() {
    let (mut host, _plugin) = Host::with_gpus(&["--engine-grace-period=1h"], &["a", "b"]);
    let [started, forgotten] = ["started", "forgotten"].map(|id| Bundle::asking(&host, id, ONE_GPU));
    for bundle in [&started, &forgotten] {
        bundle.create(&host).succeeds();
    }
    fs::remove_file(started.0.join("exec.fifo")).unwrap();
    host.start_with(&["--engine-grace-period=10ms"]);
    host.daemon().says("ended the container forgotten");
    let grants = eventually(|| host.get("grants"), |grants| grants.len() == 1);
    assert_eq!(grants[0]["containers"][0]["id"], "started");
}

#[test]
fn a_container_waits_for_the_daemon_and_for_plugins_that_are_starting() {
    let (mut host, plugin) = Host::with_gpus(&[], &["a"]);
    let mut driver = host.plug_driver(Traits::default());
    host.apply(&(class("fast", "") + &claim("data", "1Gi", "storageClassName: fast"))).succeeds();
    host.bound("data");
    host.daemon = None;
    drop(plugin);
    driver.kill();
    let bundles = [Bundle::asking(&host, "gpu", ONE_GPU), Bundle::asking(&host, "disk", "volume=data:/data")];
    let [mut with_gpu, _with_disk] = bundles
        .each_ref()
        .map(|bundle| Process::spawn(&mut bundle.command(&host, "create"), &host.scratch("")));
    host.start();
    let are_waiting =
        |grants: &Vec<Value>| grants.iter().filter(|grant| grant["state"] == "Waiting").count() == 2;
    eventually(|| host.get("grants"), are_waiting);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    assert_eq!(with_gpu.exit_code(), Some(0));

    // Nothing says that these will ever come.
    Bundle::asking(&host, "typo", "device=example.com/gpv=1").create(&host).fails(1, &["example.com/gpu"]);
    Bundle::asking(&host, "typo", "volume=date:/data").create(&host).fails(1, &["there is no pvc date"]);
}

#[test]
fn a_container_without_the_annotation_is_untouched_and_needs_no_daemon() {
    let host = Host::stopped(&[]);
    fs::write(host.scratch("nodeplug.flags"), "not a flag").unwrap();
    for (id, annotations) in [("none", Value::Null), ("others", json!({ "note": "nodeplug.local/request" }))]
    {
        let bundle = Bundle::new(&host, id, annotations);
        let before = bundle.read("config.json");
        assert_eq!(bundle.create(&host).stderr, "");
        assert_eq!((bundle.read("config.json"), bundle.read("pid").is_empty()), (before, false));
    }
}

#[test]
fn what_cannot_be_met_safely_is_refused() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let key = "nodeplug.local/request";
    let cases = [
        (json!({ key: "example.com/gpu=1" }), "write it like device=example.com/gpu=1"),
        (json!({ key: "" }), "no device, volume or claim is asked for"),
        (json!({ key: "\u{1b}[2J" }), "\\u{1b}[2J"),
        (json!({ key: ONE_GPU, "volume": "data:/data" }), "volume= has become an annotation of its own"),
        (json!({ key: format!("{ONE_GPU},wait=5m") }), "wait=3m at most"),
    ];
    for (annotations, cause) in cases {
        Bundle::new(&host, "bad", annotations).create(&host).fails(1, &["cannot take the annotation", cause]);
    }
    Run::of(&mut Bundle::asking(&host, "old", ONE_GPU).command(&host, "restore"))
        .fails(1, &["cannot be restored"]);
    let bundle = Bundle::asking(&host, "large", ONE_GPU);
    let maps = format!("{{\"more\": [{}0], ", "{},".repeat(2_000_000));
    fs::write(bundle.0.join("config.json"), bundle.read("config.json").replacen('{', &maps, 1)).unwrap();
    bundle.create(&host).fails(1, &["your requests may hold 1024 MiB"]);

    let bundle = Bundle::asking(&host, "overlay-containers/c/userdata", ONE_GPU);
    let image = host.scratch("overlay-images/i");
    fs::create_dir_all(&image).unwrap();
    fs::write(host.scratch("overlay-containers/volatile-containers.json"), r#"[{"id": "c", "image": "i"}]"#)
        .unwrap();
    fs::write(image.join("manifest"), "{}").unwrap();
    fs::write(
        image.join("=bWFuaWZlc3Qtc2hhMjU2OjA="),
        json!({ "annotations": { key: ONE_GPU } }).to_string(),
    )
    .unwrap();
    let mut create = command(RUNTIME, &["create", "--bundle", bundle.0.to_str().unwrap(), "c"]);
    create.env("PATH", host.scratch("hooks/.bin"));
    Run::of(&mut create).fails(1, &["its image has this annotation"]);
    fs::remove_dir_all(image).unwrap();
    host.script(".bin/podman", "echo podman version 4.5.0");
    Run::of(&mut create).fails(1, &["use Podman 4.5.1 or later"]);
    assert!(host.events("GrantAcquired").is_empty());
}

#[test]
fn a_container_stays_with_the_runtime_that_made_it() {
    let host = Host::stopped(&[]);
    for (runtime, id, file) in [("runc", "one", "state.json"), ("crun", "two", "status")] {
        host.script(&format!(".bin/{runtime}"), &format!("echo {runtime}"));
        fs::create_dir_all(host.scratch("root").join(id)).unwrap();
        fs::write(host.scratch("root").join(id).join(file), "").unwrap();
    }
    let used = ["one", "two"].map(|id| {
        let mut kill = command(RUNTIME, &["--root", "root", "kill", id, "KILL"]);
        Run::of(kill.current_dir(host.scratch("")).env("PATH", host.scratch("hooks/.bin"))).succeeds()
    });
    assert_eq!(used, ["runc\n", "crun\n"]);
}
