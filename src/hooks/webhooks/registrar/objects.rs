//! Reads and writes the objects that say where a webhook is.

use std::collections::{BTreeMap, HashSet};

use anyhow::anyhow;
use k8s_openapi::Resource;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::base::text::{clipped, is_plain_name};
use crate::hooks::config::{Admission, Binding, Trigger};
use crate::hooks::webhooks::routes::{Plan, admission_path, conversion_path, slug};
use crate::kube::{Api, ApiError, ApiPath};

const API_VERSION: &str = ValidatingWebhookConfiguration::API_VERSION;
const NODE_LABEL: &str = "nodeplug.local/node";
const HOOK_ANNOTATION: &str = "nodeplug.local/hook";

#[derive(Clone, Copy)]
pub struct ConfigurationKind {
    name: &'static str,
    is_mutating: bool,
}

impl ConfigurationKind {
    pub const BOTH: [Self; 2] = [
        Self { name: "ValidatingWebhookConfiguration", is_mutating: false },
        Self { name: "MutatingWebhookConfiguration", is_mutating: true },
    ];

    pub fn has(self, binding: &Binding) -> Option<&Admission> {
        match &binding.trigger {
            Trigger::Admission(admission) if admission.is_mutating == self.is_mutating => Some(admission),
            _ => None,
        }
    }

    fn path(self) -> ApiPath {
        ApiPath::new(API_VERSION, &format!("{}s", self.name.to_lowercase()))
    }
}

pub struct Configured {
    /// The hooks whose configurations the server has refused, each with the error.
    pub refused: Vec<(String, String)>,
    /// The configurations whose hooks are out of reach.
    pub kept: Vec<String>,
}

pub struct Registry {
    api: Api,
    /// The node's name, in a form that is valid as the value of a label.
    node: String,
    url: String,
    /// The CRDs that have pointed here since the start.
    directed: HashSet<String>,
}

impl Registry {
    pub fn new(api: Api, node: &str, url: String) -> Self {
        let node = if is_plain_name(node, 63) { node.to_owned() } else { slug(node) };
        Self { api, node, url, directed: HashSet::new() }
    }

    pub fn ours(&self, kind: ConfigurationKind) -> ApiPath {
        kind.path().selecting(&format!("{NODE_LABEL}={}", self.node), "")
    }

    /// Brings the configurations of one kind in line with the plan. Without a `ca_bundle`, it only removes those that
    /// the plan lacks.
    pub fn configure(
        &self,
        kind: ConfigurationKind,
        plan: &Plan,
        ca_bundle: Option<&str>,
    ) -> Result<Configured, ApiError> {
        let stored = self.api.list(&self.ours(kind), |json: &str| serde_json::from_str::<Value>(json))?.items;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut stored: BTreeMap<_, _> =
            stored.into_iter().map(|it| (text(&it["metadata"]["name"]), it)).collect();
        let mut refused = Vec::new();
        for (hook, bindings) in &plan.hooks {
            let entries = bindings.iter().flatten().filter_map(|binding| {
                let mut entry = kind.has(binding)?.entry.clone();
                entry["clientConfig"] = json!({ "url": self.url.clone() + &admission_path(hook, binding), "caBundle": ca_bundle });
                Some(entry)
            });
            let entries = Vec::from_iter(entries);
            let name = format!("nodeplug-{}-{}", self.node, slug(hook));
            match (bindings, entries.is_empty()) {
                (Some(_), true) => {}
                (Some(_), false) if ca_bundle.is_some() => {
                    match self.write(kind, &name, hook, entries.into(), stored.remove(&name)) {
                        Err(error) if error.is_outage() => return Err(error),
                        Err(error) => refused.push((hook.clone(), error.to_string())),
                        Ok(()) => {}
                    }
                }
                // The stored configuration is kept, since a policy must not lapse because its hook is broken.
                _ => {
                    stored.remove(&name);
                }
            }
        }
        if !plan.is_conclusive {
            return Ok(Configured { refused, kept: stored.into_keys().collect() });
        }
        for (name, unwanted) in stored {
            self.api.delete(&kind.path().named(&name), &text(&unwanted["metadata"]["uid"]))?;
        }
        Ok(Configured { refused, kept: Vec::new() })
    }

    fn write(
        &self,
        kind: ConfigurationKind,
        name: &str,
        hook: &str,
        entries: Value,
        stored: Option<Value>,
    ) -> Result<(), ApiError> {
        let path = kind.path().named(name);
        let mut object = match stored.clone().map_or_else(|| self.api.get(&path), |it| Ok(Some(it)))? {
            Some(found) => found,
            None => json!({ "apiVersion": API_VERSION, "kind": kind.name, "metadata": { "name": name } }),
        };
        object["metadata"]["labels"][NODE_LABEL] = json!(self.node);
        object["metadata"]["annotations"][HOOK_ANNOTATION] = hook.into();
        object["webhooks"] = entries;
        match object["metadata"].get("uid") {
            _ if stored.as_ref() == Some(&object) => Ok(()),
            Some(_) => self.api.replace(&path, &object).map(drop),
            None => self.api.create::<Value>(&path, &object).map(drop),
        }
    }

    /// Points the CRD's conversions here. A CRD holds only one URL, so if several daemons have the same hook, the one
    /// that started last keeps it.
    pub fn direct_conversions(&mut self, crd: &str, ca_bundle: &str) -> anyhow::Result<()> {
        let path = conversion_path(crd);
        let ours = json!({ "url": self.url.clone() + &path, "caBundle": ca_bundle });
        let mut rival = None;
        let found = self.api.amend(&definition().named(crd), None, |found| {
            let client = &found["spec"]["conversion"]["webhook"]["clientConfig"];
            let other = client["url"].as_str().filter(|url| url.ends_with(&path) && *url != ours["url"]);
            rival = other.filter(|_| self.directed.contains(crd)).map(clipped);
            let mut webhook = json!({ "clientConfig": ours, "conversionReviewVersions": ["v1", "v1beta1"] });
            webhook["clientConfig"]["service"] = Value::Null;
            (*client != ours && rival.is_none())
                .then(|| json!({ "spec": { "conversion": { "strategy": "Webhook", "webhook": webhook } } }))
        });
        let missing = || anyhow!("the cluster has no CustomResourceDefinition {crd}; create it");
        found?.ok_or_else(missing)?;
        self.directed.insert(crd.to_owned());
        rival.map_or(Ok(()), |url| {
            Err(anyhow!(
                "{crd} is now converted at {url}; keep its hooks on one machine, and restart that daemon"
            ))
        })
    }
}

pub fn definition() -> ApiPath {
    ApiPath::of::<CustomResourceDefinition>()
}
