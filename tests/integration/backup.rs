//! `backup` and `restore`, and a store that is replaced by hand.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

const STORE: &str = "state/nodeplug.db";

fn names(host: &Host) -> Vec<String> {
    host.get("grants").iter().map(|grant| grant["name"].as_str().unwrap().to_owned()).collect()
}

fn back_up(host: &Host) -> String {
    let file = host.scratch("backup").display().to_string();
    host.text(&["backup", &file]);
    file
}

#[test]
fn a_backup_is_private_and_whole_with_or_without_the_daemon() {
    let mut host = Host::running(&[]);
    host.apply(&secret("key", "hunter22")).succeeds();
    fs::write(host.scratch("backup"), "an earlier file that all may read").unwrap();
    for _ in ["with", "without"] {
        let backup = back_up(&host);
        assert_eq!(fs::metadata(&backup).unwrap().permissions().mode() & 0o777, 0o600);
        host.daemon = None;
        let mut elsewhere = Host::stopped(&[]);
        elsewhere.text(&["restore", &backup]);
        elsewhere.start();
        assert_eq!(elsewhere.get("secret").len(), 1);
    }
    host.cli(&["backup", host.scratch(STORE).to_str().unwrap()]).fails(1, &["the store itself"]);
    host.cli(&["backup", "/dev/null"]).fails(1, &["not a regular file"]);
}

#[test]
fn a_file_that_is_no_backup_changes_nothing() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let (backup, started) = (back_up(&host), host.json(&["status"])["started"].clone());
    host.acquire("job", 1);
    let sound = fs::read(&backup).unwrap();
    for bytes in [&b""[..], b"not a database", &sound[..sound.len() / 2]] {
        fs::write(&backup, bytes).unwrap();
        host.cli(&["restore", &backup]).fails(1, &["is not a backup", "the store is unchanged"]);
    }
    host.cli(&["restore", "/no/such/file"]).fails(1, &["cannot read /no/such/file"]);
    assert_eq!((names(&host), &host.json(&["status"])["started"]), (vec!["job".to_owned()], &started));
}

#[test]
fn what_is_in_use_outlasts_every_way_of_going_back() {
    for way in
        ["under the daemon", "with the daemon stopped", "with the run directory lost", "by hand", "afresh"]
    {
        let (mut host, _plugin) = Host::with_gpus(&[], &["a", "b", "c"]);
        host.apply(&(host.volume("disk", "1Gi", "") + &secret("key", "hunter22"))).succeeds();
        assert_eq!([host.acquire("displaced", 1), host.acquire("old", 1)], [["a"], ["b"]]);
        let backup = back_up(&host);

        host.text(&["delete", "secret", "key"]);
        host.apply(&claim("data", "1Gi", "")).succeeds();
        host.text(&["release", "displaced"]);
        let command =
            host.spawn(&["run", "live", &gpus(1), "--volume=data:/data", "--", "sh", "-c", LEAVE_A_CHILD]);
        let child = Orphan::of(&command);
        host.acquire("idle", 1);
        host.text(&["release", "old"]);

        let daemon = host.daemon.take().filter(|_| way == "under the daemon");
        if way == "with the run directory lost" {
            fs::remove_dir_all(host.scratch("run")).unwrap();
        }
        if let "by hand" | "afresh" = way {
            fs::remove_dir_all(host.scratch("state")).unwrap();
            fs::create_dir(host.scratch("state")).unwrap();
            (way == "by hand").then(|| fs::copy(&backup, host.scratch(STORE)).unwrap());
        } else {
            host.text(&["restore", &backup]);
        }
        match daemon {
            Some(daemon) => assert_eq!(host.json(&["status"])["pid"], host.daemon.insert(daemon).pid()),
            None => host.start(),
        }

        let from_backup = usize::from(way != "afresh");
        host.text(&["wait"]);
        assert_eq!(names(&host), ["live", "old"][..1 + from_backup], "{way}");
        assert_eq!(host.get("secret").len(), from_backup, "{way}");
        assert_eq!([host.phases("pvc"), host.phases("pv")], ["data=Bound", "disk=Bound"], "{way}");
        host.serves(&host.registry("gpu"));
        host.cli(&["acquire", "next", &format!("--device-id={GPU}=a")]).fails(1, &["held by live"]);
        drop(child);
        host.text(&["acquire", "next", &format!("--device-id={GPU}=a"), "--wait=30s"]);
    }
}

#[test]
fn a_mirror_that_an_earlier_format_has_left_still_keeps_what_is_in_use() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    let backup = back_up(&host);
    let _command = host.spawn(&["run", "live", &gpus(1), "--", "sleep", "600"]);
    host.grant_is("live", "Ready");
    host.daemon = None;
    let mirror = rusqlite::Connection::open(host.scratch("run/in-use.db")).unwrap();
    mirror.execute_batch("DROP TABLE api").unwrap();
    drop(mirror);

    host.text(&["restore", &backup]);
    host.start();
    assert_eq!(names(&host), ["live"]);
}

#[test]
fn a_volume_that_a_claim_has_had_since_the_backup_goes_to_no_other() {
    let host = Host::running(&[]);
    let [free, bound] = ["free", "bound"].map(|name| host.volume(name, "1Gi", ""));
    let claim_of = |name, volume: &str| claim(name, "1Gi", &format!("volumeName: {volume}"));
    host.apply(&(free + &bound + &claim_of("earlier", "bound"))).succeeds();
    let backup = back_up(&host);

    host.text(&["delete", "pvc", "earlier"]);
    host.apply(&host.volume("bound", "1Gi", "claimRef: null")).succeeds();
    host.apply(&(claim_of("first", "free") + &claim_of("second", "bound"))).succeeds();
    assert_eq!(host.phases("pv"), "bound=Bound free=Bound");
    host.text(&["restore", &backup]);
    assert_eq!([host.phases("pv"), host.phases("pvc")], ["bound=Released free=Released", ""]);
}

#[test]
fn an_idle_grant_that_a_restore_ends_has_its_devices_wiped() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.add_hook("wipe", &on_events("GrantReleased", "blocking: true"), "await go");
    let backup = back_up(&host);
    host.acquire("idle", 1);
    host.text(&["restore", &backup]);
    host.runs("wipe", 1);
    host.grant_is("idle", "Releasing");
    host.touch("go");
    host.holds_nothing();
}

#[test]
fn a_store_that_is_damaged_under_the_daemon_acknowledges_nothing_until_it_is_restored() {
    type Damage = fn(&std::path::Path, &str);
    let damages: [Damage; 5] = [
        |store, _| {
            let edit = "UPDATE grants SET record = 'no longer a record'";
            rusqlite::Connection::open(store).unwrap().execute(edit, []).unwrap();
        },
        |store, _| fs::write(store, "").unwrap(),
        |store, _| fs::write(store, vec![0xff; fs::read(store).unwrap().len()]).unwrap(),
        |store, backup| fs::write(store, fs::read(backup).unwrap()).unwrap(),
        |store, _| fs::remove_file(store.with_extension("db-wal")).unwrap(),
    ];
    for damage in damages {
        let (host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
        let backup = back_up(&host);
        let _command = host.spawn(&["run", "live", &gpus(1), "--", "sleep", "600"]);
        host.grant_is("live", "Ready");
        until(|| fs::metadata(host.scratch("state/nodeplug.db-wal")).unwrap().len() == 0);
        // The store answers once its own write has ended. A change during that write would be taken for part of it.
        host.text(&["status"]);

        damage(&host.scratch(STORE), &backup);
        host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["nodeplug.db", "nodeplug restore"]);
        assert_mentions(host.text(&["status"]), &["nodeplug restore"]);
        host.text(&["restore", &backup]);
        host.serves(&host.registry("gpu"));
        assert_eq!(host.acquire("job", 1), ["b"]);
    }
}

#[test]
fn a_damaged_store_does_not_take_the_place_of_a_sound_backup() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    let backup = back_up(&host);
    let sound = fs::read(&backup).unwrap();
    let store = rusqlite::Connection::open(host.scratch(STORE)).unwrap();
    store.execute("UPDATE grants SET record = 'no longer a record'", []).unwrap();
    host.cli(&["backup", &backup]).fails(1, &["is damaged"]);
    assert!(fs::read(&backup).unwrap() == sound);
}

#[test]
fn a_new_time_on_the_store_is_no_damage() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    set_modified(&host.scratch(STORE), 1000);
    host.acquire("job", 1);
}
