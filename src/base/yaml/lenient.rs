//! Builds a document as kubectl does, where that differs from the YAML specification.
//!
//! A key may be given twice, and the last value counts. A merge key (`<<`) overrides the keys before it. A number
//! such as `3600.0` becomes whole.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// Above this value, a float cannot represent every whole number.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

pub struct Lenient {
    pub content: Value,
    /// The paths of the keys that are given more than once, such as `metadata.labels`.
    pub repeated_keys: Vec<String>,
}

impl Lenient {
    fn plain(content: impl Into<Value>) -> Self {
        Self { content: content.into(), repeated_keys: Vec::new() }
    }
}

impl<'de> Deserialize<'de> for Lenient {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Builder)
    }
}

struct Builder;

impl<'de> Visitor<'de> for Builder {
    type Value = Lenient;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Lenient, E> {
        Ok(Lenient::plain(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Lenient, E> {
        Ok(Lenient::plain(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Lenient, E> {
        Ok(Lenient::plain(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Lenient, E> {
        Ok(Lenient::plain(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Lenient, E> {
        Ok(Lenient::plain(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Lenient, E> {
        let is_whole = value.fract() == 0.0 && value.abs() <= LARGEST_EXACT;
        Ok(if is_whole { Lenient::plain(value as i64) } else { Lenient::plain(value) })
    }

    fn visit_str<E>(self, value: &str) -> Result<Lenient, E> {
        Ok(Lenient::plain(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Lenient, A::Error> {
        let mut items = Vec::new();
        let mut repeated_keys = Vec::new();
        while let Some(item) = input.next_element::<Lenient>()? {
            note_below(&mut repeated_keys, items.len(), &item);
            items.push(item.content);
        }
        Ok(Lenient { content: items.into(), repeated_keys })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Lenient, A::Error> {
        let mut fields = Map::new();
        let mut repeated_keys = Vec::new();
        let mut has_merged = false;
        while let Some((key, value)) = input.next_entry::<String, Lenient>()? {
            if key == "<<" {
                merge(&mut fields, value.content).map_err(A::Error::custom)?;
                has_merged = true;
                continue;
            }
            note_below(&mut repeated_keys, &key, &value);
            // Overriding a merged key is normal, so it does not count as a repeat.
            if !has_merged && fields.contains_key(&key) && repeated_keys.last() != Some(&key) {
                repeated_keys.push(key.clone());
            }
            fields.insert(key, value.content);
        }
        Ok(Lenient { content: fields.into(), repeated_keys })
    }
}

/// Notes the first repeated key inside `child`. One is enough for a warning, and noting all of them would
/// multiply the paths in a deep document.
fn note_below(repeated_keys: &mut Vec<String>, name: impl fmt::Display, child: &Lenient) {
    if let Some(path) = child.repeated_keys.first() {
        repeated_keys.push(format!("{name}.{path}"));
    }
}

fn merge(fields: &mut Map<String, Value>, source: Value) -> Result<(), &'static str> {
    let sources = match source {
        Value::Array(sources) => sources,
        source => vec![source],
    };
    // Of several maps, the first wins.
    for source in sources.into_iter().rev() {
        let Value::Object(source) = source else { return Err("<< needs a map, or a list of maps") };
        fields.extend(source);
    }
    Ok(())
}
