//! Flag files, as people write them.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// Writes the files, and runs `arguments` with `@` standing for `--flagfile=` the first of them.
fn run_with(files: &[(&str, &[u8])], arguments: &[&str]) -> Run {
    let dir = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
    let flagfile = format!("--flagfile={}", dir.path().join(files[0].0).display());
    let run = nodeplug(
        &arguments.iter().map(|&word| if word == "@" { &flagfile } else { word }).collect::<Vec<_>>(),
    );
    Run { stdout: run.stdout.replace(dir.path().to_str().unwrap(), "DIR"), ..run }
}

fn validate(text: &[u8]) -> Run {
    run_with(&[("f", text)], &["validate", "@"])
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = validate(b"--root-dir=/a b\n--run-dir=/r\n");
    assert_eq!((clean.code, &*clean.stderr), (Some(0), ""));
    assert_mentions(&clean.stdout, &["--root-dir=/a b\n", "--run-dir=/r\n", "--cdi-dir=/var/run/cdi\n"]);
    let variants: [&[u8]; 8] = [
        b"--root-dir=/a b\n--trace=FALSE\n--reconcile-on-event=1\n--run-dir=/r\n",
        &utf16("\u{feff}--root-dir=/a b\r\n--run-dir=/r\r\n"),
        b"--root-dir=/a b\r\n--run-dir=/r",
        b"# classic Mac\r--root-dir=/a b\r--run-dir=/r\r",
        b"\xef\xbb\xbf--root-dir=/a b\n--run-dir=/r\n",
        b"\n  --root-dir = /a b \t\n\n\t# caf\xe9 in Latin-1\n--run-dir=/r\xc2\xa0\n\n",
        b"--root-dir=/first\n--run-dir=/r\n--root-dir=/a b\n",
        b"--root-dir=/a b\n--count=3\n--output=json\n--reconcile-on-event\n--run-dir=/r\n",
    ];
    for variant in variants {
        assert_eq!(validate(variant), clean, "{}", variant.escape_ascii());
    }
}

#[test]
fn errors_name_the_file_the_line_and_the_cause() {
    let cases: [(&[u8], &str); 15] = [
        (b"--root-dri=/x", "unknown flag --root-dri; did you mean --root-dir?"),
        (b"--reconcile_period=1s", "did you mean --reconcile-period?"),
        (b"--zzz", "--help"),
        (b"--root-dir /x", "space where '=' belongs"),
        (b"root-dir=/x", "is not a flag"),
        (b"--root-dir", "value is required"),
        (b"--root-dir=relative", "not an absolute path"),
        (b"--root-dir=\"/x\"", "quotes are part of the value"),
        (b"--root-dir=$HOME/x", "not expanded"),
        (b"--root-dir=/caf\xe9", "not valid UTF-8"),
        (b"--reconcile-period=1s # quick", "comments on their own line"),
        (b"--reconcile-period=0s", "shortest allowed"),
        (b"--max-backoff=1000years", "longest allowed"),
        (b"--count=0", "--count"),
        (b"--flagfile=missing", "cannot read the flag file"),
    ];
    for (line, cause) in cases {
        let run = validate(&[b"# comment\r\n\r\n", line].concat());
        assert_eq!((run.code, &*run.stdout, run.stderr.lines().count()), (Some(2), "", 1), "{run:?}");
        assert_mentions(run.stderr, &["/f:3: ", cause]);
    }
    assert_mentions(validate(b"--a\n--b\n").stderr, &["/f:1: ", "/f:2: "]);
}

#[test]
fn a_path_that_swallows_a_comment_is_kept_with_a_warning() {
    let run = validate(b"--root-dir=/x # the root");
    assert_eq!(run.code, Some(0));
    assert_mentions(run.stdout, &["--root-dir=/x # the root\n"]);
    assert_mentions(run.stderr, &["warning", "/f:1: ", "part of the value"]);
}

#[test]
fn files_nest_in_place_and_the_last_value_wins() {
    let files: [(&str, &[u8]); 2] = [
        ("f", b"--root-dir=/1\n--flagfile=g\n--run-dir=/3"),
        ("g", b"--root-dir=/2\n--run-dir=/2\n--cdi-dir=/2"),
    ];
    let run = run_with(&files, &["validate", "--root-dir=/0", "@", "--cdi-dir=/4"]);
    assert_mentions(run.stdout, &["--root-dir=/2\n", "--run-dir=/3\n", "--cdi-dir=/4\n"]);
}

#[test]
fn what_is_not_a_flag_file_is_refused_quickly() {
    let cycle = run_with(&[("f", b"--flagfile=g"), ("g", b"\n--flagfile=./f")], &["validate", "@"]);
    let many = run_with(&[("f", &b"--flagfile=g\n".repeat(64)), ("g", b"")], &["validate", "@"]);
    let cases = [
        (cycle, "includes itself"),
        (many, "64 flag files"),
        (validate(b"-\0-\0"), "UTF-16 with no byte order mark"),
        (validate(b"--hooks-dir=/dev/null/hooks"), "/dev/null is not a directory"),
        (nodeplug(&["validate", "--flagfile", "/dev/zero"]), "larger than 1 MiB"),
        (nodeplug(&["validate", "--flagfile=/"]), "Is a directory"),
    ];
    for (run, cause) in cases {
        assert_eq!(run.code, Some(2), "{run:?}");
        assert_mentions(run.stderr, &[cause]);
    }
}

#[test]
fn a_client_minds_unknown_flags_but_not_the_daemons_values() {
    let status =
        |text: &[u8]| run_with(&[("f", &[b"--run-dir=/nonexistent\n", text].concat())], &["status", "@"]);
    assert_mentions(status(b"--reconcile-period=soon").stderr, &["no daemon is running at /nonexistent/"]);
    assert_eq!(status(b"--no-such-flag").code, Some(2));
}

#[test]
fn a_command_without_a_flag_file_reads_the_default_one() {
    let host = Host::running(&[]);
    let implied = |arguments: &[&str]| {
        Run::of(command(PROGRAM, arguments).env("NODEPLUG_FLAGFILE", host.scratch("nodeplug.flags")))
    };
    assert_mentions(implied(&["status"]).succeeds(), &[&host.root.to_string_lossy()]);
    let elsewhere = format!("--run-dir={}", host.scratch("elsewhere").display());
    implied(&["status", &elsewhere]).fails(1, &["elsewhere"]);

    // A slip in the daemon's lines must not lock its clients out.
    host.set_flags(&["--log-levle=debug"]);
    implied(&["get", "grants"]).fails(0, &["warning:", "did you mean --log-level?"]);
    implied(&["validate"]).fails(2, &["error:", "did you mean --log-level?"]);
    implied(&["validate", "--flagfile=/dev/null"]).succeeds();
    fs::remove_file(host.scratch("nodeplug.flags")).unwrap();
    implied(&["status", &elsewhere]).fails(2, &["cannot read the flag file"]);
}

#[test]
fn the_packaged_files_are_valid_with_each_example_in_use() {
    let host = Host::running(&[]);
    let examples = include_str!("../../packaging/etc/nodeplug.flags").replace("\n#--", "\n--");
    let kubeconfig = write_kubeconfig(&host.scratch("kubeconfig"), absent_cluster(), json!({ "token": "t" }));
    // The package makes its group, and the operator the kubeconfig and the certificate.
    let examples = examples
        .replace("group=nodeplug", "group=root")
        .replace("--kubeconfig=/etc/nodeplug/kubeconfig", &kubeconfig)
        .replace("--webhook-address=:9680", &webhook_flags(&host.scratch("")).1);
    fs::write(host.scratch("examples"), examples).unwrap();
    let validation = nodeplug(&["validate", "--flagfile", &host.scratch("examples").to_string_lossy()]);
    assert_eq!(validation.stderr, "");
    assert_mentions(validation.succeeds(), &["the standing grant web"]);

    let fuse = include_str!("../../packaging/etc/fuse.flags").replace("=/dev/fuse", "=/dev/null");
    fs::write(host.scratch("fuse.flags"), fuse).unwrap();
    let _share = host.spawn(&["share", "--flagfile", &host.scratch("fuse.flags").to_string_lossy()]);
    eventually(|| host.get("devices"), |resources| resources.iter().any(|it| it["allocatable"] == 10));
}
