//! Checks the specs of resource claims and classes, and reduces them to what the allocator needs.
//!
//! An unsupported field is refused, since ignoring it could give a wrong device. Each `path` here is the position of
//! a value in its object, such as `spec.devices.requests[0]`, and is used in messages.

use serde_json::Value;

use super::{MAX_DEVICES, Refusal};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::dra::ClaimKey;
use crate::dra::objects::spec::{
    ClaimConfig, ClassConfig, DeviceRequest, DeviceSelector, ExactRequest, UnsupportedFields,
};
use crate::dra::objects::{DeviceClass, ResourceClaim, TypeMismatch};

const NOT_A_COUNT: &str = "is not a whole number above 0; make it one";
const MISSING: &str = "is missing; set it";

pub struct Claim<'a> {
    /// The name that messages use for the resource claim.
    pub title: String,
    pub requests: Vec<Request<'a>>,
    pub config: Vec<Config<'a>>,
}

pub struct Request<'a> {
    pub title: String,
    pub name: &'a str,
    pub class: &'a str,
    pub selectors: Vec<&'a str>,
    pub amount: Amount,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    Exactly(usize),
    All,
}

pub struct Config<'a> {
    /// An empty list stands for all requests.
    pub requests: Vec<&'a str>,
    pub opaque: &'a Value,
}

pub struct Class<'a> {
    pub title: String,
    pub selectors: Vec<&'a str>,
    pub opaque: Vec<&'a Value>,
}

impl<'a> Claim<'a> {
    pub fn read(claim: &'a ResourceClaim) -> Result<Self, Refusal> {
        let title = format!("resourceclaim {}", ClaimKey::of(claim));
        Self::read_spec(&title, claim).map_err(|why| Refusal::Invalid(format!("{title}: {why}")))
    }

    fn read_spec(title: &str, claim: &'a ResourceClaim) -> Result<Self, Invalid> {
        let spec = claim.spec.0.as_ref().map_err(wrong_type)?;
        refuse_if_set("spec", &spec.unsupported)?;
        refuse_if_set("spec.devices", &spec.devices.unsupported)?;
        let requests = read_each("spec.devices.requests", &spec.devices.requests, |path, request| {
            read_request(path, request, title)
        })?;
        let config = read_each("spec.devices.config", &spec.devices.config, |path, config| {
            read_claim_config(path, config, &requests)
        })?;

        let fewest_devices = |request: &Request| match request.amount {
            Amount::Exactly(count) => count,
            Amount::All => 1,
        };
        check_total(requests.iter().map(fewest_devices).fold(0, usize::saturating_add))?;
        for (index, request) in requests.iter().enumerate() {
            if requests[..index].iter().any(|earlier| earlier.name == request.name) {
                return Err(Invalid(format!("two requests are named {}; rename one", clipped(request.name))));
            }
        }
        Ok(Self { title: title.to_owned(), requests, config })
    }
}

impl<'a> Class<'a> {
    pub fn read(name: &str, class: &'a DeviceClass) -> Result<Self, Refusal> {
        let title = format!("deviceclass {name}");
        Self::read_spec(&title, class).map_err(|why| Refusal::Invalid(format!("{title}: {why}")))
    }

    fn read_spec(title: &str, class: &'a DeviceClass) -> Result<Self, Invalid> {
        let spec = class.spec.0.as_ref().map_err(wrong_type)?;
        refuse_if_set("spec", &spec.unsupported)?;
        Ok(Self {
            title: title.to_owned(),
            selectors: read_each("spec.selectors", &spec.selectors, read_selector)?,
            opaque: read_each("spec.config", &spec.config, read_class_config)?,
        })
    }
}

pub fn check_total(devices: usize) -> Result<(), Invalid> {
    if devices <= MAX_DEVICES {
        return Ok(());
    }
    Err(Invalid(format!(
        "it asks for {devices} devices, and a claim can have {MAX_DEVICES}; split it into several"
    )))
}

fn read_request<'a>(
    path: &str,
    request: &'a DeviceRequest,
    claim_title: &str,
) -> Result<Request<'a>, Invalid> {
    let exactly = &request.exactly;
    let exactly_path = format!("{path}.exactly");
    refuse_if_set(path, &request.unsupported)?;
    refuse_if_set(&exactly_path, &exactly.unsupported)?;
    let amount = read_amount(&exactly_path, exactly)?;
    let name = required(&format!("{path}.name"), request.name.as_deref())?;
    Ok(Request {
        title: format!("{claim_title}, request {}", clipped(name)),
        name,
        class: required(&format!("{exactly_path}.deviceClassName"), exactly.device_class_name.as_deref())?,
        selectors: read_each(&format!("{exactly_path}.selectors"), &exactly.selectors, read_selector)?,
        amount,
    })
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

/// Returns the CEL expression.
fn read_selector<'a>(path: &str, selector: &'a DeviceSelector) -> Result<&'a str, Invalid> {
    refuse_if_set(path, &selector.unsupported)?;
    refuse_if_set(&format!("{path}.cel"), &selector.cel.unsupported)?;
    required(&format!("{path}.cel.expression"), selector.cel.expression.as_deref())
}

fn read_claim_config<'a>(
    path: &str,
    config: &'a ClaimConfig,
    known: &[Request],
) -> Result<Config<'a>, Invalid> {
    refuse_if_set(path, &config.unsupported)?;
    let requests = read_each(&format!("{path}.requests"), &config.requests, |path, name| {
        let name = required(path, Some(name))?;
        if !known.iter().any(|request| request.name == name) {
            return Err(Invalid(format!("{path} names no request of this claim; correct it")));
        }
        Ok(name)
    })?;
    Ok(Config { requests, opaque: required_opaque(path, &config.opaque)? })
}

/// Returns the opaque config.
fn read_class_config<'a>(path: &str, config: &'a ClassConfig) -> Result<&'a Value, Invalid> {
    refuse_if_set(path, &config.unsupported)?;
    required_opaque(path, &config.opaque)
}

/// Calls `read` with the path and the value of each item.
fn read_each<'a, Item, Output>(
    path: &str,
    list: &'a Option<Vec<Item>>,
    read: impl Fn(&str, &'a Item) -> Result<Output, Invalid>,
) -> Result<Vec<Output>, Invalid> {
    let items = list.iter().flatten().enumerate();
    items.map(|(index, item)| read(&format!("{path}[{index}]"), item)).collect()
}

fn required<'a>(path: &str, text: Option<&'a str>) -> Result<&'a str, Invalid> {
    text.filter(|text| !text.is_empty()).ok_or_else(|| Invalid(format!("{path} {MISSING}")))
}

fn required_opaque<'a>(config_path: &str, opaque: &'a Value) -> Result<&'a Value, Invalid> {
    if is_set(opaque) { Ok(opaque) } else { Err(Invalid(format!("{config_path}.opaque {MISSING}"))) }
}

fn refuse_if_set(path: &str, fields: &UnsupportedFields) -> Result<(), Invalid> {
    match fields.iter().find(|(_, value)| is_set(value)) {
        Some((name, _)) => Err(Invalid(format!("{path}.{} is not supported; remove it", clipped(name)))),
        None => Ok(()),
    }
}

/// Says which value of a spec has the wrong type, in the words of a manifest and not in those of serde.
fn wrong_type(mismatch: &TypeMismatch) -> Invalid {
    let path = match mismatch.path().iter().next() {
        Some(_) => format!("spec.{}", mismatch.path()),
        None => "spec".to_owned(),
    };
    // serde tells the expected type only at the end of its message.
    let problem = match mismatch.inner().to_string().rsplit(", expected ").next() {
        Some("a sequence") => "is not a list; make it one",
        Some("a string") => "is not a string; put it in quotes",
        Some("i64") => NOT_A_COUNT,
        _ => "is not a map; make it one",
    };
    Invalid(format!("{path} {problem}"))
}

/// Null, `false`, an empty string, an empty list and a map of such values all count as unset.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(_) => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{mangled_values, pointers};
    use crate::dra::allocation::tests::claim_with;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn an_unknown_field_is_refused_wherever_it_is_set(mut spec in mangled_values("{devices: {
            requests: [{name: r, exactly: {deviceClassName: c, count: 2, selectors: [{cel: {expression: 'true'}}]}}],
            config: [{requests: [r], opaque: {driver: d}}]}}"), pointer in any::<prop::sample::Index>(),
        ) {
            let read = |spec: &Value| Claim::read(&claim_with("c", spec)).map(drop);
            let was_valid = read(&spec).is_ok();
            let mut candidates = pointers(&spec);
            candidates.retain(|pointer| !pointer.contains("opaque"));
            let chosen = spec.pointer_mut(pointer.get::<String>(&candidates));
            if let Some(fields) = chosen.and_then(Value::as_object_mut) && was_valid {
                // A map with nothing set may be an unsupported field itself, and is then refused under its own name.
                let cause = if fields.values().any(is_set) { "novelty is not supported" } else { " is not " };
                fields.insert("novelty".into(), true.into());
                prop_assert!(matches!(read(&spec), Err(Refusal::Invalid(why)) if why.contains(cause)));
            }
        }
    }
}
