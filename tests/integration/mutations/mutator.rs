//! Makes random changes to valid input.

use std::env;

use fastrand::Rng;
use serde_json::{Value, json};

/// Characters that mean something to a parser, and numbers at the edge of a type.
#[rustfmt::skip]
const AWKWARD: &[&str] = &[
    "", " ", "\0", "\r\n", "\"", "'", "\\", "{", "[", "(", ")", ",", "=", "-", ":", "/", "..", "%", "é",
    "0", "-1", "4294967296", "9223372036854775807", "18446744073709551615", "1e999",
];

pub struct Mutator {
    random: Rng,
    times: usize,
}

impl Mutator {
    pub fn seeded() -> Self {
        let number = |name| env::var(name).ok().map(|text| text.parse::<usize>().unwrap());
        let times = number("NODEPLUG_FUZZ");
        let seed = number("NODEPLUG_FUZZ_SEED").or(times.map(|_| fastrand::usize(..))).unwrap_or(1);
        println!("the seed is {seed}");
        Self { random: Rng::with_seed(seed as u64), times: times.unwrap_or(1) }
    }

    pub fn rounds(&self, usual: usize) -> std::ops::Range<usize> {
        0..usual * self.times
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.random.usize(..choices.len())]
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// Replaces one or two short ranges, or cuts the end off.
    pub fn bytes(&mut self, valid: &[u8]) -> Vec<u8> {
        let mut bytes = valid.to_vec();
        for _ in 0..self.random.usize(1..3) {
            let start = self.random.usize(..=bytes.len());
            let end = bytes.len().min(start + self.random.usize(..4));
            let copied = valid.iter().skip(self.random.usize(..=valid.len())).take(12).copied();
            match self.random.u8(..10) {
                0 => bytes.truncate(start),
                1 | 2 => drop(bytes.splice(start..end, [self.random.u8(..)])),
                3 | 4 => drop(bytes.splice(start..end, copied)),
                _ => drop(bytes.splice(start..end, self.pick(AWKWARD).bytes())),
            }
        }
        bytes
    }

    pub fn text(&mut self, valid: &str) -> String {
        String::from_utf8_lossy(&self.bytes(valid.as_bytes())).into_owned()
    }

    /// Changes one or two of the values in a document.
    pub fn document(&mut self, valid: &Value) -> Value {
        let mut document = valid.clone();
        for _ in 0..self.random.usize(1..3) {
            let pointer = self.pointer_into(&document);
            let value = document.pointer_mut(&pointer).unwrap();
            *value = match (value.take(), self.random.u8(..6)) {
                (_, 0) => self.odd_value(),
                (_, 1) => Value::Null,
                (_, 2) => valid.pointer(&self.pointer_into(valid)).unwrap().clone(),
                (value, _) => self.of_the_same_type(value),
            };
        }
        document
    }

    /// Such a change gets past the check of types, to the rules behind it.
    fn of_the_same_type(&mut self, value: Value) -> Value {
        match value {
            Value::String(_) if self.one_in(4) => (*self.pick(AWKWARD)).into(),
            Value::String(text) => self.text(&text).into(),
            Value::Number(_) => (*self.pick(&[0, -1, 33, i32::MAX.into(), i64::MAX, i64::MIN])).into(),
            Value::Bool(flag) => (!flag).into(),
            Value::Array(items) => {
                let length = *self.pick(&[0, 1, items.len() + 1, 40]);
                items.into_iter().cycle().take(length).collect()
            }
            Value::Object(mut fields) if !fields.is_empty() => {
                let key = self.pick(&Vec::from_iter(fields.keys().cloned())).clone();
                let removed = fields.shift_remove(&key).unwrap();
                if self.one_in(2) {
                    fields.insert(self.text(&key), removed);
                }
                fields.into()
            }
            _ => self.odd_value(),
        }
    }

    pub fn odd_value(&mut self) -> Value {
        let odd = json!([
            true, 0, -1, 1e300, u64::MAX, "", "x".repeat(3000), [], [null], [[]], [{}], {}, { "a": {} },
            { "$patch": "delete" }, [{ "$patch": "replace" }], { "$retainKeys": [] },
        ]);
        self.pick(odd.as_array().unwrap()).clone()
    }

    pub fn pointer_into(&mut self, document: &Value) -> String {
        self.pick(&pointers(document)).clone()
    }
}

fn pointers(value: &Value) -> Vec<String> {
    let escaped = |key: &String| key.replace('~', "~0").replace('/', "~1");
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (escaped(key), child)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let mut all = vec![String::new()];
    for (key, child) in children {
        all.extend(pointers(child).iter().map(|rest| format!("/{key}{rest}")));
    }
    all
}
