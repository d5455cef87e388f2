//! Starting, stopping and restarting the daemon.

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use notify::event::EventKind;
use notify::{RecursiveMode, Watcher};
use rustix::process::Signal;

use crate::support::*;

/// Without the daemon's lock.
fn names_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| name != ".nodeplug.lock");
    names.sort();
    names
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn creates_kubelets_directories_and_a_private_control_socket() {
    let host = Host::running(&[]);
    let dirs = names_in(&host.root);
    assert_eq!(dirs, ["device-plugins", "plugins", "plugins_registry", "pod-resources", "pods"]);
    fs::create_dir(host.scratch("unmasked")).unwrap();
    let expected = 0o750 & mode(&host.scratch("unmasked"));
    dirs.iter().for_each(|dir| assert_eq!(mode(&host.root.join(dir)), expected, "{dir}"));
    assert_eq!(names_in(&host.device_plugins("")), ["kubelet.sock"]);
    assert_eq!(mode(&host.scratch("run/control.sock")), 0o600);
}

#[test]
fn refuses_a_live_kubelets_root_and_touches_nothing() {
    for dir in ["device-plugins", "pod-resources"] {
        let host = Host::stopped(&[]);
        fs::create_dir_all(host.root.join(dir)).unwrap();
        let _sockets = ["kubelet.sock", "plugin.sock"]
            .map(|name| UnixListener::bind(host.root.join(dir).join(name)).unwrap());
        let mut daemon = host.spawn(&["serve"]);
        assert_eq!(daemon.exit_code(), Some(1));
        assert_mentions(
            daemon.output(),
            &["is in use", &format!("pid {}", std::process::id()), "--root-dir"],
        );
        assert_eq!(names_in(&host.root), [dir]);
        assert_eq!(names_in(&host.root.join(dir)), ["kubelet.sock", "plugin.sock"]);
        assert!(!host.scratch("run").exists());
    }
}

#[test]
fn refuses_another_daemons_directories_even_when_its_sockets_are_gone() {
    let host = Host::running(&[NO_PASSES]);
    let refused = |moved: &str, taken: &str| {
        let mut second = host.spawn(&["serve", &format!("{moved}={}", host.scratch("other").display())]);
        assert_eq!(second.exit_code(), Some(1));
        assert_mentions(second.output(), &["is in use", "nodeplug", taken]);
    };
    refused("--run-dir", "--root-dir");
    refused("--root-dir", "--run-dir");
    assert!(!host.scratch("other").exists());

    fs::remove_dir_all(host.root.join("device-plugins")).unwrap();
    fs::remove_dir_all(host.root.join("pod-resources")).unwrap();
    refused("--run-dir", "--root-dir");
    assert_mentions(host.text(&["status"]), &["kubelet.sock: there is no such socket"]);
}

#[test]
fn a_restart_gives_both_signals_and_repeats_the_handshake() {
    let mut host = Host::running(&[]);
    let watched = Fake::csi("n").at(&host.registry("csi"));
    let _caller = Fake::device(GPU, &[]).at(&host.device_plugins("gpu.sock"));
    fs::write(host.device_plugins("checkpoint"), "kept").unwrap();
    host.serves(&host.registry("csi"));

    let (sender, changes) = std::sync::mpsc::channel();
    let mut watcher = notify::recommended_watcher(sender).unwrap();
    watcher.watch(&host.device_plugins(""), RecursiveMode::NonRecursive).unwrap();
    host.start();

    let mut removed = Vec::new();
    let created = loop {
        let change = changes.recv_timeout(PATIENCE).unwrap().unwrap();
        match change.kind {
            EventKind::Remove(_) => removed.extend(change.paths),
            EventKind::Create(_) => break change.paths,
            _ => {}
        }
    };
    removed.sort();
    assert_eq!(removed, [host.device_plugins("gpu.sock"), host.device_plugins("kubelet.sock")]);
    assert_eq!(created, [host.device_plugins("kubelet.sock")]);
    assert_eq!(names_in(&host.device_plugins("")), ["checkpoint", "kubelet.sock"]);
    host.serves(&host.registry("csi"));
    assert_eq!(watched.verdicts(), [Ok(()), Ok(())]);
}

#[test]
fn sigterm_waits_for_nobody_and_removes_only_the_daemons_sockets() {
    let mut host = Host::running(&["--csi-timeout=1h"]);
    let healthy = Fake::device(GPU, &["d"]).at(&host.registry("gpu"));
    let hung = Fake::csi("n").hanging("NodeGetInfo").at(&host.registry("csi"));
    let mut follower = host.spawn(&["events", "--follow"]);
    hung.await_calls("NodeGetInfo", 1);
    follower.says("registered DevicePlugin");

    let mut daemon = host.daemon.take().unwrap();
    daemon.signal(Signal::TERM);
    assert_eq!(daemon.exit_code(), Some(0));
    for dir in [host.device_plugins(""), host.root.join("pod-resources")] {
        assert!(names_in(&dir).is_empty(), "{}", dir.display());
    }
    let mut left = names_in(&host.scratch("run"));
    // The next daemon reads this too, but it may not have been written yet.
    left.retain(|name| !name.starts_with("device-files."));
    assert_eq!(left, ["in-use.db"]);
    assert_eq!(names_in(&host.registry("")), ["csi", "gpu"]);
    assert_eq!((healthy.verdicts(), hung.verdicts()), (vec![Ok(())], vec![]));
    assert_eq!(follower.exit_code(), Some(1));
    follower.says("has stopped");
}

#[test]
fn sigterm_ends_a_process_whose_log_nobody_reads() {
    let host = Host::stopped(&[]);
    let spawn = |arguments: &[&str]| {
        let (unread, mut log) = UnixStream::pair().unwrap();
        log.set_nonblocking(true).unwrap();
        while log.write(b"full").is_ok() {}
        log.set_nonblocking(false).unwrap();
        (Process::logging_to(OwnedFd::from(log), &mut host.command(arguments)), unread)
    };
    let (mut daemon, _unread) = spawn(&["serve"]);
    eventually(|| host.cli(&["status"]), |run| run.code == Some(0));
    daemon.signal(Signal::TERM);
    assert_eq!(daemon.exit_code(), Some(0));

    let (mut share, _unread) = spawn(&["share", GPU, "/dev/null"]);
    share.await_thread("signals");
    share.signal(Signal::TERM);
    assert_eq!(share.exit_code(), Some(1));
}

#[test]
fn starts_over_a_dangling_link_and_puts_back_a_lost_root() {
    let mut host = Host::stopped(&[]);
    fs::create_dir_all(host.device_plugins("")).unwrap();
    symlink("nowhere", host.device_plugins("kubelet.sock")).unwrap();
    host.start();
    let dirs = names_in(&host.root);
    fs::rename(&host.root, host.scratch("away")).unwrap();
    until(|| dirs.iter().all(|dir| host.root.join(dir).is_dir()));
    eventually(|| host.text(&["status"]), |status| status.contains("Nothing needs attention"));
}

#[test]
fn puts_back_a_deleted_socket_but_leaves_one_that_was_taken_over() {
    let host = Host::running(&[]);
    fs::rename(host.root.join("device-plugins"), host.scratch("away")).unwrap();
    until(|| host.device_plugins("kubelet.sock").exists());
    let _plugin = Fake::device(GPU, &["d"]).at(&host.device_plugins("gpu.sock"));
    host.register(GPU, "gpu.sock", "v1beta1").unwrap();

    let _kubelet = Fake::dra().moved_to(&host.device_plugins("kubelet.sock"));
    host.daemon().says("another process has replaced");
    assert_mentions(host.text(&["status"]), &["another process has taken over"]);
}

#[test]
fn a_lock_that_anyone_can_take_on_a_directory_does_not_keep_the_daemon_out() {
    let mut host = Host::stopped(&[]);
    let _locks = ["root", "run", "state", "cdi"].map(|dir| {
        fs::create_dir(host.scratch(dir)).unwrap();
        let directory = fs::File::open(host.scratch(dir)).unwrap();
        directory.lock().unwrap();
        directory
    });
    host.start();
    assert_eq!(mode(&host.scratch("cdi/.nodeplug.lock")), 0o600);
}
