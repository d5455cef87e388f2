//! What binding costs, and how that grows with the claims and volumes. It goes through the daemon and its store.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::time::Instant;

use nodeplug::rpc::Connection;
use nodeplug::rpc::protos::control::{APPLY, ApplyRequest, Document, ManifestFile};
use nodeplug::threads::Cancel;
use serde_json::{Value, json};
use support::*;

const ROUNDS: usize = 5;
const SINGLE_BINDS: usize = 100;
const HIGHEST_RATIO: f64 = 2.0;
/// A twentieth of the wait between the polls of Kubernetes' binder.
const LONGEST_BIND_MICROS: f64 = 50_000.0;
const MODES: [&[&str]; 2] = [&["ReadWriteOnce"], &["ReadWriteOnce", "ReadWriteMany"]];

fn volume(number: usize, random: &mut fastrand::Rng) -> Value {
    json!({
        "apiVersion": "v1", "kind": "PersistentVolume",
        "metadata": {"name": format!("v{number}"), "labels": {"tier": format!("t{}", number % 7)}},
        "spec": {
            "storageClassName": format!("c{}", number % 3), "accessModes": MODES[number % 2],
            "capacity": {"storage": format!("{}Gi", random.u32(1..1000))}, "local": {"path": "/disk"},
        },
    })
}

/// One in four has a selector.
fn claim(number: usize, random: &mut fastrand::Rng) -> Value {
    let selector =
        number.is_multiple_of(4).then(|| json!({"matchLabels": {"tier": format!("t{}", number % 7)}}));
    json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": format!("c{number}")},
        "spec": {
            "storageClassName": format!("c{}", number % 3), "accessModes": MODES[number / 2 % 2], "selector": selector,
            "resources": {"requests": {"storage": format!("{}Gi", random.u32(1..500))}},
        },
    })
}

/// Microseconds for each claim of one request, and then for each single claim.
fn measure(claims: usize) -> (f64, Vec<f64>) {
    let (host, random) = (Host::running(&["--reconcile-period=1s"]), &mut fastrand::Rng::with_seed(5));
    let control = Connection::to_daemon(&host.scratch("run/control.sock")).unwrap();
    let apply = |objects: Vec<Value>| {
        let documents =
            objects.iter().map(|it| Document { json: it.to_string(), ..Default::default() }).collect();
        let (request, start) = (
            ApplyRequest {
                files: vec![ManifestFile { documents, ..Default::default() }],
                ..Default::default()
            },
            Instant::now(),
        );
        control.call(&APPLY, &request, PATIENCE, &Cancel::never()).unwrap();
        start.elapsed().as_secs_f64() * 1e6
    };
    apply((0..10 * claims).map(|number| volume(number, random)).collect());
    let bulk = apply((0..claims).map(|number| claim(number, random)).collect());
    let singles = (claims..claims + SINGLE_BINDS).map(|number| apply(vec![claim(number, random)])).collect();
    assert_eq!(host.json(&["status"])["boundClaims"], claims + SINGLE_BINDS);
    (bulk / claims as f64, singles)
}

fn main() -> ExitCode {
    let (small, large): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| (measure(100), measure(1000))).unzip();
    let [few, many] = [&small, &large].map(|rounds| median(rounds.iter().map(|(bulk, _)| *bulk).collect()));
    let single = median(large.into_iter().flat_map(|(_, singles)| singles).collect());
    println!("Microseconds, median of {ROUNDS} daemons");
    println!("{:<48}{few:>10.0}", "each of 100 claims, among 1,000 volumes");
    println!("{:<48}{many:>10.0}", "each of 1,000 claims, among 10,000 volumes");
    println!("{:<48}{:>10.2}  (at most {HIGHEST_RATIO})", "the larger / the smaller", many / few);
    println!("{:<48}{single:>10.0}  (at most {LONGEST_BIND_MICROS})", "one claim, among 10,000 volumes");
    ExitCode::from(u8::from(many / few > HIGHEST_RATIO || single > LONGEST_BIND_MICROS))
}
