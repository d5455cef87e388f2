//! What the property tests and the history tests share.

use std::time::Instant;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::timestamp::Now;
use crate::base::threads::catch_panic;

/// Makes a property test run the same cases each time, with no file of past failures. With `NODEPLUG_FUZZ=N`,
/// it runs N times as many cases, chosen at random.
pub fn seeded(cases: u32) -> Config {
    let (times, rng_seed) = match std::env::var("NODEPLUG_FUZZ") {
        Ok(times) => (times.parse().expect("NODEPLUG_FUZZ is a number"), RngSeed::Random),
        Err(_) => (1, RngSeed::Fixed(1)),
    };
    let cases = cases * times;
    Config { cases, max_global_rejects: cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// Plays seeded random histories of a core. `play` gets the number of steps, and draws on `fastrand`.
///
/// The histories have 10,000 steps in all, or as many as `NODEPLUG_HISTORY_STEPS` says. `play` returns lines
/// that say what has happened. Each `expected` word must appear in some line, so that the test fails if the
/// histories never reach the interesting cases.
pub fn histories(expected: &[&str], play: impl Fn(usize) -> Vec<String>) {
    const LENGTH: usize = 200;
    let steps = std::env::var("NODEPLUG_HISTORY_STEPS");
    let steps = steps.map_or(10_000, |steps| steps.parse().expect("NODEPLUG_HISTORY_STEPS is a number"));
    let mut missing = expected.to_vec();
    for seed in 0..steps / LENGTH {
        fastrand::seed(seed as u64);
        let happened = catch_panic(|| play(LENGTH));
        let happened = happened.unwrap_or_else(|_| panic!("the history with the seed {seed} has failed"));
        missing.retain(|word| !happened.iter().any(|line| line.contains(word)));
    }
    assert!(missing.is_empty(), "no history has come to {missing:?}");
}

/// An alarm that is due at once would keep the owner thread from ever sleeping.
pub fn assert_can_sleep(next_alarm: Option<Instant>, now: Now) {
    assert!(next_alarm.is_none_or(|alarm| alarm > now.steady), "the owner would spin");
}

/// One of the `choices`, at random.
pub fn any_of<T: Clone>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())].clone()
}

/// The commands of a history, and what each has led to. It is printed if the test fails.
#[derive(Default)]
pub struct Transcript(Vec<String>);

impl Transcript {
    const COMMAND: &str = "> ";

    pub fn note_command(&mut self, command: &str) {
        self.0.push(format!("{}{command}", Self::COMMAND));
    }

    pub fn note(&mut self, line: String) {
        self.0.push(line);
    }

    /// Returns every line that is not a command.
    pub fn results(&self) -> Vec<String> {
        self.0.iter().filter(|line| !line.starts_with(Self::COMMAND)).cloned().collect()
    }
}

impl Drop for Transcript {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.join("\n"));
        }
    }
}

/// Generates up to two spaces or tabs.
pub fn gap() -> impl Strategy<Value = String> {
    "[ \t]{0,2}"
}

/// Generates copies of `sample` in which a few ranges are replaced, by other parts of the sample or by awkward
/// bytes.
pub fn mangled(sample: &'static str) -> impl Strategy<Value = Vec<u8>> {
    const AWKWARD: &[&[u8]] = &[
        b"",
        b"\0",
        b"\xff",
        b"\r",
        b"\n",
        b"\"",
        b"{",
        b"[",
        b"-",
        b":",
        b"*",
        b"&",
        "é".as_bytes(),
        b"99999999999999999999",
    ];
    let edit = (any::<Index>(), 0..6usize, select(AWKWARD), prop::option::of(any::<Index>()));
    prop::collection::vec(edit, 1..4).prop_map(move |edits| {
        let mut bytes = sample.as_bytes().to_vec();
        for (at, length, awkward, source) in edits {
            let at = at.index(bytes.len() + 1);
            let new = source.map_or(awkward, |source| &sample.as_bytes()[source.index(sample.len())..]);
            bytes.splice(at..bytes.len().min(at + length), new.iter().copied().take(20));
        }
        bytes
    })
}

/// The document `sample`, with a few of its values replaced by ones of any type.
pub fn mangled_values(sample: &str) -> impl Strategy<Value = Value> + use<> {
    let sample = crate::base::yaml::documents(sample.as_bytes()).expect("the sample is valid").remove(0);
    let odd = json!([null, true, 0, -1, 1e300, u64::MAX, "", " ", "..", "a/b", "é\n", "x".repeat(3000), [], [null], [[]], {}, {"a": {}}]);
    let edit = (select(pointers(&sample)), select(odd.as_array().cloned().unwrap_or_default()));
    prop::collection::vec(edit, 1..3).prop_map(move |edits| {
        let mut document = sample.clone();
        for (pointer, odd) in edits {
            if let Some(value) = document.pointer_mut(&pointer) {
                *value = odd;
            }
        }
        document
    })
}

/// Returns a JSON pointer to each value in the document, including the document itself.
pub fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, _)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.replace('/', "~1"), value)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        _ => Vec::new(),
    };
    let below = children
        .iter()
        .flat_map(|(key, child)| pointers(child).into_iter().map(move |rest| format!("/{key}{rest}")));
    below.chain([String::new()]).collect()
}

/// Whether an error message is long enough to say something, and short enough for a person to read.
pub fn is_readable(error: &str) -> bool {
    (10..4096).contains(&error.len())
}
