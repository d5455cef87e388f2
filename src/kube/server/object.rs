//! An object as the built-in API server keeps it. It is JSON text, which takes a tenth of the memory of a parsed tree.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{DRA_GROUP, Kind};
use crate::base::error::Invalid;
use crate::kube::json::text;
use crate::kube::{DEFAULT_NAMESPACE, check_namespace, check_object_name};

/// The fields that say what an object is. They are not kept, since a kind may be served in several versions.
pub const TYPE_FIELDS: [&str; 2] = ["kind", "apiVersion"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    /// `NAMESPACE/NAME`, or `NAME` for a kind without namespaces. Lists are in the order of this text, as etcd's are.
    pub path: Arc<str>,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let path = if kind.is_namespaced() { format!("{namespace}/{name}").into() } else { name.into() };
        Self { kind, path }
    }

    pub fn of(kind: Kind, object: &Value) -> Self {
        let metadata = &object["metadata"];
        Self::new(kind, text(&metadata["namespace"]), text(&metadata["name"]))
    }

    pub fn of_namespace(name: &str) -> Self {
        Self::new(Kind::Namespace, "", name)
    }

    /// Reads a [`Self::label`].
    pub fn parse(kind: Kind, label: &str) -> Result<Self, Invalid> {
        let parts = label.split_once('/').filter(|_| kind.is_namespaced());
        let (namespace, name) = parts.unwrap_or((DEFAULT_NAMESPACE, label));
        check_namespace(namespace)?;
        check_object_name(name)?;
        Ok(Self::new(kind, namespace, name))
    }

    /// `NAME`, or `NAMESPACE/NAME` outside the default namespace.
    pub fn label(&self) -> &str {
        if self.namespace() == DEFAULT_NAMESPACE { self.name() } else { &self.path }
    }

    pub fn namespace(&self) -> &str {
        self.parts().0
    }

    pub fn name(&self) -> &str {
        self.parts().1
    }

    fn parts(&self) -> (&str, &str) {
        self.path.split_once('/').filter(|_| self.kind.is_namespaced()).unwrap_or(("", &self.path))
    }
}

#[derive(Debug)]
pub struct Object {
    pub key: Key,
    /// Its `resourceVersion`.
    pub version: u64,
    /// Without the [`TYPE_FIELDS`].
    pub json: Box<str>,
    pub is_being_deleted: bool,
    labels: Box<[(Box<str>, Box<str>)]>,
    /// The value of each of the kind's selectable fields.
    fields: Box<[Box<str>]>,
}

impl Object {
    /// `content` must be a map, with a map as its `metadata`.
    pub fn new(kind: Kind, mut content: Value, version: u64) -> Self {
        content["metadata"]["resourceVersion"] = version.to_string().into();
        remove_fields(&mut content, &TYPE_FIELDS);
        // The text is copied, so that the larger buffer in which it grew is freed whole.
        Self::described_by(kind, &content, version, content.to_string().as_str().into())
    }

    /// Returns `None` unless `json` is an object that this server has written.
    pub fn from_record(kind: Kind, json: String) -> Option<Self> {
        /// All that is needed of a resource claim or a slice. To parse the rest would slow the daemon's start down.
        #[derive(Deserialize, Serialize)]
        struct Outline {
            metadata: Map<String, Value>,
            #[serde(default)]
            spec: SpecOutline,
        }
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default, rename_all = "camelCase")]
        struct SpecOutline {
            node_name: Value,
            driver: Value,
            pool: Value,
        }

        let outline = match kind.group() {
            DRA_GROUP => json!(serde_json::from_str::<Outline>(&json).ok()?),
            _ => serde_json::from_str(&json).ok()?,
        };
        let version = text(&outline["metadata"]["resourceVersion"]).parse().ok()?;
        json.starts_with('{').then(|| Self::described_by(kind, &outline, version, json.into()))
    }

    /// `outline` has at least the metadata and the selectable fields.
    fn described_by(kind: Kind, outline: &Value, version: u64, json: Box<str>) -> Self {
        let labels = outline["metadata"]["labels"].as_object().into_iter().flatten();
        let field = |(_, pointer): &(_, &str)| outline.pointer(pointer).map_or("", text).into();
        Self {
            key: Key::of(kind, outline),
            version,
            json,
            is_being_deleted: outline["metadata"]["deletionTimestamp"].is_string(),
            labels: labels.map(|(key, value)| (key.as_str().into(), text(value).into())).collect(),
            fields: kind.selectable_fields().iter().map(field).collect(),
        }
    }

    pub fn content(&self) -> Value {
        serde_json::from_str(&self.json).expect("an object nests no deeper than the parser allows")
    }

    /// The same object, as it is shown by the change of this `version` that deletes it.
    pub fn at(&self, version: u64) -> Self {
        Self::new(self.key.kind, self.content(), version)
    }

    /// The whole JSON, in this version of the API.
    pub fn typed_json(&self, api_version: &str) -> String {
        let fields = &self.json[1..];
        format!(r#"{{"kind":"{}","apiVersion":"{api_version}",{fields}"#, self.key.kind.name())
    }

    pub fn label(&self, wanted: &str) -> Option<&str> {
        self.labels.iter().find(|(key, _)| **key == *wanted).map(|(_, value)| &**value)
    }

    /// Returns `None` if the field cannot be selected by.
    pub fn field(&self, wanted: &str) -> Option<&str> {
        match wanted {
            "metadata.name" => Some(self.key.name()),
            "metadata.namespace" => Some(self.key.namespace()),
            _ => {
                let position = self.key.kind.selectable_fields().iter().position(|(name, _)| *name == wanted);
                position.map(|position| &*self.fields[position])
            }
        }
    }
}

pub fn remove_fields(object: &mut Value, names: &[&str]) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|name, _| !names.contains(&name.as_str()));
    }
}

/// Gives `to` the field of `from`, or removes the field if `from` has none.
pub fn copy_field(from: &Value, to: &mut Value, name: &str) {
    match from.get(name) {
        Some(value) => to[name] = value.clone(),
        None => remove_fields(to, &[name]),
    }
}
