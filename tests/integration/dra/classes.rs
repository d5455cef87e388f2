//! `--device` with a DeviceClass, and `--where`.

use nodeplug::rpc::protos::pod_resources::LIST;

use super::*;

#[test]
fn a_class_is_taken_like_a_resource_by_any_of_its_names() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    let names = [
        ("gpu", "GPU"),
        (EXTENDED, "EXAMPLE_COM_ACCELERATOR"),
        ("deviceclass.resource.kubernetes.io/gpu", "DEVICECLASS_RESOURCE_KUBERNETES_IO_GPU"),
    ];
    for (name, suffix) in names {
        let variable = format!("NODEPLUG_DEVICE_IDS_{suffix}");
        let all = format!("--device={name}=4");
        let shown = host.text(&["run", &all, "--", "printenv", &variable, "GPU_g3"]);
        assert_eq!(shown, "rack/g0,rack/g1,rack/g2,rack/g3\n1\n");
    }
    machine.holds_nothing();

    let large = where_index("in [2, 3]");
    let flags = ["--device=gpu", &large, &where_index("!= 2"), "--device=gpu=2"];
    assert_eq!(machine.acquire("My_Job", &flags), ["g0", "g1", "g3"]);
    assert_eq!(machine.acquire("My_Job", &[flags[3], flags[0], flags[2], flags[1]]), ["g0", "g1", "g3"]);
    host.cli(&["acquire", "My_Job", "--device=gpu=3"]).fails(1, &["is taken", "gpu=2, gpu=1 where"]);

    let claims = machine.claims();
    let name = claims[0]["metadata"]["name"].as_str().unwrap();
    assert!(claims.len() == 1 && name.starts_with("my-job-"), "{claims:?}");
    let grant = &host.get("grants")[0];
    assert_eq!(grant["request"][1]["where"][1], large["--where=".len()..]);
    assert_eq!([&grant["resourceClaims"][0]["name"], &grant["resourceClaims"][0]["resource"]], [name, "gpu"]);
    assert_mentions(host.text(&["get", "grants"]), &["gpu=2, gpu=1 where ...", "rack/g0, rack/g1, rack/g3"]);
    assert_mentions(&host.events("GrantAcquired")[3]["message"], &["rack/g3 of gpu"]);
    let pod = host.pod_resources(&LIST, &Default::default()).unwrap().pod_resources.remove(0);
    assert_eq!(pod.containers[0].dynamic_resources[0].claim_resources.len(), 3);

    host.cli(&["acquire", "other", "--claim", name]).fails(1, &["was made for another grant"]);
    host.text(&["release", "My_Job"]);
    assert!(machine.claims().is_empty());
}

#[test]
fn a_refusal_speaks_of_what_was_typed_and_leaves_nothing() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    machine.acquire("train", &["--device=gpu=3"]);
    let cases: [(&[&str], i32, &[&str]); 11] = [
        (&["--device=gpu=2"], 1, &["job: gpu=2: it needs 2", "3 held by the grant train", "add --wait"]),
        (&["--device=gpu=33", "--wait"], 1, &["job: gpu=33: ", "32"]),
        (&["--device=gpu", &where_index("> 9")], 1, &["job: gpu=1 where device.", "match none"]),
        (&["--device=gpu", "--where=1 +", "--wait"], 1, &["job: gpu=1 where 1 +: the selector"]),
        (&["--device=gpus"], 1, &["there is no device class gpus; did you mean gpu?"]),
        (&["--device=example.com/acelerator"], 1, &["did you mean example.com/accelerator?"]),
        (&["--device=zzz"], 1, &["nodeplug get deviceclasses"]),
        (&[&gpus(1), "--where=true", "--wait"], 1, &["a device plugin's resource"]),
        (&["--device-id=example.com/accelerator=g3"], 1, &["takes no --device-id"]),
        (&["--where=true", "--device=gpu"], 2, &["put it after --device"]),
        (&["--device=gpu", "--device-id=a/b=c", "--where=true"], 2, &["put it after --device"]),
    ];
    for (flags, code, words) in cases {
        let run = host.cli(&[&["acquire", "job"], flags].concat());
        run.fails(code, words);
        assert!(!run.stderr.contains("job-"), "{}", run.stderr);
    }
    assert_eq!(host.events("GrantFailed").len(), 2, "a shortage is no failure");
    host.text(&["release", "train"]);

    machine.plugin.fail("prepare", "*");
    host.cli(&["acquire", "job", "--device=gpu", &gpus(1)]).fails(1, &["fails gpu=1: out of order"]);
    machine.holds_nothing();
}

#[test]
fn a_plugins_resource_wins_and_a_request_waits_for_either() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    let mut for_class = machine.wait_for("first", &["--device=example.com/late"]);
    let mut for_plugin = machine.wait_for("second", &[&gpus(1)]);
    machine.api.create(CLASSES, &class("late", Some("example.com/late")));
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    assert_eq!([for_class.exit_code(), for_plugin.exit_code()], [Some(0); 2]);
    assert_eq!(granted(&host.grant_is("first", "Ready")), ["g0"]);

    machine.api.create(CLASSES, &class("shadowed", Some(GPU)));
    assert_eq!(host.acquire("third", 1), ["b"]);
    host.cli(&["acquire", "fourth", &gpus(1)]).fails(1, &["0 of 2 devices free"]);
    assert_eq!(machine.acquire("fourth", &["--device=shadowed"]), ["g1"]);
}

#[test]
fn generated_claims_outlast_a_crash_only_with_their_grants() {
    let standing = format!("--grant=web,device=gpu,{}", &where_index("in [1, 9]")[2..]);
    let mut machine = Machine::start(&[&standing]);
    machine.host.text(&["wait", "web"]);
    machine.acquire("kept", &["--device=gpu"]);

    // These are a claim that a crash has left before its allocation, a user's copy, and another node's.
    let annotated = |name: &str, node: &str, value: &str| {
        let mut claim = resource_claim(name, json!({}));
        claim["metadata"]["annotations"] = json!({ format!("{node}.nodeplug.local/generated"): value });
        machine.api.create(CLAIMS, &claim);
    };
    annotated("left", "n1", "default/left");
    annotated("copy", "n1", "default/left");
    annotated("theirs", "n2", "default/theirs");

    machine.plugin.hang();
    machine.plugin.calls();
    let _client = machine.host.spawn(&["acquire", "cut", "--device=gpu"]);
    eventually(|| machine.plugin.calls(), |calls| !calls.is_empty());
    machine.host.daemon = None;
    machine.plugin.mend();
    machine.host.start();

    let prefix =
        |claim: &Value| claim["metadata"]["name"].as_str().unwrap().split('-').next().unwrap().to_owned();
    eventually(
        || Vec::from_iter(machine.claims().iter().map(prefix)),
        |names| *names == ["copy", "kept", "theirs", "web"],
    );
    assert_eq!(granted(&machine.host.grant_is("web", "Ready")), ["g1"]);
    assert_eq!(machine.acquire("kept", &["--device=gpu"]), ["g0"]);
    assert_eq!(machine.acquire("rest", &["--device=gpu=2"]), ["g2", "g3"]);
}

#[test]
fn a_kill_at_any_step_leaks_no_claim() {
    let mut machine = Machine::start(&[]);
    // A run writes to its resource claim four times.
    for writes in 1..=4 {
        let version = machine.api.get(CLAIMS)["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
        let changes = machine.api.watch(&format!("{CLAIMS}?resourceVersion={version}"));
        let mut client = machine.host.spawn(&["run", "--device=gpu=4", "--", "true"]);
        assert_eq!(changes.take(writes).count(), writes);
        machine.host.daemon = None;
        client.exit_code();
        machine.host.start();
        machine.host.serves(&machine.host.registry("dra"));
        machine.holds_nothing();
    }
}
