//! Races as rows of a table, and random histories. [`World::input`] has the commands.

mod world;

use std::cell::Cell;

use crate::base::testing::{any_of, histories};
use world::{CONFIGS, World};

#[test]
fn races() {
    // Each case begins with the file of the hook `a`, of this kind, found and not loaded yet.
    let cases = [
        ("events wait for the configuration", "events", "event, event, config a", "a events x2"),
        (
            "and for onStartup",
            "startup",
            "config a, event, fail main, sleep 5, ok main",
            "a onStartup x1, a onStartup x1, a events x1",
        ),
        (
            "a full lane drops its oldest",
            "events",
            "config a, event, event, event, event, event, event, event, ok main",
            "a events x1, a events x5",
        ),
        (
            "an edited hook runs only once it has loaded again",
            "events",
            "config a, write a events, sleep 1, scan, event, list, config a",
            "blocked by [a], a events x1",
        ),
        (
            "a hook that is loading may block",
            "events",
            "scan, list, config a, list",
            "blocked by [a], blocked by []",
        ),
        (
            "a repeated release runs its hook once",
            "wipe",
            "config a, release 1 a, release 1 a, ok side, release 1 a",
            "blocked by [a], a wipe x1, blocked by [a], blocked by []",
        ),
        (
            "a release closes only once its run has ended",
            "wipe",
            "config a, release 1 a, close 1, list, fail side, sleep 60",
            "blocked by [a], a wipe x1, stop side, blocked by [a], closed",
        ),
        (
            "a filter lets a grant go",
            "filtered",
            "config a, release 1 a, skip, release 1 a",
            "blocked by [a], blocked by []",
        ),
        (
            "a verdict after the close is dropped",
            "filtered",
            "config a, release 1 a, close 1, pass",
            "blocked by [a], closed",
        ),
        ("a watch is synchronized once it is listed", "watch", "config a, sleep 1, listed a", "a watch x1"),
        (
            "a request waits for its turn until its deadline",
            "webhook",
            "config a, request a, request a, request a, reviewed, sleep 10",
            "a a.example.com x1, a a.example.com x1, refused",
        ),
    ];
    for (name, kind, commands, expected) in cases {
        let mut world = World::new();
        let commands = format!("write a {kind}, scan, sleep 1, scan, {commands}");
        commands.split(", ").for_each(|command| world.play(command));
        assert_eq!(world.transcript.results().join(", "), expected, "{name}");
    }
}

const HOOKS: [&str; 3] = ["a", "b", "c"];

/// `grants` counts the releases, since no ID is used twice.
fn random_command(grants: &Cell<u64>) -> String {
    let hook = any_of(&HOOKS);
    let recent_grant = grants.get().saturating_sub(fastrand::u64(..3));
    match fastrand::u32(..24) {
        0 => format!("write {hook} {}", any_of(&CONFIGS).0),
        1 => any_of(&[
            format!("write {hook} wipe"),
            format!("remove {hook}"),
            "reload".to_owned(),
            "list".to_owned(),
        ]),
        2..5 => "scan".to_owned(),
        5..9 => format!("{} {hook}", any_of(&["config", "config", "config", "config", "break"])),
        9..14 => format!("{} {}", any_of(&["ok", "ok", "ok", "fail", "stale"]), any_of(&["main", "side"])),
        14..16 => any_of(&["event", "event", "saved", "reviewed"]).to_owned(),
        16 => any_of(&["pass", "pass", "skip", "choke"]).to_owned(),
        17..19 => format!("{} {hook}", any_of(&["listed", "request"])),
        19 => format!("release {} {hook}", grants.replace(grants.get() + 1)),
        20 => format!("close {recent_grant}"),
        _ => format!("sleep {}", any_of(&[1, 1, 6, 40])),
    }
}

/// Lets everything that is under way succeed, until `is_done`.
fn settle(world: &mut World, is_done: impl Fn(&World) -> bool) {
    for _ in 0..200 {
        let commands =
            "sleep 40, scan, saved, config a, config b, config c, pass, ok main, ok side, reviewed";
        commands.split(", ").for_each(|command| world.play(command));
        if is_done(world) {
            return;
        }
    }
    panic!("the hooks never come to rest");
}

#[test]
fn any_history_keeps_the_invariants_and_serves_every_release() {
    let expected = [
        "onStartup",
        "events x",
        "wipe x",
        "schedule x",
        "watch x",
        "example.com x",
        "refused",
        "stop",
        "closed",
    ];
    histories(&expected, |steps| {
        let mut world = World::new();
        let grants = Cell::new(0);
        for _ in 0..steps {
            world.play(&random_command(&grants));
        }
        let happened = world.transcript.results();

        HOOKS.iter().for_each(|hook| world.play(&format!("write {hook} wipe")));
        settle(&mut world, |world| world.has_served_releases() && world.has_answered_all());
        world.play("stop");
        world.play("withdrawn");
        settle(&mut world, |world| world.is_closed);
        happened
    });
}
