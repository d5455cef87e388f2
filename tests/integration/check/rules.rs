use std::collections::BTreeSet;
use std::thread;

use super::{check, check_specimen, items, passes_all, with_verdict};
use crate::support::{PROGRAM, Run, assert_mentions, specimen};

const JSON: &str = "--output=json";

/// The specimen's words, the rules that must fail and no others, and part of the first one's reason.
const BROKEN: &[(&str, &str, &str)] = &[
    ("caller a.com/gpu never-calls", "registers", "device-plugins/ has s"),
    ("caller a.com/gpu ignores-sigterm", "stops", "still ran: specimen"),
    ("caller a.com/gpu crashes-on-unknown", "keeps-running unknown-device", "exit status: 2"),
    ("csi csi.a.com slow-info", "get-info", "no answer within 1s"),
    ("csi csi.a.com odd-type", "type", "GPUPlugin"),
    ("caller gpu", "name", "DOMAIN/NAME"),
    ("watched kubernetes.io/gpu", "name", "reserved"),
    ("csi csi_driver", "name", "not a DNS name"),
    ("dra -gpu", "name", "not valid"),
    ("caller a.com/gpu old-version", "version", "v0.3"),
    ("csi csi.a.com old-version", "version", "v0.3"),
    ("dra gpu.a.com old-version", "version", "v0.3"),
    ("csi csi.a.com scheme", "endpoint", "not an absolute path"),
    ("caller a.com/gpu long-path", "endpoint", "only 107"),
    ("dra gpu.a.com long-path", "endpoint", "only 107"),
    ("caller a.com/gpu serves-late", "serves-first", "no such socket"),
    ("csi csi.a.com serves-late", "serves-first", "no such socket"),
    ("dra gpu.a.com serves-late", "serves-first", "no such socket"),
    ("caller a.com/gpu fails-options", "options", "out of <order>"),
    ("csi csi.a.com no-node-id", "node-info", "node ID of 0 bytes"),
    ("csi csi.a.com odd-topology", "node-info", "not a valid label"),
    ("dra gpu.a.com fails-notify", "notify", "NotifyRegistrationStatus failed"),
    ("caller a.com/gpu never-lists", "lists restart", "no list has come"),
    ("caller a.com/gpu huge-list", "list-size restart", "up to 4194304"),
    ("caller a.com/gpu twin-ids", "device-ids", "listed twice"),
    ("watched a.com/gpu empty-id", "device-ids", "no ID"),
    ("caller a.com/gpu odd-health", "device-health", "\"healthy\""),
    ("caller a.com/gpu returns-odd", "device-health", "after the host's restart"),
    ("caller a.com/gpu fails-preference", "preferred-allocation", "out of <order>"),
    ("caller a.com/gpu prefers-foreign", "preferred-allocation", "\"z\""),
    ("caller a.com/gpu empty-reply", "allocate", "no container response"),
    ("caller a.com/gpu missing-device", "allocate", "/dev/no-such-device"),
    ("caller a.com/gpu plain-file", "allocate", "not a device file"),
    ("caller a.com/gpu no-path", "allocate", "lacks a path"),
    ("caller a.com/gpu odd-permissions", "allocate", "\"read\""),
    ("caller a.com/gpu relative-mount", "allocate", "\"lib\""),
    ("caller a.com/gpu odd-variable", "allocate", "\"A=B\""),
    ("caller a.com/gpu odd-cdi-name", "allocate", "\"gpu0\""),
    ("caller a.com/gpu undefined-cdi-name", "allocate", "no spec defines the CDI device a.com/none=0"),
    ("caller a.com/gpu missing-mount", "allocate", "/usr/no-such.so"),
    ("caller a.com/gpu fails-first-device", "allocate", "for \"a\""),
    ("caller a.com/gpu first-id-only", "allocate-several", "lacks a device file of \"b\""),
    ("caller a.com/gpu first-variable-only", "allocate-several", "lacks the part of IDS of \"b\""),
    ("caller a.com/gpu all-files-first-variable", "allocate-several", "lacks the part of IDS of \"b\""),
    ("caller a.com/gpu one-container-path", "allocate-several", "would both be /dev/card"),
    ("caller a.com/gpu no-file-for-last", "allocate", "for \"d\" has no device file"),
    ("caller a.com/gpu adds-first-file", "distinct-devices", "\"a\" has no device file of its own"),
    ("caller a.com/gpu fails-pre-start", "pre-start", "out of <order>"),
    ("caller a.com/gpu ends-stream", "stream-stays-open", "ended the stream"),
    ("caller a.com/gpu takes-any-id", "unknown-device", "succeeds"),
    ("csi csi.a.com fails-capabilities", "node-capabilities", "out of <order>"),
    ("dra gpu.a.com lacks-method", "services", "in v1beta1.DRAPlugin, NodeUnprepareResources"),
    ("dra gpu.a.com half-pool", "slices", "has 1 of 2 slices"),
    ("dra gpu.a.com other-node", "slices", "is for the node elsewhere"),
    ("dra gpu.a.com odd-device-name", "slices", "spec.devices[0].name: Invalid value"),
    ("dra gpu.a.com unknown-counter", "slices", "lacks the counter card/memory"),
    ("dra gpu.a.com fails-prepare", "prepare", "it is busy"),
    ("dra gpu.a.com drops-claim", "prepare", "lacks the resource claim's UID"),
    ("dra gpu.a.com first-device-only", "prepare", "for g1, the reply has the device p/g0"),
    ("dra gpu.a.com writes-no-spec", "prepare", "no spec defines"),
    ("dra gpu.a.com prepares-once", "prepare-again", "it is busy"),
    ("dra gpu.a.com changes-devices", "prepare-again", "a.com/gpu=again"),
    ("dra gpu.a.com fails-unprepare", "unprepare", "it is not known"),
    ("dra gpu.a.com unprepares-once", "unprepare-again", "it is not known"),
    ("caller a.com/gpu registers-once", "restart", "not back"),
    ("csi csi.a.com registers-once", "restart", "GetInfo failed"),
    ("caller a.com/gpu leaves-socket", "removes-socket", "still there"),
    ("dra gpu.a.com leaves-socket", "removes-socket", "still there"),
];

#[test]
fn each_fault_fails_its_own_rule() {
    let judge = |(words, rules, reason): &(&str, &str, &str)| {
        let run = check_specimen(&[JSON, "--timeout=4s"], words);
        assert_eq!(with_verdict(&run, "fail").join(" "), *rules, "{words}: {}", run.stdout);
        let failed = items(&run).into_iter().find(|item| item["verdict"] == "fail").unwrap();
        assert_mentions(failed["reason"].as_str().unwrap(), &[reason]);
        assert!(failed["fix"].is_string());
    };
    thread::scope(|scope| {
        for cases in BROKEN.chunks(5) {
            scope.spawn(move || cases.iter().for_each(judge));
        }
    });
}

#[test]
fn sound_plugins_pass_every_rule_and_each_rule_is_documented_and_can_fail() {
    let sound =
        ["caller a.com/gpu", "watched a.com/gpu", "csi CSI.a.com in-container", "dra gpu.a.com slow-start"];
    let mut passed = BTreeSet::from(["expect".to_owned()]);
    for words in sound {
        let run = check_specimen(&[JSON, "--strict"], words);
        passes_all(&run);
        passed.extend(with_verdict(&run, "pass"));
    }
    // These have tests of their own, below.
    let failed = BROKEN.iter().flat_map(|(_, rules, _)| rules.split(' ')).chain(["expect", "unique-name"]);
    assert_eq!(failed.map(str::to_owned).collect::<BTreeSet<_>>(), passed);
    let documented =
        include_str!("../../../docs/reference/check.md").lines().filter_map(|line| line.strip_prefix("| `"));
    assert_eq!(
        documented.map(|row| row.split('`').next().unwrap().to_owned()).collect::<BTreeSet<_>>(),
        passed
    );
}

#[test]
fn share_passes_and_its_devices_are_counted() {
    let share = [PROGRAM, "share", "a.com/demo", "/dev/null", "/dev/zero", "--root-dir={root}"];
    passes_all(&Run::of(&mut check(&[JSON, "--strict"], &[&share[..], &["--count=3"]].concat())));
    let run = Run::of(&mut check(&[JSON, "--strict", "--expect", "a.com/demo=2"], &share));
    passes_all(&run);
    for (expectation, reason) in
        [("a.com/demo=3", "2 healthy devices, not 3"), ("a.com/gpu=1", "no plugin lists")]
    {
        let run = Run::of(&mut check(&[JSON, "--timeout=4s", "--expect", expectation], &share));
        assert_eq!(with_verdict(&run, "fail"), ["expect"]);
        assert_mentions(run.stdout, &[reason]);
    }
}

#[test]
fn a_script_may_start_several_plugins_but_only_one_of_a_csi_name() {
    // The device plugin comes last, so the expectation is met only once all have a socket.
    let script = r#"for n in 1 2; do "$0" "$1" csi csi.a.com & done
        until [ "$(ls "$1/plugins_registry" | wc -l)" = 2 ]; do sleep 0.01; done
        "$0" "$1" caller a.com/gpu"#;
    let flags = [JSON, "--expect=a.com/gpu=4", "--settle=1s"];
    let run = Run::of(&mut check(&flags, &["sh", "-c", script, &specimen(), "{root}"]));
    assert_eq!(
        (with_verdict(&run, "fail"), with_verdict(&run, "skip")),
        (vec!["unique-name".to_owned()], vec![])
    );
    assert_mentions(run.stdout, &["3 plugins have come forward"]);
}

#[test]
fn a_plugin_that_exits_with_its_host_is_started_again() {
    let script = r#"sleep 600 & exec "$0" "$1" caller a.com/gpu exits-with-host"#;
    let run = Run::of(&mut check(&[JSON], &["sh", "-c", script, &specimen(), "{root}"]));
    passes_all(&run);
    assert_mentions(run.stdout, &["started again"]);
}

#[test]
fn what_changes_with_the_hosts_restart_does_not_go_unseen() {
    let run =
        check_specimen(&[JSON, "--timeout=4s", "--expect=a.com/gpu=4"], "caller a.com/gpu returns-empty");
    assert_eq!(with_verdict(&run, "fail"), ["expect"]);

    // The link keeps the first host's socket, so that the next cannot be taken for it.
    let script = r#"cd "$1"; ln device-plugins/kubelet.sock first; "$0" "$1" caller a.com/gpu registers-once &
        while [ first -ef device-plugins/kubelet.sock ]; do sleep 0.01; done; "$0" "$1" dra late.a.com"#;
    let run = Run::of(&mut check(&[JSON, "--timeout=4s"], &["sh", "-c", script, &specimen(), "{root}"]));
    assert_eq!(with_verdict(&run, "fail"), ["registers", "restart"]);
    assert_mentions(run.stdout, &["raise --settle"]);
}

#[test]
fn ids_that_lead_to_one_file_fail_a_strict_check_unless_the_author_calls_them_replicas() {
    let words = "caller a.com/gpu one-file";
    assert_eq!(with_verdict(&check_specimen(&[JSON], words), "skip"), ["distinct-devices"]);
    let strict = check_specimen(&[JSON, "--strict"], words);
    assert_eq!(with_verdict(&strict, "fail"), ["distinct-devices"]);
    assert_mentions(strict.stdout, &["both lead to /dev/null", "--replicas"]);
    passes_all(&check_specimen(&[JSON, "--strict", "--replicas=a.com/gpu"], words));
    let without_files = check_specimen(&[JSON, "--strict"], "caller a.com/gpu one-variable");
    assert_mentions(without_files.stdout, &["get the very same reply"]);
}

#[test]
fn a_skip_fails_only_when_strict() {
    let (words, unchecked) = (
        "caller a.com/gpu all-unhealthy",
        ["preferred-allocation", "allocate", "allocate-several", "distinct-devices", "pre-start"],
    );
    let lenient = check_specimen(&[JSON], words);
    assert_eq!((lenient.code, with_verdict(&lenient, "skip")), (Some(0), unchecked.map(String::from).into()));
    assert_eq!(with_verdict(&check_specimen(&[JSON, "--strict"], words), "fail"), unchecked);
}

#[test]
fn a_dra_driver_with_an_api_server_of_its_own_is_checked_as_far_as_possible() {
    let run = check_specimen(&[JSON, "--timeout=4s"], "dra gpu.a.com ignores-api");
    assert_eq!(run.code, Some(0));
    assert_eq!(
        with_verdict(&run, "skip"),
        ["slices", "prepare", "prepare-again", "unprepare", "unprepare-again"]
    );
}

#[test]
fn text_and_junit_give_the_reason_and_the_fix_and_keep_a_plugins_words_harmless() {
    let words = "caller a.com/gpu fails-options";
    let text = check_specimen(&[], words);
    text.fails(1, &["1 rule has failed"]);
    let lines =
        ["DevicePlugin a.com/gpu\n", "  FAIL  options ", "\\u{1b}[2J\\n", "fix: implement", "  skip  lists "];
    assert_mentions(&text.stdout, &lines);
    assert!(text.stdout.ends_with("\n8 passed, 1 failed, 12 skipped\n"), "{}", text.stdout);

    let junit = check_specimen(&["-o", "junit"], words).stdout;
    let mut reader = quick_xml::Reader::from_str(&junit);
    let events = std::iter::from_fn(|| Some(reader.read_event().unwrap()));
    let tags =
        events.take_while(|event| *event != quick_xml::events::Event::Eof).filter_map(|event| match event {
            quick_xml::events::Event::Start(tag) => Some(tag.name().0.to_owned()),
            _ => None,
        });
    let tags: Vec<_> = tags.collect();
    let count = |name: &str| tags.iter().filter(|tag| AsRef::<[u8]>::as_ref(*tag) == name.as_bytes()).count();
    assert_eq!(["testsuite", "testcase", "failure", "skipped"].map(count), [2, 21, 1, 12]);
    assert_mentions(&junit, &[r#"tests="21" failures="1" skipped="12""#, "out of &lt;order&gt; &amp;"]);
}
