mod limits;

use serde_json::json;

use super::*;

/// `$A` and `$C` stand for the attributes and the capacities in the driver's domain.
fn spelled_out(expression: &str) -> String {
    expression
        .replace("$A", "device.attributes['gpu.example.com']")
        .replace("$C", "device.capacity['gpu.example.com']")
}

fn evaluated(expression: &str) -> Result<bool, Invalid> {
    let id = DeviceId { driver: "gpu.example.com".into(), pool: "here".into(), device: "gpu-0".into() };
    let device = json!({
        "attributes": {
            "type": {"string": "gpu"},
            "productName": {"string": "Acme H100 80GB"},
            "index": {"int": 3},
            "gpu.example.com/ecc": {"bool": true},
            "driverVersion": {"version": "550.54.15+build7"},
            "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
            "numa": {"ints": [0, 1]},
            "modes": {"strings": ["whole", "mig"]},
            "links": {"bools": [false, true]},
            "runtimes": {"versions": ["11.8.0", "12.4.0"]},
            "ofTheFuture": {"matrix": [[1]]},
        },
        "capacity": {"memory": {"value": "80Gi"}, "share": {"value": "1500m"}},
    });
    let device = serde_json::from_value(device).unwrap();
    Selector::compile(&spelled_out(expression))?.matches(Subject::Device(&id, &device))
}

fn rows(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

#[test]
fn selectors_hold_and_their_negations_do_not() {
    for expression in rows(include_str!("true.txt")) {
        assert_eq!(evaluated(expression), Ok(true), "{expression}");
        assert_eq!(evaluated(&format!("!({expression})")), Ok(false), "{expression}");
    }
}

#[test]
fn mistakes_that_need_no_device_are_refused_at_once() {
    for row in rows(include_str!("refused.txt")) {
        let (expression, message) = row.split_once(" => ").unwrap();
        let error = check_selector(&spelled_out(expression)).expect_err(expression);
        assert!(error.0.contains(message), "{expression}: {error}");
    }
}

#[test]
fn failures_on_a_device_say_what_to_do() {
    for row in rows(include_str!("failing.txt")) {
        let (expression, message) = row.split_once(" => ").unwrap();
        assert_eq!(check_selector(&spelled_out(expression)), Ok(()), "{expression}");
        let error = evaluated(expression).expect_err(expression);
        assert!(error.0.contains(message), "{expression}: {error}");
    }
}

#[test]
fn the_driver_alone_settles_only_some_selectors() {
    let verdict = |expression| Selector::compile(expression).unwrap().matches(Subject::AnyOf("a")).ok();
    assert_eq!(verdict("device.attributes['b'].type == 'gpu' && device.driver == 'b'"), Some(false));
    assert_eq!(verdict("device.driver == 'a' && has(device.attributes['a'].type)"), None);
    assert_eq!(verdict("device.attributes['a'].?type.orValue('') == 'gpu'"), None);
    assert_eq!(verdict("has(device.attributes)"), None);
    assert_eq!(verdict("device.?capacity.hasValue()"), None);
}

#[test]
fn the_examples_in_the_manual_compile() {
    let page = include_str!("../../../../../docs/reference/selectors.md");
    let examples = page.split("```").nth(1).unwrap().lines().skip(1);
    let examples: Vec<_> = examples.filter(|line| !line.is_empty() && !line.starts_with("//")).collect();
    assert!(examples.len() > 3);
    for example in examples {
        assert_eq!(check_selector(example), Ok(()), "{example}");
    }
}
