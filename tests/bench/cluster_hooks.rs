//! What a Synchronization costs in time and memory, and what admission adds to a hook's own time.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../system/cluster/plane.rs"]
mod plane;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::fs;
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

use plane::Plane;
use serde_json::json;
use support::*;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const FEW: usize = 1000;
const MANY: usize = 10_000;
const PAYLOAD_BYTES: usize = 4096;
const SYNCHRONIZATIONS: usize = 5;
const HIGHEST_RATIO: f64 = 2.0;
/// Of the payloads' size.
const HIGHEST_GROWTH: f64 = 0.1;
const REVIEWS: usize = 1000;
/// Between starts, so that each finds the machine at rest.
const PAUSE: Duration = Duration::from_millis(5);
const LEAN: &str = "jqFilter: .metadata.name, keepFullObjectsInMemory: false";

fn fill(plane: &Plane, namespace: &str, count: usize, bytes: usize) {
    const WRITERS: usize = 8;
    plane.admin().create("/api/v1/namespaces", &json!({ "metadata": { "name": namespace } }));
    std::thread::scope(|scope| {
        for first in 0..WRITERS {
            let (admin, path) = (plane.admin(), format!("/api/v1/namespaces/{namespace}/configmaps"));
            let map = move |number| json!({ "metadata": { "name": format!("m{number}") }, "data": { "a": "x".repeat(bytes) } });
            scope.spawn(move || {
                (first..count).step_by(WRITERS).for_each(|number| admin.create(&path, &map(number)))
            });
        }
    });
}

/// In a new daemon: the seconds from the end of `--config` to the start of the run, and then the peak MiB.
fn synchronize(host: &mut Host, namespace: &str, count: usize, options: &str) -> (f64, f64) {
    host.daemon = None;
    let (times, selector) =
        (host.scratch("times"), format!("namespace: {{nameSelector: {{matchNames: [{namespace}]}}}}"));
    let config = format!(
        "{{configVersion: v1, kubernetes: [{{apiVersion: v1, kind: ConfigMap, {selector}, {options}}}]}}"
    );
    host.put(
        "hook",
        0o755,
        &format!("#!/bin/bash\n[[ $1 ]] && echo '{config}'\necho $EPOCHREALTIME >>{}\n", times.display()),
    );
    fs::write(times, "").unwrap();
    host.start();
    let times = Vec::from_iter(
        host.await_lines("times", 2).iter().map(|it| it.replace(',', ".").parse::<f64>().unwrap()),
    );
    host.hook("hook", |hook| hook["lastRun"].is_object() && hook["bindings"][0]["objects"] == count);
    (times[1] - times[0], host.daemon().mebibytes("VmHWM:"))
}

fn measure_synchronization(plane: &Plane, host: &mut Host) -> bool {
    for (namespace, count, bytes) in
        [("few", FEW, PAYLOAD_BYTES), ("many", MANY, PAYLOAD_BYTES), ("small", MANY, 0)]
    {
        fill(plane, namespace, count, bytes);
    }
    let mut measure = |namespace, count, options| {
        let (seconds, peaks) =
            (0..SYNCHRONIZATIONS).map(|_| synchronize(host, namespace, count, options)).unzip();
        (median(seconds) * 1e6 / count as f64, median(peaks))
    };
    let small = measure("small", MANY, LEAN).1;
    println!("{:<48}{FEW:>8}{MANY:>8}", "Microseconds for each object");
    let [(whole_ratio, whole), (lean_ratio, lean)] = [("whole objects", ""), ("filter results only", LEAN)]
        .map(|(name, options)| {
            let ((few, _), (many, peak)) = (measure("few", FEW, options), measure("many", MANY, options));
            println!("{name:<48}{few:>8.0}{many:>8.0}  ratio {:.2} (at most {HIGHEST_RATIO})", many / few);
            (many / few, peak)
        });
    let most = small + HIGHEST_GROWTH * (MANY * PAYLOAD_BYTES) as f64 / f64::from(1 << 20);
    println!("{:<48}{whole:>8.1}", "peak MiB, 10,000 whole objects of 4 KiB");
    println!("{:<48}{lean:>8.1}  (at most {most:.1})", "the same, with filter results only");
    println!("{:<48}{small:>8.1}", "the same results, of empty objects");
    whole_ratio.max(lean_ratio) <= HIGHEST_RATIO && lean <= most
}

/// The client keeps its connection, as the API server does. All three take turns within each round.
fn measure_admission(plane: &Plane, host: &mut Host, url: &str) -> bool {
    let config = "{configVersion: v1, kubernetesValidating: [{name: a.example.com}]}";
    let answer = r#"echo '{"allowed": true}' >$ADMISSION_RESPONSE_PATH"#;
    let hook =
        host.put("hook", 0o755, &format!("#!/bin/bash\n[[ $1 ]] && echo '{config}' && exit\n{answer}\n"));
    let empty = host.put("lib/empty", 0o755, "#!/bin/bash\n");
    host.start();
    host.hook_is("hook", "Ready", "");
    let authority = Certificate::from_pem(&fs::read(plane.file("tls.crt")).unwrap()).unwrap();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let tls = tls.root_certs(RootCerts::new_with_certs(&[authority])).build();
    let agent = ureq::Agent::config_builder().proxy(None).tls_config(tls).build().new_agent();
    let review =
        json!({ "request": { "uid": "1", "object": { "data": "x".repeat(PAYLOAD_BYTES) } } }).to_string();
    let time = |work: &dyn Fn()| {
        sleep(PAUSE);
        let began = Instant::now();
        work();
        began.elapsed().as_secs_f64() * 1e6
    };
    let spawn = |program| {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(std::env::vars().filter(|(name, _)| name == "LANG" || name.starts_with("LC_")));
        assert!(command.env("ADMISSION_RESPONSE_PATH", "/dev/null").status().unwrap().success());
    };
    let admit = || {
        let request = agent
            .post(format!("{url}/validate/{}/a.example.com", slug("hook")))
            .content_type("application/json");
        assert_mentions(
            request.send(&review).unwrap().body_mut().read_to_string().unwrap(),
            &["\"allowed\":true"],
        );
    };
    let rounds =
        Vec::from_iter((0..REVIEWS).map(|_| [time(&|| spawn(&empty)), time(&|| spawn(&hook)), time(&admit)]));
    let [bare, own, whole] =
        [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    println!("{:<48}{bare:>8.0}\n{:<48}{own:>8.0}", "a bare spawn, microseconds", "the hook by itself");
    println!(
        "{:<48}{whole:>8.0}  adds {:.2} bare spawns (at most 1)",
        "a review, from request to answer",
        (whole - own) / bare
    );
    whole - own <= bare
}

fn main() -> ExitCode {
    let plane = Plane::start();
    let (url, flags) = webhook_flags(&plane.file(""));
    // In memory, as /run is.
    let run_dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let run_dir = format!("--run-dir={}", run_dir.path().display());
    let mut host = plane.host_for_hooks(&["--reconcile-period=1s", &flags, &run_dir]);
    let held = [measure_admission(&plane, &mut host, &url), measure_synchronization(&plane, &mut host)];
    ExitCode::from(u8::from(held.contains(&false)))
}
