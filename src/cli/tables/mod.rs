//! Text for people. Every string that comes from a plugin passes through `printable`.

mod devices;
mod hooks;
pub mod installs;
mod storage;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use tabwriter::TabWriter;

use crate::base::layout::Layout;
use crate::base::text::printable;
use crate::base::timestamp::brief;
use crate::storage::objects::{Key, Kind};
use crate::views::{
    ClusterView, EngineView, GrantState, GrantView, MissingLine, PluginView, ResourceView, StatusView,
    UnservedView, VolumeView,
};

pub use devices::devices;
pub use hooks::{checked_hooks, hook_details, hooks};
pub use storage::{api_objects, objects};

const MAX_ATTENTION_LINES: usize = 10;
const MAX_ITEMS_IN_A_CELL: usize = 4;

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
            row("Volume claims:", format!("{}, with {} bound", status.claims, status.bound_claims)),
            row("Hooks:", status.hooks.to_string()),
        ]
        .into_iter()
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

/// Errors go below the table, where they have room.
pub fn plugins(out: &mut impl Write, plugins: &[PluginView]) -> io::Result<()> {
    let row = |plugin: &PluginView| {
        [
            plugin.name.clone(),
            plugin.plugin_type.clone(),
            plugin.versions.join(","),
            format!("{:?}{}", plugin.state, if plugin.standby { " (standby)" } else { "" }),
            brief(plugin.since.age()),
            plugin.next_retry.map(|retry| format!("in {}", brief(retry.remaining()))).unwrap_or_default(),
            short_socket(&plugin.socket).to_owned(),
        ]
    };
    let heading = ["NAME", "TYPE", "VERSIONS", "STATE", "AGE", "RETRY", "SOCKET"].map(String::from);
    table(out, [heading].into_iter().chain(plugins.iter().map(row)))?;
    for plugin in plugins {
        if let Some(error) = &plugin.error {
            remark(out, short_socket(&plugin.socket), error)?;
        }
    }
    Ok(())
}

/// Everything that the daemon knows about each plugin.
pub fn plugin_details(out: &mut impl Write, chosen: &[PluginView]) -> io::Result<()> {
    plugins(out, chosen)?;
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
    table(out, [heading].into_iter().chain(resources.iter().map(row)))
}

/// What is wrong with a grant, or what it waits for, goes below the table.
pub fn grants(out: &mut impl Write, grants: &[GrantView]) -> io::Result<()> {
    let row = |grant: &GrantView| {
        let devices = grant.request.iter().map(|want| {
            let narrowed = if want.selectors.is_empty() { "" } else { " where ..." };
            format!("{}={}{narrowed}", want.resource, want.count + want.ids.len())
        });
        let named = grant.resource_claims.iter().filter(|it| it.resource.is_none() && it.template.is_none());
        let claims = named.map(|claim| format!("claim {}", claim.label()));
        let templates = grant.claim_templates.iter().map(|template| format!("claim-template {template}"));
        let wants = devices.chain(claims).chain(templates);
        let command = grant.pid.map(|pid| format!("pid {pid}"));
        let lingering =
            grant.lingering.iter().map(|process| format!("pid {} ({})", process.pid, process.name));
        let containers = grant.containers.iter().map(|container| format!("{:.12}", container.id));
        let volumes = grant.volumes.iter().map(|volume| {
            let mode = if volume.read_only { ":ro" } else { "" };
            format!("{}:{}{mode}", claim_label(volume), volume.container_path)
        });
        [
            grant.name.clone(),
            format!("{:?}{}", grant.state, if grant.standing { " (standing)" } else { "" }),
            grant.user.clone(),
            brief(grant.since.age()),
            first_few(wants.chain(volumes)),
            first_few(device_ids(grant)),
            first_few(command.into_iter().chain(containers).chain(lingering)),
        ]
    };
    let heading = ["NAME", "STATE", "USER", "AGE", "REQUEST", "DEVICES", "USED BY"].map(String::from);
    table(out, [heading].into_iter().chain(grants.iter().map(row)))?;
    volumes(out, grants)?;
    for grant in grants {
        if let Some(text) = grant.error.as_ref().or(grant.reason.as_ref()) {
            remark(out, &grant.name, text)?;
        }
    }
    Ok(())
}

/// Prints nothing unless a volume is mounted.
fn volumes(out: &mut impl Write, grants: &[GrantView]) -> io::Result<()> {
    let rows = grants.iter().flat_map(|grant| {
        grant.volumes.iter().filter_map(|volume| {
            let mode = if volume.read_only { "ro" } else { "rw" }.to_owned();
            Some([
                grant.name.clone(),
                claim_label(volume),
                volume.container_path.clone(),
                mode,
                volume.host_path.clone()?,
            ])
        })
    });
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    writeln!(out)?;
    table(
        out,
        [["GRANT", "CLAIM", "IN CONTAINER", "MODE", "ON HOST"].map(String::from)].into_iter().chain(rows),
    )
}

fn claim_label(volume: &VolumeView) -> String {
    Key::new(Kind::Claim, &volume.namespace, &volume.claim).label()
}

pub fn grant_details(out: &mut impl Write, chosen: &[GrantView]) -> io::Result<()> {
    grants(out, chosen)?;
    for grant in chosen.iter().filter(|grant| grant.state != GrantState::Waiting) {
        let fact = |label: &str, value: String| [label.to_owned(), value];
        let containers = grant
            .containers
            .iter()
            .map(|container| fact("container:", format!("{}, pid {}", container.id, container.pid)));
        let lingering = grant
            .lingering
            .iter()
            .map(|process| fact("lingering:", format!("{}, pid {}", process.name, process.pid)));
        let selectors = grant.request.iter().flat_map(|want| {
            want.selectors.iter().map(|selector| fact("where:", format!("{}: {selector}", want.resource)))
        });
        let warnings = grant.warnings.iter().map(|warning| fact("warning:", warning.clone()));
        writeln!(out)?;
        table(
            out,
            [fact("CDI name:", grant.cdi_name.clone())]
                .into_iter()
                .chain(selectors)
                .chain(containers)
                .chain(lingering)
                .chain(warnings),
        )?;

        let mut rows = held_devices(grant).peekable();
        if rows.peek().is_none() {
            continue;
        }
        writeln!(out)?;
        table(out, [["RESOURCE", "DEVICE", "HEALTH", "NUMA"].map(String::from)].into_iter().chain(rows))?;
    }
    Ok(())
}

/// A row for each device of the grant: its resource or driver, ID, health and NUMA nodes.
fn held_devices(grant: &GrantView) -> impl Iterator<Item = [String; 4]> {
    let own = grant.devices.iter().map(|device| {
        [
            device.resource.clone(),
            device.id.clone(),
            format!("{:?}", device.health),
            numbers(&device.numa_nodes),
        ]
    });
    own.chain(grant.resource_claims.iter().flat_map(|claim| {
        claim.devices.iter().map(|device| {
            let resource = claim.resource.as_ref().unwrap_or(&device.driver);
            [resource.clone(), device.label(), format!("{:?}", device.health), String::new()]
        })
    }))
}

/// Two resources may use the same IDs, which must not look like one device given twice.
fn device_ids(grant: &GrantView) -> impl Iterator<Item = String> {
    let devices = Vec::from_iter(held_devices(grant).map(|[resource, id, ..]| (resource, id)));
    let is_ambiguous = BTreeSet::from_iter(devices.iter().map(|(_, id)| id)).len() < devices.len();
    devices.into_iter().map(move |(resource, id)| if is_ambiguous { format!("{resource}={id}") } else { id })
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

fn table(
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
