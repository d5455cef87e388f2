//! The objects of all the files of one install.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::install::plan::ObjectId;
use crate::kube::check_namespace;
use crate::kube::json::text;
use crate::storage::objects::manifest;

const MAX_OBJECTS: usize = 2000;
/// Of the kinds that a plan uses, these lie in a namespace.
const NAMESPACED_KINDS: [&str; 8] = [
    "DaemonSet",
    "Deployment",
    "StatefulSet",
    "ConfigMap",
    "Secret",
    "ServiceAccount",
    "Role",
    "RoleBinding",
];

pub struct Manifests {
    /// Of the objects that name none.
    namespace: String,
    objects: BTreeMap<ObjectId, Value>,
}

impl ObjectId {
    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        let namespace = if NAMESPACED_KINDS.contains(&kind) { namespace } else { "" };
        Self { kind: kind.to_owned(), namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl Manifests {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), objects: BTreeMap::new() }
    }

    /// Adds the objects of one file, and returns the warnings about it. As with kubectl, an object replaces an earlier
    /// one of its name.
    pub fn add(&mut self, bytes: &[u8]) -> Result<Vec<String>, Invalid> {
        let mut warnings = Vec::new();
        for manifest::Document { place, mut content, warning } in manifest::split(bytes)? {
            warnings.extend(warning.map(|warning| format!("{place}: {warning}")));
            let id = self.identify(&content).map_err(|error| Invalid(format!("{place}: {error}")))?;
            if !id.namespace.is_empty() {
                content["metadata"]["namespace"] = id.namespace.as_str().into();
            }
            // A DeviceClass is the same in every version, so it is applied in the one that the API prefers.
            if id.kind == "DeviceClass" && text(&content["apiVersion"]).starts_with("resource.k8s.io/v1beta")
            {
                content["apiVersion"] = "resource.k8s.io/v1".into();
            }
            self.objects.insert(id, content);
            if self.objects.len() > MAX_OBJECTS {
                return Err(Invalid(format!(
                    "one install takes up to {MAX_OBJECTS} objects; split the manifests"
                )));
            }
        }
        Ok(warnings)
    }

    fn identify(&self, content: &Value) -> Result<ObjectId, Invalid> {
        let kind = text(&content["kind"]);
        let metadata = &content["metadata"];
        if kind.is_empty() || kind == "Kustomization" {
            return Err(Invalid(
                "it is not a Kubernetes object; give what `helm template` or `kustomize build` prints, or a \
                 file that `kubectl apply -f` takes"
                    .into(),
            ));
        }
        let name = metadata["name"].as_str().or(metadata["generateName"].as_str());
        let name =
            name.ok_or_else(|| Invalid(format!("the {} has no metadata.name; give it one", clipped(kind))))?;
        let namespace =
            Some(text(&metadata["namespace"])).filter(|it| !it.is_empty()).unwrap_or(&self.namespace);
        check_namespace(namespace)?;
        Ok(ObjectId::new(&clipped(kind), namespace, &clipped(name)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&ObjectId, &Value)> {
        self.objects.iter()
    }

    pub(super) fn get(&self, id: &ObjectId) -> Option<&Value> {
        self.objects.get(id)
    }
}
