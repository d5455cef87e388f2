//! `nodeplug describe`: every field that is set, as an indented list for people, and then the thing's events.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde_json::Value;
use tabwriter::TabWriter;

use super::selection::subjects_of;
use super::{Chosen, chosen, explain_emptiness, label_of};
use crate::base::text::printable;
use crate::cli::args::{Describe, Listing, ObjectKind};
use crate::cli::output::Stdout;
use crate::cli::queries::{event_line, parse_all};
use crate::daemon::control::client::Client;

const MAX_EVENTS: usize = 20;
/// The keys below these fields are data, and are shown as they are.
const MAPS: [&str; 10] = [
    "annotations",
    "attributes",
    "capacity",
    "data",
    "details",
    "labels",
    "matchLabels",
    "parameters",
    "requests",
    "volumeAttributes",
];

pub fn describe(flags: &Describe) -> Result<()> {
    let chosen = chosen(&flags.choice, &flags.daemon, &flags.store)?;
    let items = chosen.fetch()?;
    if items.is_empty() {
        explain_emptiness(&chosen);
    }
    let types = event_types(chosen.kind);
    let events = if types.is_empty() { Vec::new() } else { recent_events(&chosen, &items)? };
    let mut by_subject: HashMap<&str, Vec<&Value>> = HashMap::new();
    for event in &events {
        for subject in BTreeSet::from_iter(subjects_of(event)) {
            by_subject.entry(subject).or_default().push(event);
        }
    }

    let mut out = BufWriter::new(Stdout);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        let mut aligned = TabWriter::new(&mut out);
        // An object's name and labels come first, and are not indented.
        let mut metadata = item["metadata"].as_object().cloned().unwrap_or_default();
        let names = ["name", "namespace"].into_iter().filter_map(|field| metadata.remove_entry(field));
        write_fields(&mut aligned, &Value::Object(names.collect()), 0, false)?;
        write_fields(&mut aligned, &Value::Object(metadata), 0, false)?;
        write_fields(&mut aligned, item, 0, false)?;
        aligned.flush()?;
        if !types.is_empty() {
            let label = label_of(chosen.kind, item);
            write_events(&mut out, by_subject.get(label.as_str()).map_or(&[], Vec::as_slice))?;
        }
    }
    Ok(out.flush()?)
}

/// The events of the types that this kind has. For a single item, most of those about others are left out.
fn recent_events(chosen: &Chosen, items: &[Value]) -> Result<Vec<Value>> {
    let mut texts = Client::connect(chosen.run_dir)?.events(0, false)?.events;
    if let [item] = items {
        // To parse every event would take longer than all the rest.
        let quoted_label = Value::from(label_of(chosen.kind, item)).to_string();
        texts.retain(|text| text.contains(&quoted_label));
    }
    let is_of_kind = |name: &str| event_types(chosen.kind).iter().any(|start| name.starts_with(start));
    let mut events: Vec<Value> = parse_all(&texts)?;
    events.retain(|event| event["type"].as_str().is_some_and(is_of_kind));
    Ok(events)
}

/// How the types of the events about this kind begin.
fn event_types(kind: Listing) -> &'static [&'static str] {
    match kind {
        Listing::Plugins => &["Plugin"],
        Listing::Devices => &["Resource", "Device"],
        Listing::Grants | Listing::Queue => &["Grant", "Container"],
        Listing::Hooks => &["Hook"],
        Listing::Objects(ObjectKind::Pvc | ObjectKind::Pv) => &["Claim", "Volume"],
        Listing::Objects(ObjectKind::Volumesnapshots) => &["Snapshot"],
        _ => &[],
    }
}

fn write_events(out: &mut impl Write, events: &[&Value]) -> io::Result<()> {
    writeln!(out, "Events:{}", if events.is_empty() { "  none" } else { "" })?;
    let latest = &events[events.len().saturating_sub(MAX_EVENTS)..];
    latest.iter().try_for_each(|event| writeln!(out, "  {}", event_line(event)))
}

fn write_fields(out: &mut impl Write, object: &Value, depth: usize, is_map: bool) -> io::Result<()> {
    let indent = "  ".repeat(depth);
    let is_shown = |(name, value): &(&String, &Value)| {
        let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        let is_left_out = depth == 0 && matches!(name.as_str(), "metadata" | "managedFields");
        !is_empty && !is_left_out && !value.as_object().is_some_and(serde_json::Map::is_empty)
    };
    for (name, value) in object.as_object().into_iter().flatten().filter(is_shown) {
        let title = printable(&if is_map { name.clone() } else { in_words(name) });
        match value {
            Value::Object(_) => {
                writeln!(out, "{indent}{title}:")?;
                write_fields(out, value, depth + 1, is_map || MAPS.contains(&name.as_str()))?;
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                for (index, item) in items.iter().enumerate() {
                    writeln!(out, "{indent}{title} ({} of {}):", index + 1, items.len())?;
                    write_fields(out, item, depth + 1, is_map)?;
                }
            }
            _ => writeln!(out, "{indent}{title}:\t{}", printable(&plain(value)))?,
        }
    }
    Ok(())
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(", "),
        other => other.to_string(),
    }
}

/// Turns `storageClassName` into `Storage Class Name`.
fn in_words(name: &str) -> String {
    let mut words = String::new();
    let mut follows_lowercase = false;
    for character in name.chars() {
        if follows_lowercase && character.is_uppercase() {
            words.push(' ');
        }
        words.push(if words.is_empty() { character.to_ascii_uppercase() } else { character });
        follows_lowercase = character.is_lowercase();
    }
    words
}
