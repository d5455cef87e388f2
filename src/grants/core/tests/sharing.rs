//! Limits, time limits, the order of the queue and withheld devices, as rows of tables.

use super::world::World;

fn played(commands: &str) -> World {
    let mut world = World::new();
    commands.split(", ").for_each(|command| world.play(command));
    world
}

/// Only the end of each transcript is compared, since the beginning sets the scene.
fn assert_ends(cases: &[(&str, &str, &str)]) {
    for (name, commands, expected) in cases {
        let transcript = played(commands).transcript.results().join(", ");
        assert!(transcript.ends_with(expected), "{name}: {transcript}");
    }
}

#[test]
fn limits() {
    assert_ends(&[
        ("no wait helps", "limit everyone,device=x/gpu=2, acquire p 3 wait by=u1", "p: PastLimit"),
        ("nor with a time", "limit everyone,time=1m, acquire p 1 wait for=61", "p: PastLimit"),
        (
            "a limit holds back only its own user",
            "limit everyone,device=x/gpu=2, acquire p 2 by=u1, ok p, acquire q 1 wait by=u1, acquire r 2 by=u2",
            "p: granted, r acquire cd",
        ),
        (
            "a release makes room",
            "limit user=u1,device=x/gpu=1, acquire p 1 by=u1, ok p, acquire q 1 wait by=u1, release p, ok p",
            "p: done, q acquire a",
        ),
        (
            "and so does a reload",
            "limit user=u1,device=x/gpu=1, acquire p 1 by=u1, ok p, acquire q 1 wait by=u1, limit",
            "p: granted, q acquire b",
        ),
        (
            "a user's small request does not starve their large one",
            "limit everyone,device=x/gpu=2, acquire p 1, ok p, acquire q 2 wait, acquire r 1",
            "p: granted, r: NoRoom",
        ),
        (
            "only the request that will get the room has devices kept for it",
            "acquire p 2 for=50 by=u1, ok p, acquire z 2 by=u2, ok z, acquire q 2 forever by=u1, \
             acquire r 1 forever by=u1, limit user=u1,device=x/gpu=2, release z, ok z, move q first, acquire s 2 by=u3",
            "s acquire cd",
        ),
        ("a standing grant has none", "limit everyone,device=x/gpu=1, declare s 3", "s acquire abc"),
        (
            "a template counts once its devices are known",
            "classes x/fpga, limit everyone,device=fpga=1, acquire p claim-template=t wait, reserve p 2, over p",
            "p exceeds, p: PastLimit",
        ),
        (
            "a limit on a class also holds under its extended name",
            "classes x/fpga, limit everyone,device=fpga=1, acquire p device=x/fpga=2 wait",
            "p: PastLimit",
        ),
    ]);
}

#[test]
fn time_limits() {
    assert_ends(&[
        ("without one nothing is ended", "run p 1, ok p, sleep 99999999", "p: granted"),
        (
            "a job is warned, terminated and killed, and keeps its devices until it is gone",
            "run p 4 for=100, ok p, acquire q 1 forever, sleep 90, sleep 10, ok p, sleep 29, sleep 1, fail p, sleep 1, ok p",
            "p: granted, p warned, p terminate, p kill, p finish, q acquire a",
        ),
        (
            "a job that obeys is not killed",
            "run p 1 for=100, ok p, sleep 100, ok p, exit p, count p, ok p, sleep 99",
            "p terminate, p finish",
        ),
        (
            "an idle grant is released",
            "limit everyone,time=5s, acquire p 1, ok p, sleep 5",
            "p: granted, p release",
        ),
        ("the time begins when it is handed out", "run p 1 for=10, sleep 20, ok p, sleep 8", "p: granted"),
        ("a reload can lift it", "limit everyone,time=9s, run p 1, ok p, limit, ok p, sleep 99", "p save"),
        (
            "time that a reload has given is not taken back",
            "limit everyone,time=9s, acquire p 1, ok p, limit everyone,time=99s, ok p, sleep 20, \
             limit everyone,time=9s, restart, sleep 60, sleep 10, sleep 9",
            "p save, p warned, p release",
        ),
        (
            "also if it came while a task ran",
            "limit everyone,time=9s, run p 1, limit, limit everyone,time=9s, ok p, ok p, sleep 99",
            "p: granted, p save",
        ),
        ("but never imposes one", "run p 1, ok p, limit everyone,time=1s, sleep 99", "p: granted"),
        (
            "a grant of volumes has none",
            "limit everyone,time=1s, acquire p volume=v:/v, ok p, sleep 9",
            "p: granted",
        ),
        (
            "it outlasts a restart",
            "acquire p 1 for=100, ok p, sleep 60, restart, sleep 40",
            "p: granted, p release",
        ),
    ]);
}

#[test]
fn backfill() {
    let scene = "acquire p 3 for=100, ok p, acquire q 4 forever, ";
    let cases = [
        ("ends in time", "acquire r 1 for=100", "r acquire d"),
        ("ends too late", "acquire r 1 for=101", "r: NoRoom"),
        ("has no end", "acquire r 1", "r: NoRoom"),
        (
            "ends by its user's limit",
            "limit user=u1,time=1m, acquire r 1 by=u1, release r, fail r",
            "r: done",
        ),
    ];
    for (name, commands, expected) in cases {
        assert_ends(&[(name, &format!("{scene}{commands}"), expected)]);
    }
    assert_ends(&[
        (
            "a user's own short job does not cost them their place",
            "limit everyone,device=x/gpu=3, acquire p 2 for=100 by=u2, ok p, acquire q 3 forever by=u1, \
             acquire r 1 for=50 by=u1, ok r, release p, ok p, move q first, acquire s 2 by=u3",
            "p: done, move: done, s: NoRoom",
        ),
        (
            "a first that waits long for one ID starves nobody behind it",
            "acquire p device-id=x/gpu=a for=9000, ok p, acquire z 1 for=100, ok z, \
             acquire q device-id=x/gpu=a forever by=u1, acquire r 3 forever by=u2, acquire s 1 by=u3",
            "s: NoRoom",
        ),
        (
            "nor does one that waits long for all devices",
            "acquire p 1 for=9000, ok p, acquire z 1 for=100, ok z, acquire q 4 forever by=u1, \
             acquire r 3 forever for=50 by=u2, acquire s 1 for=500 by=u3, acquire t 1 for=99 by=u3",
            "s: NoRoom, t acquire c",
        ),
        (
            "the first keeps its devices while its volume is being unmounted",
            "acquire p 4,volume=v:/v, ok p, acquire q 4,volume=v:/v forever by=u1, acquire r 1 forever by=u2, \
             release p, free p, ok p",
            "p release, p: done, q acquire abcd",
        ),
        ("the start is unknown", "acquire p 3, ok p, acquire q 4 forever, acquire r 1 for=1", "r: NoRoom"),
        (
            "it leaves enough for the first, but only once",
            "acquire p 2 for=100, ok p, acquire q 3 forever, acquire r 1, acquire s 1",
            "r acquire c, s: NoRoom",
        ),
    ]);
}

#[test]
fn withheld_devices() {
    assert_ends(&[
        ("a cordon", "cordon a, acquire p 1", "p acquire b"),
        ("by its ID", "cordon a, acquire p device-id=x/gpu=a", "p: NoRoom"),
        (
            "an outsider",
            "intrude a, cordon a, acquire p 4 wait, leave a, sleep 1, uncordon a",
            "p acquire abcd",
        ),
        ("the holder keeps it", "acquire p 1, ok p, cordon a, sleep 9", "p: granted"),
        (
            "a request that needs it holds up nobody",
            "cordon a, acquire p 4 wait, acquire q 3",
            "q acquire bcd",
        ),
        (
            "an idle standing grant gets another",
            "declare s 1, ok s, cordon a, ok s",
            "s release, s acquire b",
        ),
    ]);
}

#[test]
fn the_order_of_the_queue() {
    let full = "acquire z 4 by=u9, ok z";
    let u1_has_used_some = "acquire y 1 by=u1, ok y, sleep 60, release y, ok y, acquire z 4 by=u9, ok z";
    let cases = [
        (
            "arrival among equals",
            format!("{full}, acquire p 1 forever by=u2, acquire q 1 forever by=u1"),
            "p q",
        ),
        (
            "least use first",
            format!("{u1_has_used_some}, acquire p 1 forever by=u1, acquire q 1 forever by=u2"),
            "q p",
        ),
        (
            "users take turns",
            format!(
                "{full}, acquire p 1 forever by=u1, acquire q 1 forever by=u1, acquire r 1 forever by=u2"
            ),
            "p r q",
        ),
        (
            "also while the plugin is away",
            format!(
                "{full}, acquire p 1 forever by=u1, acquire q 1 forever by=u1, acquire r 1 forever by=u2, unplug"
            ),
            "p r q",
        ),
        (
            "a day's wait beats use",
            format!("{u1_has_used_some}, acquire p 1 forever by=u1, sleep 86400, acquire q 1 forever by=u2"),
            "p q",
        ),
        (
            "root moves one",
            format!("{full}, acquire p 1 forever by=u1, acquire q 1 forever by=u2, move q first"),
            "q p",
        ),
        (
            "or the other",
            format!("{full}, acquire p 1 forever by=u1, acquire q 1 forever by=u2, move p last"),
            "q p",
        ),
        (
            "clients come back in another order",
            format!(
                "{full}, acquire p 1 forever, acquire q 1 forever, acquire r 1 forever, move r first, restart, \
                 acquire s 1 forever, acquire q 1 forever, acquire p 1 forever, acquire r 1 forever"
            ),
            "r p q s",
        ),
        (
            "a place is not kept for ever",
            format!(
                "{full}, acquire p 1 forever, acquire q 1 forever, restart, acquire q 1 forever, sleep 15"
            ),
            "q",
        ),
        (
            "starts follow from the time limits",
            "acquire z 4 for=100, ok z, acquire p 3 forever for=50, acquire q 2 forever, acquire r 4 forever"
                .to_owned(),
            "p+100 q+150 r",
        ),
    ];
    for (name, commands, expected) in cases {
        assert_eq!(played(&commands).queue(), expected, "{name}");
    }
}
