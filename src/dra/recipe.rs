//! The resource claims that are generated for a grant, and what each is made from. The records of grants store these
//! types.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ClaimKey;
use crate::base::text::clipped;
use crate::kube::{DEFAULT_NAMESPACE, new_uid};

/// A generated name stays within 63 characters, since some drivers put it in a label.
const MAX_PREFIX: usize = 50;

/// Some devices of a DeviceClass.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassRequest {
    pub count: usize,
    /// The CEL expressions that each device must satisfy.
    pub selectors: BTreeSet<String>,
}

impl ClassRequest {
    pub fn describe(&self, resource: &str) -> String {
        let selectors = Vec::from_iter(self.selectors.iter().map(String::as_str)).join(" and ");
        let separator = if selectors.is_empty() { "" } else { " where " };
        format!("{resource}={}{separator}{}", self.count, clipped(&selectors))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Recipe {
    /// `resource` is the name by which the user has asked for the class.
    Class {
        resource: String,
        class: String,
        requests: Vec<ClassRequest>,
    },
    Template(ClaimKey),
}

impl Recipe {
    pub fn resource(&self) -> Option<&String> {
        match self {
            Self::Class { resource, .. } => Some(resource),
            Self::Template(_) => None,
        }
    }

    pub fn template(&self) -> Option<&ClaimKey> {
        match self {
            Self::Class { .. } => None,
            Self::Template(template) => Some(template),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Generated {
    pub key: ClaimKey,
    pub recipe: Recipe,
}

impl Generated {
    /// The name begins with the grant's. Its random end keeps it from those of other nodes and earlier attempts.
    pub fn new(grant: &str, recipe: Recipe) -> Self {
        let mut prefix = grant.to_ascii_lowercase().replace(['_', '.'], "-");
        prefix.truncate(MAX_PREFIX);
        let name = format!("{prefix}-{:.8}", new_uid());
        let namespace = recipe.template().map_or(DEFAULT_NAMESPACE, |template| &template.namespace);
        Self { key: ClaimKey { namespace: namespace.to_owned(), name }, recipe }
    }

    /// Returns the resource claim. `template` is a ResourceClaimTemplate's `spec`, or that of [`class_template`].
    pub(super) fn object(&self, template: &Value) -> Value {
        let metadata = json!({
            "namespace": self.key.namespace,
            "name": self.key.name,
            "labels": template["metadata"]["labels"].as_object(),
            "annotations": template["metadata"]["annotations"].as_object(),
        });
        let spec = template["spec"].as_object().cloned().unwrap_or_default();
        json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata, "spec": spec })
    }

    /// Puts what the user has asked for in place of the resource claim's name, which the user has never seen.
    pub fn reword(&self, message: &str) -> String {
        let key = &self.key;
        let mut message = message.to_owned();
        if let Recipe::Class { resource, requests, .. } = &self.recipe {
            for (position, request) in requests.iter().enumerate() {
                let whole = format!("resourceclaim {key}, request {}", request_name(position));
                message = message.replace(&whole, &request.describe(resource));
            }
        }
        let title = self.title();
        let nouns = ["the resourceclaim ", "resourceclaims ", "resourceclaim ", ""];
        for name in nouns.map(|noun| format!("{noun}{key}")) {
            message = message.replace(&name, &title);
        }
        // The API server quotes the bare name.
        message.replace(&format!("{:?} ", key.name), "")
    }

    /// As [`Self::reword`], but only where our own sentence names the resource claim.
    pub fn retitle(&self, message: &str) -> String {
        message.replacen(&format!("the resourceclaim {}", self.key), &self.title(), 1)
    }

    fn title(&self) -> String {
        match &self.recipe {
            Recipe::Template(template) => format!("the claim from the template {template}"),
            Recipe::Class { resource, requests, .. } => {
                Vec::from_iter(requests.iter().map(|request| request.describe(resource))).join(", ")
            }
        }
    }
}

/// Returns what the `spec` of a ResourceClaimTemplate for these requests would be.
pub fn class_template(class: &str, requests: &[ClassRequest]) -> Value {
    let requests = requests.iter().enumerate().map(|(position, ClassRequest { count, selectors })| {
        let selectors = Vec::from_iter(selectors.iter().map(|it| json!({ "cel": { "expression": it } })));
        let exactly = json!({
            "deviceClassName": class,
            "allocationMode": "ExactCount",
            "count": count,
            "selectors": selectors,
        });
        json!({ "name": request_name(position), "exactly": exactly })
    });
    json!({ "spec": { "devices": { "requests": Vec::from_iter(requests) } } })
}

fn request_name(position: usize) -> String {
    format!("devices-{}", position + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::text::is_dns_label;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(200))]

        #[test]
        fn any_grant_gives_a_valid_name(grant in "[aZ0]([aZ0._-]{0,61}[aZ0])?") {
            let template = ClaimKey::parse("ml/gpu").unwrap();
            let ClaimKey { namespace, name } = Generated::new(&grant, Recipe::Template(template)).key;
            prop_assert!(namespace == "ml" && name.len() <= 63 && is_dns_label(&name), "{name}");
        }
    }
}
