//! What clients read to learn about the server: its version, its groups and kinds, and as much OpenAPI as kubectl needs.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::patch::PATCH_TYPES;
use super::request::{JSON, Reply};
use super::{Kind, VERSION};

/// Returns `None` unless `path` is one of these pages.
pub fn page(path: &str) -> Option<Reply> {
    let other = |content_type, body: &str| Reply::Whole {
        code: 200,
        content_type,
        body: body.into(),
        warnings: Vec::new(),
    };
    let segments: Vec<_> = path.split('/').skip(1).collect();
    let page = match segments[..] {
        ["healthz" | "livez" | "readyz"] => return Some(other("text/plain; charset=utf-8", "ok")),
        // Clients ask for this in a binary form, in which no bytes are a document without schemas.
        ["openapi", "v2"] => {
            return Some(other("application/com.github.proto-openapi.spec.v2.v1.0+protobuf", ""));
        }
        ["version"] => version(),
        ["api"] => json!({ "kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": [] }),
        ["apis"] => {
            let names: BTreeSet<_> = Kind::ALL.iter().map(|kind| kind.group()).collect();
            let groups: Vec<_> = names.into_iter().filter_map(group).collect();
            json!({ "kind": "APIGroupList", "apiVersion": "v1", "groups": groups })
        }
        ["apis", name] => group(name)?,
        ["api", version] => resources(&kinds_in("", version)?, version),
        ["apis", group, version] => resources(&kinds_in(group, version)?, version),
        ["openapi", "v3"] => openapi_index(),
        ["openapi", "v3", "api", version] => openapi(&kinds_in("", version)?, version),
        ["openapi", "v3", "apis", group, version] => openapi(&kinds_in(group, version)?, version),
        _ => return None,
    };
    Some(Reply::of(&page))
}

fn version() -> Value {
    let mut numbers = VERSION.trim_start_matches('v').split('.');
    json!({ "major": numbers.next(), "minor": numbers.next(), "gitVersion": VERSION, "platform": "linux" })
}

/// Returns `None` if there is none.
fn kinds_in(group: &str, version: &str) -> Option<Vec<Kind>> {
    let kinds = Kind::ALL.iter().filter(|kind| kind.group() == group && kind.versions().contains(&version));
    Some(kinds.copied().collect::<Vec<_>>()).filter(|kinds| !kinds.is_empty())
}

fn group(name: &str) -> Option<Value> {
    let kinds = Kind::ALL.iter().filter(|kind| kind.group() == name && !name.is_empty());
    let kind = kinds.max_by_key(|kind| kind.versions().len())?;
    let versions =
        kind.versions().iter().map(|it| json!({ "groupVersion": kind.api_version(it), "version": it }));
    let versions: Vec<_> = versions.collect();
    Some(
        json!({ "kind": "APIGroup", "apiVersion": "v1", "name": name, "versions": versions, "preferredVersion": versions[0] }),
    )
}

fn resources(kinds: &[Kind], version: &str) -> Value {
    let mut resources = Vec::new();
    for kind in kinds {
        resources.push(json!({
            "name": kind.plural(), "singularName": kind.singular(), "namespaced": kind.is_namespaced(),
            "kind": kind.name(), "verbs": kind.verbs(), "shortNames": kind.short_names(),
        }));
        if kind.has_status() {
            resources.push(json!({
                "name": format!("{}/status", kind.plural()), "singularName": "", "namespaced": kind.is_namespaced(),
                "kind": kind.name(), "verbs": ["get", "patch", "update"],
            }));
        }
    }
    let group_version = kinds[0].api_version(version);
    json!({ "kind": "APIResourceList", "apiVersion": "v1", "groupVersion": group_version, "resources": resources })
}

/// Such as `api/v1`, or `apis/storage.k8s.io/v1`.
fn root_of(kind: Kind, version: &str) -> String {
    format!("{}/{}", if kind.group().is_empty() { "api" } else { "apis" }, kind.api_version(version))
}

fn openapi_index() -> Value {
    let roots =
        Kind::ALL.iter().flat_map(|kind| kind.versions().iter().map(|version| root_of(*kind, version)));
    let entry = |root: String| (root.clone(), json!({ "serverRelativeURL": format!("/openapi/v3/{root}") }));
    json!({ "paths": roots.map(entry).collect::<Map<_, _>>() })
}

/// Says that each kind can be patched with `fieldValidation`. kubectl then leaves validation to the server.
///
/// It does not offer strategic merge patches. kubectl would look for their rules here, and has its own copy of them.
fn openapi(kinds: &[Kind], version: &str) -> Value {
    let path = |kind: &Kind| {
        let namespace = if kind.is_namespaced() { "namespaces/{namespace}/" } else { "" };
        let patch = json!({
            "x-kubernetes-group-version-kind": { "group": kind.group(), "version": version, "kind": kind.name() },
            "parameters": [{ "name": "fieldValidation", "in": "query", "schema": { "type": "string" } }],
            "requestBody": { "content": { PATCH_TYPES[0]: {}, PATCH_TYPES[1]: {} } },
            "responses": { "200": { "description": "OK", "content": { JSON: {} } } },
        });
        (
            format!("/{}/{namespace}{}/{{name}}", root_of(*kind, version), kind.plural()),
            json!({ "patch": patch }),
        )
    };
    let paths: Map<_, _> = kinds.iter().map(path).collect();
    json!({ "openapi": "3.0.0", "info": { "title": "nodeplug", "version": VERSION }, "paths": paths, "components": {} })
}
