//! The rules for ConfigMaps, Events and Leases.

use super::part::Part;
use crate::base::text::MAX_DNS_NAME;
use crate::kube::DEFAULT_NAMESPACE;

const MAX_CONFIG_BYTES: usize = 1 << 20;

pub fn check_config_map(config_map: &Part) {
    let data = config_map.field("data");
    let binary = config_map.field("binaryData");
    for (key, value) in data.entries().chain(binary.entries()) {
        let has_plain_characters = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !has_plain_characters
            || ["", "."].contains(&key)
            || key.starts_with("..")
            || key.len() > MAX_DNS_NAME
        {
            value.invalid("its key is not valid; use up to 253 letters, digits, '-', '_' and '.'");
        }
    }
    for (_, value) in data.entries().filter(|(key, _)| binary.value.get(key).is_some()) {
        value.invalid("binaryData has this key too; remove one");
    }
    let text_bytes = data.entries().map(|(_, value)| value.text().len());
    let binary_bytes = binary.entries().map(|(_, value)| value.text().trim_end_matches('=').len() * 3 / 4);
    if text_bytes.chain(binary_bytes).sum::<usize>() > MAX_CONFIG_BYTES {
        data.too_long(MAX_CONFIG_BYTES);
    }

    let immutable = config_map.field("immutable");
    if immutable.old.is_some_and(|was| *was == true) {
        for part in [immutable, data, binary].iter().filter(|part| !part.is_unchanged()) {
            part.forbidden("the ConfigMap is immutable; delete it and create it anew");
        }
    }
}

pub fn check_event(event: &Part) {
    let involved = event.field("involvedObject").field("namespace");
    let expected = if involved.is_set() { involved.text() } else { DEFAULT_NAMESPACE };
    // An Event of the newer form, which has an `eventTime`, may be in any namespace.
    if !event.field("eventTime").is_set() && event.field("metadata").field("namespace").text() != expected {
        involved.invalid("it is not the Event's namespace; create the Event there");
    }
}

pub fn check_lease(spec: &Part) {
    let duration = spec.field("leaseDurationSeconds");
    if duration.is_set() && duration.number() <= 0 {
        duration.invalid("it must be above 0");
    }
    let transitions = spec.field("leaseTransitions");
    if transitions.number() < 0 {
        transitions.invalid("it must not be negative");
    }
}
