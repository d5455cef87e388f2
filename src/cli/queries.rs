//! The subcommands that ask the daemon and print its answer.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::args::{Kept, Kind, Output, Query};
use super::output::{Stdout, unless_reader_left, write_json};
use super::tables;
use crate::base::text::{printable, printable_json};
use crate::daemon::control::client::Client;
use crate::kube::server;
use crate::storage::objects::{self, Object};

const UNREADABLE: &str = "cannot read the daemon's answer; use the daemon's version of nodeplug, or -o json";

pub fn status(query: &Query) -> Result<()> {
    let status = Client::connect(&query.daemon.run_dir)?.status()?;
    let mut out = Stdout;
    match query.output {
        Output::Json => write_json(&mut out, &parse(&status)?)?,
        Output::Text => tables::status(&mut out, &parse(&status)?)?,
    }
    Ok(())
}

pub fn get(kind: Kind, name: Option<&str>, query: &Query) -> Result<()> {
    const START_A_PLUGIN: &str = "Start a plugin with `nodeplug install`, or `nodeplug share`";
    let (plural, advice) = match kind {
        Kind::Plugins => ("plugins", START_A_PLUGIN),
        Kind::Devices => ("devices", START_A_PLUGIN),
        Kind::Grants => ("grants", "Make one with `nodeplug acquire`"),
        Kind::Hooks => ("hooks", "Put an executable in the daemon's --hooks-dir"),
        Kind::Objects(kind) => match kind.kept() {
            Kept::ByApi(server::Kind::ResourceSlice) => (&*kind.name(), "Start a DRA driver"),
            Kept::ByBinder(objects::Kind::Snapshot | objects::Kind::SnapshotContent) => {
                (&*kind.name(), "Take one with `nodeplug snapshot`")
            }
            _ => (&*kind.name(), "Make one with `nodeplug apply`"),
        },
    };
    let items = Client::connect(&query.daemon.run_dir)?.get(plural, name.unwrap_or_default())?;
    let mut out = BufWriter::new(Stdout);
    match (query.output, kind, name) {
        (Output::Json, Kind::Objects(_), _) => {
            let list = json!({ "apiVersion": "v1", "kind": "List", "items": parse_all::<Value>(&items)? });
            write_json(&mut out, &list)?;
        }
        (Output::Json, ..) => write_json(&mut out, &json!({ "items": parse_all::<Value>(&items)? }))?,
        (_, Kind::Objects(kind), _) if items.is_empty() => {
            let _ = writeln!(io::stderr(), "There is no {}. {advice}.", kind.noun());
        }
        _ if items.is_empty() => {
            let _ = writeln!(io::stderr(), "There are no {plural}. {advice}.");
        }
        (_, Kind::Objects(kind), _) => match kind.kept() {
            Kept::ByApi(kind) => tables::api_objects(&mut out, kind, &parse_all(&items)?)?,
            Kept::ByBinder(_) => {
                let objects =
                    items.iter().map(|item| Object::from_record(item)).collect::<Result<Vec<_>, _>>();
                tables::objects(&mut out, &objects.context(UNREADABLE)?)?;
            }
        },
        (_, Kind::Plugins, None) => tables::plugins(&mut out, &parse_all(&items)?)?,
        (_, Kind::Plugins, Some(_)) => tables::plugin_details(&mut out, &parse_all(&items)?)?,
        (_, Kind::Devices, None) => tables::resources(&mut out, &parse_all(&items)?)?,
        (_, Kind::Devices, Some(_)) => tables::devices(&mut out, &parse_all(&items)?)?,
        (_, Kind::Grants, None) => tables::grants(&mut out, &parse_all(&items)?)?,
        (_, Kind::Grants, Some(_)) => tables::grant_details(&mut out, &parse_all(&items)?)?,
        (_, Kind::Hooks, None) => tables::hooks(&mut out, &parse_all(&items)?)?,
        (_, Kind::Hooks, Some(_)) => tables::hook_details(&mut out, &parse_all(&items)?)?,
    }
    Ok(out.flush()?)
}

pub fn events(follow: bool, query: &Query) -> Result<()> {
    #[derive(Deserialize)]
    struct Summary {
        time: String,
        r#type: String,
        message: String,
    }

    let client = Client::connect(&query.daemon.run_dir)?;
    let mut out = io::stdout().lock();
    let mut page = client.events(0, false)?;
    loop {
        for event in &page.events {
            let line = if query.output == Output::Json {
                printable_json(event)
            } else {
                let Summary { time, r#type: kind, message } = parse(event)?;
                printable(&format!("{time}  {kind:<19}  {message}"))
            };
            // A reader such as `head` has all that it wanted, so there is no reason to follow any longer.
            if let Err(cause) = writeln!(out, "{line}") {
                return Ok(unless_reader_left(cause)?);
            }
        }
        if !follow {
            return Ok(());
        }
        page = client.events(page.next, true)?;
    }
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).context(UNREADABLE)
}

pub fn parse_all<T: DeserializeOwned>(items: &[String]) -> Result<Vec<T>> {
    items.iter().map(|item| parse(item)).collect()
}
