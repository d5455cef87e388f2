//! The hooks that the API server calls: an HTTPS server, and its registration in the cluster.
//!
//! A connection's thread asks the hooks' owner for a turn, and then runs the hook itself.

mod admission;
mod chain;
mod conversion;
mod identity;
mod listener;
mod mailbox;
mod registrar;
mod routes;
mod server;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use crossbeam_channel::{Sender, unbounded};

use super::watches::Hub;
use crate::base::threads::tell;
use crate::kube::Cluster;
use identity::Files;
use registrar::Order;

pub use mailbox::{Call, Mailbox, TurnReply, WebhookRequest};
pub use registrar::Registrations;
pub use routes::{Plan, Route, Routes};

#[derive(Clone)]
pub struct Config {
    pub address: SocketAddr,
    /// Without a slash at its end.
    pub url: String,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    pub ca_file: PathBuf,
    pub client_ca_file: Option<PathBuf>,
    /// The limit on simultaneous runs of one hook.
    pub max_runs: usize,
    pub stay_registered: bool,
}

impl Config {
    pub fn check(&self) -> Result<()> {
        Files::read(self)?.load(self).map(drop)
    }
}

/// A handle on the thread that registers the webhooks.
pub struct Webhooks(Sender<Order>);

impl Webhooks {
    /// Returns before the server listens. Whatever keeps it from listening is reported to the `mailbox`, and it keeps
    /// trying.
    pub fn start(config: &Config, cluster: &Cluster, hub: &Hub, mailbox: Mailbox) -> io::Result<Self> {
        let (orders, inbox) = unbounded();
        let for_listener = orders.clone();
        let for_membership = orders.clone();
        cluster.follow_membership(move |it| tell(&for_membership, Order::Member(it.labels().is_ok())));
        registrar::start(config.clone(), cluster.node_name.clone(), hub.clone(), mailbox.clone(), inbox)?;
        listener::start(config.clone(), mailbox, move |service| {
            tell(&for_listener, Order::Service(service))
        })?;
        Ok(Self(orders))
    }

    pub fn register(&self, plan: Arc<Plan>) {
        tell(&self.0, Order::Plan(plan));
    }

    /// The mailbox gets [`Call::Withdrawn`] when this is done.
    pub fn withdraw(&self) {
        tell(&self.0, Order::Withdraw);
    }
}
