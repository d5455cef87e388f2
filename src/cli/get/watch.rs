//! `nodeplug get --watch`: prints the chosen things, and then each one that changes.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, bounded};
use serde_json::Value;

use super::{Chosen, fitting_format, label_of, write_names, write_table};
use crate::base::text::printable;
use crate::base::threads::spawn_named;
use crate::base::timestamp::Timestamp;
use crate::cli::args::{ListFormat, Listing, Output};
use crate::cli::output::{unless_reader_left, write_data};
use crate::cli::{Severity, complain};
use crate::daemon::control::client::{Client, Failure};

/// A change that comes with an event is seen at once, and any other within this time.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// A burst of events causes no more than one look in this time.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

pub fn watch(chosen: &Chosen, format: ListFormat) -> Result<()> {
    let mut items = chosen.fetch()?;
    let news = follow_events(chosen.run_dir.to_owned()).context("cannot start a thread")?;
    let format = fitting_format(chosen, format);
    let mut printer = Printer { kind: chosen.kind, format, known: BTreeMap::new(), has_heading: false };
    let mut is_away = false;
    loop {
        let text = printer.changes(&items)?;
        // A reader such as `head` has all that it wanted, so there is no reason to watch any longer.
        if let Err(cause) = io::stdout().write_all(&text) {
            return Ok(unless_reader_left(cause)?);
        }
        std::thread::sleep(SHORTEST_PAUSE);
        let _ = news.recv_timeout(LOOK_PERIOD);
        match fetch_again(chosen) {
            Ok(fetched) => {
                items = fetched;
                is_away = false;
            }
            Err(error) if error.downcast_ref().is_some_and(Failure::may_pass) => {
                if !std::mem::replace(&mut is_away, true) {
                    complain(Severity::Waiting, &error.to_string());
                }
            }
            Err(error) => return Err(error),
        }
    }
}

/// From now on, a thing that was named may be gone.
fn fetch_again(chosen: &Chosen) -> Result<Vec<Value>> {
    if chosen.labels.is_empty() {
        return chosen.fetch();
    }
    let mut items = Vec::new();
    for label in &chosen.labels {
        match chosen.fetch_one(Some(label)) {
            Err(error) if error.downcast_ref().is_some_and(Failure::is_not_found) => {}
            fetched => items.extend(chosen.narrow(fetched?)),
        }
    }
    Ok(items)
}

/// The channel is ready whenever there has been an event.
fn follow_events(run_dir: PathBuf) -> io::Result<Receiver<()>> {
    let (announce, news) = bounded(1);
    let follow = move || -> Result<(), Failure> {
        let client = Client::connect(&run_dir)?;
        let mut next = client.events(u64::MAX, false)?.next;
        loop {
            next = client.events(next, true)?.next;
            let _ = announce.try_send(());
        }
    };
    spawn_named("events", move || {
        while follow().is_err() {
            std::thread::sleep(LOOK_PERIOD);
        }
    })?;
    Ok(news)
}

struct Printer {
    kind: Listing,
    format: ListFormat,
    /// By label, what was last printed. Several plugins or grants may have one name.
    known: BTreeMap<String, Vec<Value>>,
    has_heading: bool,
}

impl Printer {
    /// Returns what to print, now that these are all the `items`.
    fn changes(&mut self, items: &[Value]) -> Result<Vec<u8>> {
        let mut current = BTreeMap::<_, Vec<_>>::new();
        let mut changed = Vec::new();
        for item in items {
            let label = label_of(self.kind, item);
            let steady = without_times(item);
            if !self.known.get(&label).is_some_and(|known| known.contains(&steady)) {
                changed.push(item.clone());
            }
            current.entry(label).or_default().push(steady);
        }
        let mut out = Vec::new();
        self.write(&mut out, &changed)?;
        for label in self.known.keys().filter(|label| !current.contains_key(*label)) {
            let line = format!("{}/{} is gone", self.kind.noun(), printable(label));
            match self.format {
                ListFormat::Text | ListFormat::Wide => writeln!(out, "{line}")?,
                _ => complain(Severity::Notice, &line),
            }
        }
        self.known = current;
        Ok(out)
    }

    fn write(&mut self, out: &mut Vec<u8>, items: &[Value]) -> Result<()> {
        match self.format {
            _ if items.is_empty() => {}
            ListFormat::Name => write_names(out, self.kind, items)?,
            ListFormat::Json => items.iter().try_for_each(|item| write_data(out, Output::Json, item))?,
            ListFormat::Yaml => items.iter().try_for_each(|item| {
                writeln!(out, "---").and_then(|()| write_data(out, Output::Yaml, item))
            })?,
            ListFormat::Text | ListFormat::Wide => {
                let mut table = Vec::new();
                write_table(&mut table, self.kind, items, self.format)?;
                let rows = table.split_inclusive(|byte| *byte == b'\n').take_while(|line| *line != b"\n");
                out.extend(rows.skip(self.has_heading.into()).flatten());
                self.has_heading = true;
            }
        }
        Ok(())
    }
}

/// Times that the daemon works out anew for each answer, such as an expected start, differ a little each time.
fn without_times(value: &Value) -> Value {
    match value {
        Value::String(text) if Timestamp::try_from(text.clone()).is_ok() => Value::Bool(true),
        Value::Array(items) => items.iter().map(without_times).collect(),
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), without_times(it))).collect(),
        other => other.clone(),
    }
}
