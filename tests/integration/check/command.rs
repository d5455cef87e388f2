use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::{check, check_specimen, passes_all, with_verdict};
use crate::support::{Fake, GPU, Host, PROGRAM, Process, Run, assert_mentions, eventually, specimen};

#[test]
fn a_command_that_ends_or_is_missing_fails_at_once() {
    let run = Run::of(&mut check(
        &["-o", "json", "--timeout=1h"],
        &["sh", "-c", "echo oops; sleep 600 & exit 3", "{root}"],
    ));
    assert_eq!(with_verdict(&run, "fail"), ["registers", "keeps-running"]);
    assert_mentions(run.stdout, &["exit status: 3"]);
    assert_mentions(run.stderr, &["oops"]);
    Run::of(&mut check(&[], &["/no/such/plugin", "{root}"])).fails(1, &["cannot run /no/such/plugin"]);
    Run::of(&mut check(&["--expect=a.com/gpu"], &["true"])).fails(2, &["such as example.com/gpu=2"]);
}

#[test]
fn an_interrupted_check_leaves_no_process_and_no_directory() {
    let host = Host::stopped(&[]);
    let notes = host.scratch("notes");
    let script = r#"trap '' TERM; setsid sleep 600 & echo "$0 $$ $!" >"$1"; wait"#;
    let mut command = check(&["--timeout=1h"], &["sh", "-c", script, "{root}", notes.to_str().unwrap()]);
    let mut checking = Process::spawn(&mut command, &host.scratch(""));
    let notes = eventually(|| fs::read_to_string(&notes).unwrap_or_default(), |notes| notes.ends_with('\n'));
    checking.signal(Signal::INT);
    assert_eq!(checking.exit_code(), Some(1));
    checking.says("interrupted");
    let [root, shell, child] = notes.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{notes}") };
    assert!(!Path::new(root).exists());
    assert!([shell, child].into_iter().all(crate::support::has_ended));
}

#[test]
fn it_keeps_out_of_a_root_that_is_in_use_and_out_of_the_default_flag_file() {
    let mut host = Host::running(&[]);
    let root = format!("--root-dir={}", host.root.display());
    check_specimen(&[&root], "dra gpu.a.com").fails(1, &["is in use", "nodeplug (pid"]);
    let mut beside = check(&["-o", "json"], &[&specimen(), "{root}", "dra", "gpu.a.com"]);
    passes_all(&Run::of(beside.env("NODEPLUG_FLAGFILE", host.scratch("nodeplug.flags"))));

    host.daemon = None;
    // Each socket stays, as one from an earlier check might.
    for socket in [host.registry("other.sock"), host.device_plugins("caller.sock")] {
        let bystander = Fake::device(GPU, &["a"]).moved_to(&socket);
        check_specimen(&[&root], "dra gpu.a.com").fails(1, &["is in use", ".sock; stop it"]);
        assert!(socket.exists() && bystander.calls("GetInfo") == 0);
    }
    eventually(|| check_specimen(&[&root], "dra gpu.a.com"), |run| run.code == Some(0));
}

#[test]
fn the_trace_of_a_check_is_on_standard_error() {
    let run = Run::of(&mut check(
        &["--trace", "-o", "json"],
        &[PROGRAM, "share", "a.com/demo", "/dev/null", "--root-dir={root}"],
    ));
    passes_all(&run);
    assert_mentions(run.stderr, &["served Register ms=", "heard from ListAndWatch", "status=NOT_FOUND"]);
}
