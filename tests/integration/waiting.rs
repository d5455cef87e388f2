//! `acquire --wait` and `wait`.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;

use crate::support::*;

fn queue(host: &Host, name: &str, count: u32) -> Process {
    let client = host.spawn(&["acquire", name, &gpus(count), "--wait"]);
    host.grant_is(name, "Waiting");
    client
}

#[test]
fn requests_are_met_in_order_and_a_large_one_is_not_starved() {
    let (host, _plugin) = Host::with_gpus(&[NO_PASSES], &["a", "b"]);
    ["one", "two"].iter().for_each(|name| drop(host.acquire(name, 1)));
    let [_impossible, mut large, mut small] =
        [("impossible", 3), ("large", 2), ("small", 1)].map(|(name, count)| queue(&host, name, count));

    host.text(&["release", "one"]);
    assert_mentions(&host.grant_is("small", "Waiting")["reason"], &["1 promised"]);
    host.cli(&["acquire", "hasty", &gpus(1)]).fails(1, &["1 promised to requests that wait"]);
    host.text(&["release", "two"]);
    assert_eq!((large.exit_code(), &*large.output()), (Some(0), "nodeplug.local/grant=large\n"));
    host.grant_is("small", "Waiting");
    host.text(&["release", "large"]);
    assert_eq!(small.exit_code(), Some(0));
}

#[test]
fn a_request_waits_for_the_daemon_and_the_plugin_and_across_restarts() {
    let mut host = Host::stopped(&[]);
    let mut client = host.spawn(&["acquire", "job", &gpus(1), "--wait=1m"]);
    for signal in [Signal::TERM, Signal::KILL] {
        host.start();
        assert_mentions(&host.grant_is("job", "Waiting")["reason"], &["start its plugin"]);
        host.daemon().signal(signal);
        host.daemon.as_mut().unwrap().exit_code();
    }
    host.start();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    assert_eq!(client.exit_code(), Some(0), "{}", client.output());
}

#[test]
fn a_wait_ends_with_its_time_its_client_or_a_release() {
    let (host, plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("first", 1);
    host.cli(&["acquire", "brief", &gpus(1), "--wait", "50ms"])
        .fails(1, &["gave up waiting", "held by first"]);
    drop(queue(&host, "abandoned", 1));
    let mut released = queue(&host, "released", 1);
    host.text(&["release", "released"]);
    assert_eq!(released.exit_code(), Some(1));

    host.text(&["release", "first"]);
    host.holds_nothing();
    assert_eq!(plugin.answered(), ["Allocate a"]);
}

#[test]
fn a_terminal_is_told_what_is_awaited() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("first", 1);
    let terminal = Terminal::new();
    let _client =
        Process::logging_to(terminal.open(), &mut host.command(&["acquire", "job", &gpus(1), "--wait=30s"]));
    let line = BufReader::new(terminal.screen).lines().next().unwrap().unwrap();
    assert!(line.starts_with("waiting: position 1 in the queue") && line.contains("held by first"), "{line}");
}

#[test]
fn wait_returns_once_grants_are_ready() {
    let mut host = Host::stopped(&["--grant=web,device=example.com/gpu=1"]);
    host.cli(&["wait", "--timeout=0s"]).fails(1, &["gave up waiting", "no daemon is running"]);
    let waits = [host.spawn(&["wait"]), host.spawn(&["wait", "web"])];
    host.start();
    let _unrelated = queue(&host, "unrelated", 9);
    host.cli(&["wait", "--timeout=50ms"])
        .fails(1, &["gave up waiting after 50ms", "web", "start its plugin"]);
    host.cli(&["wait", "wbe"]).fails(1, &["\"wbe\" is not among the grants"]);

    let _plugin = Fake::device(GPU, &["a"]).at(&host.registry("gpu"));
    for mut wait in waits {
        assert_eq!(wait.exit_code(), Some(0));
        assert_eq!(host.edits("web")["env"][0], "IDS=a");
    }
}
