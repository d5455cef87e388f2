//! Which taints call for the holder of a device to stop. The daemon stops nothing, and has `status` show it.

use k8s_openapi::api::resource::v1::{DeviceTaint, DeviceToleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::kube::text;

const NO_EXECUTE: &str = "NoExecute";

/// `tolerations` are those of the device's allocation.
pub fn evicts(taint: &DeviceTaint, tolerations: &[DeviceToleration], now: &Time) -> bool {
    let age = taint.time_added.as_ref().map_or(0, |added| now.0.as_second() - added.0.as_second());
    let tolerates = |toleration: &DeviceToleration| {
        ["", NO_EXECUTE].contains(&text(&toleration.effect))
            && ["", &taint.key].contains(&text(&toleration.key))
            && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
            && toleration.toleration_seconds.is_none_or(|seconds| age < seconds)
    };
    taint.effect == NO_EXECUTE && !tolerations.iter().any(tolerates)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_taint_that_is_not_tolerated_now_evicts() {
        let now = from_value(json!("2026-01-01T00:01:00Z")).unwrap();
        let cases = [
            ("NoExecute", json!([]), true),
            ("NoSchedule", json!([]), false),
            ("NoExecute", json!([{ "operator": "Exists" }]), false),
            ("NoExecute", json!([{ "key": "k", "value": "v" }]), false),
            (
                "NoExecute",
                json!([{ "key": "k", "value": "other" }, { "key": "other", "operator": "Exists" }]),
                true,
            ),
            ("NoExecute", json!([{ "operator": "Exists", "effect": "NoSchedule" }]), true),
            ("NoExecute", json!([{ "operator": "Exists", "tolerationSeconds": 61 }]), false),
            ("NoExecute", json!([{ "operator": "Exists", "tolerationSeconds": 60 }]), true),
        ];
        for (effect, tolerations, expected) in cases {
            let taint =
                json!({ "key": "k", "value": "v", "effect": effect, "timeAdded": "2026-01-01T00:00:00Z" });
            let read: Vec<_> = from_value(tolerations.clone()).unwrap();
            assert_eq!(
                evicts(&from_value(taint).unwrap(), &read, &now),
                expected,
                "{effect} with {tolerations}"
            );
        }
    }
}
