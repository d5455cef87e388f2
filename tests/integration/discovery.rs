//! Which files under the registry become plugins.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn finds_sockets_present_at_start_and_created_later_at_any_depth() {
    let mut host = Host::stopped(&[NO_PASSES]);
    let sockets = ["top", "a/b/c/deep", "late", "a/b/late", "x/y/z/late"].map(|name| host.registry(name));
    let serve = |index: usize| Fake::device(&format!("example.com/r{index}"), &["d"]).at(&sockets[index]);
    let early = [0, 1].map(serve);
    host.start();
    let late = [2, 3, 4].map(serve);
    sockets.iter().for_each(|socket| drop(host.serves(socket)));
    for plugin in early.iter().chain(&late) {
        assert_eq!(plugin.verdicts(), [Ok(())]);
    }
}

#[test]
fn any_name_and_any_length_of_path_works() {
    let mut host = Host::with_root(&"long-root".repeat(20), &[NO_PASSES]);
    host.start();
    let names = [&b"%41?x#y z:"[..], b"\xff\xfe\n", &[b'n'; 255]];
    for name in names {
        let socket = host.registry(OsStr::from_bytes(name));
        let _plugin = Fake::device(GPU, &["d"]).moved_to(&socket);
        host.serves(&socket);
        host.offers(GPU, &["d"]);
    }
}

#[test]
fn follows_sockets_and_directories_that_move() {
    let host = Host::running(&[NO_PASSES]);
    let _plugin = Fake::device(GPU, &["d"]).at(&host.scratch("outside/p"));
    fs::rename(host.scratch("outside"), host.registry("in")).unwrap();
    host.serves(&host.registry("in/p"));

    for (from, to, socket) in [("in/p", "in/q", "in/q"), ("in", "on", "on/q"), ("on/q", "on/r", "on/r")] {
        fs::rename(host.registry(from), host.registry(to)).unwrap();
        host.serves(&host.registry(socket));
        assert_eq!(host.get("plugins").len(), 1);
    }

    fs::rename(host.registry("on"), host.scratch("outside")).unwrap();
    host.has_no_plugins();
    host.offers(GPU, &[]);
}

#[test]
fn a_socket_replaced_unseen_is_a_new_plugin_even_with_the_old_timestamp() {
    let host = Host::running(&[NO_PASSES]);
    let socket = host.registry("gpu.sock");
    let mut plugin = None;
    for id in ["first", "second", "third"] {
        host.daemon().freeze();
        drop(plugin.take());
        plugin = Some(Fake::device(GPU, &[id]).at(&socket));
        set_modified(&socket, 1);
        host.daemon().signal(Signal::CONT);
        host.offers(GPU, &[id]);
    }
}

#[test]
fn a_replaced_socket_never_leads_to_its_old_process() {
    let host = Host::running(&[NO_PASSES]);
    let old = Fake::device(GPU, &["old"]).at(&host.registry("gpu.sock"));
    host.serves(&host.registry("gpu.sock"));
    let _new = Fake::device(GPU, &["new"]).moved_to(&host.registry("gpu.sock"));
    host.offers(GPU, &["new"]);
    assert_eq!(old.calls("GetInfo"), 1);
}

#[test]
fn follows_a_link_whose_target_changes_outside_the_registry() {
    let host = Host::running(&[]);
    let (link, target) = (host.registry("link"), host.scratch("target"));
    symlink(&target, &link).unwrap();
    for id in ["first", "second"] {
        host.blames(&link, "Ignored", "does not lead to a socket");
        let _plugin = Fake::device(GPU, &[id]).at(&target);
        host.offers(GPU, &[id]);
    }
}

#[test]
fn lists_what_it_ignores_the_same_way_live_and_after_a_restart() {
    let mut host = Host::running(&[NO_PASSES]);
    let sockets = [host.registry(".hidden"), host.registry(".dir/p"), host.scratch("elsewhere/p")];
    let plugins = sockets.map(|socket| Fake::dra().at(&socket));
    fs::write(host.registry("notes.sock"), "text").unwrap();
    symlink(host.scratch("elsewhere"), host.registry("linked")).unwrap();
    symlink("loop", host.registry("loop")).unwrap();
    let cases = [
        (".hidden", "begins with a dot"),
        (".dir", "begins with a dot"),
        ("notes.sock", "not a socket"),
        ("linked", "does not lead to a socket"),
        ("loop", "symbolic links"),
    ];
    for _ in 0..2 {
        cases.iter().for_each(|(name, cause)| drop(host.blames(&host.registry(name), "Ignored", cause)));
        assert_eq!(host.get("plugins").len(), cases.len());
        host.start();
    }
    assert_eq!(plugins.map(|plugin| plugin.calls("GetInfo")), [0; 3]);
}

#[test]
fn survives_an_overflow_of_the_kernels_queue() {
    let host = Host::running(&[NO_PASSES]);
    let leaving = Fake::device("example.com/leaving", &["d"]).at(&host.registry("leaving"));
    host.offers("example.com/leaving", &["d"]);

    host.daemon().freeze();
    let queue: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    // Opening files fills the kernel's queue with events that give the watcher no reason to look.
    for name in ["a", "b"].iter().cycle().take(queue) {
        fs::File::create(host.registry(format!(".{name}"))).unwrap();
    }
    drop(leaving);
    let _coming = Fake::device(GPU, &["d"]).at(&host.registry("new/coming"));
    host.daemon().signal(Signal::CONT);

    host.serves(&host.registry("new/coming"));
    assert_eq!(host.get("plugins").len(), 1);
}

#[test]
fn restores_a_registry_that_is_deleted_or_moved_away() {
    let host = Host::running(&[]);
    let registry = host.root.join("plugins_registry");
    let losses: [&dyn Fn(&Path); 2] =
        [&|dir| fs::remove_dir_all(dir).unwrap(), &|dir| fs::rename(dir, host.scratch("away")).unwrap()];
    for lose in losses {
        let _plugin = Fake::device(GPU, &["d"]).at(&host.registry("gpu.sock"));
        host.offers(GPU, &["d"]);
        lose(&registry);
        host.has_no_plugins();
        until(|| registry.is_dir());
    }
    let _plugin = Fake::device(GPU, &["again"]).at(&host.registry("gpu.sock"));
    host.offers(GPU, &["again"]);
}

#[test]
fn says_when_the_registry_holds_too_much() {
    let host = Host::running(&["--reconcile-period=200ms"]);
    (0..4096).for_each(|index| fs::create_dir(host.registry(index.to_string())).unwrap());
    eventually(|| host.text(&["status"]), |status| status.contains("more than 4096 directories"));
    let _plugin = Fake::device(GPU, &["d"]).at(&host.registry("gpu.sock"));
    host.offers(GPU, &["d"]);
    fs::remove_dir(host.registry("0")).unwrap();
    eventually(|| host.text(&["status"]), |status| status.contains("Nothing needs attention"));
}
