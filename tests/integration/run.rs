//! `run`: a grant that lasts as long as a job. `tests/system/jobs.rs` has what needs root.

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::device_plugin::{CdiDevice, ContainerAllocateResponse};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

fn shell(host: &Host, script: &str) -> Process {
    let command = host.spawn(&["run", "job", &gpus(1), "--", "sh", "-c", script]);
    command.says("started");
    command
}

#[test]
fn the_command_gets_the_grant_and_decides_the_exit_code() {
    let (host, plugin) = Host::with_gpus(&[NO_PASSES], &["a", "b"]);
    let script = "echo $IDS $NODEPLUG_CDI \"$@\"; exit 7";
    let run =
        host.cli(&["run", "job", &gpus(2), "--", "sh", "-c", script, "sh", "--device={cdi}", "--flagfile=x"]);
    let stdout = "a,b nodeplug.local/grant=job --device=nodeplug.local/grant=job --flagfile=x\n".into();
    assert_eq!(run, Run { code: Some(7), stdout, stderr: String::new() });
    assert_eq!(plugin.answered(), ["Allocate a,b", "PreStart a,b"]);
    host.holds_nothing();
}

#[test]
fn one_command_can_follow_another_at_once() {
    let (host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    for name in [&["job"][..], &[]].repeat(10) {
        assert_eq!(host.text(&[&["run"], name, &[&gpus(1), "--", "printenv", "IDS"]].concat()), "a\n");
    }
}

#[test]
fn the_command_inherits_nothing_of_the_client() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    // The higher signals include those that libc keeps for itself.
    let command = ["sh", "-c", "ls /proc/self/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c17-"];
    let directly = Run::of(std::process::Command::new(command[0]).args(&command[1..])).succeeds();
    assert_eq!(host.text(&[&["run", &gpus(1), "--"][..], &command].concat()), directly);
}

#[test]
fn a_command_that_cannot_start_leaves_nothing_reserved() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.cli(&["run", &gpus(1), "--", "/no/such/program"]).fails(127, &["cannot run /no/such/program"]);
    host.cli(&["run", &gpus(1), "--", "/dev/null"]).fails(126, &["cannot run /dev/null"]);
    let _newer = host.plug("newer", Fake::device(GPU, &["a"]).failing("PreStartContainer", Code::INTERNAL));
    let refused = host.cli(&["run", &gpus(1), "--", "echo", "ran"]);
    refused.fails(1, &["PreStartContainer failed"]);
    assert_eq!(refused.stdout, "");
    host.holds_nothing();
}

#[test]
fn signals_reach_the_command_and_the_grant_ends_only_with_it() {
    let (host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    let command = shell(&host, "trap 'echo caught' TERM; echo started; while :; do sleep 0.01; done");
    command.signal(Signal::TERM);
    command.says("caught");
    assert_eq!(host.grant_is("job", "Ready")["pid"], command.pid());

    assert_mentions(host.cli(&["release", "job"]).stderr, &["keeps its devices while in use by process"]);
    host.cli(&["acquire", "other", &gpus(1)]).fails(1, &["released, in use by process"]);
    // It is not reaped, so this also covers a zombie.
    command.signal(Signal::KILL);
    host.holds_nothing();
}

#[test]
fn the_grant_follows_the_command_across_restarts_of_the_daemon() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    for ends_unseen in [false, true] {
        host.serves(&host.registry("gpu"));
        let command = shell(&host, "echo started; exec sleep 600");
        host.start();
        assert_eq!(host.grant_is("job", "Ready")["pid"], command.pid());
        assert_eq!(host.cdi_files(), 1);
        if ends_unseen {
            host.daemon = None;
        }
        drop(command);
        if ends_unseen {
            host.start();
        }
        host.holds_nothing();
    }
}

#[test]
fn the_grant_lasts_until_the_last_process_of_the_job_is_gone() {
    let (mut host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    for ends_unseen in [false, true] {
        host.serves(&host.registry("gpu"));
        let mut command = shell(&host, &format!("echo started; {LEAVE_A_CHILD}"));
        let child = Orphan::of(&command);
        assert_eq!(command.exit_code(), Some(0));
        for _ in ["before a restart", "after it"] {
            // Without passes, the list is that of the moment at which the command ended.
            let grant = host.grant("job", |grant| grant["lingering"][0]["pid"] == child.0);
            assert_eq!(json!([grant["state"], grant["pid"]]), json!(["Ready", null]));
            host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["its command has ended, and left process"]);
            host.start();
            host.serves(&host.registry("gpu"));
        }
        assert_mentions(host.text(&["get", "grants"]), &[&format!("pid {} (sleep)", child.0)]);
        if ends_unseen {
            host.daemon = None;
        }
        drop(child);
        if ends_unseen {
            host.start();
        }
        host.holds_nothing();
    }
}

#[test]
fn lingering_processes_that_are_not_listed_are_still_counted() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let mut command = shell(&host, "echo started; for _ in $(seq 40); do sleep 60 & done");
    assert_eq!(command.exit_code(), Some(0));
    host.grant("job", |grant| items(&grant["lingering"]).len() == 32);
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["and 32 more"]);
    host.text(&["release", "job", "--force"]);
}

#[test]
fn a_job_whose_processes_keep_handing_over_is_never_taken_for_ended() {
    let (host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    let relay = host.script("../relay", "if [ $1 = 0 ]; then touch finished; else $0 $(($1 - 1)) & fi");
    let _first = shell(&host, &format!("echo started; {} 300", relay.display()));
    let finished = host.scratch("finished");
    host.text(&["run", &gpus(1), "--wait=30s", "--", "test", "-e", finished.to_str().unwrap()]);
}

#[test]
fn a_forced_release_ends_the_whole_job_first() {
    let (host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    let mut command = shell(&host, &format!("trap '' TERM; echo started; {LEAVE_A_CHILD}; sleep 600"));
    let child = Orphan::of(&command);
    host.text(&["release", "job", "--force"]);
    assert!(child.has_ended() && !command.is_running());
    assert!(host.get("grants").is_empty());
}

#[test]
fn the_job_gets_its_ids_the_variables_of_its_cdi_devices_and_the_uuids_for_cuda() {
    let host = Host::running(&[]);
    let uuid = |prefix: &str, digit: u8| format!("{prefix}-{digit:08}-aaaa-bbbb-cccc-dddddddddddd");
    let [first, second, mig] = [uuid("GPU", 1), uuid("GPU", 2), uuid("MIG", 3)];
    let ids = [&*format!("{first}::0"), &format!("{first}::1"), &second, &mig];
    let cdi_devices = vec![CdiDevice { name: "vendor.com/gpu=0".into(), ..Default::default() }];
    let reply = ContainerAllocateResponse { cdi_devices, ..Default::default() };
    let _plugin = host.plug("gpu", Fake::device("nvidia.com/gpu", &ids).allocating(reply));
    let names = ["NODEPLUG_DEVICE_IDS_NVIDIA_COM_GPU", "CUDA_VISIBLE_DEVICES", "OWN", "COMMON"];
    let run = |chosen: &[&str]| {
        let mut command = host.command(&["run"]);
        command.args(chosen.iter().map(|id| format!("--device-id=nvidia.com/gpu={id}")));
        Run::of(command.args(["--", "printenv"]).args(names).env("CUDA_VISIBLE_DEVICES", "0"))
    };
    run(&ids[..1]).fails(1, &["no spec defines the CDI device vendor.com/gpu=0"]);

    let devices = json!([{"name": "0", "containerEdits": {"env": ["OWN=a=b"]}}]);
    let spec = json!({"kind": "vendor.com/gpu", "devices": devices, "containerEdits": {"env": ["COMMON=1"]}});
    std::fs::write(host.scratch("cdi/vendor.json"), spec.to_string()).unwrap();
    for (chosen, for_cuda) in [(&ids[..3], format!("{first},{second}")), (&ids[3..], mig.clone())] {
        assert_eq!(run(chosen).succeeds(), format!("{}\n{for_cuda}\na=b\n1\n", chosen.join(",")));
    }
}

#[test]
fn ids_too_long_for_a_variable_do_not_keep_the_job_from_starting() {
    let host = Host::running(&[]);
    let ids: Vec<_> = (0..40).map(|number| format!("{number:04000}")).collect();
    let _plugin = host.plug("gpu", Fake::device(GPU, &Vec::from_iter(ids.iter().map(String::as_str))));
    host.cli(&["run", &gpus(40), "--", "true"])
        .fails(0, &["NODEPLUG_DEVICE_IDS_EXAMPLE_COM_GPU is too long"]);
}
