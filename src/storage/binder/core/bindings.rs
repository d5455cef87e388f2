//! Find, assume and bind: how the claims of one grant get their volumes, together or not at all.

use std::collections::HashMap;
use std::sync::Arc;

use super::catalog::Catalog;
use super::plan::{Plan, affinity_misfit, plan};
use crate::plugins::csi::no_driver;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::{Claim, Key, Volume};

/// What a grant's claims still need.
#[derive(Default)]
pub struct Bindings {
    pub pairs: Vec<(Arc<Claim>, Arc<Volume>)>,
    pub to_provision: Vec<Arc<Claim>>,
    is_assumed: bool,
}

/// The bindings by grant, and then by node. A grant is known by its UID, so that no later grant of the same name
/// inherits an entry.
#[derive(Default)]
pub struct BindingCache(HashMap<String, HashMap<String, Bindings>>);

impl BindingCache {
    /// Replaces the grant's bindings, and changes no object. An error says why the grant does not fit.
    pub fn find(&mut self, catalog: &mut Catalog, grant: &str, claims: &[Key]) -> Result<&Bindings, Unmet> {
        self.delete(catalog, grant);
        let mut bindings = Bindings::default();
        let mut unbound = Vec::new();
        for key in claims {
            let claim = catalog.claim(key).ok_or_else(|| Unmet(key.missing()))?;
            match catalog.volume_of(&claim) {
                _ if claim.is_being_deleted() => {
                    return Err(Unmet(format!("the {key} is being deleted; apply it anew")));
                }
                Some(volume) => check_usable(catalog, key, &volume)?,
                None => unbound.push(claim),
            }
        }
        for (plan, claim) in plan(catalog, &unbound).into_iter().zip(unbound) {
            match plan {
                Plan::Bind(volume) => {
                    check_usable(catalog, &claim.key(), &volume)?;
                    bindings.pairs.push((claim, volume));
                }
                Plan::Provision => bindings.to_provision.push(claim),
                Plan::Unmatched(reason) | Plan::Blocked(reason) => {
                    return Err(Unmet(format!("the {} is Pending: {reason}", claim.key())));
                }
            }
        }
        let nodes = self.0.entry(grant.to_owned()).or_default();
        Ok(nodes.entry(catalog.node().name.clone()).or_insert(bindings))
    }

    /// Reserves the volumes that were found, so that no other claim gets them. The reservation is in memory only.
    pub fn assume(&mut self, catalog: &mut Catalog, grant: &str) {
        if let Some(bindings) = self.0.get_mut(grant).and_then(|nodes| nodes.get_mut(&catalog.node().name)) {
            bindings.is_assumed = true;
            for (_, volume) in &bindings.pairs {
                catalog.set_reserved(volume.name(), true);
            }
        }
    }

    /// Makes the bindings, for the next write, and returns them. It makes none while a claim has no volume yet.
    pub fn bind(&mut self, catalog: &mut Catalog, grant: &str) -> Option<Vec<(Arc<Claim>, Arc<Volume>)>> {
        let bindings = self
            .0
            .get(grant)?
            .get(&catalog.node().name)
            .filter(|bindings| bindings.to_provision.is_empty())?;
        let pairs = bindings.pairs.clone();
        for (claim, volume) in &pairs {
            catalog.bind(claim, volume);
        }
        self.delete(catalog, grant);
        Some(pairs)
    }

    /// Frees the volumes that were assumed for the grant. What is bound stays so.
    pub fn delete(&mut self, catalog: &mut Catalog, grant: &str) {
        let Some(nodes) = self.0.remove(grant) else { return };
        for bindings in nodes.into_values().filter(|bindings| bindings.is_assumed) {
            for (_, volume) in bindings.pairs {
                catalog.set_reserved(volume.name(), false);
            }
        }
    }
}

fn check_usable(catalog: &Catalog, claim: &Key, volume: &Volume) -> Result<(), Unmet> {
    if !volume.is_mountable() {
        return Err(Unmet(format!(
            "the {} of the {claim} is not a csi, local or hostPath one; use one that is",
            volume.key()
        )));
    }
    if let Some(driver) = volume.csi().map(|csi| &csi.driver) {
        if !catalog.is_running(driver) {
            return Err(Unmet(format!("the {claim} cannot be mounted: {}", no_driver(driver))));
        }
        let modes = catalog.driver(driver).and_then(|object| object.spec.volume_lifecycle_modes.as_ref());
        if modes.is_some_and(|modes| modes.iter().all(|mode| mode != "Persistent")) {
            return Err(Unmet(format!(
                "the {claim} cannot be mounted: the csidriver {driver} has no Persistent in volumeLifecycleModes; add it"
            )));
        }
    }
    affinity_misfit(catalog, volume)
        .map_or(Ok(()), |misfit| Err(Unmet(format!("the {} of the {claim} {misfit}", volume.key()))))
}
