//! No member takes, uses or reads what is another's, nor uses the daemon up for the others.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use nodeplug::rpc::protos::control::{ACQUIRE, AcquireRequest, DeviceRequest};
use nodeplug::rpc::{CallError, Connection};
use nodeplug::threads::Cancel;
use serde_json::json;

use crate::machine::{DATA, NOBODY, as_member, open_host, open_host_with};
use crate::support::*;

const ALICE: u32 = 60_001;
const BOB: u32 = 60_002;
const STANDING: &str = "--grant=web,device=example.com/gpu=1";

fn apply_as(host: &Host, uid: u32, manifest: &str) -> Run {
    fs::write(host.scratch("manifest"), manifest).unwrap();
    Run::of(&mut as_member(host, uid, &["apply", "-f", host.scratch("manifest").to_str().unwrap()]))
}

fn owned_by(uid: u32, manifest: &str) -> String {
    manifest.replace("metadata: {", &format!("metadata: {{annotations: {{nodeplug.local/owner: '{uid}'}}, "))
}

fn sleeper(host: &Host, uid: u32) -> Process {
    Process::spawn(Command::new("sleep").arg("600").uid(uid).gid(NOBODY), &host.scratch(""))
}

/// Runs the grant's OCI hook as this user.
fn start_container(host: &Host, grant: &str, uid: u32, container: &Process) -> Run {
    fs::write(host.scratch("oci-state"), json!({"id": "box", "pid": container.pid()}).to_string()).unwrap();
    let hook = host.edits(grant)["hooks"][0]["args"].clone();
    let arguments: Vec<_> =
        hook.as_array().unwrap()[1..].iter().map(|argument| argument.as_str().unwrap()).collect();
    Run::of(
        command(&host.program, &arguments)
            .uid(uid)
            .gid(NOBODY)
            .stdin(File::open(host.scratch("oci-state")).unwrap()),
    )
}

/// The daemon takes the connection for this user's, and for this process's, which is root's.
fn connect_as(host: &Host, uid: u32) -> Connection {
    // gRPC's threads must not be started by the thread below.
    host.control();
    let connect = || {
        rustix::thread::set_thread_gid(rustix::process::Gid::from_raw(NOBODY)).unwrap();
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid)).unwrap();
        Connection::to_daemon(&host.scratch("run/control.sock")).unwrap()
    };
    thread::scope(|scope| scope.spawn(connect).join().unwrap())
}

fn acquire(connection: &Connection, request: AcquireRequest) -> Result<(), CallError> {
    connection.call(&ACQUIRE, &request, 3 * PATIENCE, &Cancel::never()).map(drop)
}

fn request(name: &str, resource: &str) -> AcquireRequest {
    let devices = vec![DeviceRequest { resource: resource.into(), count: 1, ..Default::default() }];
    AcquireRequest { name: name.into(), devices, ..Default::default() }
}

#[test]
fn a_reserved_volume_goes_only_to_a_claim_that_root_applies() {
    let host = open_host();
    host.apply(&host.volume("salaries", "1Gi", "claimRef: {namespace: default, name: data}")).succeeds();
    let forged = claim("data", "1Gi", "")
        .replace("metadata: {", "metadata: {annotations: {nodeplug.local/given-by-admin: 'yes'}, ");
    for manifest in [claim("data", "1Gi", "volumeName: salaries"), forged] {
        apply_as(&host, BOB, &manifest).succeeds();
        host.apply(&host.text(&["get", "pvc", "-o", "json"])).succeeds();
        Run::of(&mut as_member(&host, BOB, &["acquire", "peek", DATA])).fails(1, &["is reserved"]);
        host.text(&["delete", "pvc", "data"]);
    }
    host.apply(&owned_by(ALICE, &claim("data", "1Gi", ""))).succeeds();
    Run::of(&mut as_member(&host, ALICE, &["acquire", "payroll", DATA])).succeeds();
}

#[test]
fn a_members_claim_leads_only_to_their_own_secrets() {
    let host = open_host();
    let _driver = host.plug_driver(Traits::default());
    let with_secret = |name, purpose: &str, namespace: &str| {
        let prefix = format!("csi.storage.k8s.io/{purpose}secret");
        class(
            name,
            &format!(
                "parameters: {{{prefix}-name: key, {prefix}-namespace: '{namespace}'}}, mountOptions: [password=hunter22]"
            ),
        )
    };
    let classes =
        with_secret("each", "node-publish-", "${pvc.namespace}") + &with_secret("common", "", "roots");
    host.apply(&(classes + &owned_by(ALICE, &secret("alice/key", "hers")) + &secret("roots/key", "ours")))
        .succeeds();

    for name in ["alice/his", "roots/his"] {
        apply_as(&host, BOB, &claim(name, "1Gi", "storageClassName: each")).succeeds();
        host.claim_says(name, &format!("is not user {BOB}'s"));
    }
    let by_annotation = with_secret("chosen", "node-publish-", "roots")
        .replace("name: key", "name: \"${pvc.annotations['key']}\"");
    let given = owned_by(BOB, &claim("given", "1Gi", "storageClassName: chosen"));
    host.apply(&(by_annotation + &given)).succeeds();
    apply_as(&host, BOB, &given.replace("annotations: {", "annotations: {key: key, ")).succeeds();
    host.claim_says("given", &format!("is not user {BOB}'s"));
    apply_as(&host, ALICE, &claim("alice/hers", "1Gi", "storageClassName: each")).succeeds();
    host.bound("alice/hers");
    apply_as(&host, BOB, &claim("his", "1Gi", "storageClassName: common")).succeeds();
    host.bound("his");
    host.apply(&owned_by(ALICE, &secret("roots/key", "hers now"))).succeeds();
    Run::of(&mut as_member(&host, BOB, &["acquire", "db", "--volume=his:/data"])).fails(1, &["is not user"]);

    for kind in ["sc", "pv"] {
        let listed = Run::of(&mut as_member(&host, BOB, &["get", kind, "-o", "json"])).succeeds();
        assert!(listed.contains("password=***") && !listed.contains("hunter22"), "{listed}");
    }
}

#[test]
fn only_its_user_reads_a_grants_variables_or_starts_containers_with_it() {
    let host = open_host_with(&[STANDING]);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b", "c", "d"]));
    host.text(&["acquire", "roots", &gpus(1)]);
    let _job = host.spawn(&["run", "job", &gpus(1), "--", "sleep", "600"]);
    Run::of(&mut as_member(&host, ALICE, &["acquire", "hers", &gpus(1)])).succeeds();
    host.grant_is("job", "Ready");
    host.text(&["wait"]);
    let may_read = |grant: &str, uid, gid| {
        let spec = host.scratch(&format!("cdi/nodeplug.local-grant_{grant}.json"));
        Run::of(Command::new("cat").arg(spec).uid(uid).gid(gid)).code == Some(0)
    };
    for (grant, users) in
        [("roots", [false, false]), ("job", [false, false]), ("hers", [true, false]), ("web", [true, true])]
    {
        assert_eq!([ALICE, BOB].map(|uid| may_read(grant, uid, NOBODY)), users, "{grant}");
        assert!(!may_read(grant, 60_003, 60_003), "{grant}");
        let starts = |uid| start_container(&host, grant, uid, &sleeper(&host, uid)).code == Some(0);
        assert_eq!([ALICE, BOB].map(starts), users, "{grant}");
    }
    host.set_flags(&[STANDING, "--control-group=60003"]);
    host.text(&["reload"]);
    until(|| may_read("web", 60_003, 60_003) && !may_read("web", ALICE, NOBODY));
}

#[test]
fn a_members_grant_does_not_pass_for_a_standing_grant_of_its_name() {
    let host = open_host();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    Run::of(&mut as_member(&host, BOB, &["acquire", "web", &gpus(1)])).succeeds();
    host.set_flags(&[STANDING, &format!("--control-group={NOBODY}")]);
    host.text(&["reload"]);
    host.cli(&["wait", "web", "--timeout=50ms"]).fails(1, &["the name is taken"]);
    host.text(&["release", "web"]);
    host.text(&["wait", "web"]);
}

#[test]
fn a_member_neither_names_nor_ends_another_users_process() {
    let host = open_host();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    Run::of(&mut as_member(&host, BOB, &["acquire", "his", &gpus(1)])).succeeds();
    let [mut of_root, of_alice, mut of_bob] = [0, ALICE, BOB].map(|uid| sleeper(&host, uid));
    for other in [&of_root, &of_alice] {
        start_container(&host, "his", BOB, other).fails(1, &["is another user's"]);
    }
    let job = AcquireRequest { tied_to_caller: true, ..request("job", GPU) };
    assert_mentions(acquire(&connect_as(&host, BOB), job).unwrap_err(), &["is another user's"]);

    start_container(&host, "his", 0, &of_root).succeeds();
    start_container(&host, "his", BOB, &of_bob).succeeds();
    let force = || Run::of(&mut as_member(&host, BOB, &["release", "his", "--force"]));
    force().fails(1, &["only root may end it"]);
    assert!(of_root.is_running() && of_bob.is_running());
    drop(of_root);
    force().succeeds();
    assert!(!of_bob.is_running());
    host.holds_nothing();
}

#[test]
fn a_member_does_not_end_a_container_that_root_has_restored() {
    let host = open_host();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    let mut roots = sleeper(&host, 0);
    host.acquire("db", 1);
    host.restore_with_crun("db", &roots);
    // The container is restored only after its grant has gone.
    let (crun, aside) = (host.scratch("crun"), host.scratch("checkpoint"));
    fs::rename(&crun, &aside).unwrap();
    host.text(&["release", "db"]);
    fs::rename(&aside, &crun).unwrap();

    for arguments in [&["acquire", "db", &gpus(1)], &["release", "db", "--force"]] {
        Run::of(&mut as_member(&host, ALICE, arguments)).succeeds();
    }
    assert!(roots.is_running());

    Run::of(&mut as_member(&host, ALICE, &["acquire", "hers", &gpus(1)])).succeeds();
    host.restore_with_crun("hers", &roots);
    Run::of(&mut as_member(&host, ALICE, &["release", "hers", "--force"])).fails(1, &["only root may end"]);
    assert!(roots.is_running());
    drop(roots);
    host.holds_nothing();
}

#[test]
fn a_member_at_their_limit_of_grants_leaves_room_for_the_rest() {
    let host = open_host();
    let _share = host.spawn(&["share", GPU, "/dev/null", "--count=2000"]);
    host.text(&["acquire", "first", &gpus(1), "--wait"]);
    let bob = connect_as(&host, BOB);
    (0..1024).for_each(|number| acquire(&bob, request(&format!("b{number}"), GPU)).unwrap());
    assert_mentions(acquire(&bob, request("more", GPU)).unwrap_err(), &["you have 1024 grants already"]);
    for uid in [0, ALICE] {
        Run::of(&mut as_member(&host, uid, &["acquire", &format!("of{uid}"), &gpus(1)])).succeeds();
    }
}

#[test]
fn a_member_at_their_limit_of_waiting_requests_or_bytes_leaves_room_for_the_rest() {
    let large = |name: &str| {
        let mut large = request(name, GPU);
        large.devices[0].ids = (0..1000).map(|number| format!("{number:03000}")).collect();
        large
    };
    let small = |name: &str| request(name, GPU);
    type Make<'a> = &'a (dyn Fn(&str) -> AcquireRequest + Sync);
    for (make, room, refusal) in
        [(&small as Make, 256, "you have 256 waiting requests"), (&large, 2, "may hold 8 MiB")]
    {
        let mut host = open_host();
        let bob = connect_as(&host, BOB);
        let wait = |name: &str| acquire(&bob, AcquireRequest { wait_millis: 60_000, ..make(name) });
        thread::scope(|scope| {
            for number in 0..room {
                scope.spawn(move || wait(&format!("b{number}")));
            }
            eventually(|| host.get("grants").len(), |waiting| *waiting == room);
            assert_mentions(wait("more").unwrap_err(), &[refusal]);
            for uid in [0, ALICE] {
                let mut client = as_member(&host, uid, &["acquire", "next", &gpus(1), "--wait=50ms"]);
                Run::of(&mut client).fails(1, &["gave up waiting"]);
            }
            host.daemon = None;
        });
    }
}

#[test]
fn a_member_who_keeps_connections_open_shuts_out_only_themselves() {
    let mut host = open_host();
    host.daemon = None;
    let program = host.program.to_str().unwrap();
    host.daemon = Some(Process::spawn(
        &mut command("prlimit", &["--nofile=256", program, &host.flagfile, "serve"]),
        &host.scratch(""),
    ));
    until(|| host.try_control().is_some());
    let held: Vec<_> = (0..200).map(|_| connect_as(&host, BOB)).collect();
    Run::of(&mut as_member(&host, BOB, &["status"])).fails(1, &["too many connections"]);
    for uid in [0, ALICE] {
        Run::of(&mut as_member(&host, uid, &["status"])).succeeds();
    }
    drop(held);
    until(|| Run::of(&mut as_member(&host, BOB, &["status"])).code == Some(0));
}
