//! Jobs that are confined, and jobs of a daemon that may not confine them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use serde_json::json;

use crate::guest::Guest;
use crate::machine::{DATA, LoopDevice, NOBODY, SmallDisk, as_member, is_clean, mounting_host, open_host};
use crate::support::*;

/// Prints the name of each file among its arguments that it can open.
const OPEN: &str = r#"for file; do if (: <"$file") 2>/dev/null; then printf '%s ' "${file##*/}"; fi; done"#;

pub fn opened_by(mut job: Command, files: &[&str]) -> String {
    Run::of(job.args(["--", "sh", "-c", OPEN, "sh"]).args(files)).succeeds().trim().to_owned()
}

/// Waits until the daemon has saved what it knows about device files, with this `text` among it.
pub fn await_saved(host: &Host, text: &str) {
    let saved = || fs::read_to_string(host.scratch("run/device-files.json")).unwrap_or_default();
    eventually(saved, |saved| saved.contains(text));
}

fn device_id(id: &str) -> String {
    format!("--device-id={GPU}={id}")
}

#[test]
fn a_job_opens_its_own_device_and_no_other_of_the_resource() {
    let host = open_host();
    let disks = ["mine", "theirs", "idle"].map(|name| LoopDevice::new(&host, name));
    let [mine, theirs, idle] = disks.each_ref().map(|disk| &*disk.file);
    // The IDs say nothing of the files, so the one that nobody has had is known only as a sibling.
    let plugin = Fake::device(GPU, &["0", "1", "2"]).with_files(&[("0", mine), ("1", theirs), ("2", idle)]);
    let _plugin = host.plug("gpu", plugin);
    host.text(&["acquire", "other", &device_id("1")]);
    for uid in [0, NOBODY] {
        let job = as_member(&host, uid, &["run", &device_id("0")]);
        assert_eq!(opened_by(job, &[mine, theirs, idle, "/dev/null", "/dev/zero"]), "mine null zero");
    }
    assert!(host.json(&["status"])["jobsLimitation"].is_null());
}

#[test]
fn a_sibling_that_no_plugin_offers_stays_open_where_the_ids_name_their_files() {
    let host = open_host();
    let disks = ["mine", "idle", "unmanaged"].map(|name| LoopDevice::new(&host, name));
    let files = disks.each_ref().map(|disk| &*disk.file);
    let _share = host.spawn(&["share", GPU, files[0], files[1], "/dev/full"]);
    host.offers(GPU, &[files[0], files[1], "full"]);
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    let files = [&files[..], &["/dev/full", "/dev/zero"]].concat();
    assert_eq!(opened_by(host.command(&["run", DATA]), &files), "unmanaged zero");
    assert_eq!(opened_by(host.command(&["run", &device_id(files[0])]), &files), "mine unmanaged zero");
}

#[test]
fn a_running_job_loses_a_device_that_becomes_known_also_after_a_restart() {
    let mut host = open_host();
    let plugin = Fake::device(GPU, &["0", "1"]).with_files(&[("0", "/dev/zero"), ("1", "/dev/full")]);
    let _plugin = host.plug("gpu", plugin);
    let script = host.script("../job", &format!("await go; {OPEN}; echo end"));
    let job = host.spawn(&[
        "run",
        "job",
        &device_id("0"),
        "--",
        script.to_str().unwrap(),
        "/dev/zero",
        "/dev/full",
    ]);
    host.grant_is("job", "Ready");
    host.start();
    host.text(&["acquire", "other", &device_id("1"), "--wait"]);
    host.daemon = None;
    host.touch("go");
    job.says("end");
    assert_eq!(job.output(), "zero end\n");
    host.start();
    host.text(&["release", "other"]);
    host.holds_nothing();
}

#[test]
fn the_cgroup_of_a_waiting_job_goes_even_if_the_job_never_reaches_the_next_daemon() {
    let mut host = open_host();
    let job = host.spawn(&["run", "job", &gpus(1), "--wait", "--", "true"]);
    host.grant_is("job", "Waiting");
    let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", job.pid())).unwrap();
    let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
    let exists =
        || ["", "/unified"].iter().any(|it| fs::exists(format!("/sys/fs/cgroup{it}{cgroup}")).unwrap());
    assert!(cgroup.contains("nodeplug-job-") && exists(), "{cgroup}");
    job.freeze();
    host.start();
    drop(job);
    until(|| !exists());
}

#[test]
fn a_restart_forgets_no_device_that_was_held_before_it() {
    let mut host = open_host();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["0"]).with_files(&[("0", "/dev/full")]));
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    host.text(&["run", &gpus(1), "--", "true"]);
    host.holds_nothing();
    await_saved(&host, "/dev/full");
    host.start();
    host.offers(GPU, &["0"]);
    assert_eq!(opened_by(host.command(&["run", DATA]), &["/dev/zero", "/dev/full"]), "zero");
}

#[test]
fn a_device_that_nobody_has_held_stays_denied_while_its_plugin_has_not_returned_from_a_restart() {
    let mut host = open_host();
    let _prompt = host.spawn(&["share", GPU, "/dev/null", "--count=2"]);
    let late = host.spawn(&["share", "example.com/late", "/dev/full"]);
    host.offers("example.com/late", &["full"]);
    let files = ["/dev/zero", "/dev/full"];
    let script = host.script("../job", &format!("await go; {OPEN}; echo end"));
    let run = ["run", "job", &gpus(1), "--wait=30s", "--", script.to_str().unwrap()];
    let job = host.spawn(&[&run[..], &files].concat());
    host.grant_is("job", "Ready");
    await_saved(&host, "full");

    late.freeze();
    host.start();
    assert_eq!(opened_by(host.command(&["run", &gpus(1), "--wait=30s"]), &files), "zero");
    host.touch("go");
    job.says("end");
    assert!(job.output().ends_with("zero end\n"), "{}", job.output());
    host.holds_nothing();
}

#[test]
fn a_job_inside_a_job_has_the_devices_of_both() {
    let host = open_host();
    let disks = ["outer", "inner", "idle"].map(|name| LoopDevice::new(&host, name));
    let files = disks.each_ref().map(|disk| &*disk.file);
    let _share = host.spawn(&[&["share", GPU], &files[..]].concat());
    host.offers(GPU, &files);
    let inner = [host.program.to_str().unwrap(), &host.flagfile, "run", &device_id(files[1])];
    let job = host.command(&[&["run", &device_id(files[0]), "--"], &inner[..]].concat());
    assert_eq!(opened_by(job, &files), "outer inner");
    host.holds_nothing();
}

#[test]
fn a_jobs_cgroup_lies_below_the_clients_and_goes_with_the_grant() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let unified =
        |list: String| list.lines().find_map(|line| line.strip_prefix("0::").map(String::from)).unwrap();
    let ours = unified(fs::read_to_string("/proc/self/cgroup").unwrap());
    let jobs = unified(host.text(&["run", &gpus(1), "--", "cat", "/proc/self/cgroup"]));
    assert_eq!(std::path::Path::new(&jobs).parent().unwrap(), &ours);
    host.holds_nothing();
    for mount in ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"] {
        assert!(!fs::exists(format!("{mount}{jobs}")).unwrap());
    }
}

#[test]
fn a_job_outside_the_daemons_cgroup_namespace_is_refused_before_it_waits() {
    // The inner daemon is a job of the outer one, and so has a cgroup below ours to make a namespace of.
    let (outer, _plugin) = Host::with_gpus(&[], &["a"]);
    let mut inner = Host::stopped(&[]);
    let in_namespace = r#"mount -t cgroup2 none /sys/fs/cgroup && exec "$@""#;
    let mut serve = outer.command(&["run", &gpus(1), "--", "unshare", "--cgroup", "--mount"]);
    serve.args(["sh", "-c", in_namespace, "sh", PROGRAM, &inner.flagfile, "serve"]);
    inner.daemon = Some(Process::spawn(&mut serve, &inner.scratch("")));
    let _share = inner.spawn(&["share", GPU, "/dev/zero"]);
    inner.text(&["acquire", "holder", &gpus(1), "--wait=30s"]);

    let job = ["run", &gpus(1), "--wait=30s", "--", "true"];
    inner.cli(&job).fails(1, &["cannot confine the command", "cgroup namespace"]);
    inner.text(&["release", "holder"]);
    inner.cli(&["run", &gpus(1), "--", "true"]).fails(1, &["cannot confine the command"]);
    inner.holds_nothing();
    inner.daemon = None;
    outer.text(&job);
}

#[test]
fn a_job_waits_in_its_cgroup_and_none_is_left_however_the_wait_ends() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("holder", 1);
    let [(mut met, of_met), (cancelled, of_cancelled), (killed, of_killed), (lost, of_lost)] =
        ["met", "cancelled", "killed", "lost"].map(|name| {
            let job = host.spawn(&["run", name, &gpus(1), "--wait", "--", "cat", "/proc/self/cgroup"]);
            host.grant_is(name, "Waiting");
            let list = fs::read_to_string(format!("/proc/{}/cgroup", job.pid())).unwrap();
            (job, list.lines().find_map(|line| line.strip_prefix("0::")).unwrap().to_owned())
        });
    let exists = |cgroup: &String| {
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .iter()
            .any(|mount| fs::exists(format!("{mount}{cgroup}")).unwrap())
    };
    assert!(of_met.contains("/nodeplug-met-") && exists(&of_met), "{of_met}");

    host.text(&["cancel", "cancelled"]);
    drop([cancelled, killed]);
    until(|| !exists(&of_cancelled) && !exists(&of_killed));
    host.daemon = None;
    drop(lost);
    host.start();
    host.text(&["release", "holder"]);
    assert_eq!(met.exit_code(), Some(0));
    assert!(met.output().contains(&format!("0::{of_met}\n")), "{}", met.output());
    host.holds_nothing();
    assert!(!exists(&of_met) && !exists(&of_lost));
}

#[test]
fn a_read_only_volume_is_read_only_for_a_job_with_all_below_it() {
    let host = open_host();
    let below = SmallDisk::at(host.scratch("disks/disk/below"));
    for dir in [host.scratch("disks/disk"), below.0.clone()] {
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
        fs::write(dir.join("old"), "text\n").unwrap();
    }
    let data = claim("data", "1Gi", "")
        .replace("metadata: {", &format!("metadata: {{annotations: {{nodeplug.local/owner: '{NOBODY}'}}, "));
    host.apply(&(host.volume("disk", "1Gi", "") + &data)).succeeds();
    let script = r#"cd "$NODEPLUG_VOLUME_DATA"; cat old below/old; touch new below/new"#;
    for uid in [0, NOBODY] {
        let run =
            Run::of(&mut as_member(&host, uid, &["run", "--volume=data:/data:ro", "--", "sh", "-c", script]));
        assert_eq!(
            (&*run.stdout, run.stderr.matches("Read-only file system").count()),
            ("text\ntext\n", 2),
            "{run:?}"
        );
        host.holds_nothing();
        assert_eq!(fs::read_dir(host.root.join("pods")).unwrap().count(), 0);
        assert!(below.0.join("old").exists());
    }
    host.text(&["run", DATA, "--", "sh", "-c", script]);
}

#[test]
fn a_read_only_volume_of_a_driver_or_a_block_device_is_read_only_for_a_job() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let touch = ["--", "sh", "-c", r#"touch "$NODEPLUG_VOLUME_DATA/new""#];
    host.cli(&[&["run", "--volume=data:/data:ro"], &touch[..]].concat()).fails(1, &["Read-only file system"]);
    is_clean(&host, &driver);

    let disk = LoopDevice::new(&host, "raw");
    let source = format!("hostPath: {{path: {}}}, volumeMode: Block", disk.file);
    host.apply(
        &(host.volume("raw", "1Gi", &source)
            + &claim("raw", "1Gi", "volumeMode: Block, storageClassName: ''")),
    )
    .succeeds();
    let copy = ["--", "sh", "-c", r#"head -c1 "$NODEPLUG_VOLUME_RAW" | wc -c; echo >"$NODEPLUG_VOLUME_RAW""#];
    let refused = host.cli(&[&["run", "--volume=raw:/dev/raw:ro"], &copy[..]].concat());
    assert_eq!(refused.stdout, "1\n");
    assert_mentions(refused.stderr, &["not permitted"]);
    host.text(&[&["run", "--volume=raw:/dev/raw"], &copy[..]].concat());

    // A read-only mount would not protect a device file that is offered as a plain path.
    let source = format!("hostPath: {{path: {}, type: BlockDevice}}", disk.file);
    host.apply(&(host.volume("path", "1Gi", &source) + &claim("path", "1Gi", "storageClassName: ''")))
        .succeeds();
    let write =
        ["run", "--volume=path:/dev/raw:ro", "--wait", "--", "sh", "-c", r#"echo >"$NODEPLUG_VOLUME_PATH""#];
    assert_mentions(host.cli(&write).stderr, &["not permitted"]);
}

#[test]
fn a_daemon_that_may_not_confine_still_follows_the_children_and_says_so() {
    let mut host = open_host();
    host.daemon = None;
    for dir in ["root", "run", "state", "cdi"] {
        fs::remove_dir_all(host.scratch(dir)).unwrap();
    }
    chown(host.scratch(""), Some(NOBODY), None).unwrap();
    let spawn = |host: &Host, arguments: &[&str]| {
        Process::spawn(&mut as_member(host, NOBODY, arguments), &host.scratch(""))
    };
    let start = |host: &mut Host| {
        host.daemon = None;
        host.daemon = Some(spawn(host, &["serve"]));
        eventually(|| host.cli(&["get", "devices", GPU]), |run| run.stdout.contains("Healthy"));
    };
    let _share = spawn(&host, &["share", GPU, "/dev/zero", "/dev/full"]);
    start(&mut host);
    assert_mentions(host.text(&["status"]), &["cannot confine them", "Nothing needs attention"]);

    // The child is that of a job inside the job, and so keeps both grants.
    let inner = [
        host.program.to_str().unwrap(),
        &host.flagfile,
        "run",
        "inner",
        &gpus(1),
        "--",
        "sh",
        "-c",
        LEAVE_A_CHILD,
    ];
    let command = spawn(&host, &[&["run", "outer", &gpus(1), "--"], &inner[..]].concat());
    let child = Orphan::of(&command);
    start(&mut host);
    for name in ["outer", "inner"] {
        host.grant(name, |grant| grant["lingering"] == json!([{"pid": child.0, "name": "sleep"}]));
    }
    assert_mentions(&host.json(&["status"])["attention"], &["cannot confine"]);
    host.text(&["release", "outer", "--force"]);
    assert!(child.has_ended());
    host.holds_nothing();

    let relay = host.script("../relay", "if [ $1 = 0 ]; then touch finished; else $0 $(($1 - 1)) & fi");
    let _first = spawn(&host, &["run", "relay", &gpus(2), "--", relay.to_str().unwrap(), "300"]);
    host.grant_is("relay", "Ready");
    host.text(&["acquire", "next", &gpus(1), "--wait=30s"]);
    assert!(host.scratch("finished").exists());

    host.text(&["release", "next"]);
    let as_another = ["setpriv", "--reuid=60001", "sh", "-c", LEAVE_A_CHILD];
    let command = host.spawn(&[&["run", "roots", &gpus(1), "--wait", "--"], &as_another[..]].concat());
    let child = Orphan::of(&command);
    host.grant("roots", |grant| grant["lingering"][0]["pid"] == child.0);
    drop(child);
    host.holds_nothing();

    host.apply(&(host.volume("disk", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    Run::of(&mut as_member(&host, NOBODY, &["run", "--volume=data:/data:ro", "--", "true"]))
        .fails(1, &["cannot make the pv disk read-only"]);
}

#[test]
fn a_units_stop_covers_its_job_and_a_restore_keeps_the_service_running() {
    let guest = Guest::booted();
    guest.run(crate::deb::INSTALL);
    guest.share_null();
    let script = "setsid -f sleep 601; until [ -e /run/go ]; do sleep 0.01; done";
    guest.run(&format!("systemd-run --unit=work -p RemainAfterExit=yes nodeplug run work --device example.com/null=1 -- sh -c '{script}'"));
    guest.awaits("nodeplug wait work; grep '^0::.*/work.service/nodeplug-' /proc/$(systemctl show --value -p MainPID work)/cgroup");
    assert_mentions(guest.run("nodeplug status -o json"), &[r#""jobsLimitation": null"#]);
    guest.run("systemctl daemon-reload; touch /run/go");
    guest
        .awaits("nodeplug get grants work | grep '(sleep)'; ! nodeplug get grants work | grep 'pid [0-9]*,'");
    guest.run("systemctl stop work");
    guest.awaits("test -z \"$(nodeplug get grants)\"");

    guest.run("nodeplug backup /root/backup; nodeplug acquire idle --device example.com/null=1");
    let daemon = guest.property("nodeplug", "MainPID");
    guest.run(
        "nodeplug restore /root/backup; test -z \"$(nodeplug get grants)\"; systemctl is-active nodeplug",
    );
    assert_eq!(guest.property("nodeplug", "MainPID"), daemon);
}
