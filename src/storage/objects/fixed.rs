//! The fields that Kubernetes lets no update change, except for those that have rules of their own in `update`.

use serde_json::{Value, json};

use super::{Kind, Object};
use crate::base::error::Invalid;
use crate::kube::Size;

pub fn check_fixed_fields(old: &Object, new: &Object) -> Result<(), Invalid> {
    let was = serde_json::to_value(old).unwrap_or_default();
    let mut is = serde_json::to_value(new).unwrap_or_default();
    // A volume may be given the secret that it needs to grow, once.
    if was["spec"]["csi"]["controllerExpandSecretRef"].is_null()
        && let Some(Value::Object(csi)) = is.pointer_mut("/spec/csi")
    {
        csi.remove("controllerExpandSecretRef");
    }
    let changed = fixed_fields(old).iter().find(|field| normalized(&was, field) != normalized(&is, field));
    changed.map_or(Ok(()), |field| Err(Invalid(cannot_change(old.kind(), field))))
}

fn fixed_fields(object: &Object) -> &'static [&'static str] {
    match object {
        Object::Class(_) => &["provisioner", "parameters", "reclaimPolicy", "volumeBindingMode"],
        Object::Driver(_) => &["spec.attachRequired", "spec.volumeLifecycleModes"],
        Object::Secret(secret) if secret.immutable == Some(true) => &["type", "immutable", "data"],
        Object::Secret(_) => &["type"],
        Object::Volume(volume) if volume.spec().node_affinity.is_some() => {
            &["spec.csi", "spec.local", "spec.hostPath", "spec.volumeMode", "spec.nodeAffinity"]
        }
        Object::Volume(_) => &["spec.csi", "spec.local", "spec.hostPath", "spec.volumeMode"],
        Object::Claim(_) => &[
            "spec.accessModes",
            "spec.selector",
            "spec.volumeMode",
            "spec.resources.limits",
            "spec.volumeAttributesClassName",
            "spec.dataSource",
            "spec.dataSourceRef",
        ],
        Object::SnapshotClass(_) => &[],
        Object::SnapshotContent(_) => &["spec.driver", "spec.source", "spec.sourceVolumeMode"],
        Object::Snapshot(_) => &["spec.source"],
    }
}

/// Returns the field's value in a normal form, so that all the ways to write it compare equal.
fn normalized(object: &Value, field: &str) -> Option<Value> {
    let mut value = field.split('.').fold(object, |value, name| &value[name]).clone();
    if field == "spec.resources.limits"
        && let Some(Value::String(size)) = value.get_mut("storage")
    {
        *size = size.parse::<Size>().unwrap_or_default().to_string();
    }
    without_zeros(field, value)
}

/// Removes `false`, `""`, `[]` and `{}`, which the API server does not tell from a field that is left out.
fn without_zeros(name: &str, value: Value) -> Option<Value> {
    const MAPS_OF_TEXT: [&str; 4] = ["parameters", "data", "volumeAttributes", "matchLabels"];
    let value = match value {
        // In these, an entry counts even if its value is empty.
        Value::Object(entries) if MAPS_OF_TEXT.contains(&name) => Value::Object(entries),
        Value::Object(fields) => {
            let kept = fields.into_iter().filter_map(|(name, field)| {
                let field = without_zeros(&name, field)?;
                Some((name, field))
            });
            Value::Object(kept.collect())
        }
        Value::Array(items) => items.into_iter().map(|item| without_zeros(name, item)).collect(),
        scalar => scalar,
    };
    let zeros = [Value::Null, json!(false), json!(""), json!([]), json!({})];
    (!zeros.contains(&value)).then_some(value)
}

pub fn cannot_change(kind: Kind, field: &str) -> String {
    let way_out = match kind {
        // Deleting these may delete data.
        Kind::Claim | Kind::Volume | Kind::Snapshot | Kind::SnapshotContent => "apply one of another name",
        _ => {
            "delete it with `nodeplug delete` and --force, which leaves claims and volumes as they are, and apply it again"
        }
    };
    format!("{field}: it cannot be changed; leave it as it was, or {way_out}")
}
