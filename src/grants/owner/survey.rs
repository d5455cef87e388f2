//! Finds the specs that no longer fit the machine's files, and the mounts that are gone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Message, Owner};
use crate::base::linux::mount_table::MountTable;
use crate::base::threads::tell;
use crate::grants::allocation::LoosePath;
use crate::telemetry::events::Event;
use crate::views::GrantState;
use crate::workloads::cdi::Catalog;

pub struct Survey {
    /// Unset unless a grant draws on vendors' specs.
    catalog: Option<Arc<Catalog>>,
    /// The grants that have a spec, in which each path still means the same file.
    intact: HashSet<String>,
    /// By the grant's ID, which mount it lacks.
    unmounted: HashMap<u64, String>,
}

impl Owner {
    /// Does nothing while another is under way.
    pub(super) fn start_survey(&mut self) {
        if self.grants.is_empty() || std::mem::replace(&mut self.is_surveying, true) {
            return;
        }
        let specs = || self.grants.iter().filter_map(|(name, entry)| Some((name, entry.spec.as_ref()?)));
        let catalog = specs().any(|(_, spec)| spec.catalog.is_some()).then(|| self.catalog.clone());
        let loose = specs().filter(|(_, spec)| !spec.loose_paths.is_empty());
        let loose: Vec<_> = loose.map(|(name, spec)| (name.clone(), spec.loose_paths.clone())).collect();
        let ready = self.grants.values().filter(|entry| entry.state() == GrantState::Ready);
        let mounted: Vec<_> =
            ready.filter_map(|it| Some((it.grant.id, it.grant.volumes()?.clone()))).collect();
        let (workshop, inbox) = (self.workshop.clone(), self.inbox.clone());
        // A look that fails shows nothing, and the next period has another.
        let look = move || {
            let mut intact = workshop.specs.grants().ok()?;
            for (name, _) in loose.iter().filter(|(_, paths)| paths.iter().any(LoosePath::has_changed)) {
                intact.remove(name);
            }
            let table = mounted.first().and_then(|_| MountTable::read().ok());
            let lost = mounted.iter().filter_map(|(id, part)| Some((*id, part.lost_mount(table.as_ref()?)?)));
            let catalog = catalog.map(|catalog| catalog.refreshed(&workshop.vendor_dirs)).transpose().ok()?;
            Some(Survey { catalog, intact, unmounted: lost.collect() })
        };
        self.around.pool.run(look, move |survey| tell(&inbox, Message::Surveyed(survey.ok().flatten())));
    }

    /// A spec that was written during the survey may be taken for stale, which costs one comparison.
    pub(super) fn finish_survey(&mut self, survey: Option<Survey>) {
        self.is_surveying = false;
        let Some(Survey { catalog, intact, unmounted }) = survey else { return };
        let mut stale = Vec::new();
        for (name, entry) in &mut self.grants {
            let Some(spec) = &entry.spec else { continue };
            let catalogs = spec.catalog.as_ref().zip(catalog.as_ref());
            if let Some(loss) = unmounted.get(&entry.grant.id) {
                entry.has_lost_a_part = true;
                entry.announced = Some(loss.clone());
                stale.push(name.clone());
            } else if !intact.contains(name) || catalogs.is_some_and(|(then, now)| then.stamp != now.stamp) {
                entry.spec_is_stale = true;
                stale.push(name.clone());
            }
        }
        self.catalog = catalog.unwrap_or_default();
        for entry in stale.iter().map(|name| &self.grants[name]) {
            if let Some(error) = unmounted.get(&entry.grant.id).cloned() {
                self.around.events.emit(Event::GrantDegraded { grant: self.summary(&entry.grant), error });
            }
        }
        stale.iter().for_each(|name| self.advance(name));
    }
}
