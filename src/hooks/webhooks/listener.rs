//! The thread that keeps the server listening, with the certificates that are on the disk.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam_channel::{Sender, select, tick, unbounded};
use rustls::ServerConfig;

use super::Config;
use super::identity::{Files, Identity};
use super::mailbox::Mailbox;
use super::server::{MAX_CONNECTIONS, Service};
use crate::base::http::Server;
use crate::base::threads::{ask, spawn_named, tell};

/// The files are polled. They may be links into a directory that is swapped, which no watch on them would show.
const REFRESH_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq)]
pub struct Serving {
    /// Set once the server listens.
    pub ca_bundle: Option<String>,
    pub problem: Option<String>,
}

struct ServerOwner {
    config: Config,
    mailbox: Mailbox,
    /// The latest files that could be used, and what was loaded from them.
    current: Option<(Files, Identity)>,
    server: Option<Server>,
    /// Each new connection asks here for the current TLS configuration.
    inbox: Sender<Sender<Arc<ServerConfig>>>,
}

pub fn start(config: Config, mailbox: Mailbox, report: impl Fn(Serving) + Send + 'static) -> io::Result<()> {
    let (inbox, questions) = unbounded();
    let mut owner = ServerOwner { config, mailbox, current: None, server: None, inbox };
    spawn_named("webhook-keeper", move || {
        let ticks = tick(REFRESH_PERIOD);
        let mut serving = owner.refresh();
        report(serving.clone());
        loop {
            select! {
                recv(ticks) -> _ => if std::mem::replace(&mut serving, owner.refresh()) != serving {
                    report(serving.clone());
                },
                recv(questions) -> reply => if let (Ok(reply), Some((_, identity))) = (reply, &owner.current) {
                    tell(&reply, identity.tls.clone());
                },
            }
        }
    })
}

impl ServerOwner {
    fn refresh(&mut self) -> Serving {
        let loaded = self.load();
        let listens = self.listen();
        let ca_bundle = self.server.as_ref().and(self.current.as_ref()).map(|(_, it)| it.ca_bundle.clone());
        let effect = if ca_bundle.is_some() { "keep their earlier certificates" } else { "are not served" };
        Serving {
            ca_bundle,
            problem: listens.and(loaded).err().map(|error| format!("webhooks {effect}: {error:#}")),
        }
    }

    fn load(&mut self) -> Result<()> {
        let files = Files::read(&self.config)?;
        if self.current.as_ref().is_none_or(|(in_use, _)| *in_use != files) {
            let identity = files.load(&self.config)?;
            if self.current.replace((files, identity)).is_some() {
                log::info!("webhooks are served with their new certificates");
            }
        }
        Ok(())
    }

    fn listen(&mut self) -> Result<()> {
        if self.server.is_some() || self.current.is_none() {
            return Ok(());
        }
        let address = self.config.address;
        let service = Service::new(self.mailbox.clone());
        let inbox = self.inbox.clone();
        let server = TcpListener::bind(address).and_then(|listener| {
            Server::start(listener, MAX_CONNECTIONS, move |connection| {
                service.converse(
                    connection,
                    ask("webhook-keeper", &inbox, |reply| reply).map_err(io::Error::other)?,
                )
            })
        });
        self.server = Some(
            server
                .map_err(|cause| anyhow!("cannot listen on {address}: {cause}; check --webhook-address"))?,
        );
        log::info!("serving webhooks at {}", self.config.url);
        Ok(())
    }
}
