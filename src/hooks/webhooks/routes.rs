//! Which hook answers at which path.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::hooks::config::{Binding, Rule, Trigger};

#[derive(Default, PartialEq)]
pub struct Plan {
    /// The webhook bindings of each hook that has any. The value is unset for a hook that has not given a
    /// configuration yet.
    pub hooks: BTreeMap<String, Option<Vec<Arc<Binding>>>>,
    /// Whether the hooks that are not listed have really been removed, and are not merely out of reach.
    pub is_conclusive: bool,
}

#[derive(Clone)]
pub struct Route {
    pub hook: String,
    pub binding: Arc<Binding>,
}

#[derive(Default)]
pub struct Routes {
    pub admissions: HashMap<String, Route>,
    /// In the order of the hooks' names.
    pub conversions: HashMap<String, Vec<(Rule, Route)>>,
    /// Whether no hook is about to add more routes.
    pub is_complete: bool,
}

impl Routes {
    pub fn new(plan: &Plan, is_complete: bool) -> Self {
        let mut routes = Self { is_complete, ..Self::default() };
        for (hook, bindings) in &plan.hooks {
            for binding in bindings.iter().flatten() {
                let route = Route { hook: hook.clone(), binding: binding.clone() };
                match &binding.trigger {
                    Trigger::Conversion(conversion) => {
                        let rules = conversion.rules.iter().map(|rule| (rule.clone(), route.clone()));
                        routes.conversions.entry(conversion_path(&conversion.crd)).or_default().extend(rules);
                    }
                    _ => {
                        routes.admissions.insert(admission_path(hook, binding), route);
                    }
                }
            }
        }
        routes
    }
}

pub fn admission_path(hook: &str, binding: &Binding) -> String {
    let is_mutating = matches!(&binding.trigger, Trigger::Admission(it) if it.is_mutating);
    format!("/{}/{}/{}", if is_mutating { "mutate" } else { "validate" }, slug(hook), binding.name)
}

pub fn conversion_path(crd: &str) -> String {
    format!("/convert/{crd}")
}

/// Makes any text fit for a name or a label, and keeps different texts apart.
pub fn slug(text: &str) -> String {
    let plain = text.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("{plain:.54}-{}", hex::encode(&Sha256::digest(text)[..4])).trim_start_matches('-').to_owned()
}
