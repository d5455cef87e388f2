//! The CSI handler's owner thread. It announces which plugin serves each driver.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crossbeam_channel::{Sender, never, unbounded};

use super::driver::ControllerEndpoint;
use super::{Csi, Driver};
use crate::base::threads::{Pool, spawn_named, tell};
use crate::plugins::instances::{Admitter, Monitor, Settings, Ticket, Turn};
use crate::telemetry::events::Events;

/// Where the drivers' controller services are, if other processes than their node plugins serve them.
#[derive(Clone)]
pub struct ControllerEndpoints {
    /// The sockets that flags give, by the driver's name.
    pub given: HashMap<String, PathBuf>,
    /// The directory in which `nodeplug install` links each driver's name to its controller's socket.
    pub installed: PathBuf,
}

impl ControllerEndpoints {
    fn of(&self, driver: &str) -> ControllerEndpoint {
        match self.given.get(driver) {
            Some(socket) => ControllerEndpoint::Given(socket.clone()),
            None => ControllerEndpoint::IfInstalled(self.installed.join(driver)),
        }
    }
}

struct Owner<Announce> {
    monitor: Monitor<Csi>,
    /// The connection that each driver was last announced with, and the number of that announcement.
    announced: HashMap<String, (Ticket, u64)>,
    announcements: u64,
    /// Gets the name of a driver whose controller has disconnected, with the number of the driver's announcement.
    losses: Sender<(String, u64)>,
    endpoints: ControllerEndpoints,
    settings: Settings,
    announce: Announce,
}

/// Starts the thread. `announce` is called whenever the connection to a driver changes, and must not block.
pub fn start(
    pool: &Pool,
    settings: Settings,
    events: &Events,
    endpoints: ControllerEndpoints,
    announce: impl Fn(&str, Option<Arc<Driver>>) + Send + 'static,
) -> io::Result<Admitter<Csi>> {
    let (monitor, admitter) = Monitor::new(pool, settings, events);
    let (losses, lost) = unbounded();
    let mut owner =
        Owner { monitor, announced: HashMap::new(), announcements: 0, losses, endpoints, settings, announce };
    spawn_named("csi", move || {
        loop {
            match owner.monitor.next(&lost, &never()) {
                Turn::Changed(key) => owner.review(&key.name),
                Turn::Message((name, number)) => owner.renew(&name, number),
                Turn::Alarm => {}
            }
        }
    })?;
    Ok(admitter)
}

impl<Announce: Fn(&str, Option<Arc<Driver>>)> Owner<Announce> {
    fn review(&mut self, name: &str) {
        let active = self
            .monitor
            .active(name)
            .and_then(|key| self.monitor.connection(key).zip(self.monitor.details(key)));
        if active.map(|((ticket, _), _)| ticket) == self.announced.get(name).map(|(ticket, _)| *ticket) {
            return;
        }
        self.announced.remove(name);
        let Some(((ticket, connection), info)) = active else {
            (self.announce)(name, None);
            return;
        };
        self.announcements += 1;
        self.announced.insert(name.to_owned(), (ticket, self.announcements));
        let losses = self.losses.clone();
        let loss = (name.to_owned(), self.announcements);
        let on_loss = Arc::new(move || tell(&losses, loss.clone()));
        let endpoint = self.endpoints.of(name);
        let driver = Driver::new(name, connection.clone(), info.clone(), endpoint, &self.settings, on_loss);
        (self.announce)(name, Some(Arc::new(driver)));
    }

    fn renew(&mut self, name: &str, number: u64) {
        if self.announced.get(name).is_some_and(|(_, latest)| *latest == number) {
            self.announced.remove(name);
            self.review(name);
        }
    }
}
