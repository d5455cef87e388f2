//! Makes, allocates and reserves the resource claims of one grant.
//!
//! This blocks. Reservations must run one at a time, because nothing in the API keeps two resource claims from being
//! given the same device. For the same reason, an allocation is only used once the watch has come as far as its write,
//! and has shown no earlier allocation that leaves no room for it.

mod drafts;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crossbeam_channel::bounded;
use k8s_openapi::api::core::v1::VolumeNodeAffinity;

use super::allocation::{Refusal, classes_of};
use super::cache::version_from;
use super::lists::{Kind, Lister};
use super::objects::{AllocationResult, ResourceClaim};
use super::owner::{Confirmation, Message, Plan, Waiter};
use super::writer::Writer;
use super::{Booking, ClaimKey, DeviceId, Order, ReserveError, Reserved, no_driver};
use crate::kube::{ApiError, CONFLICT, MAX_ATTEMPTS, NOT_FOUND, Node};
use crate::rpc::Failure;
use drafts::Draft;

/// If the watch takes longer than this to show our own write, the resource claims are listed instead.
const WATCH_PATIENCE: Duration = Duration::from_secs(1);

/// An order, with the state of this machine at the time of the order.
pub struct Reservation {
    pub writer: Writer,
    pub node: Node,
    pub order: Order,
    pub running_drivers: HashSet<String>,
}

type Allocations = HashMap<ClaimKey, AllocationResult>;

impl Reservation {
    /// Nothing is written unless all the resource claims can be had.
    pub fn make(&self) -> Result<Booking, ReserveError> {
        for _ in 0..MAX_ATTEMPTS {
            let drafts: Vec<_> =
                self.order.claims.iter().map(|key| self.draft(key)).collect::<Result<_, _>>()?;
            let plan = self.plan(&drafts);
            let allocations = self.allocate(&plan)?;
            for draft in &drafts {
                self.check_usable_here(draft, allocations.get(&draft.key))?;
                self.check_earlier_allocation(draft)?;
            }
            match self.write_and_confirm(drafts, plan, &allocations) {
                Ok(Some(booking)) => {
                    self.leave_line();
                    let devices = booking.claims.iter().flat_map(|claim| claim.devices.clone()).collect();
                    let by_class = self.writer.owner.ask(|reply| Message::CountByClass(devices, reply))?;
                    return Ok(Booking { by_class, ..booking });
                }
                Ok(None) => self.take_back(&allocations)?,
                Err(error) if error.is(CONFLICT) => self.take_back(&allocations)?,
                // A new resource claim is refused that way if its namespace is missing, which another attempt
                // would not change.
                Err(error) if error.is(NOT_FOUND) && self.order.generated.is_empty() => {
                    self.take_back(&allocations)?;
                }
                Err(error) => {
                    // The release of the grant repeats this until it succeeds.
                    if !error.is_outage() {
                        let _ = self.take_back(&allocations);
                    }
                    return Err(error.into());
                }
            }
        }
        Err(Failure::postponed("others keep changing its resource claims, or taking its devices; try again")
            .into())
    }

    fn plan(&self, drafts: &[Draft]) -> Plan {
        let unallocated = drafts.iter().filter(|draft| draft.claim.status.allocation.is_none());
        let named = drafts.iter().filter(|draft| draft.new_object.is_none());
        let version = |draft: &Draft| version_from(&draft.claim.metadata.resource_version);
        let waiter = Waiter {
            grant: self.order.consumer.name.clone(),
            time: self.order.turn.time,
            claims: unallocated.map(|draft| draft.claim.clone()).collect(),
            awaited: named.map(|draft| (draft.key.clone(), version(draft))).collect(),
        };
        Plan { turn: self.order.turn, waiter }
    }

    fn allocate(&self, plan: &Plan) -> Result<Allocations, ReserveError> {
        let claims = &plan.waiter.claims;
        if claims.is_empty() {
            return Ok(Allocations::new());
        }
        let owner = &self.writer.owner;
        let lister = self.lister(claims);
        let ask = || owner.ask(|reply| Message::Allocate(plan.clone(), reply));
        let (mut answer, unsynced) =
            match owner.ask(|reply| Message::AllocateIfSynced(plan.clone(), reply))? {
                Ok(answer) => (answer, Vec::new()),
                Err(unsynced) => {
                    unsynced.iter().try_for_each(|kind| lister.catch_up(*kind))?;
                    (ask()?, unsynced)
                }
            };
        // The user may have changed something a moment ago. A request that waits hears of that from the watches.
        if answer
            .as_ref()
            .is_err_and(|refusal| matches!(refusal, Refusal::Invalid(_)) || !plan.turn.will_wait)
        {
            for kind in Kind::ALL.into_iter().filter(|kind| !unsynced.contains(kind)) {
                lister.catch_up(kind)?;
            }
            answer = ask()?;
        }
        Ok(claims.iter().map(ClaimKey::of).zip(answer?).collect())
    }

    fn lister(&self, claims: &[ResourceClaim]) -> Lister<'_> {
        let needed_classes = claims.iter().flat_map(classes_of).flatten().collect();
        Lister { cluster: &self.writer.cluster, owner: &self.writer.owner, needed_classes }
    }

    /// Checks that the allocation is for this node, and that the drivers of its devices are running.
    fn check_usable_here(&self, draft: &Draft, new: Option<&AllocationResult>) -> Result<(), Failure> {
        let Draft { key, claim, .. } = draft;
        let Some(allocation) = new.or(claim.status.allocation.as_ref()) else { return Ok(()) };
        if !self.node.meets(&Some(VolumeNodeAffinity { required: allocation.node_selector.clone() })) {
            let reason = format!(
                "the resourceclaim {key} is allocated devices of another node; release it there, or use another claim"
            );
            return Err(self.await_change(key, version_from(&claim.metadata.resource_version), reason));
        }
        match allocation.device_ids().find(|device| !self.running_drivers.contains(&device.driver)) {
            Some(device) => {
                self.leave_line();
                Err(Failure::postponed(no_driver(&device.driver)))
            }
            None => Ok(()),
        }
    }

    /// An allocation that was there before may be older than what runs here, as after the restore of a backup.
    fn check_earlier_allocation(&self, Draft { key, claim, .. }: &Draft) -> Result<(), ReserveError> {
        let Some(allocation) = &claim.status.allocation else { return Ok(()) };
        let results = allocation.devices.results.iter();
        let whole = results.filter(|result| result.share_id.is_none() && result.admin_access != Some(true));
        let devices: Vec<_> = whole.map(DeviceId::of).collect();
        let in_use = allocation.devices.results.iter().filter(|result| result.admin_access != Some(true));
        let in_use = in_use.map(DeviceId::of).collect();
        if let Some((device, why)) = self.writer.owner.ask(|reply| Message::Withholding(in_use, reply))? {
            let reason = format!(
                "the resourceclaim {key} is allocated {device}, which is {why}; see `nodeplug status`"
            );
            return Err(self
                .await_change(key, version_from(&claim.metadata.resource_version), reason)
                .into());
        }
        let rival = self.writer.owner.ask(|reply| Message::Rival(key.clone(), devices, reply))?;
        let Some((rival, device)) = rival else { return Ok(()) };
        let reason = format!(
            "the resourceclaim {key} is allocated {device}, which the resourceclaim {rival} still uses; release that \
             first"
        );
        Err(self.await_change(key, version_from(&claim.metadata.resource_version), reason).into())
    }

    /// For a request that has been met, or that no release could help.
    fn leave_line(&self) {
        self.writer.owner.tell(Message::LeaveLine(self.order.turn.place));
    }

    /// Has the request called once the resource claim is past `version`, and keeps no devices for it until then.
    fn await_change(&self, key: &ClaimKey, version: u64, reason: String) -> Failure {
        let grant = self.order.consumer.name.clone();
        let waiter = Waiter { grant, time: None, claims: Vec::new(), awaited: vec![(key.clone(), version)] };
        self.writer.owner.tell(Message::Wait(Plan { turn: self.order.turn, waiter }));
        Failure::postponed(reason)
    }

    /// Returns `None` if another allocator has been quicker.
    fn write_and_confirm(
        &self,
        drafts: Vec<Draft>,
        plan: Plan,
        allocations: &Allocations,
    ) -> Result<Option<Booking>, ApiError> {
        let mut booking = Booking::default();
        let mut newest = 0;
        for draft in drafts {
            let allocation = allocations.get(&draft.key);
            let claim = self.write(draft, allocation)?;
            if allocation.is_some() {
                newest = version_from(&claim.metadata.resource_version);
            }
            booking.has_binding_conditions |= claim.has_binding_conditions();
            booking.claims.push(Reserved::of(&claim));
        }
        let is_confirmed = allocations.is_empty() || self.confirm(&plan, allocations, newest)?;
        Ok(is_confirmed.then_some(booking))
    }

    /// `version` is that of our latest write.
    fn confirm(&self, plan: &Plan, allocations: &Allocations, version: u64) -> Result<bool, ApiError> {
        let question = |version, reply| {
            let in_order = plan.waiter.claims.iter().map(|claim| allocations[&ClaimKey::of(claim)].clone());
            Message::Confirm(Confirmation {
                plan: plan.clone(),
                allocations: in_order.collect(),
                version,
                reply,
            })
        };
        let (reply, by_watch) = bounded(1);
        self.writer.owner.tell(question(version, reply));
        if let Ok(is_confirmed) = by_watch.recv_timeout(WATCH_PATIENCE) {
            return Ok(is_confirmed);
        }
        self.lister(&[]).catch_up(Kind::Claims)?;
        let by_list = self.writer.owner.ask(|reply| question(0, reply))?;
        // The watch may have caught up meanwhile, and only the first answer knows of any rival.
        Ok(by_watch.try_recv().unwrap_or(by_list))
    }

    fn write(&self, draft: Draft, allocation: Option<&AllocationResult>) -> Result<ResourceClaim, ApiError> {
        let Draft { key, mut claim, new_object } = draft;
        let marks = self.writer.marks();
        if let Some(object) = new_object {
            claim = self.writer.create(&key, &object)?;
        }
        let patch = marks.add_finalizers(&claim, allocation.is_some());
        self.writer.patch(&key.path(), &mut claim, patch)?;

        let patch = marks.reserve(&claim, &self.order.consumer, allocation);
        let written = self.writer.patch(&key.path().status(), &mut claim, patch);
        let may_take_effect = written.as_ref().is_err_and(|error| error.code.is_none_or(|code| code >= 500));
        if let Some(allocation) = allocation.filter(|_| may_take_effect) {
            let version = version_from(&claim.metadata.resource_version);
            self.writer.owner.tell(Message::Doubt(key, version, allocation.devices.results.clone()));
        }
        written.map(|()| claim)
    }

    /// Undoes the allocations of this attempt, before another grant can take one of them for confirmed.
    fn take_back(&self, allocations: &Allocations) -> Result<(), ApiError> {
        allocations.keys().try_for_each(|key| self.writer.remove_unneeded_marks(key, &Default::default()))
    }
}
