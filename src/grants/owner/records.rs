//! Writes the queue's tickets and the cordons to the store. Nothing here waits for a commit.

use anyhow::Result;
use crossbeam_channel::Receiver;

use crate::grants::record::Ticket;
use crate::store::{Store, Table};
use crate::views::{CordonView, DeviceName};

/// A larger request loses its place at a restart. Otherwise waiting requests could fill the disk.
const MAX_TICKET_BYTES: usize = 64 << 10;

pub fn store_ticket(store: &Store, ticket: &Ticket, can_wait: bool) {
    let record = serde_json::to_string(ticket).ok().filter(|record| record.len() <= MAX_TICKET_BYTES);
    let rows = vec![(ticket.name.clone(), record)];
    if can_wait {
        store.write_later(Table::Queue, rows);
    } else {
        // A power cut ends every client too, so the ticket need not outlast one.
        store.write_unsynced(Table::Queue, rows);
    }
}

/// If a crash loses this, the next daemon finds that the request was met or that its client has gone.
pub fn drop_ticket(store: &Store, name: String) {
    store.write_later(Table::Queue, vec![(name, None)]);
}

pub fn store_cordon(store: &Store, device: &DeviceName, cordon: Option<&CordonView>) -> Receiver<Result<()>> {
    let record = cordon.map(|cordon| serde_json::json!(cordon).to_string());
    store.begin_write(Table::Cordons, vec![(format!("{}={}", device.resource, device.id), record)])
}
