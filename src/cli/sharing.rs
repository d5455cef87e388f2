//! The subcommands by which root moves requests and takes devices out of service.

use std::io::Write;

use anyhow::Result;

use super::args::{Cordon, Device, Move, Place};
use super::output::Stdout;
use super::{Severity, complain};
use crate::base::text::printable;
use crate::daemon::control::client::Client;
use crate::rpc::protos::control::{CordonRequest, MoveRequest};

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
