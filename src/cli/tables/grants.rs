//! The tables of grants, and of the requests that wait.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use super::{Width, brief, numbers, remark, table};
use crate::base::text::listed;
use crate::base::timestamp::{Timestamp, in_two_units};
use crate::storage::objects::{Key, Kind};
use crate::views::{GrantState, GrantView, VolumeView};

/// What is wrong with a grant, or what it waits for, goes below the table.
pub fn grants(out: &mut impl Write, grants: &[GrantView], width: Width) -> io::Result<()> {
    let row = |grant: &GrantView| {
        let command = grant.pid.map(|pid| format!("pid {pid}"));
        let lingering =
            grant.lingering.iter().map(|process| format!("pid {} ({})", process.pid, process.name));
        let containers = grant.containers.iter().map(|container| format!("{:.12}", container.id));
        [
            grant.name.clone(),
            format!("{:?}{}", grant.state, if grant.standing { " (standing)" } else { "" }),
            grant.user.clone(),
            brief(grant.since.age()),
            width.list(wants(grant)),
            width.list(device_ids(grant)),
            width.list(command.into_iter().chain(containers).chain(lingering)),
            grant.until.map(|until| in_two_units(until.remaining())).unwrap_or_default(),
            grant.cdi_name.clone(),
        ]
    };
    let heading = ["NAME", "STATE", "USER", "AGE", "REQUEST", "DEVICES", "USED BY", "LEFT", "CDI NAME"];
    width.table(out, heading, 1, grants.iter().map(row))?;
    volumes(out, grants)?;
    for grant in grants {
        if let Some(text) = grant.error.clone().or_else(|| explain_wait(grant)) {
            remark(out, &grant.name, &text)?;
        }
    }
    Ok(())
}

pub fn queue(out: &mut impl Write, requests: &[GrantView], width: Width) -> io::Result<()> {
    let row = |request: &GrantView| {
        [
            request.position.map(|position| position.to_string()).unwrap_or_default(),
            request.name.clone(),
            request.user.clone(),
            width.list(wants(request)),
            time_asked(request),
            in_two_units(request.since.age()),
            request.expected_start.map(clock_time).unwrap_or_default(),
            match &request.reason {
                Some(reason) if request.waits_for.is_empty() && width == Width::Usual => reason.clone(),
                _ => width.list(request.waits_for.iter().map(|other| other.name.clone())),
            },
            request.reason.clone().unwrap_or_default(),
        ]
    };
    let heading =
        ["POSITION", "NAME", "USER", "REQUEST", "TIME", "WAITED", "STARTS BY", "WAITS FOR", "REASON"];
    width.table(out, heading, 1, requests.iter().map(row))
}

/// Why a grant is not ready. For a request, that is its position, whom it waits for and when it will start too.
pub fn explain_wait(grant: &GrantView) -> Option<String> {
    let reason = grant.reason.as_ref()?;
    let Some(position) = grant.position.filter(|_| !grant.waits_for.is_empty()) else {
        return Some(reason.clone());
    };
    let users = listed(BTreeSet::from_iter(grant.waits_for.iter().map(|other| &other.user)));
    let start = grant.expected_start.map(|start| format!(", expected to start by {}", clock_time(start)));
    Some(format!("position {position} in the queue, behind {users}{}: {reason}", start.unwrap_or_default()))
}

/// A local time, with its date unless that is today's.
pub fn clock_time(time: Timestamp) -> String {
    let is_today = time.local("%F") == Timestamp::now().local("%F");
    time.local(if is_today { "%H:%M" } else { "%b %-d %H:%M" })
}

pub fn time_asked(grant: &GrantView) -> String {
    let time = grant.time_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.map(in_two_units).unwrap_or_default()
}

pub fn wants(grant: &GrantView) -> impl Iterator<Item = String> {
    let devices = grant.request.iter().map(|want| {
        let narrowed = if want.selectors.is_empty() { "" } else { " where ..." };
        format!("{}={}{narrowed}", want.resource, want.count + want.ids.len())
    });
    let named = grant.resource_claims.iter().filter(|it| it.resource.is_none() && it.template.is_none());
    let claims = named.map(|claim| format!("claim {}", claim.label()));
    let templates = grant.claim_templates.iter().map(|template| format!("claim-template {template}"));
    let volumes = grant.volumes.iter().map(|volume| {
        let mode = if volume.read_only { ":ro" } else { "" };
        format!("{}:{}{mode}", claim_label(volume), volume.container_path)
    });
    devices.chain(claims).chain(templates).chain(volumes)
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
    grants(out, chosen, Width::Usual)?;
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
