use serde_json::json;

use super::*;
use crate::base::error::Invalid;

/// `$A` and `$C` stand for the attributes and the capacities in the driver's domain.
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
            "ofTheFuture": {"matrix": [[1]]},
        },
        "capacity": {"memory": {"value": "80Gi"}, "share": {"value": "1500m"}},
    });
    let device = serde_json::from_value(device).unwrap();
    let expression = expression
        .replace("$A", "device.attributes['gpu.example.com']")
        .replace("$C", "device.capacity['gpu.example.com']");
    Selectors::default().evaluate(&expression, Subject::Device(&id, &device))
}

#[test]
fn selectors_hold_and_their_negations_do_not() {
    for expression in [
        "device.driver == 'gpu.example.com' && $A.type == 'gpu'",
        "$A.productName.lowerAscii().matches('^.*h100.*$')",
        "$A.index in [1, 3] && $A['index'] > 2 && $A.index % 2 == 1",
        "$A.ecc",
        "!device.allowMultipleAllocations",
        "device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci')",
        "has($A.type) && !has($A.profile) && !has($A.ofTheFuture) && 'type' in $A",
        "!has(device.attributes['other.com'].type) && device.capacity['other.com'].size() == 0",
        "'gpu.example.com' in device.attributes && !('other.com' in device.attributes)",
        "size(device.attributes) == 2 && device.attributes.exists(it, it.endsWith('.io'))",
        "device.attributes == device.attributes && device.attributes != device.capacity",
        "$A.?profile.orValue('none') == 'none' && $A[?'index'].hasValue()",
        "$A.profile == '1g.5gb' || $A.type == 'gpu'",
        "cel.bind(gpu, $A, gpu.ecc &&\n  cel.bind(n, gpu.index + 1, n == 4))",
        "cel.bind(all, device.attributes, !has(all['other.com'].type))",
        "$A.productName.split(' ').slice(0, 1) == ['Acme']",
        "$C.memory.compareTo(quantity('40Gi')) >= 0 && $C.memory.compareTo(quantity('1Ti')) == -1",
        "$C.memory.isGreaterThan(quantity('80G')) && $C.memory.isLessThan(quantity('81Gi'))",
        "$C.memory == quantity('81920Mi') && $C.memory != quantity('80G')",
        "$C.memory.asInteger() == 85899345920 && !$C.share.isInteger()",
        "$C.share.asApproximateFloat() == 1.5 && quantity('0.5Ki').asApproximateFloat() == 512.0",
        "quantity('25e-2').asApproximateFloat() == 0.25 && quantity('1E').asApproximateFloat() == 1e18",
        "isQuantity('1.5G') && !isQuantity('1GB') && !isQuantity(' 1')",
        "$A.driverVersion.isGreaterThan(semver('550.9.0')) && $A.driverVersion == semver('550.54.15')",
        "$A.driverVersion.compareTo(semver('550.54.15')) == 0",
        "semver('1.0.0-rc.1').isLessThan(semver('1.0.0'))",
        "cel.bind(v, $A.driverVersion, [v.major(), v.minor(), v.patch()] == [550, 54, 15])",
        "isSemver('1.2.3') && !isSemver('v1.2') && isSemver('v1.2', true) && !isSemver('1.2-rc', true)",
        "semver('v01.02', true) == semver('1.2.0') && !isSemver('1', false)",
    ] {
        assert_eq!(evaluated(expression), Ok(true), "{expression}");
        assert_eq!(evaluated(&format!("!({expression})")), Ok(false), "{expression}");
    }
}

#[test]
fn failures_say_what_to_do() {
    for (expression, message) in [
        ("$A.prodcutName == 'x'", "there is no prodcutName; write productName if you meant that"),
        ("$A.pcieRoot == 'x'", "there is no pcieRoot; look for it in another domain"),
        (
            "device.attributes['other.com'].zzz",
            "there is no zzz; correct the name, or test for it with has()",
        ),
        ("$A.index", "its result has the type int; make it a bool"),
        ("$C.memory", "its result has the type kubernetes.Quantity"),
        ("$C.memory > quantity('1')", "no matching overload"),
        ("$C.memory.isLessThan(semver('1.0.0'))", "no matching overload"),
        ("$C.share.asInteger() == 1", "it has a fraction"),
        ("quantity('-1') == $C.share", "\"-1\" is not a quantity"),
        ("semver('1.2').major() == 1", "\"1.2\" is not a version"),
        ("url('x') == 1", "url is no supported function"),
        ("device.driver ==", "does not compile at 1:"),
        ("cel.bind(a.b, 1, true)", "takes a plain name"),
    ] {
        let error = evaluated(expression).unwrap_err();
        assert!(error.0.contains(message), "{expression}: {error}");
    }
}

#[test]
fn the_driver_alone_settles_only_some_selectors() {
    let verdict = |expression| Selectors::default().evaluate(expression, Subject::AnyOf("a")).ok();
    assert_eq!(verdict("device.attributes['b'].type == 'gpu' && device.driver == 'b'"), Some(false));
    assert_eq!(verdict("device.driver == 'a' && has(device.attributes['a'].type)"), None);
    assert_eq!(verdict("device.attributes['a'].?type.orValue('') == 'gpu'"), None);
}

#[test]
fn no_expression_overflows_the_stack_of_an_ordinary_thread() {
    // Long runs of `&&` and `||` make the tree deeper than the parser counts.
    let runs = format!("{}{})", "&&a".repeat(50), "||a".repeat(50));
    let shapes = [
        ("(", "true", ")"),
        ("[", "true", "]"),
        ("{1:", "true", "}"),
        ("!(", "true", ")"),
        ("!", "true", ""),
        ("-", "1", ""),
        ("dyn(", "true", ")"),
        ("", "1", "+1"),
        ("", "true", "==true"),
        ("", "true", "&&true"),
        ("", "device", ".a"),
        ("", "device", "[0]"),
        ("", "'a'", ".trim()"),
        ("false?true:", "true", ""),
        ("[1].all(x,", "true", ")"),
        ("cel.bind(x,1,", "true", ")"),
        ("", "[1]", ".map(x,x)"),
        ("false||true&&[1].exists(x,", "true", ")&&true&&true&&true||false||false||false"),
        ("(", "1", "+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1)"),
        ("[1].all(a,", "true", &runs),
        ("(", "", ""),
    ];
    let check = || {
        for (before, core, after) in shapes {
            let most = (MAX_BYTES - core.len()) / (before.len() + after.len());
            for depth in [15, usize::from(MAX_DEPTH) - 2, MAX_DEPTH.into(), most] {
                let _ = evaluated(&format!("{}{core}{}", before.repeat(depth), after.repeat(depth)));
            }
        }
        assert_eq!(evaluated(&format!("{}true", "$A.index == 9 || ".repeat(190))), Ok(true));
        let nested = |depth| evaluated(&format!("{}true{}", "(".repeat(depth), ")".repeat(depth)));
        assert_eq!(nested(MAX_DEPTH.into()), Ok(true));
        assert!(nested(40).unwrap_err().0.contains("levels deep"));
        assert!(evaluated(&" ".repeat(MAX_BYTES + 1)).unwrap_err().0.contains("is longer than"));
    };
    // The daemon is built with optimization. Without it, frames are many times larger.
    let stack = if cfg!(debug_assertions) { 64 << 20 } else { 2 << 20 };
    let thread = std::thread::Builder::new().stack_size(stack);
    std::thread::scope(|scope| thread.spawn_scoped(scope, check).unwrap().join().unwrap());
}
