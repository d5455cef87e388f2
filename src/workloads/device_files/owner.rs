//! The thread that owns the holdings, and keeps the filter of each job in line with them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, at, never, select};

use super::holdings::{Conflict, Holdings};
use super::managed::{Managed, is_needed_by_all, sole_files};
use super::saved::SavedFile;
use super::{Giver, GrantFiles, Holding, SoleFile, nvidia};
use crate::base::threads::tell;
use crate::plugins::devices::Resource;
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::{Cgroup, Filter, Rights};

pub enum Message {
    Resource(String, Option<Resource>),
    Uuids(String, BTreeMap<String, String>),
    KeepUuidsOf(BTreeSet<String>),
    Hold(GrantFiles, Sender<Result<Vec<SoleFile>, Conflict>>),
    SoleFiles(Option<String>, Sender<Vec<SoleFile>>),
    Check(u64, Holding, Sender<Option<Conflict>>),
    TakeUp(GrantFiles, Option<Cgroup>),
    Confine(u64, Cgroup, Sender<io::Result<()>>),
    LetGoOfResources(u64),
    LetGo(u64),
    Ping(Sender<()>),
}

struct ConfinedJob {
    cgroup: Cgroup,
    /// Unset for a job that an earlier daemon has confined.
    filter: Option<Filter>,
}

pub struct Owner {
    holdings: Holdings,
    saved: SavedFile,
    /// The confined jobs, by the ID of their grant.
    jobs: HashMap<u64, ConfinedJob>,
    /// Each giver's entry is worked out when a job needs it, and dropped when more is learned.
    managed: HashMap<Giver, Managed>,
    /// The filters may lack something that has been learned.
    is_behind: bool,
    catalog: Arc<Catalog>,
    vendor_dirs: Vec<PathBuf>,
}

impl Owner {
    pub fn new(vendor_dirs: Vec<PathBuf>, saved: SavedFile, resources: &[String]) -> Self {
        let is_forgotten =
            |giver: &Giver| matches!(giver, Giver::Resource(name) if !resources.contains(name));
        let holdings = Holdings::knowing(saved.read().filter(|(giver, _)| !is_forgotten(giver)));
        Self {
            holdings,
            saved,
            jobs: HashMap::new(),
            managed: HashMap::new(),
            is_behind: false,
            catalog: Arc::default(),
            vendor_dirs,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            select! {
                recv(messages) -> message => match message {
                    Ok(message) => self.handle(message),
                    Err(_) => return,
                },
                recv(self.saved.due().map_or_else(never, at)) -> _ => {
                    self.saved.write(self.holdings.learned());
                }
            }
            // Update only when the inbox is empty, so that a burst of new lists costs one update.
            if messages.is_empty() {
                self.update_filters();
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Resource(name, list) => {
                // An inactive list, such as one from before a restart, says nothing new.
                if list.as_ref().is_none_or(Resource::is_active) {
                    self.note_news_of(&Giver::Resource(name.clone()));
                }
                self.holdings.note_resource(name, list);
            }
            Message::Uuids(driver, uuids) => self.note_uuids(Giver::DraDriver(driver), uuids),
            Message::KeepUuidsOf(drivers) => {
                let with_uuids = self.holdings.learned().filter(|(_, learned)| !learned.gpu_uuids.is_empty());
                let others = with_uuids.filter(|(giver, _)| !drivers.contains(giver.name()));
                for giver in Vec::from_iter(others.map(|(giver, _)| giver.clone())) {
                    self.note_uuids(giver, BTreeMap::new());
                }
            }
            Message::Hold(grant, reply) => {
                let id = grant.id;
                let result = self.hold(grant).map(|()| self.holdings.sole_files_of(id));
                self.update_filters();
                tell(&reply, result);
            }
            Message::SoleFiles(resource, reply) => {
                let givers =
                    self.holdings.learned().filter(|(giver, _)| may_give(giver, resource.as_deref()));
                let files = givers.flat_map(|(giver, learned)| sole_files(giver, learned));
                tell(&reply, files.map(|file| self.holdings.with_holders(file)).collect());
            }
            Message::Check(grant, holding, reply) => tell(&reply, self.holdings.conflict(grant, &holding)),
            Message::TakeUp(grant, job) => {
                for holding in &grant.holdings {
                    self.holdings.learn(holding);
                }
                if let Some(cgroup) = job {
                    self.jobs.insert(grant.id, ConfinedJob { cgroup, filter: None });
                }
                self.holdings.insert(grant);
            }
            Message::Confine(grant, cgroup, reply) => {
                self.jobs.insert(grant, ConfinedJob { cgroup, filter: None });
                tell(&reply, self.denials().and_then(|denials| self.confine(grant, denials)));
            }
            Message::LetGoOfResources(grant) => {
                if let Some(mut grant) = self.holdings.remove(grant) {
                    grant.holdings.retain(|holding| !matches!(holding.giver, Giver::Resource(_)));
                    self.holdings.insert(grant);
                }
            }
            Message::LetGo(grant) => {
                self.jobs.remove(&grant);
                let holdings = self.holdings.remove(grant).map(|grant| grant.holdings).unwrap_or_default();
                self.is_behind |= holdings.iter().any(|holding| matches!(holding.giver, Giver::Volume(_)));
            }
            Message::Ping(reply) => tell(&reply, ()),
        }
    }

    fn note_news_of(&mut self, giver: &Giver) {
        self.managed.remove(giver);
        self.saved.outdate();
        self.is_behind = true;
    }

    fn note_uuids(&mut self, driver: Giver, uuids: BTreeMap<String, String>) {
        self.note_news_of(&driver);
        self.holdings.note_uuids(driver, uuids);
    }

    fn hold(&mut self, grant: GrantFiles) -> Result<(), Conflict> {
        for holding in &grant.holdings {
            if self.holdings.learn(holding) {
                self.note_news_of(&holding.giver);
            }
        }
        if let Some(conflict) =
            grant.holdings.iter().find_map(|holding| self.holdings.conflict(grant.id, holding))
        {
            return Err(conflict);
        }
        self.is_behind |= self.jobs.contains_key(&grant.id);
        self.holdings.insert(grant);
        Ok(())
    }

    fn update_filters(&mut self) {
        if !std::mem::take(&mut self.is_behind) || self.jobs.is_empty() {
            return;
        }
        let denials = match self.denials() {
            Ok(denials) => denials,
            Err(cause) => {
                self.is_behind = true;
                return log::warn!("cannot update the device filters of the jobs yet: {cause}");
            }
        };
        for grant in self.jobs.keys().copied().collect::<Vec<_>>() {
            match self.confine(grant, denials.clone()) {
                // The job has just ended.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => {
                    self.is_behind = true;
                    log::warn!("cannot update the device filter of a job yet: {cause}");
                }
                Ok(()) => {}
            }
        }
    }

    /// The filter of a job that holds nothing.
    fn denials(&mut self) -> io::Result<Filter> {
        let catalog = self.catalog.refreshed(&self.vendor_dirs)?;
        if catalog.stamp != self.catalog.stamp {
            self.managed.clear();
        }
        self.catalog = catalog;
        let mut filter = Filter::default();
        for (giver, learned) in self.holdings.learned() {
            let managed = self.managed.entry(giver.clone());
            managed.or_insert_with(|| Managed::find(giver, learned, &self.catalog)).deny_in(&mut filter);
        }
        filter.devices.extend(self.holdings.held_numbers().map(|number| (number, Rights::None)));
        // These give no GPU by themselves. A holder may need one that its grant lacks, since CUDA makes some of them
        // on first use, and the default reply for a MIG device names none.
        filter.devices.extend(nvidia::control_devices().map(|number| (number, Rights::All)));
        Ok(filter)
    }

    fn confine(&mut self, grant: u64, mut filter: Filter) -> io::Result<()> {
        let Some(cgroup) = self.jobs.get(&grant).map(|job| job.cgroup.clone()) else { return Ok(()) };
        // A job that runs inside another job has the devices of both.
        let around = self.jobs.iter().filter(|(_, job)| cgroup.path().starts_with(job.cgroup.path()));
        for file in around.flat_map(|(id, _)| self.holdings.of(*id)).flat_map(|holding| &holding.files) {
            let rights = filter.devices.entry(file.number).or_insert(Rights::None);
            *rights = (*rights).max(if file.may_write { Rights::All } else { Rights::Read });
        }
        filter.devices.retain(|number, _| !is_needed_by_all(*number));

        let job = self.jobs.entry(grant).or_insert(ConfinedJob { cgroup, filter: None });
        if job.filter.as_ref() != Some(&filter) {
            filter.attach(&job.cgroup)?;
            job.filter = Some(filter);
        }
        Ok(())
    }
}

/// Whether the giver's devices may be those of the resource. A DRA driver's always may, since the resource may be a
/// class.
fn may_give(giver: &Giver, resource: Option<&str>) -> bool {
    match (giver, resource) {
        (Giver::Resource(name), Some(resource)) => name == resource,
        _ => true,
    }
}
