//! The two sockets that container engines reach: the runtime's and the volume driver's.

use std::collections::HashSet;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use super::mutator::Mutator;
use super::{assert_mixed, assert_unharmed};
use crate::support::*;

const ANNOTATIONS: [&str; 4] = [
    "device=example.com/gpu=1,wait=1ms",
    "device-id=example.com/gpu=299,device=example.com/gpu",
    "device=gpu=2,where=device.driver in ['a,b', r'\\'],claim=ml/c,claim-template=t",
    "volume=ml/data:/var/lib/db:ro,fs-group=5000",
];
/// The bytes before a message, which give its length.
const LENGTH_BYTES: usize = 8;

/// Returns all that the daemon answers. If the request `may_be_cut`, it hangs up, so that the daemon does not wait for
/// the rest.
fn exchange(socket: &Path, request: &[u8], may_be_cut: bool) -> Vec<u8> {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // The daemon need not read all of a request that it refuses, and the connection is then reset.
    let _ = stream.write_all(request);
    if may_be_cut {
        let _ = stream.shutdown(Shutdown::Write);
    }
    let mut answer = Vec::new();
    let end = stream.read_to_end(&mut answer).map_err(|cause| cause.kind());
    assert_ne!(end, Err(ErrorKind::WouldBlock), "{} has hung", request.escape_ascii());
    answer
}

fn create(annotation: &str, nonce: usize, change: impl FnOnce(Value) -> Value) -> Value {
    let config = change(json!({
        "annotations": { "nodeplug.local/request": annotation },
        "process": { "env": ["PATH=/bin", "IDS=old"], "user": { "uid": 7, "gid": 7 } },
        "mounts": [{ "destination": "/proc" }],
        "hooks": { "createRuntime": [{ "path": "/theirs" }] },
        "linux": { "devices": [{ "path": "/dev/null" }], "resources": { "devices": [] }, "namespaces": [{ "type": "pid" }] },
    }));
    // A wait that has become longer is over already.
    let waited_millis = 3_600_000;
    json!({ "Create": {
        "container": "c1", "nonce": nonce, "config": config.to_string(),
        "is_rootless": false, "will_attach": nonce.is_multiple_of(2), "waited_millis": waited_millis,
    } })
}

fn framed(message: &Value) -> Vec<u8> {
    let text = message.to_string();
    [&(text.len() as u64).to_be_bytes(), text.as_bytes()].concat()
}

#[test]
fn any_request_of_a_runtime_is_answered_and_a_refused_one_holds_nothing() {
    let mut mutator = Mutator::seeded();
    let rounds = mutator.rounds(300);
    // Each grant lasts as long as its runtime, which is this test.
    let ids = Vec::from_iter(rounds.clone().map(|number| number.to_string()));
    let (host, _plugin) = Host::with_gpus(&[], &Vec::from_iter(ids.iter().map(String::as_str)));
    let socket = host.scratch("run/runtime.sock");
    // No grant has this name, so no process is attached, whichever the request comes to name.
    let attach = json!({ "Attach": {
        "grant": { "name": "absent", "token": 1 }, "container": "c1", "container_pid": 0, "caller_pid": 0,
    } });

    let mut were_accepted = Vec::new();
    let mut granted = HashSet::new();
    let mut late_refusals = 0;
    for round in rounds {
        let valid = create(ANNOTATIONS[0], round, |config| config);
        let changed_part =
            *mutator.pick(&["annotation", "annotation", "config", "create", "attach", "bytes"]);
        let request = match changed_part {
            "annotation" => {
                let annotation = *mutator.pick(&ANNOTATIONS);
                framed(&create(&mutator.text(annotation), round, |config| config))
            }
            "config" => framed(&create(ANNOTATIONS[0], round, |config| mutator.document(&config))),
            "create" => framed(&mutator.document(&valid)),
            "attach" => framed(&mutator.document(&attach)),
            _ => mutator.bytes(&framed(&valid)),
        };
        let answer = exchange(&socket, &request, changed_part == "bytes");
        if request.len() < LENGTH_BYTES {
            assert!(answer.is_empty());
            continue;
        }
        let shown = request.escape_ascii().to_string();
        let reply: Value = serde_json::from_slice(answer.get(LENGTH_BYTES..).expect(&shown)).unwrap();
        let grant = reply["Created"]["grant"]["name"].as_str();
        were_accepted.push(grant.is_some());
        if let Some(name) = grant {
            granted.insert(name.to_owned());
        } else {
            // These two can come after the acquire. A real runtime ends then, which releases the grant.
            let reason = reply["Refused"]["reason"].as_str().expect(&shown);
            late_refusals += usize::from(reason.contains("config.json") || reason.contains("withdrawn"));
        }
    }
    assert_mixed(&were_accepted);
    assert_unharmed(&host);
    let held = host.get("grants").len();
    assert!((granted.len()..=granted.len() + late_refusals).contains(&held), "{held} grants are held");
}

#[test]
fn any_request_to_the_volume_driver_is_answered_and_a_refused_one_creates_nothing() {
    let mut mutator = Mutator::seeded();
    let mut host = Host::for_engines(&[]);
    host.start();
    // A claim of this class is not provisioned until it is mounted, which fails for want of a driver.
    let late = class("late", "volumeBindingMode: WaitForFirstConsumer");
    host.apply(&(late + &claim("ml/data", "1Gi", "storageClassName: late"))).succeeds();
    let socket = host.scratch("plugins/nodeplug.sock");
    let docker = host.docker();
    let calls = [
        ("Create", json!({ "Name": "new", "Opts": { "class": "late", "size": "1.5Gi" } })),
        ("Create", json!({ "Name": "alias", "Opts": { "claim": "ml/data" } })),
        ("Create", json!({ "Name": "copy", "Opts": { "clone": "ml/data", "class": "late" } })),
        ("Create", json!({ "Name": "restored", "Opts": { "snapshot": "ml/before" } })),
        ("Get", json!({ "Name": "new" })),
        ("Mount", json!({ "Name": "new", "ID": "c1" })),
        ("Unmount", json!({ "Name": "new", "ID": "c1" })),
        ("Remove", json!({ "Name": "new" })),
    ];

    let mut were_accepted = Vec::new();
    for _ in mutator.rounds(250) {
        let (verb, valid) = mutator.pick(&calls);
        let changes_bytes = mutator.one_in(4);
        let body = if changes_bytes { valid.clone() } else { mutator.document(valid) }.to_string();
        let head =
            format!("POST /VolumeDriver.{verb} HTTP/1.1\r\nHost: plugin\r\nContent-Length: {}", body.len());
        let mut request = format!("{head}\r\n\r\n{body}").into_bytes();
        if changes_bytes {
            request = mutator.bytes(&request);
        }
        let answer = exchange(&socket, &request, changes_bytes);
        let shown = request.escape_ascii();
        // Only Docker gets a close without an answer, and a changed header makes the request look like Docker's.
        assert!(answer.starts_with(b"HTTP/1.1 ") || (changes_bytes && answer.is_empty()), "{shown}");
        let was_accepted = answer.starts_with(b"HTTP/1.1 200");
        were_accepted.push(was_accepted);
        let names = docker.names();
        assert!(was_accepted || names.is_empty(), "{shown} has created {names:?}");
        for name in names {
            host.podman().call("Remove", &name, "").unwrap();
        }
    }
    assert_mixed(&were_accepted);
    assert_unharmed(&host);
    assert_eq!(host.get("pvc").len(), 1);
}
