//! Random requests. What differs between the servers, such as a version, is a placeholder that each side fills in.

use std::fmt;

use fastrand::Rng;
use serde_json::{Value, json};

use super::objects::{KINDS, Kind, NAMES, NAMESPACES, claim_status, pick, spoil, yaml};
use super::side::Side;
use crate::support::api::{JSON, MERGE};

pub const BINARY: &str = "application/vnd.kubernetes.protobuf";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
const OPERATIONS: &str = "application/json-patch+json";

/// The latest version and the UID that this side has shown for the object, and the token of its latest page.
pub const CURRENT_VERSION: &str = "CURRENT_VERSION";
pub const CURRENT_UID: &str = "CURRENT_UID";
pub const NEXT_PAGE: &str = "NEXT_PAGE";

const LABEL_SELECTORS: [&str; 9] = [
    "tier=x",
    "tier!=x",
    "tier",
    "!size",
    "tier in (x,z),size>2",
    "tier notin (z)",
    "size<3",
    "tier=(",
    "a b",
];

#[derive(Default)]
pub struct Request {
    pub method: &'static str,
    pub path: String,
    pub query: Vec<(&'static str, String)>,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl Request {
    pub fn with_json(method: &'static str, path: &str, body: Value) -> Self {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        Self { method, path: path.to_owned(), content_type: JSON, body, ..Self::default() }
    }

    pub fn random(random: &mut Rng, real: &Side) -> Self {
        let kind = &KINDS[random.usize(..KINDS.len())];
        let namespace = if random.u8(..40) == 0 { "missing" } else { pick(random, &NAMESPACES) };
        let collection = kind.path(Some(namespace));
        let name = pick(random, &NAMES);
        let path = format!("{collection}/{name}");
        let mut request = match random.u8(..20) {
            0..5 => Self::with_json("POST", &collection, object(random, kind, name)),
            5 => Self::create_in_binary(&collection, &kind.example(random, name), real),
            6..9 => Self::update(random, kind, &path, name),
            9..12 => Self::patch(random, kind, &path),
            12 | 13 => Self::delete(random, &path),
            14 => Self::with_json("GET", &path, Value::Null),
            15 => Self::next_page(real).unwrap_or_else(|| Self::list(random, kind, namespace)),
            16 | 17 => Self::list(random, kind, namespace),
            18 if random.u8(..4) == 0 => {
                Self::with_json("DELETE", &collection, Value::Null).with("labelSelector", "tier=z")
            }
            _ => Self::change_status(random, namespace, name),
        };
        if request.method != "GET" && !kind.is_storage() {
            match random.u8(..12) {
                0 if request.method != "DELETE" || request.body.is_empty() => {
                    request = request.with("dryRun", "All")
                }
                1 => request = request.with("fieldValidation", "Strict"),
                _ => {}
            }
        }
        request
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.query.push((name, value.to_owned()));
        self
    }

    /// The real server encodes the object, as client-go would.
    fn create_in_binary(collection: &str, object: &Value, real: &Side) -> Self {
        let request = Self::with_json("POST", collection, object.clone());
        match real.encode(collection, object) {
            Some(body) => Self { content_type: BINARY, body, ..request },
            None => request,
        }
    }

    fn update(random: &mut Rng, kind: &Kind, path: &str, name: &str) -> Self {
        let mut object = object(random, kind, name);
        if object["metadata"].is_object() {
            object["metadata"]["resourceVersion"] =
                pick(random, &[CURRENT_VERSION, CURRENT_VERSION, "1", ""]).into();
        }
        Self::with_json("PUT", path, object)
    }

    fn change_status(random: &mut Rng, namespace: &str, name: &str) -> Self {
        let path = format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}/status");
        let mut status = claim_status(random);
        if random.u8(..3) == 0 {
            spoil(random, &mut status);
        }
        match random.bool() {
            true => Self::with_json("PUT", &path, json!({ "metadata": { "name": name }, "status": status })),
            false => {
                Self { content_type: MERGE, ..Self::with_json("PATCH", &path, json!({ "status": status })) }
            }
        }
    }

    fn patch(random: &mut Rng, kind: &Kind, path: &str) -> Self {
        let finalizers = [
            "{metadata: {finalizers: null}}",
            "{metadata: {finalizers: [a.com/three]}}",
            "{metadata: {$deleteFromPrimitiveList/finalizers: [a.com/one]}}",
            "{metadata: {$setElementOrder/finalizers: [a.com/one, a.com/three], finalizers: [a.com/three]}}",
            "{metadata: {ownerReferences: [{uid: u, $patch: delete}]}}",
        ];
        let operations = [
            "[{op: add, path: /metadata/labels/tier, value: z}]",
            "[{op: remove, path: /metadata/labels/size}]",
            "[{op: test, path: /metadata/labels/tier, value: x}, {op: remove, path: /metadata/labels}]",
            "[{op: replace, path: /metadata/name, value: other}]",
        ];
        let (content_type, patch) = match random.u8(..8) {
            0 | 1 => (OPERATIONS, yaml(pick(random, &operations))),
            2 | 3 if !kind.is_storage() => (STRATEGIC, yaml(pick(random, &finalizers))),
            4 => {
                let version = pick(random, &[CURRENT_VERSION, "1"]);
                (MERGE, json!({ "metadata": { "resourceVersion": version, "labels": { "tier": null } } }))
            }
            5 => (pick(random, &[MERGE, STRATEGIC]), yaml(pick(random, kind.examples))),
            _ => (pick(random, &[MERGE, STRATEGIC]), json!({ "metadata": kind.metadata(random) })),
        };
        Self { content_type, ..Self::with_json("PATCH", path, patch) }
    }

    fn delete(random: &mut Rng, path: &str) -> Self {
        let options = match random.u8(..6) {
            0 => json!({ "preconditions": { "uid": pick(random, &[CURRENT_UID, "other"]) } }),
            1 => json!({ "preconditions": { "resourceVersion": pick(random, &[CURRENT_VERSION, "1"]) } }),
            2 => json!({ "propagationPolicy": "Background" }),
            _ => Value::Null,
        };
        Self::with_json("DELETE", path, options)
    }

    fn list(random: &mut Rng, kind: &Kind, namespace: &str) -> Self {
        // The real server has objects of its own in other namespaces.
        let is_everywhere = kind.api_version.starts_with("resource") && random.bool();
        let mut request =
            Self::with_json("GET", &kind.path((!is_everywhere).then_some(namespace)), Value::Null);
        if random.u8(..3) == 0 {
            request = request.with("labelSelector", pick(random, &LABEL_SELECTORS));
        } else if random.u8(..3) == 0 {
            let common = ["metadata.name=a", "metadata.name!=a", "spec.unknown=1", "nonsense"];
            request = request.with("fieldSelector", pick(random, &[&common, kind.field_selectors].concat()));
        } else if random.u8(..4) > 0 {
            request = request.with("limit", pick(random, &["1", "2"]));
        }
        request
    }

    /// Other requests have changed the objects since the page before.
    fn next_page(real: &Side) -> Option<Self> {
        let (path, _) = real.next_page.as_ref()?;
        Some(Self::with_json("GET", path, Value::Null).with("limit", "1").with("continue", NEXT_PAGE))
    }
}

fn object(random: &mut Rng, kind: &Kind, name: &str) -> Value {
    let mut object = kind.example(random, name);
    if !kind.is_storage() && random.u8(..5) < 2 {
        let fields = object.as_object_mut().unwrap().iter_mut();
        let mut parts: Vec<_> =
            fields.filter(|(name, _)| !["apiVersion", "kind"].contains(&&***name)).collect();
        let position = if random.bool() { 0 } else { random.usize(..parts.len()) };
        spoil(random, parts[position].1);
    }
    object
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { method, path, query, content_type, body } = self;
        write!(f, "{method} {path} {query:?} {content_type} {}", String::from_utf8_lossy(body))
    }
}
