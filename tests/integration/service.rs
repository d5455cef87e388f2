//! What the daemon tells a service manager, and how it logs.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

/// systemd's end of `NOTIFY_SOCKET`.
struct Manager(UnixDatagram);

impl Manager {
    fn of(host: &Host) -> (Self, Command) {
        let socket = UnixDatagram::bind(host.scratch("notify")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut serve = host.command(&["serve"]);
        serve.env("NOTIFY_SOCKET", host.scratch("notify"));
        (Self(socket), serve)
    }

    fn next(&self) -> String {
        let mut message = [0; 4096];
        let length = self.0.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).trim_end().to_owned()
    }
}

#[test]
fn it_is_ready_only_once_every_socket_accepts() {
    let host = Host::stopped(&[]);
    let (manager, mut serve) = Manager::of(&host);
    let daemon = Process::spawn(&mut serve, &host.scratch(""));
    assert_eq!(manager.next(), "READY=1");
    daemon.freeze();
    for socket in ["root/device-plugins/kubelet.sock", "root/pod-resources/kubelet.sock", "run/control.sock"]
    {
        UnixStream::connect(host.scratch(socket)).unwrap();
    }
}

#[test]
fn one_stuck_owner_starves_the_watchdog_and_fails_the_health_check() {
    const STUCK: &str = "the daemon gets no answer from its main thread";
    let mut host = Host::stopped(&[ANY_PORT]);
    let (manager, mut serve) = Manager::of(&host);
    serve.env("WATCHDOG_USEC", "3000000").env_remove("WATCHDOG_PID");
    host.daemon = Some(Process::spawn(&mut serve, &host.scratch("")));
    let address = host.metrics_address();
    until(|| manager.next() == "WATCHDOG=1");

    // Opening a pipe that has no writer blocks, as a file on a dead mount would.
    Run::of(Command::new("mkfifo").arg(host.scratch("pipe"))).succeeds();
    host.set_flags(&[ANY_PORT, "--flagfile=pipe"]);
    host.daemon().signal(Signal::HUP);
    until(|| manager.next() == format!("STATUS={STUCK}"));
    assert_eq!(fetch(address, "/healthz"), (503, format!("{STUCK}\n")));
    assert_mentions(fetch(address, "/metrics").1, &[r#"up{thread="main"} 0"#, r#"up{thread="grants"} 1"#]);

    // Those two took four of the watchdog's periods, so a feed would come first here.
    fs::write(host.scratch("pipe"), "").unwrap();
    assert_eq!([(); 3].map(|()| manager.next()), ["STATUS=", "STATUS=", "WATCHDOG=1"]);
    assert_eq!(fetch(address, "/healthz").0, 200);
}

#[test]
fn the_journal_gets_priorities_in_place_of_times() {
    let host = Host::stopped(&[]);
    for is_ours in [true, false] {
        let log = File::create(host.scratch("log")).unwrap();
        let file = log.metadata().unwrap();
        let stream = format!("{}:{}", file.dev(), file.ino() + u64::from(!is_ours));
        let _daemon = Process::logging_to(log, host.command(&["serve"]).env("JOURNAL_STREAM", stream));
        eventually(
            || host.register(GPU, "gpu.sock", "v0").unwrap_err().to_string(),
            |error| error.contains("v0"),
        );
        let log = eventually(|| fs::read_to_string(host.scratch("log")).unwrap(), |log| log.contains("v0"));
        assert_eq!(
            (log.contains("<6>nodeplug "), log.contains("\n<4>cannot register")),
            (is_ours, is_ours),
            "{log}"
        );
    }
}

#[test]
fn a_reload_turns_the_log_to_json_and_changes_its_level() {
    let host = Host::running(&[]);
    host.daemon().says("started");
    host.set_flags(&["--log-format=json", "--log-level=warn"]);
    host.text(&["reload"]);
    let _good = host.plug("gpu", Fake::device(GPU, &["a"]));
    let _bad = Fake::new("Odd\n\"Type\"", "odd", &["1"]).at(&host.registry("odd"));
    let log = eventually(|| host.daemon().output(), |log| log.ends_with("}\n"));
    let lines: Vec<Value> = log.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((lines.len(), &lines[0]["level"]), (1, &"warn".into()), "{log}");
    assert_mentions(&lines[0]["message"], &["cannot register", "Odd"]);
    humantime::parse_rfc3339(lines[0]["time"].as_str().unwrap()).unwrap();
}

#[test]
fn a_failure_that_repeats_does_not_flood_the_log() {
    let (host, plugin) = Host::with_gpus(&[], &["a"]);
    for _ in 0..20 {
        plugin.offer(&["a!"]);
        host.offers(GPU, &[]);
        plugin.offer(&["a"]);
        host.offers(GPU, &["a"]);
    }
    let broken = Fake::dra().failing("GetInfo", nodeplug::rpc::Code::INTERNAL).at(&host.registry("dra"));
    broken.await_calls("GetInfo", 10);
    assert_eq!(host.events("DeviceHealthChanged").len(), 40);
    let log = host.daemon().output();
    assert_eq!(log.matches("cannot register").count(), 1, "{log}");
    assert!(log.lines().count() <= 14, "{log}");
}

#[test]
fn it_raises_the_limit_that_old_kernels_charge_device_filters_to() {
    let mut host = Host::stopped(&[]);
    let serve = host.command(&["serve"]);
    let mut limited = command("prlimit", &["--memlock=4096:"]);
    limited.arg(serve.get_program()).args(serve.get_args());
    limited.envs(serve.get_envs().filter_map(|(name, value)| Some((name, value?))));
    host.daemon = Some(Process::spawn(&mut limited, &host.scratch("")));
    eventually(|| host.cli(&["status"]), |run| run.code == Some(0));

    let limits = fs::read_to_string(format!("/proc/{}/limits", host.daemon().pid())).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max locked memory")).unwrap();
    let soft_and_hard: Vec<_> = line.split_whitespace().take(2).collect();
    assert_eq!(soft_and_hard[0], soft_and_hard[1]);
}

#[test]
fn it_tunes_glibc_for_itself_alone_and_keeps_an_operators_tuning() {
    let theirs = "glibc.malloc.tcache_count=3";
    for (given, of_daemon) in [(None, "glibc.malloc.tcache_count=0"), (Some(theirs), theirs)] {
        let mut host = Host::stopped(&["--hook-env=GLIBC_*"]);
        host.write_hook("hook", "onStartup: 1", r#"echo "${GLIBC_TUNABLES-unset}" >>seen"#);
        let mut serve = host.command(&["serve"]);
        serve.env_remove("GLIBC_TUNABLES").envs(given.map(|tuning| ("GLIBC_TUNABLES", tuning)));
        host.daemon = Some(Process::spawn(&mut serve, &host.scratch("")));

        let seen = eventually(|| host.lines("seen"), |lines| !lines.is_empty());
        assert_eq!(seen, [given.unwrap_or("unset")]);
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", host.daemon().pid())).unwrap();
        assert!(read("environ").contains(&format!("GLIBC_TUNABLES={of_daemon}\0")));
        assert_eq!(read("comm"), "nodeplug\n");
    }
}
