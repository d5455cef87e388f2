//! What survives a crash or a reboot, and what happens to a store that cannot be read.

use std::fs;
use std::path::Path;

use rusqlite::Connection;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const STORE: &str = "state/nodeplug.db";

fn execute(store: &Path, sql: &str) {
    Connection::open(store).unwrap().execute_batch(sql).unwrap();
}

#[test]
fn grants_and_resources_survive_a_crash_with_the_plugin_absent() {
    let (mut host, plugin) = Host::with_gpus(&[], &["a", "b"]);
    let nic = host.plug("nic", Fake::device("example.com/nic", &["n"]));
    host.acquire("job", 1);
    let spec = host.spec("job");
    host.daemon = None;
    drop((plugin, nic));
    fs::remove_dir_all(host.scratch("cdi")).unwrap();
    host.start();

    assert_eq!(host.spec("job"), spec);
    assert_eq!(host.acquire("job", 1), ["a"]);
    let resources = eventually(|| host.get("devices"), |resources| resources.len() == 2);
    assert_eq!(
        json!([resources[0]["name"], resources[0]["active"], resources[1]["active"]]),
        json!([GPU, false, false])
    );
    host.cli(&["acquire", "other", &gpus(1)]).fails(1, &["no plugin"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    host.acquire("other", 1);
    assert_eq!(plugin.answered(), ["Allocate b"]);
}

#[test]
fn after_a_reboot_grants_are_prepared_again_and_those_of_processes_are_released() {
    let (mut host, plugin) = Host::with_gpus(&[], &["a", "b", "c"]);
    // It stands for a process of the new boot that has the same number and start time.
    let _command = host.spawn(&["run", "tied", &gpus(1), "--", "sleep", "600"]);
    host.grant_is("tied", "Ready");
    assert_eq!(host.acquire("kept", 1), ["b"]);
    let spec = host.spec("kept");
    host.daemon = None;
    drop(plugin);
    execute(&host.scratch(STORE), "UPDATE grants SET record = json_set(record, '$.boot', 'an earlier one')");
    for stale in ["nodeplug.local-grant_unknown.json", "nodeplug.local-grant_kept.draft", "vendor.json"] {
        fs::write(host.scratch("cdi").join(stale), "{}").unwrap();
    }
    host.start();

    assert!(host.cdi_files() == 1 && host.scratch("cdi/vendor.json").exists());
    eventually(|| host.get("grants"), |grants| grants.len() == 1);
    assert_mentions(&host.grant_is("kept", "Preparing")["reason"], &["no plugin"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a", "c"]));
    assert_eq!(host.acquire("new", 2), ["a", "c"]);
    plugin.offer(&["a", "b", "c"]);
    host.text(&["wait", "kept"]);
    assert_eq!(host.spec("kept"), spec);
    assert_eq!(plugin.answered(), ["Allocate a,c", "Allocate b"]);
}

#[test]
fn a_store_that_cannot_be_read_is_left_as_it_is() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    host.daemon().signal(Signal::TERM);
    assert_eq!(host.daemon.as_mut().unwrap().exit_code(), Some(0));
    let store = host.scratch(STORE);
    let sound = fs::read(&store).unwrap();

    let damaged = &["is damaged", "left untouched", "backup"];
    let cases: [(&[u8], &str, &[&str]); 7] = [
        (b"", "", damaged),
        (b"not a database", "", damaged),
        (&sound[..sound.len() / 2], "", damaged),
        (&[&sound[..4096], &vec![0xff; sound.len() - 4096]].concat(), "", damaged),
        (b"", "CREATE TABLE other (program)", &["another program's database"]),
        (&sound, "UPDATE grants SET record = '{}'", &["the record \"job\" among the grants"]),
        (&sound, "PRAGMA user_version = 99", &["format version 99", "Install the newer nodeplug"]),
    ];
    for (bytes, sql, parts) in cases {
        fs::write(&store, bytes).unwrap();
        execute(&store, sql);
        let before = fs::read(&store).unwrap();
        let mut daemon = host.spawn(&["serve"]);
        assert_eq!(daemon.exit_code(), Some(1));
        assert_mentions(daemon.output(), &[&[store.to_str().unwrap()], parts].concat());
        assert!(fs::read(&store).unwrap() == before && host.cdi_files() == 1, "{parts:?}");
    }
    fs::write(&store, sound).unwrap();
    host.start();
    host.grant_is("job", "Ready");
}

#[test]
fn a_grant_soon_outlives_the_loss_of_the_log() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    let log = host.scratch("state/nodeplug.db-wal");
    until(|| fs::metadata(&log).unwrap().len() == 0);
    host.daemon = None;
    fs::remove_file(log).unwrap();
    host.start();
    host.grant_is("job", "Ready");
}

#[test]
fn the_log_is_folded_once_a_reader_has_gone() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let reader = Connection::open(host.scratch(STORE)).unwrap();
    let log = host.scratch("state/nodeplug.db-wal");
    let time_of_store = || fs::metadata(host.scratch(STORE)).unwrap().modified().unwrap();
    until(|| fs::metadata(&log).unwrap().len() == 0);
    // The reader begins between two commits. So the first attempt folds the earlier one, and cannot finish.
    let before = time_of_store();
    host.apply(&secret("key", "hunter22")).succeeds();
    reader.execute_batch("BEGIN; SELECT count(*) FROM grants").unwrap();
    host.acquire("job", 1);
    until(|| time_of_store() != before);
    assert_ne!(fs::metadata(&log).unwrap().len(), 0);
    reader.execute_batch("COMMIT").unwrap();
    until(|| fs::metadata(&log).unwrap().len() == 0);
}

#[test]
fn nothing_is_acknowledged_while_the_store_is_out_of_place() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    fs::rename(host.scratch("state"), host.scratch("moved")).unwrap();
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["nodeplug.db was moved or deleted"]);
    assert_mentions(host.text(&["status"]), &["nodeplug.db was moved or deleted"]);
    fs::rename(host.scratch("moved"), host.scratch("state")).unwrap();
    host.acquire("job", 1);
}

#[test]
fn a_store_of_version_1_opens_whole() {
    let mut host = Host::stopped(&["--grant=web,device-id=example.com/gpu=c"]);
    fs::create_dir(host.scratch("state")).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    execute(&host.scratch(STORE), &include_str!("store_v1.sql").replace("THIS_BOOT", boot.trim()));
    host.start();

    let grants = eventually(|| host.get("grants"), |grants| grants.len() == 2);
    let job = &grants[0];
    assert_eq!(
        json!([job["name"], job["user"], job["uid"], job["since"], job["request"], job["devices"][1]]),
        json!([
            "job", "backup", 34, "2026-12-26T04:00:00.000Z",
            [{"resource": GPU, "count": 1, "ids": ["b"]}],
            {"resource": GPU, "id": "b", "health": "Unknown", "numaNodes": [1]},
        ])
    );
    let edits = host.edits("job");
    assert_eq!(
        json!([
            edits["env"],
            edits["deviceNodes"][0]["hostPath"],
            edits["mounts"][0]["options"][2],
            edits["hooks"][0]["args"][4]
        ]),
        json!([["IDS=a,b"], "/dev/null", "ro", "18446744073709551615"])
    );
    assert_eq!(
        json!([grants[1]["name"], grants[1]["state"], grants[1]["standing"]]),
        json!(["web", "Preparing", true])
    );
    assert_mentions(&grants[1]["reason"], &["vendor.com/gpu=0"]);
    eventually(|| host.get("devices"), |resources| resources.len() == 2);
}

#[test]
fn a_store_of_version_2_opens_whole() {
    let mut host = Host::stopped(&[]);
    fs::create_dir(host.scratch("state")).unwrap();
    execute(
        &host.scratch(STORE),
        &include_str!("store_v2.sql").replace("OUR_UID", &rustix::process::geteuid().to_string()),
    );
    host.start();
    assert_eq!([host.phases("pvc"), host.phases("pv")], ["data=Bound", "disk=Bound"]);
    assert_eq!(["sc", "csidriver", "secret"].map(|kind| host.get(kind).len()), [1; 3]);
    host.grant("db", |grant| grant["state"] == "Preparing" && grant["error"].is_string());
    host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the grant db"]);
    host.cli(&["release", "db"]).fails(1, &["cannot unmount the pv disk", "csi.example.com is not running"]);
    let grant = host.grant_is("db", "Releasing");
    let volume = &grant["volumes"][0];
    assert_eq!(
        json!([grant["fsGroup"], volume["hostPath"], volume["readOnly"]]),
        json!([7, "/gone/mount", true])
    );
}

#[test]
fn a_store_of_version_3_opens_whole() {
    let mut host = Host::stopped(&[]);
    fs::create_dir(host.scratch("state")).unwrap();
    execute(&host.scratch(STORE), include_str!("store_v3.sql"));
    host.script("scrub", "exit 1");
    host.start();
    let grant = host.grant("job", |grant| grant["error"].is_string());
    assert_eq!(grant["blockedBy"], json!([{"hook": "wipe", "binding": "gpus"}]));

    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.write_hook("wipe", &on_events("GrantReleased", "name: gpus, blocking: true"), "");
    let event = &host.runs("wipe", 1)[0][0]["event"];
    assert_eq!(json!([event["time"], ids(event)]), json!(["2026-12-26T16:30:00.123456Z", ["a"]]));
    host.holds_nothing();

    host.acquire("next", 1);
    host.text(&["release", "next"]);
    let owed = json!([{"hook": "scrub", "binding": "first"}, {"hook": "scrub", "binding": "second"}]);
    host.grant("next", |grant| grant["blockedBy"] == owed);
}

#[test]
fn a_store_of_version_4_opens_whole() {
    let mut host = Host::stopped(&[]);
    fs::create_dir(host.scratch("state")).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    execute(
        &host.scratch(STORE),
        &include_str!("store_v4.sql")
            .replace("THIS_BOOT", boot.trim())
            .replace("OUR_UID", &rustix::process::geteuid().to_string()),
    );
    let kubeconfig = write_kubeconfig(&host.scratch("config"), absent_cluster(), json!({}));
    let mut renamed = host.spawn(&["serve", &kubeconfig, "--node-name=n2"]);
    assert_eq!(renamed.exit_code(), Some(1));
    assert_mentions(renamed.output(), &["start with --node-name=n1"]);
    host.start();
    let device = json!({
        "driver": DRA, "pool": "rack", "device": "g0", "health": "Unknown", "cdiDevices": ["example.com/gpu=0"], "shareId": "s",
    });
    let claims = json!([{ "namespace": "ml", "name": "gpu", "devices": [device] }]);
    assert_eq!(host.grant_is("job", "Preparing")["resourceClaims"], claims);
    host.grant("db", |grant| {
        grant["error"].as_str().is_some_and(|error| error.contains("acquired with --kubeconfig"))
    });

    host.cli(&["release", "job"]).fails(1, &["the DRA driver gpu.example.com is not running", "--abandon"]);
    let plugin = host.plug_dra("dra", NEWEST, std::sync::Arc::new(|_, _| Vec::new()));
    plugin.await_call("unprepare gpu");
    host.text(&["release", "db"]);
    host.holds_nothing();
}

#[test]
fn a_store_of_version_5_opens_whole() {
    let mut host = Host::stopped(&[]);
    fs::create_dir(host.scratch("state")).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let uid = rustix::process::geteuid().to_string();
    // It stands for what is left of the job that was followed by its mark.
    let mut survivor = command("prlimit", &["--locks=4611686022722355200:", "sleep", "600"]);
    let survivor = Process::spawn(&mut survivor, &host.scratch(""));
    until(|| survivor.threads() == ["sleep"]);
    execute(
        &host.scratch(STORE),
        &include_str!("store_v5.sql").replace("THIS_BOOT", boot.trim()).replace("OUR_UID", &uid),
    );
    host.start();

    let grants =
        eventually(|| host.get("grants"), |grants| grants.len() == 1 && grants[0]["lingering"] != json!([]));
    assert_eq!(
        json!([grants[0]["name"], grants[0]["lingering"][0]["pid"], grants[0]["volumes"][0]["hostPath"]]),
        json!(["marked", survivor.pid(), "/"])
    );
    drop(survivor);
    host.holds_nothing();
}

#[test]
fn a_store_of_version_6_opens_whole() {
    let mut host = Host::stopped(&["--node-name=n1"]);
    fs::create_dir(host.scratch("state")).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let uid = rustix::process::geteuid().to_string();
    execute(
        &host.scratch(STORE),
        &include_str!("store_v6.sql").replace("THIS_BOOT", boot.trim()).replace("OUR_UID", &uid),
    );
    host.start();

    let grant = &host.get("grants")[0];
    let claims = &grant["resourceClaims"];
    assert_eq!(
        json!([grant["request"][0]["where"], claims[0]["resource"], claims[1]["template"]]),
        json!([["device.attributes['gpu.example.com'].index == 2"], "gpu", "default/one"])
    );
    assert_eq!(
        json!([claims[0]["devices"][0]["device"], claims[1]["devices"][0]["device"]]),
        json!(["g2", "g0"])
    );
    let kinds = ["resourceslices", "deviceclasses", "resourceclaimtemplates", "resourceclaims"];
    assert_eq!(kinds.map(|kind| host.get(kind).len()), [1, 1, 1, 2]);
    assert_eq!(host.api().get("/api/v1/namespaces/default/configmaps/note")["data"]["text"], "kept");

    host.text(&["release", "held", "--abandon"]);
    eventually(|| host.get("resourceclaims"), Vec::is_empty);
}

#[test]
fn a_store_of_version_7_opens_whole() {
    let mut host = Host::for_engines(&[]);
    fs::create_dir(host.scratch("state")).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let container = Process::spawn(&mut command("sleep", &["600"]), &host.scratch(""));
    until(|| container.threads() == ["sleep"]);
    let stat = fs::read_to_string(format!("/proc/{}/stat", container.pid())).unwrap();
    let started: u64 = stat.split(' ').nth(21).unwrap().parse().unwrap();
    let store = include_str!("store_v7.sql")
        .replace("THIS_BOOT", boot.trim())
        .replace("OUR_UID", &rustix::process::geteuid().to_string())
        .replace("THE_DISK", host.scratch("state").to_str().unwrap())
        .replace("THE_CONTAINER", &json!({ "pid": container.pid(), "started": started }).to_string());
    execute(&host.scratch(STORE), &store);
    host.start();

    let content = host.object("volumesnapshotcontent", "snapcontent-a2dc7ee3");
    assert_eq!(
        json!([
            host.object("volumesnapshotclass", "daily")["parameters"]["tier"],
            host.object("volumesnapshot", "before")["status"]["readyToUse"],
            content["status"]["snapshotHandle"],
            host.get("pvc")[0]["spec"]["dataSourceRef"]["name"]
        ]),
        json!(["cold", true, "s-1", "before"])
    );
    assert_eq!(host.docker().names(), ["alias", "app_old"]);
    host.docker().call("Remove", "app_old", "").unwrap();
    assert_eq!(host.get("pvc").len(), 1);

    // The runtime's grant ends with its container, and the volume's with its last mount.
    assert_eq!(host.get("grants")[0]["containers"][0]["id"], "box");
    drop(container);
    host.podman().call("Unmount", "alias", "of-podman").unwrap();
    host.docker().call("Unmount", "alias", "of-docker").unwrap();
    let grants = eventually(|| host.get("grants"), |grants| grants.len() < 2);
    assert_eq!(
        json!([grants[0]["name"], grants[0]["volumes"][0]["volume"]]),
        json!(["volume-alias-f05a02", "disk"])
    );
    host.docker().call("Unmount", "alias", "of-docker").unwrap();
    host.holds_nothing();
}

#[test]
fn a_store_of_version_8_and_its_history_open_whole() {
    let mut host = Host::stopped(&[]);
    fs::create_dir(host.scratch("state")).unwrap();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    execute(&host.scratch(STORE), &include_str!("store_v8.sql").replace("THIS_BOOT", boot.trim()));
    execute(&host.scratch("state/history.db"), include_str!("history_v1.sql"));
    host.script("policy", "exit 1");
    host.start();

    let waiting = &host.get("queue")[0];
    assert_eq!(
        json!([waiting["name"], waiting["user"], waiting["timeSeconds"]]),
        json!(["next", "carol", 14400.0])
    );
    assert_eq!(host.object("grant", "timed")["timeSeconds"], 31_536_000.0);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b", "c"]));
    host.offers(GPU, &["a", "b", "c"]);
    assert_eq!(host.get("devices")[0]["devices"][1]["cordon"]["reason"], "ECC errors");
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["the hook policy"]);

    let endings = || {
        let history = host.json(&["history", "--user=2002"]);
        Vec::from_iter(items(&history["items"]).iter().map(|hold| hold["ending"].clone()))
    };
    eventually(endings, |endings| endings == &["TimeLimit", "Killed", "Finished"]);
    let usage = host.json(&["usage", "--user=2002", "--since=2026-12-30"]);
    assert_eq!(usage["items"][0]["deviceHours"], 7.0);
    assert_eq!(host.events("DaemonStarted")[0]["version"], "0.0.9");
}
