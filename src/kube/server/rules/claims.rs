//! The rules for DeviceClasses, and for the specs of resource claims and their templates.

use std::collections::HashSet;

use serde_json::Value;

use super::devices::{check_attribute_name, check_config, check_tolerations};
use super::part::Part;
use super::{Context, each_at};
use crate::kube::json::text;
use crate::kube::{is_valid_label, items};

/// The limit on the requests, the constraints, the configurations, the selectors of each, and the allocated devices.
pub const MAX_ITEMS: usize = 32;
const MAX_SUBREQUESTS: usize = 8;
const MAX_EXPRESSION_BYTES: usize = 10 << 10;
/// Only a namespace with this label may have resource claims with admin access.
const ADMIN_LABEL: &str = "resource.kubernetes.io/admin-access";

pub fn set_defaults(spec: &mut Value) {
    each_at(spec, "/devices/requests", |request| {
        if let Some(exactly) = request.get_mut("exactly") {
            default_request(exactly);
        }
        each_at(request, "/firstAvailable", default_request);
    });
}

fn default_request(request: &mut Value) {
    if request["allocationMode"].is_null() {
        request["allocationMode"] = "ExactCount".into();
    }
    if request["allocationMode"] == "ExactCount" && request["count"].is_null() {
        request["count"] = 1.into();
    }
    default_tolerations(request);
}

pub fn default_tolerations(holder: &mut Value) {
    each_at(holder, "/tolerations", |toleration| {
        if toleration["operator"].is_null() {
            toleration["operator"] = "Equal".into();
        }
    });
}

pub fn check_class(spec: &Part, context: &Context) {
    let selectors = spec.field("selectors");
    if !selectors.is_unchanged() {
        check_selectors(&selectors, context);
    }
    for config in spec.field("config").items(MAX_ITEMS) {
        check_config(&config);
    }
    let resource = spec.field("extendedResourceName");
    let name = resource.text();
    let is_extended =
        name.contains('/') && !name.contains("kubernetes.io/") && !name.starts_with("requests.");
    if resource.is_set() && !(is_extended && is_valid_label(name, "")) {
        resource.invalid(&format!("{name:?}; write it like example.com/gpu"));
    }
}

/// Checks the `spec` of a new resource claim or template. Later, `fixed` must stay as it is.
pub fn check_fixed_spec(fixed: &Part, spec: &Part, context: &Context) {
    if fixed.is_unchanged() {
        return;
    }
    fixed.check_unchanged();
    let devices = spec.field("devices");
    for request in devices.field("requests").distinct_items(MAX_ITEMS, "name") {
        check_request(&request, context);
        if fixed.old.is_none() {
            check_admin_access(&request.field("exactly").field("adminAccess"), context);
        }
    }
    let names = request_names(spec.value);
    for constraint in devices.field("constraints").items(MAX_ITEMS) {
        check_references(&constraint.field("requests"), &names);
        let attributes = ["matchAttribute", "distinctAttribute"].map(|name| constraint.field(name));
        match attributes.iter().find(|attribute| attribute.is_set()) {
            Some(attribute) if attribute.text().contains('/') => {
                check_attribute_name(attribute, attribute.text())
            }
            Some(attribute) => attribute.invalid("it has no domain; write it like gpu.example.com/model"),
            None => constraint.required("set matchAttribute or distinctAttribute"),
        }
    }
    for config in devices.field("config").items(MAX_ITEMS) {
        check_references(&config.field("requests"), &names);
        check_config(&config);
    }
}

fn check_request(request: &Part, context: &Context) {
    let name = request.field("name");
    name.check_dns_label(name.text());
    let exactly = request.field("exactly");
    let alternatives = request.field("firstAvailable");
    match (exactly.is_set(), alternatives.is_set()) {
        (false, false) => request.required("set exactly or firstAvailable"),
        (true, true) => request.invalid("it has both exactly and firstAvailable; remove one"),
        (true, false) => check_demand(&exactly, context),
        (false, true) => {
            for alternative in alternatives.distinct_items(MAX_SUBREQUESTS, "name") {
                let name = alternative.field("name");
                name.check_dns_label(name.text());
                check_demand(&alternative, context);
            }
        }
    }
}

/// Checks what `exactly` and each item of `firstAvailable` have in common.
fn check_demand(demand: &Part, context: &Context) {
    let class = demand.field("deviceClassName");
    if class.is_given() {
        class.check_dns_name(class.text());
    }
    check_selectors(&demand.field("selectors"), context);
    let mode = demand.field("allocationMode");
    let count = demand.field("count");
    mode.check_one_of(&["All", "ExactCount"]);
    match mode.text() {
        "All" if count.is_set() => count.invalid("it cannot go with allocationMode All; remove it"),
        "ExactCount" if count.number() <= 0 => count.invalid("it must be above 0"),
        _ => {}
    }
    check_tolerations(&demand.field("tolerations"));
    for (name, amount) in demand.field("capacity").field("requests").entries() {
        check_attribute_name(&amount, name);
    }
}

fn check_selectors(selectors: &Part, context: &Context) {
    for selector in selectors.items(MAX_ITEMS) {
        let cel = selector.field("cel");
        let expression = cel.field("expression");
        if !cel.is_set() {
            cel.required("give an expression");
        } else if expression.text().len() > MAX_EXPRESSION_BYTES {
            expression.too_long(MAX_EXPRESSION_BYTES);
        } else if let Err(why) = (context.check_selector)(expression.text()) {
            expression.invalid(&format!("the selector {why}"));
        }
    }
}

pub fn check_admin_access(flag: &Part, context: &Context) {
    let is_allowed = || (context.namespace)().is_some_and(|it| it.label(ADMIN_LABEL) == Some("true"));
    if *flag.value == true && !is_allowed() {
        flag.forbidden(&format!("admin access needs the label {ADMIN_LABEL}=true on the namespace; add it"));
    }
}

/// The name of each request, and `REQUEST/SUBREQUEST` for each of its alternatives.
pub fn request_names(spec: &Value) -> HashSet<String> {
    let mut names = HashSet::new();
    for request in items(&spec["devices"]["requests"]).iter().take(MAX_ITEMS) {
        let name = text(&request["name"]);
        let alternatives = items(&request["firstAvailable"]).iter().take(MAX_SUBREQUESTS);
        names.extend(alternatives.map(|alternative| format!("{name}/{}", text(&alternative["name"]))));
        names.insert(name.to_owned());
    }
    names
}

pub fn check_references(references: &Part, names: &HashSet<String>) {
    for reference in references.distinct_items(MAX_ITEMS, "") {
        check_reference(&reference, names);
    }
}

pub fn check_reference(reference: &Part, names: &HashSet<String>) {
    if !names.contains(reference.text()) {
        reference
            .invalid(&format!("{:?} names no request of the resource claim; correct it", reference.text()));
    }
}
