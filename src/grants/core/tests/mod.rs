//! Races as rows of a table, and random histories. [`World::input`] has the commands.

mod month;
mod sharing;
mod world;

use crate::base::testing::{any_of, histories};
use world::World;

#[test]
fn races() {
    let cases = [
        ("too few devices", "acquire p 3, ok p, acquire q 2", "p acquire abc, p: granted, q: NoRoom"),
        (
            "a later request does not starve one that waits",
            "acquire p 3, ok p, acquire q 4 wait, acquire r 1, release p, ok p",
            "p acquire abc, p: granted, r: NoRoom, p release, p: done, q acquire abcd",
        ),
        (
            "the same request twice is met once",
            "acquire p 1, acquire p 1, acquire p 2, ok p",
            "p acquire a, p: NameTaken, p: granted, p: granted",
        ),
        (
            "a release overtakes its acquire",
            "acquire p 1, release p, ok p, ok p",
            "p acquire a, p cancel, p: Withdrawn, p release, p: done",
        ),
        (
            "a client hangs up during Allocate",
            "acquire p 1, hangup p, fail p",
            "p acquire a, p cancel, p: Withdrawn",
        ),
        ("a client hangs up in the queue", "acquire p 5 wait, hangup p", "p: Withdrawn"),
        (
            "a request sits out the release after a run",
            "run p 4, ok p, exit p, acquire q 1, count p, ok p",
            "p acquire abcd, p: granted, p release, q acquire a",
        ),
        (
            "but not a process that the job has left",
            "run p 4, ok p, exit p, acquire q 1, count p some",
            "p acquire abcd, p: granted, q: NoRoom",
        ),
        (
            "a container keeps its released grant",
            "acquire p 1, ok p, start p, ok p, release p, ok p, exit p",
            "p acquire a, p: granted, p container, p: done, p release, p: notice, p finish",
        ),
        (
            "a plugin's preference is followed",
            "list abcd asks, acquire p 1, acquire q 1, prefer p d",
            "p acquire a, p gets d, q acquire a",
        ),
        (
            "a slow preference is not",
            "list abcd asks, acquire p 1, acquire q 1, sleep 1, prefer p b",
            "p acquire a, q acquire b, p gets a",
        ),
        (
            "a hint ends the rest after a failure",
            "acquire p volume=v:/v wait, lack p, hint",
            "p acquire, p acquire",
        ),
        (
            "a hook's success frees the devices ahead of a slow driver",
            "acquire p 4,volume=v:/v, ok p, release p, hook p, lack p, free p, acquire q 1",
            "p acquire abcd, p: granted, p release, p cancel, p release, q acquire a",
        ),
        (
            "a deletion is told of the release that it waits for",
            "run p volume=v:/v, ok p, exit p, delete v, count p, ok p",
            "p acquire, p: granted, p release, delete: done",
        ),
        (
            "a resource claim is awaited while its grant goes",
            "acquire p claim=c, ok p, release p, acquire q claim=c, ok p",
            "p acquire, p: granted, p release, p: done, q acquire",
        ),
        (
            "another claim waits for that only if it has to, and only once",
            "acquire p claim=c, ok p, release p, acquire q claim=d, lack q, ok p, lack q",
            "p acquire, p: granted, p release, q acquire, p: done, q acquire, q: Failed",
        ),
        (
            "and it gets its own error if that takes too long",
            "acquire p claim=c, ok p, release p, acquire q claim=d, lack q, sleep 30",
            "p acquire, p: granted, p release, q acquire, q: Failed",
        ),
        (
            "a request is met by a class that appears",
            "acquire p device=x/fpga, acquire q device=x/fpga wait, classes x/fpga",
            "p: NoSuchResource, q acquire",
        ),
        (
            "a plugin's resource wins over a class, and takes no expression",
            "classes x/gpu, acquire p 1, acquire q 1,where=a wait",
            "p acquire a, q: Failed",
        ),
        (
            "a class has too few devices",
            "classes x/fpga, acquire p device=fpga, few p",
            "p acquire, p: NoRoom",
        ),
        (
            "only the request that is called tries again",
            "classes x/fpga, acquire p device=fpga wait, acquire q device=fpga wait, few p, few q, call q",
            "p acquire, q acquire, q acquire",
        ),
        (
            "a call during an attempt is not lost",
            "classes x/fpga, acquire p device=fpga wait, call p, few p",
            "p acquire, p acquire",
        ),
        (
            "a request that waits for a class keeps its place for a plugin's devices",
            "classes x/fpga, acquire p 4,device=fpga wait, acquire q 4 wait, call p, few p",
            "p acquire abcd, p acquire abcd",
        ),
        (
            "a request for a class sits out the release after a run",
            "classes x/fpga, run p device=fpga, ok p, exit p, acquire q device=fpga, few q, count p, ok p",
            "p acquire, p: granted, q acquire, p release, q acquire",
        ),
        (
            "a standing grant gets another device for a broken one",
            "declare s 1, ok s, list Abcd, ok s",
            "s acquire a, s release, s acquire b",
        ),
        (
            "a resource is kept until its last holder goes",
            "acquire p 1, ok p, unplug, release p, ok p",
            "p acquire a, p: granted, p release, p: done, unused",
        ),
    ];
    for (name, commands, expected) in cases {
        let mut world = World::new();
        commands.split(", ").for_each(|command| world.play(command));
        assert_eq!(world.transcript.results().join(", "), expected, "{name}");
    }
}

#[test]
fn the_line_for_dra_devices_has_those_who_still_wait_in_order() {
    let cases = [
        ("few q, few p", "pq"),
        ("few q, few p, declare s device=fpga", "spq"),
        ("ok p, few q", "q"),
        ("few p, few q, hangup p, release q", ""),
        ("few p, few q, sleep 60, few p, few q", ""),
        ("few p, few q, classes, sleep 1", ""),
        ("few p, few q, unplug, sleep 1, few p", "p"),
    ];
    for (commands, line) in cases {
        let mut world = World::new();
        let start = ["classes x/fpga", "acquire p device=fpga wait", "acquire q 1,device=fpga wait"];
        start.into_iter().chain(commands.split(", ")).for_each(|command| world.play(command));
        assert_eq!(world.line(), line, "{commands}");
    }
}

const NAMES: [&str; 4] = ["p", "q", "r", "s"];

fn random_command(world: &World) -> String {
    let name = any_of(&NAMES);
    let of_plugin = ["1", "1", "2", "3", "device-id=x/gpu=a", "1,volume=v:/v"];
    let of_dra = ["claim=c", "1,claim=d", "device=fpga", "1,device=x/fpga,where=a", "claim-template=t"];
    let wants = any_of(&[&of_plugin[..], &of_plugin, &of_dra].concat());
    let busy = world.names_with_tasks();
    match fastrand::u32(..24) {
        0..7 if !busy.is_empty() => {
            let ending =
                any_of(&["ok", "ok", "ok", "ok", "ok", "fail", "lack", "few", "stick", "block", "free"]);
            format!("{ending} {}", any_of(&busy))
        }
        0..9 => {
            let user = any_of(&["", "", "by=u1", "by=u2"]);
            let time = any_of(&["", "", "for=2", "for=50"]);
            format!("{} {name} {wants} {} {user} {time}", any_of(&["acquire", "run"]), any_of(&["", "wait"]))
        }
        9..11 => format!("release {name} {}", any_of(&["", "", "force"])),
        11..16 => {
            format!("{} {name}", any_of(&["start", "exit", "exit", "count", "hangup", "hook", "survey"]))
        }
        16 => any_of(&[format!("count {name} some"), format!("prefer {name} db")]),
        17 => format!("list {} {}", any_of(&["abcd", "abcd", "aBcd", "bcde"]), any_of(&["", "asks"])),
        18 => format!("sleep {}", any_of(&[1, 1, 3, 40])),
        19 => any_of(&[
            "classes",
            "classes x/fpga",
            "classes x/gpu",
            "call p",
            "call q",
            "declare s device=fpga",
        ])
        .to_owned(),
        20 => format!(
            "{} {}",
            any_of(&["cordon", "uncordon", "uncordon", "intrude", "leave", "leave"]),
            any_of(&["a", "b"])
        ),
        21 => any_of(&["limit", "limit everyone,device=x/gpu=2", "limit user=u1,time=10s,device=fpga=1"])
            .to_owned(),
        22 => {
            any_of(&[format!("move {name} first"), format!("move {name} last"), format!("reserve {name} 2")])
        }
        _ => any_of(&["unplug", "hint", "delete v", "declare", "declare s 1", "declare s 1,volume=v:/v"])
            .to_owned(),
    }
}

#[test]
fn any_history_keeps_the_invariants_and_leaves_nothing_behind() {
    let expected = [
        "granted",
        "gets",
        "container",
        "finish",
        "prepare",
        "spec",
        "cancel",
        "NoRoom",
        "unused",
        "terminate",
        "PastLimit",
    ];
    histories(&expected, |steps| {
        let mut world = World::new();
        for _ in 0..steps {
            let command = random_command(&world);
            world.play(&command);
        }
        let happened = world.transcript.results();

        world.play("declare");
        for _ in 0..50 {
            for name in NAMES {
                for verb in ["ok", "exit", "count", "hook", "release", "ok"] {
                    world.play(&format!("{verb} {name}"));
                }
            }
            if world.is_empty() {
                return happened;
            }
            world.play("sleep 60");
        }
        panic!("a grant, a client or a watch is left after every release");
    });
}
