//! The rules for the names and the parts that several DRA kinds have.

use super::part::Part;
use crate::base::text::MAX_DNS_NAME;

const MAX_DRIVER_NAME: usize = 63;
const MAX_ATTRIBUTE_NAME: usize = 32;
const MAX_JSON_BYTES: usize = 10 << 10;
const MAX_TOLERATIONS: usize = 16;
const MAX_BINDING_CONDITIONS: usize = 4;
const EFFECTS: [&str; 3] = ["NoExecute", "NoSchedule", "None"];

pub fn check_driver(driver: &Part) {
    if driver.is_given() {
        check_domain(driver, driver.text());
    }
}

fn check_domain(part: &Part, domain: &str) {
    if domain.len() > MAX_DRIVER_NAME {
        part.too_long(MAX_DRIVER_NAME);
    }
    part.check_dns_name(&domain.to_lowercase());
}

pub fn check_pool(pool: &Part) {
    if !pool.is_given() {
        return;
    }
    if pool.text().len() > MAX_DNS_NAME {
        pool.too_long(MAX_DNS_NAME);
    }
    for segment in pool.text().split('/') {
        pool.check_dns_name(segment);
    }
}

/// Checks the name of an attribute or a capacity, which may begin with a domain and a slash.
pub fn check_attribute_name(part: &Part, qualified: &str) {
    let (domain, name) =
        qualified.split_once('/').map_or((None, qualified), |(domain, name)| (Some(domain), name));
    if let Some(domain) = domain {
        check_domain(part, domain);
    }
    if name.len() > MAX_ATTRIBUTE_NAME {
        part.too_long(MAX_ATTRIBUTE_NAME);
    }
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    if !starts_well || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        part.invalid(&format!("{name:?}; use letters, digits and '_', and begin with no digit"));
    }
}

/// Checks the `opaque` of a class, a resource claim or an allocation.
pub fn check_config(config: &Part) {
    let opaque = config.field("opaque");
    if !opaque.is_set() {
        return opaque.required("give a driver and its parameters");
    }
    check_driver(&opaque.field("driver"));
    let parameters = opaque.field("parameters");
    if parameters.is_set() {
        check_json(&parameters);
    } else {
        parameters.required("give a map");
    }
}

/// Checks data that only a driver reads.
pub fn check_json(data: &Part) {
    if data.value.to_string().len() > MAX_JSON_BYTES {
        data.too_long(MAX_JSON_BYTES);
    } else if !data.value.is_object() {
        data.invalid("it is not a map; make it one");
    }
}

pub fn check_taint(taint: &Part) {
    let key = taint.field("key");
    key.check_label_key(key.text());
    let value = taint.field("value");
    value.check_label_value(value.text());
    let effect = taint.field("effect");
    if effect.is_given() {
        effect.check_one_of(&EFFECTS);
    }
}

pub fn check_tolerations(tolerations: &Part) {
    for toleration in tolerations.items(MAX_TOLERATIONS) {
        let [key, operator, value, effect] =
            ["key", "operator", "value", "effect"].map(|it| toleration.field(it));
        if key.is_set() {
            key.check_label_key(key.text());
        }
        operator.check_one_of(&["Equal", "Exists"]);
        match operator.text() {
            "Exists" if value.is_set() => value.invalid("it cannot go with the operator Exists; remove it"),
            _ => value.check_label_value(value.text()),
        }
        if effect.is_set() {
            effect.check_one_of(&EFFECTS);
        }
    }
}

/// Checks the conditions of a device or of its allocation.
pub fn check_binding_conditions(device: &Part) {
    let lists = ["bindingConditions", "bindingFailureConditions"].map(|name| device.field(name));
    for list in &lists {
        for condition in list.distinct_items(MAX_BINDING_CONDITIONS, "") {
            condition.check_label_key(condition.text());
        }
        if !list.is_set() && lists.iter().any(Part::is_set) {
            list.invalid("bindingConditions and bindingFailureConditions go together; give both");
        }
    }
}

pub fn check_node_selector(selector: &Part) {
    let terms = selector.field("nodeSelectorTerms");
    if !terms.is_set() {
        terms.required("give a term");
    }
    for term in terms.items(usize::MAX) {
        for requirement in term.field("matchExpressions").items(usize::MAX) {
            check_requirement(&requirement);
            for value in requirement.field("values").items(usize::MAX) {
                value.check_label_value(value.text());
            }
        }
        for requirement in term.field("matchFields").items(usize::MAX) {
            check_name_requirement(&requirement);
        }
    }
}

/// The only field of a node that a selector can match is its name.
fn check_name_requirement(requirement: &Part) {
    let [key, operator, values] = ["key", "operator", "values"].map(|name| requirement.field(name));
    match (operator.text(), values.len()) {
        ("In" | "NotIn", 1) => {}
        ("In" | "NotIn", _) => values.required("give exactly one"),
        _ => operator.invalid("use In or NotIn"),
    }
    if key.text() != "metadata.name" {
        return key.invalid("only metadata.name can be matched");
    }
    for value in values.items(usize::MAX) {
        value.check_dns_name(value.text());
    }
}

fn check_requirement(requirement: &Part) {
    let [key, operator, values] = ["key", "operator", "values"].map(|name| requirement.field(name));
    key.check_label_key(key.text());
    match (operator.text(), values.len()) {
        ("In" | "NotIn", 1..) | ("Exists" | "DoesNotExist", 0) | ("Gt" | "Lt", 1) => {}
        ("In" | "NotIn", _) => values.required("give at least one"),
        ("Gt" | "Lt", _) => values.required("give exactly one"),
        ("Exists" | "DoesNotExist", _) => values.forbidden("this operator takes none; remove them"),
        _ => operator.invalid("use In, NotIn, Exists, DoesNotExist, Gt or Lt"),
    }
}
