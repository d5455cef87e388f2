//! `run`: a grant that lasts as long as a command.

use nodeplug::rpc::Code;
use rustix::process::Signal;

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
