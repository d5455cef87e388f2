//! A member who misbehaves gets at nothing of another's, leaves nothing behind, and does not keep root from being served.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use nodeplug::rpc::Connection;
use nodeplug::rpc::protos::control::{ACQUIRE, AcquireRequest, DeviceRequest};
use nodeplug::threads::Cancel;
use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{set_thread_gid, set_thread_uid};
use serde_json::Value;

use super::MALLORY;
use super::storm::clients::{Round, Turn};
use super::storm::machine::Machine;
use super::storm::patience::retry;
use super::storm::{limits, pause_up_to};
use crate::machine::host_path;
use crate::support::*;

pub const BAD_ROUNDS: &[Round<Machine>] = &[
    Round("floods up to a member's limit, with root served", flood),
    Round("heaps of abandoned connections, with root served", abandon_connections),
    Round("frozen and killed clients, with root served", freeze_and_kill_clients),
];
pub const VICTIMS_ROUNDS: &[Round<Machine>] =
    &[Round("grants that another member tries to take", resist_theft)];

/// Of one member.
const MAX_WAITING: usize = 256;
const EXCESS: usize = 20;
/// No plugin has it, so a request for it waits for as long as it may.
const ABSENT: &str = "example.com/absent";

/// The daemon takes the connections that `connect` makes for the turn's user's.
fn connect_as_user<T: Send>(turn: &Turn<Machine>, connect: impl FnOnce() -> T + Send) -> T {
    let user = turn.user.unwrap();
    let become_user_and_connect = || {
        set_thread_gid(Gid::from_raw(user.gid)).unwrap();
        set_thread_uid(Uid::from_raw(user.uid)).unwrap();
        connect()
    };
    thread::scope(|scope| scope.spawn(become_user_and_connect).join().unwrap())
}

fn flood(turn: &Turn<Machine>) -> bool {
    let socket = turn.host().scratch("run/control.sock");
    let Ok(connection) = connect_as_user(turn, || Connection::to_daemon(&socket)) else { return false };
    let ask = |number, cancel| {
        let request = AcquireRequest {
            name: format!("{}-{number}", turn.name),
            devices: vec![DeviceRequest { resource: ABSENT.into(), count: 1, ..Default::default() }],
            wait_millis: 600_000,
            ..Default::default()
        };
        connection.call(&ACQUIRE, &request, Duration::from_secs(600), &cancel).unwrap_err().to_string()
    };
    let waiting = || {
        let mut waiting = turn.list("grants");
        waiting.retain(|grant| grant["uid"] == MALLORY.uid && grant["state"] == "Waiting");
        let names = Vec::from_iter(waiting.iter().map(|request| request["name"].as_str().unwrap()));
        assert!(names.len() <= MAX_WAITING, "{} requests of one member wait: {names:?}", names.len());
        names.len()
    };
    let errors = thread::scope(|scope| {
        let (keep_asking, cancel) = Cancel::pair();
        let start = |number| {
            let cancel = cancel.clone();
            scope.spawn(move || ask(number, cancel))
        };
        let requests = Vec::from_iter((0..MAX_WAITING + EXCESS).map(start));
        // They all end if the daemon is killed.
        retry(|| requests.iter().filter(|request| request.is_finished()).count(), |ended| *ended >= EXCESS);
        waiting();
        serve_root(turn);
        drop(keep_asking);
        Vec::from_iter(requests.into_iter().map(|request| request.join().unwrap()))
    });
    // A request lives as long as its connection.
    drop(connection);
    retry(waiting, |waiting| *waiting == 0);
    errors.iter().any(|error| error.contains("you have 256 waiting requests"))
}

/// Each says nothing, or stops somewhere in the start of HTTP/2.
fn abandon_connections(turn: &Turn<Machine>) -> bool {
    const START: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x40\x01\x04\0\0\0\x01";
    let socket = turn.host().scratch("run/control.sock");
    let connect = || Vec::from_iter((0..100).filter_map(|_| UnixStream::connect(&socket).ok()));
    let connections = connect_as_user(turn, connect);
    for mut connection in &connections {
        // The daemon may have closed it.
        let _ = connection.write_all(&START[..fastrand::usize(..=START.len())]);
    }
    serve_root(turn);
    !connections.is_empty()
}

fn freeze_and_kill_clients(turn: &Turn<Machine>) -> bool {
    let output_dir = tempfile::tempdir().unwrap();
    let start = |arguments: &[&str]| Process::spawn(&mut turn.command(arguments), output_dir.path());
    let device = format!("--device={}=1", limits::RESOURCE);
    let clients = [
        start(&["run", &turn.name, &device, "--wait", "--", "sleep", "600"]),
        start(&["acquire", &format!("{}-waiter", turn.name), &format!("--device={ABSENT}=1"), "--wait"]),
        start(&["events", "--follow"]),
    ];
    pause_up_to(300);
    clients.iter().for_each(|client| client.signal(Signal::STOP));
    serve_root(turn);
    let was_known = !turn.grant().is_null();
    drop(clients);
    // Nobody releases it.
    turn.await_end_of_grant();
    was_known
}

fn resist_theft(turn: &Turn<Machine>) -> bool {
    let name = &turn.name;
    turn.apply_claim(name, "");
    let flags = [&*format!("--volume={name}:/data"), &format!("--device={}=1", limits::RESOURCE)];
    let grant = turn.acquire(name, &flags);
    if let Some(grant) = &grant {
        let thief = Turn { user: Some(MALLORY), name: format!("{name}-thief"), ..*turn };
        let device = format!("--device-id={}={}", limits::RESOURCE, ids(grant)[0]);
        let attempts: [&[&str]; 8] = [
            &["release", name],
            &["release", name, "--force"],
            &["cancel", name, "--force"],
            &["acquire", name, flags[0], flags[1]],
            &["acquire", &thief.name, flags[0]],
            &["acquire", &thief.name, &device],
            &["snapshot", name, &thief.name],
            &["delete", "pvc", name, "--force"],
        ];
        for arguments in attempts {
            assert_eq!(thief.cli(arguments).code, Some(1), "another member may {arguments:?}");
        }
        // The command leaves its request behind if the daemon dies before the refusal. It must have no data.
        let is_of_thief = |snapshot: &Value| snapshot["metadata"]["name"] == *thief.name;
        if let Some(request) = thief.list("volumesnapshots").into_iter().find(is_of_thief) {
            assert!(request["status"]["boundVolumeSnapshotContentName"].is_null(), "{request}");
            thief.delete("volumesnapshot", &thief.name);
        }
        for path in [turn.host().scratch(&format!("cdi/nodeplug.local-grant_{name}.json")), host_path(grant)]
        {
            let may_read = |turn: &Turn<Machine>| {
                Run::of(turn.as_user(command("test", &["-r"])).arg(&path)).code == Some(0)
            };
            assert_eq!([turn, &thief].map(may_read), [true, false], "{path:?}");
        }
        let kept = turn.grant();
        assert_eq!((&kept["state"], ids(&kept)), (&grant["state"], ids(grant)), "{kept}");
    }
    turn.release(name);
    turn.delete("pvc", name);
    grant.is_some()
}

/// The member goes on misbehaving until root has had a status, a place in the queue and a device.
fn serve_root(turn: &Turn<Machine>) {
    let root = Turn { user: None, name: format!("{}-root", turn.name), ..*turn };
    root.insist(&["status"]);
    let output_dir = tempfile::tempdir().unwrap();
    let mut wait = root.command(&[
        "acquire",
        &format!("{}-waits", root.name),
        &format!("--device={ABSENT}=1"),
        "--wait",
    ]);
    let _waiter = Process::spawn(&mut wait, output_dir.path());
    let is_waiter = |grant: &Value| grant["name"] == format!("{}-waits", root.name);
    retry(|| root.list("grants").iter().any(is_waiter), |waits| *waits);
    root.insist(&["acquire", &root.name, &format!("--device={}=1", limits::RESOURCE), "--wait=5s"]);
    root.release(&root.name);
}
