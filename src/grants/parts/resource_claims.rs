//! The part of a grant that holds its resource claims.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::UndoOptions;
use crate::base::threads::Cancel;
use crate::dra::{
    ClaimKey, Claims, Consumer, DeviceId, Generated, Order, PreparedDevice, Recipe, ReserveError, Reserved,
    TooFewDevices, Turn,
};
use crate::grants::core::{ANY_DRA, Amounts};
use crate::kube::new_uid;
use crate::rpc::Failure;
use crate::views::{ClaimDeviceView, Health, ResourceClaimView};

#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimPart {
    pub consumer: Consumer,
    /// The resource claims that were named, and then the generated ones.
    pub wants: Vec<ClaimKey>,
    /// The resource claims that are made for this grant, and deleted with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    generated: Vec<Generated>,
    /// This and `prepared` are either empty, or have an entry for each of `wants`.
    reserved: Vec<Reserved>,
    prepared: Vec<Vec<PreparedDevice>>,
    /// How many of the devices each DeviceClass selected when they were reserved.
    #[serde(default, skip_serializing_if = "Amounts::is_empty")]
    by_class: Amounts,
    /// It matters only between the reservation and the first record.
    #[serde(skip)]
    has_binding_conditions: bool,
}

impl ClaimPart {
    pub fn new(grant: &str, named: &BTreeSet<ClaimKey>, recipes: Vec<Recipe>) -> Self {
        let consumer = Consumer { uid: new_uid(), name: grant.to_owned() };
        let generated: Vec<_> = recipes.into_iter().map(|recipe| Generated::new(grant, recipe)).collect();
        let wants = named.iter().chain(generated.iter().map(|generated| &generated.key)).cloned().collect();
        Self {
            consumer,
            wants,
            generated,
            reserved: Vec::new(),
            prepared: Vec::new(),
            by_class: Amounts::new(),
            has_binding_conditions: false,
        }
    }

    /// Makes and reserves the resource claims. This needs no record, since a reservation or a generated resource
    /// claim that no grant accounts for is taken back.
    pub fn reserve(&mut self, claims: &Claims, turn: Turn, cancel: &Cancel) -> Result<()> {
        let order = Order {
            consumer: self.consumer.clone(),
            claims: self.wants.clone(),
            generated: self.generated.clone(),
            turn,
        };
        let booking = claims.reserve(order, cancel).map_err(|error| match error {
            ReserveError::TooFewDevices(reason) if self.has_only_classes() => {
                TooFewDevices(self.reword(reason)).into()
            }
            ReserveError::TooFewDevices(reason) => Failure::postponed(self.reword(reason)).into(),
            ReserveError::Failed(failure) => anyhow::Error::from(self.reworded(failure)),
        })?;
        self.reserved = booking.claims;
        self.by_class = booking.by_class;
        self.has_binding_conditions = booking.has_binding_conditions;
        Ok(())
    }

    fn has_only_classes(&self) -> bool {
        self.wants.iter().all(|claim| self.recipe_of(claim).and_then(Recipe::resource).is_some())
    }

    /// Waits until the devices' binding conditions are met. `wait` is the time that the request has left, and
    /// `on_wait` is told what is lacking.
    pub fn await_binding(
        &self,
        claims: &Claims,
        wait: Option<Duration>,
        cancel: &Cancel,
        on_wait: impl Fn(String),
    ) -> Result<(), Failure> {
        if !self.has_binding_conditions {
            return Ok(());
        }
        let bound =
            claims.await_binding(self.wants.clone(), wait, cancel, |reason| on_wait(self.reword(reason)));
        bound.map_err(|failure| self.reworded(failure))
    }

    pub fn prepare(&mut self, claims: &Claims, cancel: &Cancel) -> Result<(), Failure> {
        let prepared = claims.prepare(&self.consumer, self.reserved.clone(), cancel);
        self.prepared = prepared.map_err(|failure| self.retitled(failure))?;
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
            let UndoOptions { abandon, deadline, .. } = options;
            let unprepared = claims.unprepare(&self.consumer, self.wants.clone(), abandon, cancel, deadline);
            unprepared.map_err(|failure| self.retitled(failure))?;
        }
        claims.release(&self.consumer);
        self.prepared.clear();
        Ok(())
    }

    pub fn devices(&self) -> impl Iterator<Item = &DeviceId> {
        self.reserved.iter().flat_map(|claim| &claim.devices)
    }

    /// What the reserved devices count for.
    pub fn amounts(&self) -> Amounts {
        let mut amounts = Amounts::new();
        for device in BTreeSet::from_iter(self.devices()) {
            *amounts.entry(ANY_DRA.to_owned()).or_default() += 1;
            *amounts.entry(device.driver.clone()).or_default() += 1;
        }
        // A class often has the name of its driver. A limit on that name then means the class.
        amounts.extend(self.by_class.clone());
        amounts
    }

    /// For each name of a DeviceClass that was asked for, the IDs of its devices.
    pub fn ids_by_class(&self) -> impl Iterator<Item = (&String, Vec<String>)> {
        self.reserved.iter().filter_map(|claim| {
            let name = self.recipe_of(&claim.key)?.resource()?;
            Some((name, claim.devices.iter().map(DeviceId::label).collect()))
        })
    }

    fn recipe_of(&self, claim: &ClaimKey) -> Option<&Recipe> {
        self.generated.iter().find(|generated| generated.key == *claim).map(|generated| &generated.recipe)
    }

    /// Puts what the user has asked for in place of the names of the generated resource claims.
    fn reword(&self, message: String) -> String {
        self.generated.iter().fold(message, |message, generated| generated.reword(&message))
    }

    fn reworded(&self, failure: Failure) -> Failure {
        Failure { message: self.reword(failure.message), ..failure }
    }

    /// For a failure that quotes a driver, whose own words must stay as they are in its log.
    fn retitled(&self, failure: Failure) -> Failure {
        let retitle = |message: String, generated: &Generated| generated.retitle(&message);
        Failure { message: self.generated.iter().fold(failure.message, retitle), ..failure }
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
            self.reword(format!(
                "the resourceclaim {} has no devices; check its spec.devices.requests",
                claim.key
            ))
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
    let generated = part.iter().flat_map(|part| &part.generated).map(|generated| &generated.key);
    let views = wants.iter().chain(generated).enumerate().map(|(position, key)| {
        let recipe = part.and_then(|part| part.recipe_of(key));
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
            namespace: key.namespace.clone(),
            name: key.name.clone(),
            resource: recipe.and_then(Recipe::resource).cloned(),
            template: recipe.and_then(Recipe::template).map(ToString::to_string),
            devices: allocated.map(view).collect(),
        }
    });
    views.collect()
}
