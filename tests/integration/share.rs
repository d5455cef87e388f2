//! `nodeplug share`, as a separate process.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use nodeplug::rpc::protos::device_plugin::{
    ALLOCATE, AllocateRequest, ContainerAllocateRequest, LIST_AND_WATCH, REGISTER,
};
use nodeplug::rpc::{Connection, Service};
use nodeplug::threads::{Cancel, Pool, tell};
use rustix::process::Signal;

use crate::support::*;

const NULL: &str = "example.com/null";

fn active_socket(host: &Host) -> PathBuf {
    let plugins =
        eventually(|| host.get("plugins"), |plugins| plugins.len() == 1 && plugins[0]["active"] == true);
    plugins[0]["socket"].as_str().unwrap().into()
}

#[test]
fn offers_and_allocates_device_files() {
    let host = Host::running(&[]);
    let _share = host.spawn(&["share", NULL, "/dev/nul?", "/dev/zero", "--count", "2"]);
    host.offers(NULL, &["null", "null::1", "zero", "zero::1"]);

    let socket = active_socket(&host);
    let allocate = |ids: &[&str]| {
        let device_ids = ids.iter().map(ToString::to_string).collect();
        let container_requests = vec![ContainerAllocateRequest { device_ids, ..Default::default() }];
        Host::call(&socket, &ALLOCATE, &AllocateRequest { container_requests, ..Default::default() })
    };
    let reply = allocate(&["zero::1", "null", "null::1"]).unwrap().container_responses.remove(0);
    let nodes: Vec<_> =
        reply.devices.iter().map(|node| [&node.host_path, &node.container_path, &node.permissions]).collect();
    assert_eq!(nodes, [["/dev/null", "/dev/null", "rw"], ["/dev/zero", "/dev/zero", "rw"]]);
    assert_eq!(reply.envs["NODEPLUG_DEVICES_EXAMPLE_COM_NULL"], "/dev/null,/dev/zero");
    for unknown in ["null::2", "null::0", "null::01", "full", "../etc/passwd"] {
        assert_mentions(allocate(&[unknown]).unwrap_err(), &["has no device", unknown]);
    }
}

#[test]
fn follows_hot_plug_and_offers_each_device_once() {
    let host = Host::running(&[]);
    let [first, second, twin, plain, glob] =
        ["tty0", "tty1", "tty2", "tty3", "tty*"].map(|name| host.scratch(name).to_str().unwrap().to_owned());
    let share = host.spawn(&["share", NULL, &glob]);
    share.says("no device file matches");

    fs::write(plain, "").unwrap();
    symlink("/dev/null", &first).unwrap();
    symlink("/dev/null", &twin).unwrap();
    symlink("/dev/zero", &second).unwrap();
    host.offers(NULL, &[&first, &second]);
    fs::remove_file(&second).unwrap();
    host.offers(NULL, &[&first]);
}

#[test]
fn waits_for_its_host_follows_restarts_and_leaves_cleanly() {
    let mut host = Host::stopped(&[]);
    let mut share = host.spawn(&["share", NULL, "/dev/null"]);
    share.says("retrying");
    for _ in 0..3 {
        host.start();
        host.offers(NULL, &["null"]);
    }
    share.signal(Signal::TERM);
    assert_eq!(share.exit_code(), Some(0));
    host.has_no_plugins();
}

#[test]
fn registers_again_with_a_host_that_dropped_its_stream() {
    let host = Host::stopped(&[]);
    fs::create_dir_all(host.device_plugins("")).unwrap();
    let (called, calls) = crossbeam_channel::unbounded();
    let kubelet = Service::new(&Pool::new("kubelet", 1)).unary(&REGISTER, move |request| {
        called.send(request.endpoint).unwrap();
        Ok(Default::default())
    });
    let _kubelet = kubelet.serve(&host.device_plugins("kubelet.sock"), 0o700).unwrap();
    let share = host.spawn(&["share", NULL, host.scratch("tty*").to_str().unwrap()]);
    let socket = host.device_plugins(&calls.recv_timeout(PATIENCE).unwrap());
    share.says("registered");

    let (delivered, lists) = crossbeam_channel::unbounded();
    let connection = Connection::to_path(&socket, PATIENCE, &Cancel::never()).unwrap();
    connection.subscribe(&LIST_AND_WATCH, &Default::default(), move |_| tell(&delivered, ()));
    lists.recv_timeout(PATIENCE).unwrap();
    drop(connection);
    symlink("/dev/null", host.scratch("tty0")).unwrap();
    assert_eq!(host.device_plugins(&calls.recv_timeout(PATIENCE).unwrap()), socket);
}

#[test]
fn a_killed_process_is_unavailable_until_its_successor_clears_it_away() {
    let host = Host::running(&[NO_PASSES]);
    let killed = host.spawn(&["share", NULL, "/dev/null"]);
    let socket = active_socket(&host);
    drop(killed);
    host.blames(&socket, "Unavailable", "nothing listens");
    host.offers(NULL, &[]);

    let _successor = host.spawn(&["share", NULL, "/dev/null"]);
    assert_ne!(active_socket(&host), socket);
    host.offers(NULL, &["null"]);
}

#[test]
fn a_frozen_process_is_unavailable_until_it_wakes() {
    let host = Host::running(&["--probe-period=20ms", "--call-timeout=500ms"]);
    let share = host.spawn(&["share", NULL, "/dev/null"]);
    let socket = active_socket(&host);
    share.freeze();
    assert_eq!(host.blames(&socket, "Unavailable", "frozen")["pid"], share.pid());
    host.offers(NULL, &[]);
    share.signal(Signal::CONT);
    host.offers(NULL, &["null"]);
}

#[test]
fn bad_arguments_are_wrong_usage() {
    let host = Host::stopped(&[]);
    let cases = [
        (&["share", "null", "/dev/null"][..], "DOMAIN/NAME"),
        (&["share", NULL], "GLOB"),
        (&["share", NULL, "null"], "absolute path"),
        (&["share", NULL, "/dev/[a"], "invalid range"),
        (&["share", NULL, "/dev/null", "--count=0"], "--count"),
    ];
    for (arguments, cause) in cases {
        let mut share = host.spawn(arguments);
        assert_eq!(share.exit_code(), Some(2));
        share.says(cause);
    }
}

#[test]
fn a_check_says_what_matches_and_offers_nothing() {
    let host = Host::running(&[]);
    let check = |glob| host.text(&["share", "--check", GPU, glob]);
    assert_eq!(check("/dev/nul?"), "The flags are valid: offering /dev/null as example.com/gpu.\n");
    assert_mentions(check("/etc/passwd"), &["no device file matches /etc/passwd"]);
    host.cli(&["share", "--check", GPU]).fails(2, &["--path"]);
    assert_eq!(host.get("plugins").len(), 0);
}
