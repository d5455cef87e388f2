//! Text for people. Every string that comes from a plugin passes through `printable`.

mod devices;
mod grants;
mod hooks;
pub mod installs;
mod storage;

use std::io::{self, Write};
use std::path::Path;

use tabwriter::TabWriter;

use crate::base::layout::Layout;
use crate::base::text::printable;
use crate::base::timestamp::brief;
use crate::views::{
    ClusterView, CordonView, EngineView, MissingLine, PluginView, ResourceView, StatusView, UnservedView,
};

pub use devices::{devices, each_device};
pub use grants::{clock_time, explain_wait, grant_details, grants, queue, time_asked, wants};
pub use hooks::{checked_hooks, hook_details, hooks};
pub use storage::{api_objects, objects};

const MAX_ATTENTION_LINES: usize = 10;
const MAX_ITEMS_IN_A_CELL: usize = 4;

/// Whether a table is for `-o wide`.
#[derive(Clone, Copy, PartialEq)]
pub enum Width {
    Usual,
    Wide,
}

impl Width {
    /// A cell with several items.
    pub fn list(self, items: impl Iterator<Item = String>) -> String {
        if self == Self::Wide { Vec::from_iter(items).join(", ") } else { first_few(items) }
    }

    /// The last `extra` columns are only in a wide table.
    fn table<Cells: IntoIterator<Item = String>>(
        self,
        out: &mut impl Write,
        heading: impl IntoIterator<Item = impl ToString>,
        extra: usize,
        rows: impl Iterator<Item = Cells>,
    ) -> io::Result<()> {
        let heading = Vec::from_iter(heading.into_iter().map(|title| title.to_string()));
        let shown = heading.len() - if self == Self::Wide { 0 } else { extra };
        let rows = [heading].into_iter().chain(rows.map(Vec::from_iter));
        table(out, rows.map(|row| row.into_iter().take(shown)))
    }
}

pub fn status(out: &mut impl Write, status: &StatusView) -> io::Result<()> {
    let StatusView { version, pid, root_dir, registered_plugins, resources, capacity, allocatable, .. } =
        status;
    let row = |label: &str, value: String| [label.to_owned(), value];
    let cluster = status.cluster.as_ref().map(|ClusterView { server, node, connected, error, .. }| {
        let state =
            if *connected { "connected" } else { error.as_ref().map_or("joining", |_| "unavailable") };
        row("Cluster:", format!("{server}, as the node {node}, {state}"))
    });
    let api = status.api.iter().flat_map(|api| {
        let unserved = api.unserved.iter().map(|UnservedView { client, request, count }| {
            row("Not served:", format!("{request}, asked by {client} ({count} so far)"))
        });
        [row("API:", format!("{}, with the node {}", api.server, api.node))].into_iter().chain(unserved)
    });
    let cordons = status.cordons.iter().map(|cordon| {
        row(
            "Cordoned:",
            format!("{} of {}, {}", cordon.device.id, cordon.device.resource, describe_cordon(cordon)),
        )
    });
    let engines = status.engines.iter().flat_map(|EngineView { name, missing }| {
        let lines = missing.iter().map(|MissingLine { file, section, line }| {
            let under = section.as_ref().map(|section| format!(", under {section}")).unwrap_or_default();
            format!("add to {file}{under}: {line}")
        });
        let set_up = missing.is_empty().then(|| "set up".to_owned());
        lines.chain(set_up).map(move |text| row(&format!("{name}:"), text))
    });
    table(
        out,
        [
            row("Daemon:", format!("nodeplug {version}, pid {pid}, up {}", brief(status.started.age()))),
            row("Root directory:", root_dir.clone()),
            row("Plugins:", format!("{registered_plugins} registered")),
            row("Resources:", format!("{resources}, with {allocatable} of {capacity} devices healthy")),
            row("Grants:", status.grants.to_string()),
            row("Queue:", format!("{} waiting", status.waiting)),
            row("Volume claims:", format!("{}, with {} bound", status.claims, status.bound_claims)),
            row("Hooks:", status.hooks.to_string()),
        ]
        .into_iter()
        .chain((!status.limits.is_empty()).then(|| row("Your limits:", status.limits.join(", "))))
        .chain(cordons)
        .chain(status.jobs_limitation.clone().map(|limitation| row("Jobs:", limitation)))
        .chain(cluster)
        .chain(api)
        .chain(engines),
    )?;
    if status.attention.is_empty() {
        return writeln!(out, "\nNothing needs attention.");
    }
    writeln!(out, "\nNeeds attention:")?;
    for line in status.attention.iter().take(MAX_ATTENTION_LINES) {
        writeln!(out, "  - {}", printable(line))?;
    }
    match status.attention.len().saturating_sub(MAX_ATTENTION_LINES) {
        0 => Ok(()),
        more => writeln!(out, "  ... and {more} more; `nodeplug status -o json` has them all"),
    }
}

fn describe_cordon(CordonView { reason, since, .. }: &CordonView) -> String {
    let since = format!("since {}", clock_time(*since));
    if reason.is_empty() { since } else { format!("{since}: {reason}") }
}

/// Errors go below the table, where they have room.
pub fn plugins(out: &mut impl Write, plugins: &[PluginView], width: Width) -> io::Result<()> {
    let row = |plugin: &PluginView| {
        [
            plugin.name.clone(),
            plugin.plugin_type.clone(),
            plugin.versions.join(","),
            format!("{:?}{}", plugin.state, if plugin.standby { " (standby)" } else { "" }),
            brief(plugin.since.age()),
            plugin.next_retry.map(|retry| format!("in {}", brief(retry.remaining()))).unwrap_or_default(),
            short_socket(&plugin.socket).to_owned(),
            plugin.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            plugin.endpoint.clone(),
        ]
    };
    let heading = ["NAME", "TYPE", "VERSIONS", "STATE", "AGE", "RETRY", "SOCKET", "PID", "ENDPOINT"];
    width.table(out, heading, 2, plugins.iter().map(row))?;
    for plugin in plugins {
        if let Some(error) = &plugin.error {
            remark(out, short_socket(&plugin.socket), error)?;
        }
    }
    Ok(())
}

/// Everything that the daemon knows about each plugin.
pub fn plugin_details(out: &mut impl Write, chosen: &[PluginView]) -> io::Result<()> {
    plugins(out, chosen, Width::Usual)?;
    for plugin in chosen {
        let mut rows = vec![
            ["socket:".to_owned(), plugin.socket.clone()],
            ["endpoint:".to_owned(), plugin.endpoint.clone()],
        ];
        rows.extend(plugin.version.clone().map(|version| ["version:".to_owned(), version]));
        rows.extend(plugin.pid.map(|pid| ["pid:".to_owned(), pid.to_string()]));
        let details = plugin.details.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        rows.extend(details.map(|(key, value)| {
            [format!("{key}:"), value.as_str().map_or_else(|| value.to_string(), String::from)]
        }));
        writeln!(out)?;
        table(out, rows)?;
    }
    Ok(())
}

pub fn resources(out: &mut impl Write, resources: &[ResourceView]) -> io::Result<()> {
    let row = |resource: &ResourceView| {
        let state = match resource.expires {
            Some(expires) => format!("Inactive (expires in {})", brief(expires.remaining())),
            None => if resource.active { "Active" } else { "Inactive" }.to_owned(),
        };
        [
            resource.name.clone(),
            resource.capacity.to_string(),
            resource.allocatable.to_string(),
            resource.free.to_string(),
            state,
            first_few(resource.devices.iter().map(|device| device.id.clone())),
        ]
    };
    let heading = ["RESOURCE", "CAPACITY", "ALLOCATABLE", "FREE", "STATE", "DEVICES"].map(String::from);
    table(out, [heading].into_iter().chain(resources.iter().map(row)))?;
    for resource in resources.iter().filter(|resource| resource.withheld > 0) {
        let ResourceView { name, withheld, .. } = resource;
        remark(
            out,
            name,
            &format!("{withheld} cordoned or used without a grant; see `nodeplug get devices {name}`"),
        )?;
    }
    Ok(())
}

fn remark(out: &mut impl Write, about: &str, text: &str) -> io::Result<()> {
    writeln!(out, "\n{}:\n  {}", printable(about), printable(text))
}

fn first_few(mut items: impl Iterator<Item = String>) -> String {
    let mut shown: Vec<_> = items.by_ref().take(MAX_ITEMS_IN_A_CELL).collect();
    if items.next().is_some() {
        shown.push("...".to_owned());
    }
    shown.join(", ")
}

fn numbers(numbers: &[i64]) -> String {
    numbers.iter().map(i64::to_string).collect::<Vec<_>>().join(",")
}

pub fn table(
    out: &mut impl Write,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> io::Result<()> {
    let mut table = TabWriter::new(out);
    for row in rows {
        let cells =
            row.into_iter().map(|cell| if cell.is_empty() { "-".to_owned() } else { printable(&cell) });
        writeln!(table, "{}", cells.collect::<Vec<_>>().join("\t"))?;
    }
    table.flush()
}

/// The part of a socket's path that lies below the root directory.
fn short_socket(socket: &str) -> &str {
    let Layout { registry, device_plugins, .. } = Layout::new(Path::new("/"));
    let start =
        [registry, device_plugins].iter().filter_map(|dir| socket.find(&format!("{}/", dir.display()))).min();
    start.map_or(socket, |slash| &socket[slash + 1..])
}
