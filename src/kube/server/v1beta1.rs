//! Turns a manifest of `resource.k8s.io/v1beta1` into one of `v1`. The API does not serve that version, but many
//! vendors' examples are written in it.

use serde_json::Value;

use super::Kind;

const API_VERSION: &str = "resource.k8s.io/v1beta1";

/// Any other manifest is left as it is. So is a ResourceSlice, which drivers write, and users do not.
pub fn upgrade(kind: Kind, manifest: &mut Value) {
    if manifest["apiVersion"] != API_VERSION {
        return;
    }
    let requests = match kind {
        Kind::ResourceClaim => manifest.pointer_mut("/spec/devices/requests"),
        Kind::ResourceClaimTemplate => manifest.pointer_mut("/spec/spec/devices/requests"),
        Kind::DeviceClass => None,
        _ => return,
    };
    requests.and_then(Value::as_array_mut).into_iter().flatten().for_each(upgrade_request);
    manifest["apiVersion"] = kind.api_version("v1").into();
}

/// All fields but two have moved into `exactly`.
fn upgrade_request(request: &mut Value) {
    let Some(fields) = request.as_object_mut() else { return };
    let mut moved = std::mem::take(fields);
    fields.extend(["name", "firstAvailable"].into_iter().filter_map(|name| moved.remove_entry(name)));
    // Beside subrequests, that version has an empty name of a class.
    moved.retain(|name, value| name != "deviceClassName" || value != "");
    if !moved.is_empty() {
        fields.insert("exactly".to_owned(), moved.into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_get_the_form_of_v1() {
        let claim = |version: &str, requests: Value| json!({ "apiVersion": format!("resource.k8s.io/{version}"), "spec": { "devices": { "requests": requests } } });
        let subrequests = json!([{ "name": "s", "deviceClassName": "gpu" }]);
        let old = json!([
            { "name": "a", "deviceClassName": "gpu", "count": 2 },
            { "name": "b", "deviceClassName": "", "firstAvailable": subrequests },
        ]);
        let new = json!([
            { "name": "a", "exactly": { "deviceClassName": "gpu", "count": 2 } },
            { "name": "b", "firstAvailable": subrequests },
        ]);
        for mut manifest in [claim("v1beta1", old), claim("v1", new.clone())] {
            upgrade(Kind::ResourceClaim, &mut manifest);
            assert_eq!(manifest, claim("v1", new.clone()));
        }
    }
}
