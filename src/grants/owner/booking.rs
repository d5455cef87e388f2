//! Turns a request whose turn has come into a grant, and settles which devices it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::bounded;

use super::entry::{Entry, Purpose};
use super::orders::cannot_follow;
use super::{Message, Owner, Request};
use crate::base::threads::tell;
use crate::base::timestamp::Timestamp;
use crate::grants::claims::ClaimPart;
use crate::grants::mounts::VolumePart;
use crate::grants::part::{DevicePart, Part};
use crate::grants::patience::Patience;
use crate::grants::record::{Grant, Phase};
use crate::grants::stock::Chooser;
use crate::grants::task::{AlreadyHeld, Question};
use crate::grants::turns::Promises;

/// A plugin that is slower to say what it prefers may find those devices taken.
const LONGEST_CHOICE: Duration = Duration::from_secs(1);

impl Owner {
    /// Books our own choice of devices, so that nothing can take them while the plugins are called.
    pub(super) fn admit(&mut self, mut request: Request, promises: &Promises) {
        let (mut parts, mut questions) = (Vec::new(), Vec::new());
        for (resource, want) in &request.wants.devices {
            let stock = self.stocks.entry(resource.clone()).or_default();
            let options = self.allocators.get(resource).map(|plugin| plugin.options);
            let asks =
                want.count > 0 && options.is_some_and(|options| options.get_preferred_allocation_available);
            // Devices that standing grants name are taken last, so the order of their lines does not matter.
            let mut spared = promises.ids(resource).clone();
            let named = self.named.get(resource).into_iter().flatten().filter(|_| want.count > 0);
            for id in named.filter(|id| stock.is_free(id) && !want.ids.contains(*id)) {
                if spared.len() + want.total() < stock.free() {
                    spared.insert(id.clone());
                }
            }
            let choice = stock.choose(want, &spared, asks);
            let held = choice.ids.into_iter().map(|id| (id.clone(), stock.numa_nodes(&id))).collect();
            parts.push(Part::Devices(DevicePart { resource: resource.clone(), held, ..Default::default() }));
            questions
                .extend(asks.then(|| Question { resource: resource.clone(), candidates: choice.candidates }));
        }
        if request.wants.has_volumes() {
            parts.push(Part::Volumes(VolumePart::new(
                &request.name,
                request.user.uid,
                request.client.is_none(),
                &request.wants.volumes,
                &self.around.storage,
            )));
        }
        if !request.wants.claims.is_empty() {
            parts.push(Part::Claims(ClaimPart::new(&request.name, &request.wants.claims)));
        }
        let mut entry = Entry::new(Grant {
            name: request.name.clone(),
            id: fastrand::u64(1..),
            phase: Phase::Acquiring,
            user: request.user.clone(),
            standing: request.client.is_none(),
            acquired: Timestamp::now(),
            wants: request.wants.clone(),
            parts,
            boot: self.workshop.boot.clone(),
            command: request.command(),
            job: None,
            containers: Vec::new(),
            dues: None,
        });
        if let Some(command) = request.client.as_mut().and_then(|client| client.command.take())
            && let Err(cause) = entry.follow(command, &self.exits)
        {
            return request.answer(Err(cannot_follow(&cause)));
        }
        assert!(self.book(&entry.grant), "a device that was chosen as free has a holder");
        for question in &questions {
            self.stocks.entry(question.resource.clone()).or_default().chooser =
                Some(Chooser { grant: request.name.clone(), until: Instant::now() + LONGEST_CHOICE });
        }

        let (name, inbox) = (request.name.clone(), self.inbox.clone());
        let caller = request.client.as_ref().map(|client| client.caller.clone());
        let wait = request.client.as_ref().map(|client| client.wait.saturating_sub(client.arrived.elapsed()));
        let (reporter, reported) = (inbox.clone(), name.clone());
        let patience =
            Patience::new(wait, move |error| tell(&reporter, Message::Repeating(reported.clone(), error)));
        self.tally.add(entry.grant.user.uid);
        self.grants.insert(name.clone(), entry);
        self.launch(&name, Purpose::Acquire(Box::new(request)), move |task| {
            let grant = task.grant.name.clone();
            let settle = |resource: &str, ids| {
                let (reply, held) = bounded(1);
                tell(
                    &inbox,
                    Message::Preferred { grant: grant.clone(), resource: resource.to_owned(), ids, reply },
                );
                held.recv().context("internal error: the devices are no longer booked")
            };
            task.acquire(questions, &settle, caller.as_ref(), &patience)
        });
    }

    /// Books devices for the grant that has their files under other names, so that no request is given them.
    pub(super) fn book_aliases(&mut self, AlreadyHeld { resource, ids, conflict }: &AlreadyHeld) {
        let holder =
            self.grants.get_mut(&conflict.holder).filter(|holder| holder.grant.id == conflict.holder_id);
        let (Some(holder), Some(stock)) = (holder, self.stocks.get_mut(resource)) else { return };
        for id in ids {
            if stock.take(id, &conflict.holder, holder.grant.standing) {
                holder.aliases.push((resource.clone(), id.clone()));
            }
        }
    }

    /// Call it whenever the grant's files have gone or changed.
    pub(super) fn free_aliases(&mut self, name: &str) {
        let aliases = self.grants.get_mut(name).map(|entry| std::mem::take(&mut entry.aliases));
        for (resource, id) in aliases.unwrap_or_default() {
            if let Some(stock) = self.stocks.get_mut(&resource) {
                stock.give_back(&id, name);
                if stock.holders().is_empty() {
                    self.around.devices.keep(&resource, false);
                }
            }
        }
    }

    /// Swaps our choice for the `preferred` candidates, as far as they are still free.
    pub(super) fn settle_choice(
        &mut self,
        grant: &str,
        resource: &str,
        preferred: Vec<String>,
    ) -> Option<BTreeMap<String, Vec<i64>>> {
        let (stock, record) = (self.stocks.get_mut(resource)?, &mut self.grants.get_mut(grant)?.grant);
        let mut chosen: BTreeSet<_> = record.wants.devices.get(resource)?.ids.clone();
        let is_standing = record.standing;
        let part = record.devices_of(resource)?;
        let ours = std::mem::take(&mut part.held);
        ours.keys().for_each(|id| stock.give_back(id, grant));
        for id in preferred.into_iter().filter(|id| stock.is_free(id)).chain(ours.keys().cloned()) {
            if chosen.len() < ours.len() {
                chosen.insert(id);
            }
        }
        for id in chosen {
            stock.take(&id, grant, is_standing);
            part.held.insert(id.clone(), stock.numa_nodes(&id));
        }
        stock.chooser.take_if(|chooser| chooser.grant == grant);
        Some(part.held.clone())
    }
}
