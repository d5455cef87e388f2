//! The subcommands that withdraw and move requests, and take devices out of service.

use std::io::Write;

use anyhow::{Result, ensure};

use super::args::{Cancel, Cordon, Device, Move, Place};
use super::output::Stdout;
use super::queries::parse_all;
use super::storage::report;
use super::{Severity, complain};
use crate::base::text::printable;
use crate::daemon::control::client::Client;
use crate::rpc::protos::control::{CordonRequest, MoveRequest, ReleaseRequest};
use crate::views::{GrantState, GrantView};

pub fn cancel(Cancel { names, force, daemon }: &Cancel) -> Result<()> {
    let client = Client::connect(&daemon.run_dir)?;
    let failures = names.iter().filter_map(|name| cancel_one(&client, name, *force).err());
    report(
        &Vec::from_iter(failures.map(|error| error.to_string())),
        names.len(),
        "requests could not be cancelled",
    )
}

fn cancel_one(client: &Client, name: &str, force: bool) -> Result<()> {
    let namesakes: Vec<GrantView> = parse_all(&client.get("grants", name)?)?;
    let waits = namesakes.iter().any(|it| matches!(it.state, GrantState::Waiting | GrantState::Preparing));
    ensure!(waits || force, "{name} has its devices already; add --force to end it and kill its job");
    let notice = client.release(&ReleaseRequest { name: name.to_owned(), force, ..Default::default() })?;
    writeln!(Stdout, "{name} cancelled")?;
    if !notice.is_empty() {
        complain(Severity::Notice, &notice);
    }
    Ok(())
}

pub fn move_request(Move { name, place, daemon }: &Move) -> Result<()> {
    let to_front = *place == Place::First;
    let request = MoveRequest { name: name.clone(), to_front, ..Default::default() };
    Client::connect(&daemon.run_dir)?.move_request(&request)?;
    Ok(writeln!(Stdout, "{name} moved to the {} of the queue", if to_front { "front" } else { "back" })?)
}

pub fn cordon(Cordon { device, reason }: &Cordon) -> Result<()> {
    let request = CordonRequest { reason: reason.clone().unwrap_or_default(), ..Default::default() };
    send(device, request, "cordoned")
}

pub fn uncordon(device: &Device) -> Result<()> {
    send(device, CordonRequest { is_lifted: true, ..Default::default() }, "uncordoned")
}

fn send(Device { resource, id, daemon }: &Device, request: CordonRequest, outcome: &str) -> Result<()> {
    let request = CordonRequest { resource: resource.clone(), id: id.clone(), ..request };
    let notice = Client::connect(&daemon.run_dir)?.cordon(&request)?;
    writeln!(Stdout, "device {} of {} {outcome}", printable(id), printable(resource))?;
    if !notice.is_empty() {
        complain(Severity::Notice, &notice);
    }
    Ok(())
}
