use proptest::prelude::*;

use super::*;
use crate::hooks::cron::Schedule;

const POLICY: Policy = Policy { limit: 1000, retry_delay: Duration::from_secs(5), max_attempts: 3 };

/// A task is its hook's letter and a number. After that, `s` marks onStartup with that order, `d` a blocking run for that
/// grant, `?` allowFailure, `g` a group, `c` snapshots, and `!` a task that fails every run that it is in.
fn task(label: &str, now: Instant) -> Task {
    let number = label.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
    let group = label.contains('g').then(|| "group".to_owned());
    let snapshots = Vec::from_iter(label.contains('c').then(String::new));
    let trigger = match label.contains('s') {
        true => Trigger::Startup { order: number as i64 },
        false => Trigger::Schedule { crontab: String::new(), schedule: Schedule::Every(Duration::MAX) },
    };
    let binding = Binding {
        name: String::new(),
        queue: String::new(),
        allow_failure: label.contains('?'),
        group,
        snapshots,
        trigger,
    };
    Task::new(binding.into(), label.to_owned(), label.contains('d').then_some(number), now)
}

/// The first `runs` runs, and the waits in seconds between them. Hook `n` does not combine.
fn history(labels: &str, policy: &Policy, runs: usize) -> Vec<String> {
    let (mut queue, mut now, mut steps) = (Queue::default(), Instant::now(), Vec::new());
    for label in labels.split(' ') {
        queue.push(&label[..1], task(label, now), policy);
    }
    while steps.len() < runs {
        match queue
            .next(now, policy, |hook, _| Some(Permit { from: now, combine: hook != "n", snapshot_copies: 1 }))
        {
            Next::Run(batch) => {
                steps.push(batch.shown().map(|task| &*task.context).collect::<Vec<_>>().join("+"));
                if batch.shown().map(|task| &*task.context).any(|context| context.contains('!')) {
                    queue.retry(batch, now, policy, 0.0);
                }
            }
            Next::Wait(Some(until)) => {
                steps.push((until - now).as_secs().to_string());
                now = until;
            }
            Next::Wait(None) => break,
        }
    }
    steps
}

#[test]
fn histories_of_a_queue() {
    for (name, labels, expected) in [
        ("neighbours combine", "a1 a2 b3 a4", "a1+a2 b3 a4"),
        ("unless that is turned off", "n1 n2", "n1 n2"),
        ("start-up comes first, by order and name", "a1 c5s a9s b5s", "b5s c5s a9s a1"),
        ("a blocking run runs alone, in its turn", "a1 a2d a3d a4", "a1 a2d a3d a4"),
        ("the last neighbour of a group stays", "a1g a2g a3 a4g", "a2g+a3+a4g"),
        ("few contexts repeat their snapshots", "a1c a2 a3c a4c a5c", "a1c+a2+a3c a4c+a5c"),
        ("those of a group count as one", "a1gc a2gc a3gc a4gc", "a4gc"),
        ("a failure holds up only its hook", "a1! b2 a3 b4", "a1! b2+b4 5 a1!+a3 6 a1! a3"),
        ("each task has its own allowFailure", "a1?! a2 a3?", "a1?!+a2+a3? 5 a2"),
        ("an allowed failure causes no wait", "n1?! n2", "n1?! n2"),
        ("the last attempt is alone", "a1 a2! a3", "a1+a2!+a3 5 a1+a2!+a3 6 a1 a2! a3"),
        (
            "a blocking run holds up no other",
            "a1d! a2d",
            "a1d! a2d 5 a1d! 6 a1d! 7 a1d! 9 a1d! 13 a1d! 21 a1d! 32 a1d! 32",
        ),
    ] {
        assert_eq!(history(labels, &POLICY, 17).join(" "), expected, "{name}");
    }
}

#[test]
fn a_full_lane_drops_its_own_oldest_and_never_a_blocking_run() {
    assert_eq!(
        history("b1 a2d a3d a4d a5 a6 a7", &Policy { limit: 2, ..POLICY }, 9).join(" "),
        "b1 a2d a3d a4d a6+a7"
    );
    let (mut queue, now) = (Queue::default(), Instant::now());
    let large = || Task { context: " ".repeat(MAX_LANE_BYTES / 2), ..task("a1", now) };
    assert_eq!([(); 3].map(|()| queue.push("a", large(), &POLICY)), [0, 0, 1]);
}

#[test]
fn a_long_lane_is_combined_across_another_hook() {
    let labels: Vec<_> =
        (0..COMPACT_FROM).flat_map(|number| [format!("a{number}"), format!("b{number}")]).collect();
    let sizes: Vec<_> =
        history(&labels.join(" "), &POLICY, 9).iter().map(|run| run.split('+').count()).collect();
    assert_eq!(sizes, [COMPACT_FROM; 2]);
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(300))]

    #[test]
    fn every_sound_task_succeeds_once_and_in_its_hooks_order(tasks in prop::collection::vec(("[abn]", "!?"), 1..40)) {
        let labels: Vec<_> = tasks.iter().enumerate().map(|(number, (hook, fate))| format!("{hook}{number}{fate}")).collect();
        let runs = history(&labels.join(" "), &POLICY, usize::MAX);
        for hook in ["a", "b", "n"] {
            let is_sound = |text: &&String| text.starts_with(hook) && !text.contains('!');
            let done: Vec<_> = runs.iter().filter(is_sound).flat_map(|run| run.split('+')).collect();
            prop_assert_eq!(done, labels.iter().filter(is_sound).collect::<Vec<_>>());
        }
    }
}
