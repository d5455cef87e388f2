//! Kubernetes' rules for a new or a changed object: what the server sets, the defaults, and what is valid.

mod claim_status;
mod claims;
mod devices;
mod metadata;
mod part;
mod plain;
mod slices;

use std::cell::RefCell;
use std::sync::Arc;

use serde_json::{Value, json};

use super::Kind;
use super::error::{Cause, Refusal};
use super::object::{Key, Object, copy_field, remove_fields};
use crate::base::error::Invalid;
use crate::kube::json::text;
use crate::kube::{new_uid, now};
use part::Part;

/// The metadata that only the server sets.
const SERVER_FIELDS: [&str; 6] =
    ["uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "generation", "selfLink"];

/// Checks a CEL expression that selects devices. Its error completes a sentence that begins with "the selector".
pub type CheckSelector = fn(&str) -> Result<(), Invalid>;

/// What the rules need besides the object.
pub struct Context<'a> {
    /// Looks the object's namespace up. Few objects need that.
    pub namespace: &'a dyn Fn() -> Option<Arc<Object>>,
    pub check_selector: CheckSelector,
}

pub fn prepare_new(kind: Kind, object: &mut Value, context: &Context) -> Result<(), Refusal> {
    let metadata = &mut object["metadata"];
    remove_fields(metadata, &SERVER_FIELDS);
    // The binder gives its objects these itself.
    if !kind.is_storage() {
        metadata["uid"] = new_uid().into();
        metadata["creationTimestamp"] = json!(now());
    }
    if kind.has_generation() {
        metadata["generation"] = 1.into();
    }
    match kind {
        Kind::Namespace => {
            object["spec"] = json!({ "finalizers": ["kubernetes"] });
            object["status"] = json!({ "phase": "Active" });
        }
        Kind::ResourceClaim | Kind::DeviceTaintRule => object["status"] = json!({}),
        _ => {}
    }
    set_defaults(kind, object, &Value::Null);
    validate(kind, object, None, context)
}

/// `new` is the object as the client wants it. What the client may not change through this path is put back.
pub fn prepare_change(
    key: &Key,
    old: &Value,
    new: &mut Value,
    is_status: bool,
    context: &Context,
) -> Result<(), Refusal> {
    let differs = |field: &str| !["", text(&old["metadata"][field])].contains(&text(&new["metadata"][field]));
    if differs("uid") {
        return Err(Refusal::conflict(key, "its uid is another; it was deleted and made anew"));
    }
    if differs("resourceVersion") {
        return Err(Refusal::modified(key));
    }
    if key.kind == Kind::Lease && new["metadata"]["resourceVersion"].is_null() {
        let message = "Required value: a Lease is changed only at a known version; set it".to_owned();
        let cause =
            Cause { reason: "FieldValueRequired", message, field: "metadata.resourceVersion".to_owned() };
        return Err(Refusal::invalid(key.kind, key.name(), &[cause]));
    }
    if is_status {
        let status = new["status"].take();
        *new = old.clone();
        new["status"] = if status.is_null() { json!({}) } else { status };
    } else if key.kind.has_status() || key.kind == Kind::Namespace || key.kind.is_storage() {
        copy_field(old, new, "status");
    }
    if key.kind == Kind::Namespace {
        copy_field(old, new, "spec");
    }
    for field in SERVER_FIELDS.iter().chain(&["resourceVersion"]) {
        copy_field(&old["metadata"], &mut new["metadata"], field);
    }
    set_defaults(key.kind, new, old);
    if key.kind.has_generation() && new["spec"] != old["spec"] {
        let generation = old["metadata"]["generation"].as_i64().unwrap_or_default();
        new["metadata"]["generation"] = generation.saturating_add(1).into();
    }
    validate(key.kind, new, Some(old), context)
}

fn set_defaults(kind: Kind, object: &mut Value, old: &Value) {
    match kind {
        Kind::Namespace => {
            object["metadata"]["labels"]["kubernetes.io/metadata.name"] =
                text(&object["metadata"]["name"]).into();
        }
        Kind::ResourceClaim => {
            claims::set_defaults(&mut object["spec"]);
            claim_status::drop_deallocated(&mut object["status"], &old["status"]);
            each_at(object, "/status/allocation/devices/results", claims::default_tolerations);
        }
        Kind::ResourceClaimTemplate => claims::set_defaults(&mut object["spec"]["spec"]),
        Kind::ResourceSlice => {
            each_at(object, "/spec/devices", |device| each_at(device, "/taints", date_taint))
        }
        Kind::DeviceTaintRule => {
            // The time says since when the effect holds, so applying the same rule again keeps it.
            let taint = &mut object["spec"]["taint"];
            if taint["timeAdded"].is_null() && taint["effect"] == old["spec"]["taint"]["effect"] {
                copy_field(&old["spec"]["taint"], taint, "timeAdded");
            }
            date_taint(taint);
        }
        _ => {}
    }
}

fn date_taint(taint: &mut Value) {
    if taint["timeAdded"].is_null() {
        taint["timeAdded"] = json!(now());
    }
}

/// Changes each item of the list at this JSON pointer, if there is one.
fn each_at(object: &mut Value, pointer: &str, change: impl Fn(&mut Value)) {
    for item in object.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten() {
        change(item);
    }
}

fn validate(kind: Kind, object: &Value, old: Option<&Value>, context: &Context) -> Result<(), Refusal> {
    let causes = RefCell::default();
    let root = Part::root(object, old, &causes);
    let metadata = root.field("metadata");
    if !metadata.is_unchanged() {
        metadata::check(kind, &metadata);
    }
    match kind {
        Kind::ConfigMap => plain::check_config_map(&root),
        Kind::Event => plain::check_event(&root),
        Kind::Lease => plain::check_lease(&root.field("spec")),
        Kind::DeviceClass => claims::check_class(&root.field("spec"), context),
        Kind::DeviceTaintRule => slices::check_taint_rule(&root.field("spec")),
        Kind::ResourceSlice => slices::check_slice(&root.field("spec")),
        Kind::ResourceClaim => {
            claims::check_fixed_spec(&root.field("spec"), &root.field("spec"), context);
            claim_status::check(&root, context);
        }
        Kind::ResourceClaimTemplate => {
            let template = root.field("spec");
            metadata::check_template(&template.field("metadata"));
            claims::check_fixed_spec(&template, &template.field("spec"), context);
        }
        _ => {}
    }
    let causes = causes.take();
    if causes.is_empty() {
        Ok(())
    } else {
        Err(Refusal::invalid(kind, text(&object["metadata"]["name"]), &causes))
    }
}
