//! The shell library and the example hooks.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use nodeplug::rpc::Code;
use serde_json::json;

use super::*;
use crate::support::*;

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/hooks");

/// Runs a hook that sources the library and has these `handlers`.
fn with_library(handlers: &str, contexts: &Value) -> Run {
    let host = Host::stopped(&[]);
    let config = "__config__() { echo onStartup: 1; }";
    host.put(
        "hook",
        0o755,
        &format!("#!/bin/bash\nsource {SHIPPED}/shell_lib.sh\n{config}\n{handlers}\nhook::run \"$@\"\n"),
    );
    fs::write(host.scratch("contexts"), contexts.to_string()).unwrap();
    host.cli(&["hook", "run", "hook", "--context", host.scratch("contexts").to_str().unwrap()])
}

fn with_example(name: &str, flags: &[&str]) -> Host {
    let mut host = Host::stopped(&[]);
    let programs = [&host.scratch("hooks/.bin"), Path::new(PROGRAM).parent().unwrap()]
        .map(|dir| dir.display().to_string());
    let path = format!("--hook-env=PATH={}:{}", programs.join(":"), std::env::var("PATH").unwrap());
    host.set_flags(
        &[&[&*path, &format!("--hook-env=NODEPLUG_SHELL_LIB={SHIPPED}/shell_lib.sh")], flags].concat(),
    );
    host.put(name, 0o755, &fs::read_to_string(format!("{SHIPPED}/examples/{name}")).unwrap());
    host.start();
    host.hook_is(name, "Ready", "");
    host
}

#[test]
fn each_context_goes_to_its_most_specific_handler() {
    let watch = |binding, event| json!({"binding": binding, "type": "Event", "watchEvent": event});
    let typed =
        |binding, kind| json!({"binding": binding, "type": kind, "groupName": "g", "event": {"type": "T"}});
    let cases = [
        (json!({"binding": "onStartup"}), "__on_startup"),
        (typed("a", "NodeplugEvent"), "__on_nodeplug::a::T"),
        (typed("b", "NodeplugEvent"), "__on_nodeplug::b"),
        (typed("a", "Schedule"), "__on_schedule::a"),
        (typed("a", "Group"), "__on_group::g"),
        (typed("a", "Synchronization"), "__on_kubernetes::a::synchronization"),
        (watch("a", "Added"), "__on_kubernetes::a::added"),
        (watch("a", "Modified"), "__on_kubernetes::a::added_or_modified"),
        (watch("a", "Deleted"), "__on_kubernetes::a"),
        (typed("a", "Validating"), "__on_validating::a"),
        (typed("a", "Mutating"), "__on_mutating::a"),
        (
            json!({"binding": "a", "type": "Conversion", "fromVersion": "x/v1", "toVersion": "v2"}),
            "__on_conversion::a::x.v1::v2",
        ),
        (typed("it's $(exit 1) *", "Schedule"), "__main__"),
    ];
    let says =
        "echo \"$FUNCNAME $BINDING_CONTEXT_CURRENT_INDEX $BINDING_CONTEXT_CURRENT_BINDING${leak-}\"; leak=1";
    let handlers: Vec<_> = cases.iter().map(|(_, handler)| format!("{handler}() {{ {says}; }}")).collect();
    let printed =
        with_library(&handlers.join("\n"), &cases.iter().map(|case| case.0.clone()).collect()).succeeds();
    let line = |(index, (context, handler)): (usize, &(Value, &str))| {
        format!("{handler} {index} {}", context["binding"].as_str().unwrap())
    };
    assert_eq!(printed.lines().collect::<Vec<_>>(), cases.iter().enumerate().map(line).collect::<Vec<_>>());

    let twice = json!([typed("a", "Schedule"), typed("a", "Schedule")]);
    with_library("", &twice).fails(1, &["define one of: __on_schedule::a __main__"]);
    let failed = with_library("__main__() { echo once; false; echo never; }", &twice);
    failed.fails(1, &["hooks/hook, line 4: exit status 1"]);
    assert_eq!(failed.stdout, "once\n");
}

#[test]
fn the_context_functions_read_paths() {
    let context = json!({"binding": "b", "a": {"list": [{"id": "x y"}], "k.io/n": 1, "da-sh": true, "no": false, "nil": null}});
    let cases = [
        ("context::get a.list.0.id", "x y"),
        ("context::get --required 'a.list[0].id'", "x y"),
        ("context::get 'a.\"k.io/n\"'; context::get \"a.'k.io/n'\"", "1\n1"),
        ("context::get a.absent", "null"),
        ("context::get --required a.absent || echo refused", "refused"),
        ("context::jq -c '.a.list'; context::global::jq length", "[{\"id\":\"x y\"}]\n1"),
        (
            "for it in a a.nil a.list.0 a.list.1 a.absent x.y; do context::has $it && echo $it; done; :",
            "a\na.nil\na.list.0",
        ),
        (
            "for it in da-sh no nil; do for is in true false null; do context::is_$is a.$it && echo $is; done; done; :",
            "true\nfalse\nnull",
        ),
    ];
    let (commands, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let printed = with_library(&format!("__main__() {{\n{}\n}}", commands.join("\n")), &context).succeeds();
    assert_eq!(printed, expected.join("\n") + "\n");
}

#[test]
fn the_paging_example_posts_an_unhealthy_device() {
    let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
    webhook.set_nonblocking(true).unwrap();
    let url = format!("--hook-env=WEBHOOK_URL=http://{}/secret", webhook.local_addr().unwrap());
    let host = with_example("page-on-bad-device.sh", &[&url]);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b!"]));

    let (mut stream, _) = eventually(|| webhook.accept(), Result::is_ok).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let request: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| line != "}").collect();
    stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    assert_mentions(
        request.join("\n"),
        &["POST /secret", "\"text\": ", "device b of example.com/gpu is unhealthy"],
    );
    host.hook("page-on-bad-device.sh", |hook| hook["lastRun"]["result"] == "Succeeded");
}

#[test]
fn the_reset_example_resets_only_its_own_resource() {
    let host = with_example("reset-released-gpus.sh", &[]);
    host.script(".bin/nvidia-smi", "echo \"$@\" >>resets");
    let _plugins = [("gpu", GPU), ("nvidia", "nvidia.com/gpu")]
        .map(|(socket, it)| host.plug(socket, Fake::device(it, &["a", "b"])));
    host.text(&["run", &gpus(1), "--", "true"]);
    host.text(&["run", &gpus(1), "--device=nvidia.com/gpu=2", "--", "true"]);
    host.holds_nothing();
    assert_eq!(host.lines("resets"), ["--gpu-reset --id=a,b"]);
}

#[test]
fn the_metering_example_counts_devices_by_user() {
    let host = with_example("meter-devices.sh", &[ANY_PORT]);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    host.acquire("job", 2);
    let user = host.grant_is("job", "Ready")["user"].clone();
    let labels = format!("{{hook=\"meter-devices.sh\",resource=\"{GPU}\",user={user}}} 2");
    let page = || fetch(host.metrics_address(), "/metrics/hooks").1;
    eventually(page, |page| page.contains(&format!("devices_acquired_total{labels}")));
    host.cli(&["hook", "run", "meter-devices.sh"]).fails(0, &[&format!("devices_held{labels}")]);
}

#[test]
fn the_snapshot_example_keeps_the_last_seven_of_its_own() {
    let host = with_example("keep-daily-snapshots.sh", &[]);
    let driver = host.plug_driver(Traits::default());
    let labelled = |name| {
        claim(name, "1Gi", "storageClassName: fast")
            .replace("metadata: {", "metadata: {labels: {snapshots: daily}, ")
    };
    // The first claim gets this volume, of which no snapshot can be taken.
    let disk =
        host.volume("disk", "1Gi", "storageClassName: fast, claimRef: {name: broken, namespace: default}");
    let theirs =
        labelled("theirs").replace("labels:", "annotations: {nodeplug.local/owner: '4000001'}, labels:");
    let others = [disk, class("fast", ""), claim("plain", "1Gi", "storageClassName: fast"), theirs];
    host.apply(&(others.concat() + &labelled("broken") + &labelled("data"))).succeeds();
    host.bound("theirs");
    host.bound("data");
    let of_day = |day: u32| format!("data-daily-202001{day:02}-0123abcd");
    for name in (1..=8).map(of_day).chain(["data-by-hand".to_owned()]) {
        host.text(&["snapshot", "data", &name]);
    }
    let names_after_a_run = || -> Vec<_> {
        host.cli(&["hook", "run", "keep-daily-snapshots.sh"])
            .fails(1, &["the pvc broken, has no CSI volume"]);
        host.get("vs").iter().map(|it| it["metadata"]["name"].as_str().unwrap().to_owned()).collect()
    };

    // Snapshots that the driver has failed to take on earlier days cost none of the good ones.
    driver.upset("CreateSnapshot", Moment::Before, Fault::Fail(Code::RESOURCE_EXHAUSTED));
    for day in [9, 10] {
        host.cli(&["snapshot", "data", &of_day(day)]).fails(1, &["RESOURCE_EXHAUSTED"]);
    }
    let names = names_after_a_run();
    assert_eq!((names.len(), &names[1..8]), (9, &(2..=8).map(of_day).collect::<Vec<_>>()[..]));

    driver.mend();
    eventually(|| host.object("vs", &names[8]), |today| today["status"]["readyToUse"] == true);
    for _ in 0..2 {
        assert_eq!(names_after_a_run(), [&names[..1], &names[2..]].concat());
    }
}
