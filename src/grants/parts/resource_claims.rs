//! The part of a grant that holds its resource claims.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::UndoOptions;
use crate::base::threads::Cancel;
use crate::dra::{ClaimKey, Claims, Consumer, DeviceId, PreparedDevice, Reserved};
use crate::kube::new_uid;
use crate::rpc::Failure;
use crate::views::{ClaimDeviceView, Health, ResourceClaimView};

#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimPart {
    pub consumer: Consumer,
    pub wants: Vec<ClaimKey>,
    /// This and `prepared` are either empty, or have an entry for each of `wants`.
    reserved: Vec<Reserved>,
    prepared: Vec<Vec<PreparedDevice>>,
}

impl ClaimPart {
    pub fn new(grant: &str, wants: &BTreeSet<ClaimKey>) -> Self {
        let consumer = Consumer { uid: new_uid(), name: grant.to_owned() };
        Self { consumer, wants: wants.iter().cloned().collect(), reserved: Vec::new(), prepared: Vec::new() }
    }

    /// Reserves the resource claims. This needs no record, since a reservation that no grant accounts for is taken
    /// back.
    pub fn reserve(&mut self, claims: &Claims, cancel: &Cancel) -> Result<(), Failure> {
        self.reserved = claims.reserve(&self.consumer, self.wants.clone(), cancel)?;
        Ok(())
    }

    pub fn prepare(&mut self, claims: &Claims, cancel: &Cancel) -> Result<(), Failure> {
        self.prepared = claims.prepare(&self.consumer, self.reserved.clone(), cancel)?;
        Ok(())
    }

    pub fn unprepare(
        &mut self,
        claims: &Claims,
        options: UndoOptions,
        cancel: &Cancel,
    ) -> Result<(), Failure> {
        // Without a reservation no driver has heard of the grant, so the grant need not wait in any driver's queue.
        if !self.reserved.is_empty() {
            claims.unprepare(
                &self.consumer,
                self.wants.clone(),
                options.abandon,
                cancel,
                options.deadline,
            )?;
        }
        claims.release(&self.consumer, !options.is_rollback);
        self.prepared.clear();
        Ok(())
    }

    pub fn devices(&self) -> impl Iterator<Item = &DeviceId> {
        self.reserved.iter().flat_map(|claim| &claim.devices)
    }

    pub fn cdi_names(&self) -> impl Iterator<Item = &str> {
        self.prepared_devices().flat_map(|device| &device.cdi_names).map(String::as_str)
    }

    pub fn prepared_devices(&self) -> impl Iterator<Item = &PreparedDevice> {
        self.prepared.iter().flatten()
    }

    /// Warns of each resource claim that has no devices. Kubernetes allows that, but it is likely to be a mistake
    /// in a manifest.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let empty = self.reserved.iter().filter(|claim| claim.devices.is_empty());
        empty.map(|claim| {
            format!("the resourceclaim {} has no devices; check its spec.devices.requests", claim.key)
        })
    }

    /// The variable that tells a command its devices.
    pub fn env(&self) -> (String, String) {
        let devices: Vec<_> = self.devices().map(ToString::to_string).collect();
        ("NODEPLUG_CLAIM_DEVICES".to_owned(), devices.join(","))
    }
}

pub fn resource_claim_views(
    wants: &BTreeSet<ClaimKey>,
    part: Option<&ClaimPart>,
    health: impl Fn(&DeviceId) -> Health,
) -> Vec<ResourceClaimView> {
    let views = wants.iter().enumerate().map(|(position, ClaimKey { namespace, name })| {
        let allocated =
            part.and_then(|part| part.reserved.get(position)).into_iter().flat_map(|claim| &claim.devices);
        let prepared = part.and_then(|part| part.prepared.get(position)).map_or(&[][..], Vec::as_slice);
        let view = |id: &DeviceId| {
            let replies = || prepared.iter().filter(|device| device.id == *id);
            ClaimDeviceView {
                driver: id.driver.clone(),
                pool: id.pool.clone(),
                device: id.device.clone(),
                health: health(id),
                cdi_devices: replies().flat_map(|device| device.cdi_names.clone()).collect(),
                share_id: replies().find_map(|device| device.share_id.clone()),
            }
        };
        ResourceClaimView {
            namespace: namespace.clone(),
            name: name.clone(),
            devices: allocated.map(view).collect(),
        }
    });
    views.collect()
}
