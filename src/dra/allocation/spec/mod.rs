//! Checks the specs of resource claims and classes, and reduces them to what the allocator needs.
//!
//! An unsupported field is refused, since ignoring it could give a wrong device.

mod fields;
mod request;

use serde::Deserialize;
use serde_json::Value;

use super::{MAX_DEVICES, Refusal};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::dra::ClaimKey;
use crate::dra::objects::spec::{ClaimConfig, ClassSpec, DeviceConstraint};
use crate::dra::objects::{Decoded, Metadata, ResourceClaim};
use fields::{read_each, read_selector, refuse_if_set, required_opaque, wrong_type};

pub use fields::is_set;
pub use request::{Alternative, Amount, Request, Terms, Toleration};

/// The most constraints that the API server takes in one resource claim.
const MAX_CONSTRAINTS: usize = 32;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Claim {
    /// The name that messages use for the resource claim.
    pub title: String,
    pub requests: Vec<Request>,
    pub constraints: Vec<Constraint>,
    pub config: Vec<Config>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Constraint {
    pub relation: Relation,
    pub attribute: String,
    pub scope: Scope,
}

/// What a constraint asks of the values that an attribute has on several devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Relation {
    #[strum(to_string = "matchAttribute")]
    Match,
    #[strum(to_string = "distinctAttribute")]
    Distinct,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Config {
    pub scope: Scope,
    pub opaque: Value,
}

/// The names of requests and subrequests. An empty list stands for all of them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scope(pub Vec<String>);

impl Scope {
    pub fn covers(&self, alternative: &Alternative) -> bool {
        self.0.is_empty() || self.0.iter().any(|name| alternative.is_named(name))
    }
}

/// A DeviceClass.
pub struct Class {
    name: String,
    pub(super) spec: Result<ClassRules, Invalid>,
}

#[derive(PartialEq)]
pub(super) struct ClassRules {
    pub selectors: Vec<String>,
    pub opaque: Vec<Value>,
}

impl Claim {
    pub fn read(claim: &ResourceClaim) -> Result<Self, Refusal> {
        let title = format!("resourceclaim {}", ClaimKey::of(claim));
        Self::read_spec(&title, claim).map_err(|why| Refusal::Invalid(format!("{title}: {why}")))
    }

    fn read_spec(title: &str, claim: &ResourceClaim) -> Result<Self, Invalid> {
        let spec = claim.spec.0.as_ref().map_err(wrong_type)?;
        refuse_if_set("spec", &spec.unsupported)?;
        refuse_if_set("spec.devices", &spec.devices.unsupported)?;
        let requests = read_each("spec.devices.requests", &spec.devices.requests, Request::read)?;
        check_total(requests.iter().map(Request::fewest_devices).fold(0, usize::saturating_add))?;
        check_unique(requests.iter().map(|request| &request.name))?;

        let constraints = read_each("spec.devices.constraints", &spec.devices.constraints, |path, it| {
            read_constraint(path, it, &requests)
        })?;
        if constraints.len() > MAX_CONSTRAINTS {
            return Err(Invalid(format!("it has more than {MAX_CONSTRAINTS} constraints; remove some")));
        }
        let config = read_each("spec.devices.config", &spec.devices.config, |path, config| {
            read_claim_config(path, config, &requests)
        })?;
        Ok(Self { title: title.to_owned(), requests, constraints, config })
    }

    /// The name that messages use for a request or a subrequest.
    pub fn title_of(&self, request: &str) -> String {
        format!("{}, request {}", self.title, clipped(request))
    }
}

impl Class {
    /// A class whose spec is not supported is kept, so that the resource claims that name it are told why.
    pub fn read(json: &str) -> serde_json::Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct DeviceClass {
            metadata: Metadata,
            spec: Decoded<ClassSpec>,
        }

        let DeviceClass { metadata, spec } = serde_json::from_str(json)?;
        Ok(Self { name: metadata.name, spec: Self::read_spec(&spec) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    fn read_spec(spec: &Decoded<ClassSpec>) -> Result<ClassRules, Invalid> {
        let spec = spec.0.as_ref().map_err(wrong_type)?;
        refuse_if_set("spec", &spec.unsupported)?;
        let selectors = read_each("spec.selectors", &spec.selectors, read_selector)?;
        let opaque = read_each("spec.config", &spec.config, |path, config| {
            refuse_if_set(path, &config.unsupported)?;
            required_opaque(path, &config.opaque)
        })?;
        Ok(ClassRules { selectors, opaque })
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

fn check_unique<'a>(names: impl Iterator<Item = &'a String>) -> Result<(), Invalid> {
    let mut seen = std::collections::HashSet::new();
    for name in names {
        if !seen.insert(name) {
            return Err(Invalid(format!("two requests are named {}; rename one", clipped(name))));
        }
    }
    Ok(())
}

fn read_constraint(
    path: &str,
    constraint: &DeviceConstraint,
    known: &[Request],
) -> Result<Constraint, Invalid> {
    refuse_if_set(path, &constraint.unsupported)?;
    let (relation, attribute) = match (&constraint.match_attribute, &constraint.distinct_attribute) {
        (Some(attribute), None) => (Relation::Match, attribute),
        (None, Some(attribute)) => (Relation::Distinct, attribute),
        _ => {
            return Err(Invalid(format!("{path} needs either matchAttribute or distinctAttribute; set one")));
        }
    };
    if !attribute.contains('/') {
        return Err(Invalid(format!("{path}.{relation} has no domain; write it as DOMAIN/NAME")));
    }
    let scope = read_scope(path, &constraint.requests, known)?;
    Ok(Constraint { relation, attribute: attribute.clone(), scope })
}

fn read_claim_config(path: &str, config: &ClaimConfig, known: &[Request]) -> Result<Config, Invalid> {
    refuse_if_set(path, &config.unsupported)?;
    let scope = read_scope(path, &config.requests, known)?;
    Ok(Config { scope, opaque: required_opaque(path, &config.opaque)? })
}

fn read_scope(path: &str, names: &Option<Vec<String>>, known: &[Request]) -> Result<Scope, Invalid> {
    let names = read_each(&format!("{path}.requests"), names, |path, name| {
        let mut alternatives = known.iter().flat_map(|request| &request.alternatives);
        if !alternatives.any(|alternative| alternative.is_named(name)) {
            return Err(Invalid(format!("{path} names no request of this claim; correct it")));
        }
        Ok(name.clone())
    })?;
    Ok(Scope(names))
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
            requests: [{name: r, exactly: {deviceClassName: c, count: 2, selectors: [{cel: {expression: 'true'}}]}},
                {name: s, firstAvailable: [{name: t, deviceClassName: c, tolerations: [{operator: Exists}]}]}],
            constraints: [{requests: [s/t], matchAttribute: d/a}],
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
