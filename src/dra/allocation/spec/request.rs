//! Reads one request of a resource claim.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{self as kinds, DeviceTaint};
use serde_json::Value;

use super::check_unique;
use super::fields::{NOT_A_COUNT, read_each, read_selector, refuse_if_set, required, unsupported};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::dra::allocation::quantity::Quantity;
use crate::dra::objects::spec::{CapacityRequirements, DeviceRequest, DeviceToleration, ExactRequest};
use crate::kube::text;

/// The most subrequests that the API server takes in one request.
const MAX_SUBREQUESTS: usize = 8;
/// The most selectors that the API server takes in one request.
const MAX_SELECTORS: usize = 32;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub name: String,
    /// In order of preference. There is at least one.
    pub alternatives: Vec<Alternative>,
}

/// One way to meet a request: its `exactly`, or an entry of its `firstAvailable`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Alternative {
    /// `REQUEST` or `REQUEST/SUBREQUEST`.
    pub name: String,
    pub class: String,
    pub selectors: Vec<String>,
    pub amount: Amount,
    pub terms: Terms,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Amount {
    Exactly(usize),
    All,
}

/// What decides, apart from selectors, whether a device can serve a request.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Terms {
    pub is_admin: bool,
    pub tolerations: Vec<Toleration>,
    pub capacity: BTreeMap<String, Quantity>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    seconds: Option<i64>,
}

impl Request {
    pub(super) fn read(path: &str, request: &DeviceRequest) -> Result<Self, Invalid> {
        refuse_if_set(path, &request.unsupported)?;
        let name = required(&format!("{path}.name"), &request.name)?;
        let mut alternatives =
            read_each(&format!("{path}.firstAvailable"), &request.first_available, |path, it| {
                if it.admin_access == Some(true) {
                    return Err(unsupported(path, "adminAccess"));
                }
                let own_name = required(&format!("{path}.name"), &it.name)?;
                Alternative::read(path, format!("{name}/{own_name}"), it)
            })?;
        if alternatives.len() > MAX_SUBREQUESTS {
            return Err(Invalid(format!("{path} has more than {MAX_SUBREQUESTS} subrequests; remove some")));
        }
        check_unique(alternatives.iter().map(|alternative| &alternative.name))?;

        let exactly_path = format!("{path}.exactly");
        match (&request.exactly, alternatives.is_empty()) {
            (Some(exactly), true) if exactly.name.is_some() => {
                return Err(unsupported(&exactly_path, "name"));
            }
            (Some(exactly), true) => {
                alternatives.push(Alternative::read(&exactly_path, name.clone(), exactly)?)
            }
            (None, false) => {}
            _ => return Err(Invalid(format!("{path} needs either exactly or firstAvailable; set one"))),
        }
        Ok(Self { name, alternatives })
    }

    pub(super) fn fewest_devices(&self) -> usize {
        let counts = self.alternatives.iter().map(|alternative| match alternative.amount {
            Amount::Exactly(count) => count,
            Amount::All => 1,
        });
        counts.min().unwrap_or_default()
    }
}

impl Alternative {
    fn read(path: &str, name: String, request: &ExactRequest) -> Result<Self, Invalid> {
        refuse_if_set(path, &request.unsupported)?;
        let amount = read_amount(path, request)?;
        let class = required(&format!("{path}.deviceClassName"), &request.device_class_name)?;
        let selectors = read_each(&format!("{path}.selectors"), &request.selectors, read_selector)?;
        if selectors.len() > MAX_SELECTORS {
            return Err(Invalid(format!("{path} has more than {MAX_SELECTORS} selectors; remove some")));
        }
        let terms = Terms {
            is_admin: request.admin_access == Some(true),
            tolerations: read_each(&format!("{path}.tolerations"), &request.tolerations, Toleration::read)?,
            capacity: read_capacity(&format!("{path}.capacity"), &request.capacity)?,
        };
        Ok(Self { name, class, selectors, amount, terms })
    }

    /// The name of a request also stands for each of its subrequests.
    pub fn is_named(&self, name: &str) -> bool {
        self.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl Toleration {
    fn read(path: &str, toleration: &DeviceToleration) -> Result<Self, Invalid> {
        refuse_if_set(path, &toleration.unsupported)?;
        if !matches!(text(&toleration.operator), "" | "Equal" | "Exists") {
            return Err(Invalid(format!(
                "{path}.operator is not supported with this value; use Equal or Exists"
            )));
        }
        let DeviceToleration { key, operator, value, effect, toleration_seconds, .. } = toleration.clone();
        Ok(Self { key, operator, value, effect, seconds: toleration_seconds })
    }

    pub fn tolerates(&self, taint: &DeviceTaint) -> bool {
        let is_unset_or = |field, wanted: &str| ["", wanted].contains(&text(field));
        is_unset_or(&self.effect, &taint.effect)
            && is_unset_or(&self.key, &taint.key)
            && (text(&self.operator) == "Exists" || text(&self.value) == text(&taint.value))
    }

    pub fn for_result(&self) -> kinds::DeviceToleration {
        let Self { key, operator, value, effect, seconds } = self.clone();
        kinds::DeviceToleration { key, operator, value, effect, toleration_seconds: seconds }
    }
}

fn read_amount(path: &str, exactly: &ExactRequest) -> Result<Amount, Invalid> {
    match (exactly.allocation_mode.as_deref().unwrap_or_default(), exactly.count) {
        ("" | "ExactCount", None) => Ok(Amount::Exactly(1)),
        ("" | "ExactCount", Some(count)) => match usize::try_from(count) {
            Ok(count) if count > 0 => Ok(Amount::Exactly(count)),
            _ => Err(Invalid(format!("{path}.count {NOT_A_COUNT}"))),
        },
        ("All", None) => Ok(Amount::All),
        ("All", Some(_)) => {
            Err(Invalid(format!("{path}.count cannot go with allocationMode All; remove it")))
        }
        _ => Err(Invalid(format!(
            "{path}.allocationMode is not supported with this value; use ExactCount or All"
        ))),
    }
}

fn read_capacity(path: &str, capacity: &CapacityRequirements) -> Result<BTreeMap<String, Quantity>, Invalid> {
    refuse_if_set(path, &capacity.unsupported)?;
    let mut amounts = BTreeMap::new();
    for (name, written) in capacity.requests.iter().flatten() {
        let amount = match written {
            Value::String(text) => Quantity::parse(text),
            other => Quantity::parse(&other.to_string()),
        };
        let Some(amount) = amount else {
            let name = clipped(name);
            return Err(Invalid(format!(
                "{path}.requests.{name} is not a quantity; write it like 2, 500m or 10Gi"
            )));
        };
        amounts.insert(name.clone(), amount);
    }
    Ok(amounts)
}
