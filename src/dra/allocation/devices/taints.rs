//! DeviceTaintRules, which taint devices without a change to their slices.

use std::collections::HashMap;

use k8s_openapi::api::resource::v1::DeviceTaint;
use serde::Deserialize;

use super::inventory::Inventory;
use super::verdicts::Verdicts;
use crate::dra::allocation::spec::{Class, Toleration};
use crate::dra::objects::Metadata;
use crate::dra::objects::spec::DeviceSelector;

/// A DeviceTaintRule, of any version.
#[derive(Deserialize)]
pub struct TaintRule {
    metadata: Metadata,
    spec: Box<Spec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    device_selector: Option<Criteria>,
    taint: DeviceTaint,
}

/// A device has to meet all that are set. An unknown one is left out, which can only taint more devices.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Criteria {
    driver: Option<String>,
    pool: Option<String>,
    device: Option<String>,
    /// Releases after Kubernetes 1.34 have neither this nor `selectors`.
    device_class_name: Option<String>,
    selectors: Option<Vec<DeviceSelector>>,
}

impl TaintRule {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json)
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub(in crate::dra::allocation) fn taint(&self) -> &DeviceTaint {
        &self.spec.taint
    }

    pub(in crate::dra::allocation) fn applies_to(
        &self,
        number: u32,
        inventory: &Inventory,
        classes: &HashMap<String, Class>,
        verdicts: &mut Verdicts,
    ) -> bool {
        let Some(criteria) = &self.spec.device_selector else { return false };
        let id = &inventory.entry(number).device.id;
        let names =
            [(&criteria.driver, &id.driver), (&criteria.pool, &id.pool), (&criteria.device, &id.device)];
        if names.iter().any(|(wanted, name)| wanted.as_ref().is_some_and(|wanted| wanted != *name)) {
            return false;
        }
        let of_class = match criteria.device_class_name.as_ref().map(|name| classes.get(name)) {
            Some(None) => return false,
            Some(Some(Class { spec: Ok(rules), .. })) => rules.selectors.as_slice(),
            _ => &[],
        };
        let own = criteria.selectors.iter().flatten().filter_map(|selector| selector.cel.expression.as_ref());
        // A selector that does not compile here is left out, like an unknown criterion. One that fails on the
        // device does not select it, as in the scheduler.
        of_class.iter().chain(own).all(|expression| {
            verdicts.compile(expression).is_err()
                || verdicts.selects(expression, number, inventory) == Ok(true)
        })
    }
}

/// Whether the taint keeps a request with these tolerations from the device. An unknown effect does not.
pub fn repels(taint: &DeviceTaint, tolerations: &[Toleration]) -> bool {
    matches!(taint.effect.as_str(), "NoSchedule" | "NoExecute")
        && !tolerations.iter().any(|toleration| toleration.tolerates(taint))
}
