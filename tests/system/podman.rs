//! Real Podman containers with a device from `nodeplug share`, and with a CSI volume.

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use crate::machine::{DATA, FAST, NOBODY, SmallDisk, open_host};
use crate::support::*;

const DEVICE: &str = "--device=example.com/log=1";
/// Any device would do that every machine has, and that no container gets unasked.
const DEVICE_FILE: &str = "/dev/kmsg";
const FILL_IMAGE: &str = "busybox=$(command -v busybox); install $busybox image/bin/
    for library in $(ldd $busybox | grep -o '/[^ ]*'); do install -D $library image$library; done";
const SHOW: &str = r#"echo "$NODEPLUG_DEVICES_EXAMPLE_COM_LOG"; busybox stat -c '%F %t:%T' /dev/kmsg"#;
const SHOWN: &str = "/dev/kmsg\ncharacter special file 1:b\n";

/// Podman for one user, with all its files in the host's scratch directory.
struct Podman {
    _plugin: Process,
    host: Host,
    uid: u32,
    home: PathBuf,
}

impl Podman {
    fn for_user(uid: u32) -> Self {
        let host = open_host();
        let plugin = host.spawn(&["share", "example.com/log", DEVICE_FILE]);
        host.offers("example.com/log", &["kmsg"]);
        let home = host.scratch("home");
        for dir in ["", "run", "image", "image/bin"].map(|dir| home.join(dir)) {
            fs::create_dir(&dir).unwrap();
            chown(dir, Some(uid), Some(uid)).unwrap();
        }
        let podman = Self { _plugin: plugin, host, uid, home };
        podman.shell(FILL_IMAGE).succeeds();
        symlink("busybox", podman.home.join("image/bin/sh")).unwrap();
        podman
    }

    /// Runs a script as the user. Podman reads specs only from fixed paths, so the script has the scratch
    /// directory for its `/run`.
    fn shell(&self, script: &str) -> Run {
        let (uid, home) = (self.uid, self.home.display());
        let podman = format!(
            "podman --root={home}/storage --runtime=runc --cgroup-manager=cgroupfs --events-backend=none --storage-driver=vfs"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "--propagation=slave", "sh", "-c", r#"mount --bind "$0" /run && exec "$@""#])
            .arg(self.host.scratch(""));
        command.args([
            "setpriv",
            &format!("--reuid={uid}"),
            &format!("--regid={uid}"),
            "--clear-groups",
            "sh",
            "-ec",
            script,
        ]);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir(&self.home);
        command.env("HOME", &self.home).env("XDG_RUNTIME_DIR", self.home.join("run"));
        command.env("nodeplug", format!("{} {}", self.host.program.display(), self.host.flagfile));
        command.env("podman", podman).env("show", SHOW);
        // These options let it run where networks and high limits are not to be had.
        let options = "--rm --network=none --ulimit=nofile=1024:1024 --ulimit=nproc=1024:1024";
        Run::of(command.env("image", format!("{options} --rootfs {home}/image")))
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        // The second ends the process that keeps a rootless user's namespace.
        self.shell("$podman rm --all --force --time=0; $podman system migrate");
    }
}

fn container_sees_the_device_and_its_environment(uid: u32) {
    let podman = Podman::for_user(uid);
    let without = podman.shell(r#"$podman run $image sh -c "$show""#);
    assert_mentions(without.stderr, &["can't stat '/dev/kmsg'"]);
    let script = format!(r#"$podman run --device "$($nodeplug acquire job {DEVICE})" $image sh -c "$show""#);
    assert_eq!(podman.shell(&script).succeeds(), SHOWN);
    let without_grant = podman.shell(&script.replace("acquire job", "acquire late"));
    assert_eq!(without_grant.stdout, "");
    assert_mentions(without_grant.stderr, &["cannot acquire late", "nodeplug.local/not-acquired=late"]);
    podman.shell("$nodeplug release job").succeeds();
    podman.host.holds_nothing();
}

fn detached_container_keeps_its_device(uid: u32) {
    let mut podman = Podman::for_user(uid);
    let script =
        format!("$nodeplug run job {DEVICE} -- $podman run -d --device {{cdi}} $image busybox sleep 600");
    let id = podman.shell(&script).succeeds();
    assert_eq!(podman.host.grant("job", |grant| grant["pid"].is_null())["containers"][0]["id"], id.trim());
    podman.host.start();
    podman.host.offers("example.com/log", &["kmsg"]);
    podman.host.cli(&["acquire", "other", DEVICE]).fails(1, &[&format!("container {}", &id[..12])]);

    podman.shell("$podman rm --all --force --time=0").succeeds();
    podman.host.holds_nothing();
}

/// systemd shares every mount, so that new ones reach other namespaces. A machine without it may not.
struct SharedMount(PathBuf);

impl SharedMount {
    fn at(dir: PathBuf) -> Self {
        Run::of(Command::new("mount").args(["--bind", "--make-shared"]).args([&dir, &dir])).succeeds();
        Self(dir)
    }
}

impl Drop for SharedMount {
    fn drop(&mut self) {
        Run::of(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

fn one_container_reads_what_another_wrote(uid: u32) {
    let podman = Podman::for_user(uid);
    let _shared = SharedMount::at(podman.host.root.join("pods"));
    let driver = podman.host.plug_driver(Traits { mounts: true, ..Traits::default() });
    podman.host.apply(&class("fast", "parameters: {fstype: ext4}")).succeeds();
    podman.shell(&format!("echo '{}' | $nodeplug apply -f -", claim("data", "1Gi", FAST))).succeeds();
    let run = |flags, script| {
        podman
            .shell(&format!("$nodeplug run {flags} -- $podman run --device {{cdi}} $image sh -c '{script}'"))
    };
    run(format!("{DATA} --fs-group={uid}"), "echo text > /data/file").succeeds();
    let reader = run(format!("{DATA}:ro"), "busybox cat /data/file; echo more > /data/file");
    assert_eq!(reader.stdout, "text\n");
    assert_mentions(reader.stderr, &["Read-only file system"]);
    podman.host.holds_nothing();
    driver.await_idle();
}

#[test]
fn a_container_reads_what_another_wrote() {
    one_container_reads_what_another_wrote(0);
}

#[test]
fn a_rootless_container_reads_what_another_wrote() {
    one_container_reads_what_another_wrote(NOBODY);
}

#[test]
fn a_container_sees_the_device_and_its_environment() {
    container_sees_the_device_and_its_environment(0);
}

#[test]
fn a_rootless_container_sees_the_device_and_its_environment() {
    container_sees_the_device_and_its_environment(NOBODY);
}

#[test]
fn a_detached_container_keeps_its_device() {
    detached_container_keeps_its_device(0);
}

#[test]
fn a_detached_rootless_container_keeps_its_device() {
    detached_container_keeps_its_device(NOBODY);
}

#[test]
fn a_container_is_terminated_when_its_time_is_up() {
    let podman = Podman::for_user(0);
    let script = format!(
        r#"$podman run --device "$($nodeplug acquire job {DEVICE} --time=8s)" $image \
            sh -c 'trap "echo got TERM; exit 0" TERM; busybox sleep 600 & wait'"#
    );
    assert_eq!(podman.shell(&script).succeeds(), "got TERM\n");
    podman.host.holds_nothing();
    assert_eq!(podman.host.json(&["history"])["items"][0]["ending"], "TimeLimit");
}

#[test]
fn a_user_may_use_a_standing_grant_and_no_grant_of_another_user() {
    let podman = Podman::for_user(NOBODY);
    let start = || podman.shell(r#"$podman run --device nodeplug.local/grant=job $image sh -c "$show""#);
    for uid in [0, 60_001] {
        Run::of(podman.host.command(&["acquire", "job", DEVICE]).uid(uid).gid(NOBODY)).succeeds();
        let refused = start();
        assert_eq!(refused.stdout, "");
        assert_mentions(refused.stderr, &["unresolvable CDI devices"]);
        podman.host.text(&["release", "job"]);
    }
    // Podman passes over the spec that it may not read.
    podman.host.apply(&(podman.host.volume("disk", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    podman.host.text(&["acquire", "roots", DATA]);
    podman.host.set_flags(&[&format!("--control-group={NOBODY}"), "--grant=job,device=example.com/log=1"]);
    podman.host.text(&["reload"]);
    podman.host.text(&["wait"]);
    assert_eq!(start().succeeds(), SHOWN);
}

#[test]
fn a_container_cannot_write_to_a_disk_below_a_read_only_volume() {
    for uid in [0, NOBODY] {
        let podman = Podman::for_user(uid);
        let below = SmallDisk::at(podman.host.scratch("disks/disk/below"));
        chown(&below.0, Some(uid), Some(uid)).unwrap();
        podman.host.apply(&podman.host.volume("disk", "1Gi", "")).succeeds();
        podman.shell(&format!("echo '{}' | $nodeplug apply -f -", claim("data", "1Gi", ""))).succeeds();
        let write = "$podman run --device {cdi} $image sh -c 'echo >/data/below/new'";
        assert_mentions(
            podman.shell(&format!("$nodeplug run {DATA}:ro -- {write}")).stderr,
            &["Read-only file system"],
        );
        podman.shell(&format!("$nodeplug run {DATA} -- {write}")).succeeds();
        podman.host.holds_nothing();
    }
}

#[test]
fn podmans_pause_process_neither_keeps_a_grant_nor_dies_with_its_job() {
    // The job is the first to run Podman for this user, so it starts the process that keeps their namespaces.
    let podman = Podman::for_user(NOBODY);
    let pause = || fs::read_to_string(podman.home.join("run/libpod/tmp/pause.pid")).unwrap();
    podman
        .shell(&format!("$nodeplug run job {DEVICE} -- $podman run --device {{cdi}} $image busybox true"))
        .succeeds();
    podman.host.holds_nothing();
    assert!(!has_ended(&pause()));

    podman.shell("$podman system migrate").succeeds();
    podman
        .shell(&format!(
            "$nodeplug run job {DEVICE} -- $podman run -d --device {{cdi}} $image busybox sleep 600"
        ))
        .succeeds();
    let container = podman.host.get("grants")[0]["containers"][0]["pid"].to_string();
    podman.shell("$nodeplug release job --force").succeeds();
    assert!(has_ended(&container) && !has_ended(&pause()));
}

#[test]
fn the_status_says_when_runtimes_cannot_find_the_hook() {
    let mut host = open_host();
    let hook = host.program.clone();
    host.program = host.scratch("moved");
    fs::rename(&hook, &host.program).unwrap();
    assert_mentions(host.text(&["status"]), &[hook.to_str().unwrap(), "no container can start"]);
}
