//! Decides where claims that are not bound get their volumes. It changes no object.

use std::collections::HashSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::matcher::assign;
use crate::kube::text;
use crate::plugins::csi::no_driver;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::OWNER;
use crate::storage::objects::{Claim, Key, Kind, Owned, Volume, VolumePhase};

#[derive(Clone)]
pub enum Plan {
    Bind(Arc<Volume>),
    Provision,
    /// No volume suits it, and none can be made, for this reason.
    Unmatched(String),
    /// It is meant for a volume or a node that will not do.
    Blocked(String),
}

/// Whether the claim is left alone until a grant needs it.
pub fn waits_for_grant(catalog: &Catalog, claim: &Claim) -> bool {
    let is_ordinary =
        |volume: Option<Arc<Volume>>| volume.is_none_or(|volume| volume.phase() == VolumePhase::Pending);
    is_delayed(catalog, claim)
        && claim.selected_node().is_none()
        && !claim.is_provisioning()
        && promised_volume(catalog, claim).is_ok_and(is_ordinary)
}

pub fn is_delayed(catalog: &Catalog, claim: &Claim) -> bool {
    claim.volume_name().is_none() && catalog.class_of(claim).is_some_and(|class| class.waits_for_grant())
}

/// Returns a plan for each claim, and gives no volume out twice. If all claims can be served, all are.
pub fn plan(catalog: &mut Catalog, claims: &[Arc<Claim>]) -> Vec<Plan> {
    let mut named = HashSet::new();
    let mut plans: Vec<_> = claims.iter().map(|claim| settled_plan(catalog, claim, &mut named)).collect();
    // The volumes that are planned already are taken out of the index while the other claims are matched.
    let mut set_aside = Vec::new();
    for plan in &plans {
        if let Some(Plan::Bind(volume)) = plan
            && catalog.free.remove(volume)
        {
            set_aside.push(volume.clone());
        }
    }

    let open = (0..claims.len()).filter(|index| plans[*index].is_none());
    let mut open: Vec<_> = open.map(|index| (index, check_provisioning(catalog, &claims[index]))).collect();
    // The claims for which no volume can be provisioned come first.
    open.sort_by_cached_key(|(index, provisioning)| {
        (provisioning.is_ok(), claims[*index].request(), claims[*index].key())
    });
    let given =
        assign(&mut catalog.free, &open.iter().map(|(index, _)| &*claims[*index]).collect::<Vec<_>>());
    for ((index, provisioning), volume) in open.into_iter().zip(given) {
        plans[index] = Some(match (volume, provisioning) {
            (Some(volume), _) => Plan::Bind(volume),
            (None, Ok(())) => Plan::Provision,
            (None, Err(Unmet(reason))) => Plan::Unmatched(no_match(catalog, &claims[index], &reason)),
        });
    }
    for volume in &set_aside {
        catalog.free.insert(volume);
    }
    plans.into_iter().flatten().collect()
}

/// Returns the plan of a claim that has no choice, or `None` for a claim that may have any free volume.
fn settled_plan(catalog: &Catalog, claim: &Claim, named: &mut HashSet<String>) -> Option<Plan> {
    let provision = || {
        check_provisioning(catalog, claim)
            .map_or_else(|Unmet(reason)| Plan::Blocked(reason), |()| Plan::Provision)
    };
    if claim.is_provisioning() {
        return Some(provision());
    }
    let here = &catalog.node().name;
    match (promised_volume(catalog, claim), claim.selected_node().filter(|_| is_delayed(catalog, claim))) {
        (_, Some(node)) if node != here => Some(Plan::Blocked(format!(
            "its selected-node annotation is for {node:?}, and this is {here}; delete it, and apply it without that"
        ))),
        (Err(Unmet(reason)), _) => Some(Plan::Blocked(reason)),
        (Ok(Some(volume)), _) if named.insert(volume.name().to_owned()) => Some(Plan::Bind(volume)),
        (Ok(Some(volume)), _) => Some(Plan::Blocked(format!("another claim names the {} too", volume.key()))),
        // A volume that exists already would not have the source's data.
        (Ok(None), None) if claim.source().is_some() => Some(
            check_provisioning(catalog, claim)
                .map_or_else(|Unmet(reason)| Plan::Unmatched(reason), |()| Plan::Provision),
        ),
        (Ok(None), selected) => selected.map(|_| provision()),
    }
}

/// The volume that the claim names, or that names the claim.
fn promised_volume(catalog: &Catalog, claim: &Claim) -> Result<Option<Arc<Volume>>, Unmet> {
    let volume = match claim.volume_name() {
        Some(name) => Some(
            catalog
                .volume(name)
                .ok_or_else(|| Unmet(format!("there is no pv {name}, which it names; apply that")))?,
        ),
        None => {
            let candidates =
                catalog.promised_to(claim).filter(|volume| basic_misfit(claim, volume).is_none());
            candidates.min_by_key(|volume| (volume.claim_uid().is_empty(), volume.capacity()))
        }
    };
    let Some(volume) = volume else { return Ok(None) };
    let misfit = match volume.claim().filter(|_| !volume.is_promised_to(claim)) {
        Some(other) if other == claim.key() => Some(
            "belonged to an earlier claim of this name; apply it with `claimRef: null` under spec".to_owned(),
        ),
        Some(other) => Some(format!("belongs to the {other}; name another")),
        // Otherwise the volume would go to whichever member first took the name.
        None if volume.claim().is_some() && volume.claim_uid().is_empty() && claim.is_named_by_member() => {
            Some(format!(
                "is reserved for a claim that root applies; choose another name, or have root apply this one with the annotation {OWNER}"
            ))
        }
        None if volume.claim_uid().is_empty()
            && claim.volume_name().is_none()
            && claim.source().is_some() =>
        {
            Some("is reserved for it, and would not have its source's data; choose another name".to_owned())
        }
        None => basic_misfit(claim, &volume).or_else(|| further_misfit(catalog, claim, &volume)),
    };
    misfit.map_or(Ok(Some(volume.clone())), |misfit| Err(Unmet(format!("the {} {misfit}", volume.key()))))
}

fn basic_misfit(claim: &Claim, volume: &Volume) -> Option<String> {
    let attributes =
        [&volume.spec().volume_attributes_class_name, &claim.spec().volume_attributes_class_name];
    // A claim that was bound to this volume elsewhere may have been growing, so it may ask for more than the volume
    // has.
    let is_too_small = volume.capacity() < claim.request() && volume.claim_uid() != claim.uid();
    Some(match () {
        () if volume.is_being_deleted() => "is being deleted; name another".to_owned(),
        () if is_too_small => format!("has only {}; ask for no more", volume.capacity()),
        () if volume.is_block() != claim.is_block() => "has another volumeMode; make them equal".to_owned(),
        () if text(attributes[0]) != text(attributes[1]) => {
            "has another volumeAttributesClassName; make them equal".to_owned()
        }
        () => return None,
    })
}

fn further_misfit(catalog: &Catalog, claim: &Claim, volume: &Volume) -> Option<String> {
    if claim.class().is_some_and(|class| class != volume.class()) {
        Some(format!("has the storageClassName {:?}; make them equal", volume.class()))
    } else if !volume.modes().include(claim.modes()) {
        Some(format!("has only the access modes {}; make them equal", volume.modes()))
    } else {
        affinity_misfit(catalog, volume)
    }
}

pub fn affinity_misfit(catalog: &Catalog, volume: &Volume) -> Option<String> {
    if catalog.node().meets(&volume.spec().node_affinity) {
        return None;
    }
    Some(match volume.csi().filter(|csi| !catalog.is_running(&csi.driver)) {
        Some(csi) => format!("may be for this machine, but {}", no_driver(&csi.driver)),
        None => format!(
            "has a node affinity that this machine, {}, does not meet; check --node-name and --node-labels",
            catalog.node().name
        ),
    })
}

fn check_provisioning(catalog: &Catalog, claim: &Claim) -> Result<(), Unmet> {
    let class = match claim.class() {
        None => {
            return Err(Unmet(
                "it names no class, and none is the default; apply a pv, or set storageClassName".into(),
            ));
        }
        Some("") => return Err(Unmet("its class is empty, so none is made; apply a pv".into())),
        Some(name) => catalog.class(name).ok_or_else(|| Unmet(Key::new(Kind::Class, "", name).missing()))?,
    };
    let name = class.name();
    let driver =
        class.driver().ok_or_else(|| Unmet(format!("the sc {name} has no provisioner; apply a pv")))?;
    if !catalog.is_running(driver) {
        Err(Unmet(no_driver(driver)))
    } else if claim.is_provisioning() {
        Ok(())
    } else if claim.spec().selector.is_some() || !text(&claim.spec().volume_attributes_class_name).is_empty()
    {
        Err(Unmet(
            "none is made for a claim with a selector or a volumeAttributesClassName; apply a pv".into(),
        ))
    } else if !catalog.node().is_within(class.0.allowed_topologies.as_deref().unwrap_or_default()) {
        Err(Unmet(format!(
            "the allowedTopologies of the sc {name} leave this machine out; check them and --node-labels"
        )))
    } else {
        Ok(())
    }
}

fn no_match(catalog: &Catalog, claim: &Claim, why_none_is_made: &str) -> String {
    let elsewhere = catalog.elsewhere.smallest_for(claim);
    if let Some((volume, misfit)) =
        elsewhere.and_then(|volume| Some((volume.key(), affinity_misfit(catalog, &volume)?)))
    {
        return format!("the {volume} would suit it, but it {misfit}");
    }
    let too_small = catalog.free.largest_for(claim).filter(|largest| largest.capacity() < claim.request());
    format!(
        "no free pv suits it ({}, {}, {}, class {:?}{}){}, and {why_none_is_made}",
        claim.request(),
        claim.modes(),
        text(&claim.spec().volume_mode),
        claim.class().unwrap_or_default(),
        if claim.spec().selector.is_some() { ", with its selector" } else { "" },
        too_small
            .map(|volume| format!(", as {} has only {}", volume.name(), volume.capacity()))
            .unwrap_or_default(),
    )
}
