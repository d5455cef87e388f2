//! `nodeplug get` and `nodeplug describe`, for things of every kind.

mod describe;
mod items;
mod selection;
mod watch;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::args::{Choice, Get, Kept, ListFormat, Listing, Output, RunDir, StateDir};
use super::output::{Stdout, write_data};
use super::queries::{UNREADABLE, print_events};
use super::tables::{self, Width};
use crate::base::text::printable;
use crate::daemon::control::client::Client;
use crate::kube::server;
use crate::storage::objects::{self, Object};

pub use describe::describe;
pub use items::{Chosen, label_of};
pub use selection::is_in_scope;

pub fn get(flags: &Get) -> Result<()> {
    let chosen = chosen(&flags.choice, &flags.daemon, &flags.store)?;
    let is_one_document = !flags.watch && matches!(flags.output, ListFormat::Json | ListFormat::Yaml);
    if chosen.kind == Listing::Events && !is_one_document {
        let client = Client::connect(chosen.run_dir)?;
        return print_events(&client, flags.watch, flags.output, |event| chosen.takes(event));
    }
    if flags.watch {
        return watch::watch(&chosen, flags.output);
    }
    let items = chosen.fetch()?;
    let mut out = BufWriter::new(Stdout);
    match flags.output {
        ListFormat::Json => write_data(&mut out, Output::Json, &list_of(chosen.kind, items))?,
        ListFormat::Yaml => write_data(&mut out, Output::Yaml, &list_of(chosen.kind, items))?,
        ListFormat::Name => write_names(&mut out, chosen.kind, &items)?,
        _ if items.is_empty() => explain_emptiness(&chosen),
        ListFormat::Text if !chosen.labels.is_empty() => write_details(&mut out, chosen.kind, &items)?,
        format => write_table(&mut out, chosen.kind, &items, fitting_format(&chosen, format))?,
    }
    Ok(out.flush()?)
}

fn chosen<'a>(choice: &'a Choice, daemon: &'a RunDir, store: &'a StateDir) -> Result<Chosen<'a>> {
    Ok(Chosen {
        kind: choice.target.kind,
        labels: choice.target.labels(&choice.names, &choice.scope)?,
        scope: &choice.scope,
        run_dir: &daemon.run_dir,
        state_dir: &store.state_dir,
    })
}

/// Devices that are chosen by their resource's name or by `-l` get a row each.
fn fitting_format(chosen: &Chosen, format: ListFormat) -> ListFormat {
    let is_narrowed = !chosen.labels.is_empty() || chosen.scope.selector.is_some();
    match format {
        ListFormat::Text if chosen.kind == Listing::Devices && is_narrowed => ListFormat::Wide,
        _ => format,
    }
}

fn list_of(kind: Listing, items: Vec<Value>) -> Value {
    match kind {
        Listing::Objects(_) => json!({ "apiVersion": "v1", "kind": "List", "items": items }),
        _ => json!({ "items": items }),
    }
}

fn write_names(out: &mut impl Write, kind: Listing, items: &[Value]) -> io::Result<()> {
    items.iter().try_for_each(|item| writeln!(out, "{}/{}", kind.noun(), printable(&label_of(kind, item))))
}

fn explain_emptiness(Chosen { kind, scope, .. }: &Chosen) {
    let advice = match kind {
        _ if scope.selector.is_some() => "Try another -l",
        _ if scope.namespace().is_some() && kind.is_namespaced() => "Try another -n",
        Listing::Installs => "Make one with `nodeplug install`",
        Listing::Plugins | Listing::Devices => "Start a plugin with `nodeplug install`, or `nodeplug share`",
        Listing::Grants => "Make one with `nodeplug acquire`",
        Listing::Queue => "A request with --wait or --detach joins it",
        Listing::Hooks => "Put an executable in the daemon's --hooks-dir",
        Listing::Events => "`nodeplug events` lists all",
        Listing::Objects(kind) => match kind.kept() {
            Kept::ByApi(server::Kind::ResourceSlice) => "Start a DRA driver",
            Kept::ByBinder(objects::Kind::Snapshot | objects::Kind::SnapshotContent) => {
                "Take one with `nodeplug snapshot`"
            }
            _ => "Make one with `nodeplug apply`",
        },
    };
    let is_narrowed = advice.starts_with("Try");
    let fact = match kind {
        _ if is_narrowed => format!("No {} matches", kind.noun()),
        Listing::Objects(_) => format!("There is no {}", kind.noun()),
        Listing::Queue => "The queue is empty".to_owned(),
        _ => format!("There are no {}", kind.plural()),
    };
    let _ = writeln!(io::stderr(), "{fact}. {advice}.");
}

/// Writes a heading, a row for each item, and then any remarks after a blank line.
fn write_table(out: &mut impl Write, kind: Listing, items: &[Value], format: ListFormat) -> Result<()> {
    let width = if format == ListFormat::Wide { Width::Wide } else { Width::Usual };
    match kind {
        Listing::Installs => tables::installs::installs(out, &views(items)?, width)?,
        Listing::Plugins => tables::plugins(out, &views(items)?, width)?,
        Listing::Devices if width == Width::Wide => tables::each_device(out, &views(items)?)?,
        Listing::Devices => tables::resources(out, &views(items)?)?,
        Listing::Grants => tables::grants(out, &views(items)?, width)?,
        Listing::Queue => tables::queue(out, &views(items)?, width)?,
        Listing::Hooks => tables::hooks(out, &views(items)?, width)?,
        Listing::Events => {}
        Listing::Objects(kind) => match kind.kept() {
            Kept::ByApi(kind) => tables::api_objects(out, kind, items, width)?,
            Kept::ByBinder(_) => {
                let objects: Result<Vec<_>, _> =
                    items.iter().map(|it| Object::from_record(&it.to_string())).collect();
                tables::objects(out, &objects.context(UNREADABLE)?, width)?;
            }
        },
    }
    Ok(())
}

fn write_details(out: &mut impl Write, kind: Listing, items: &[Value]) -> Result<()> {
    match kind {
        Listing::Installs => tables::installs::containers(out, &views(items)?)?,
        Listing::Plugins => tables::plugin_details(out, &views(items)?)?,
        Listing::Devices => tables::devices(out, &views(items)?)?,
        Listing::Grants => tables::grant_details(out, &views(items)?)?,
        Listing::Hooks => tables::hook_details(out, &views(items)?)?,
        _ => write_table(out, kind, items, ListFormat::Text)?,
    }
    Ok(())
}

fn views<'a, View: Deserialize<'a>>(items: &'a [Value]) -> Result<Vec<View>> {
    items.iter().map(|item| View::deserialize(item).context(UNREADABLE)).collect()
}
