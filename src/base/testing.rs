//! What the property tests share.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

/// The same cases in each run, and no file of past failures. `NODEPLUG_FUZZ=N` takes N times as many, at random.
pub fn seeded(cases: u32) -> Config {
    let (times, rng_seed) = match std::env::var("NODEPLUG_FUZZ") {
        Ok(times) => (times.parse().expect("NODEPLUG_FUZZ is a number"), RngSeed::Random),
        Err(_) => (1, RngSeed::Fixed(1)),
    };
    let cases = cases * times;
    Config { cases, max_global_rejects: cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// Perhaps some white space.
pub fn gap() -> impl Strategy<Value = String> {
    "[ \t]{0,2}"
}

/// `sample` with a few stretches of it replaced, by others of its own or by awkward bytes.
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
            document.pointer_mut(&pointer).into_iter().for_each(|value| *value = odd.clone());
        }
        document
    })
}

/// To each value, the whole among them.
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

/// Whether it says something, and no more than a person can read.
pub fn is_readable(error: &str) -> bool {
    (10..4096).contains(&error.len())
}
