//! The allocator and a real kube-scheduler get the same random cases, and must agree on which can be met.
//!
//! `NODEPLUG_SCHEDULER_SEED` is the seed of the first case, and `NODEPLUG_SCHEDULER_CASES` is how many there are.

mod cases;
mod judge;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::plane::{Admin, Plane};
use cases::Case;

const GATES: &str = "--feature-gates=DRAAdminAccess=true,DRAPrioritizedList=true,DRADeviceTaints=true,\
    DRAPartitionableDevices=true,DRAConsumableCapacity=true,DRADeviceBindingConditions=true";
const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";
const PODS: &str = "/api/v1/namespaces/default/pods";
/// The scheduler slows down with the number of slices, so each control plane gets only this many cases.
const BATCH: u64 = 200;
const CREATING_THREADS: usize = 4;
const BATCH_PATIENCE: Duration = Duration::from_secs(180);

/// Each of these has to occur in the objects of cases that are met, and of cases that are refused.
const FEATURES: [&str; 20] = [
    "matchAttribute",
    "distinctAttribute",
    "firstAvailable",
    "\"All\"",
    "adminAccess",
    "taints",
    "tolerations",
    "DeviceTaintRule",
    "consumesCounters",
    "allowMultipleAllocations",
    "validRange",
    "validValues",
    "shareID",
    "allNodes",
    "nodeSelector",
    "perDeviceNodeSelection",
    "bindsToNode",
    "bindingConditions",
    "spanning",
    "outdated",
];

#[test]
fn the_allocator_agrees_with_the_scheduler() {
    let setting = |name, default| std::env::var(name).map_or(default, |text: String| text.parse().unwrap());
    let (first, count) = (setting("NODEPLUG_SCHEDULER_SEED", 0), setting("NODEPLUG_SCHEDULER_CASES", BATCH));
    let mut outcomes = Vec::new();
    for start in (first..first + count).step_by(BATCH as usize) {
        outcomes.extend(compare(start..(start + BATCH).min(first + count)));
    }

    let met = outcomes.iter().filter(|outcome| outcome.is_met).count();
    let showing = |defect| outcomes.iter().filter(|outcome| outcome.defect.as_ref() == Some(defect)).count();
    let (leaks, repeats) = (showing(&Defect::LeaksCounters), showing(&Defect::RepeatsValue));
    println!(
        "{met} of {count} cases were met; the scheduler leaked counters in {leaks}, and repeated a value in {repeats}"
    );
    assert!((outcomes.len() / 4..outcomes.len() * 3 / 4).contains(&met));
    assert!(leaks + repeats <= outcomes.len() / 15);
    for feature in FEATURES {
        let has_it = |is_met| outcomes.iter().any(|it| it.is_met == is_met && it.text.contains(feature));
        assert!(has_it(true) && has_it(false), "too few cases have {feature}");
    }
}

/// The allocation of each resource claim of a case, or the reason why there is none.
type Verdict = Result<Vec<Value>, String>;

struct Outcome {
    /// All objects of the case.
    text: String,
    is_met: bool,
    defect: Option<Defect>,
}

/// The defects of kube-scheduler 1.34 that the cases cannot avoid. Each counts only where the judge has proved the
/// scheduler wrong.
#[derive(PartialEq)]
enum Defect {
    /// It has refused a case for which there is an allocation.
    LeaksCounters,
    /// Its allocation breaks a `distinctAttribute`.
    RepeatsValue,
}

fn compare(seeds: Range<u64>) -> Vec<Outcome> {
    let plane = Plane::start_with(&format!(
        "{GATES} --runtime-config=resource.k8s.io/v1alpha3=true --disable-admission-plugins=TaintNodesByCondition,ServiceAccount"
    ));
    let admin = plane.admin();
    let label = json!({ "metadata": { "labels": { "resource.kubernetes.io/admin-access": "true" } } });
    admin.patch("/api/v1/namespaces/default", label);
    for class in cases::classes() {
        admin.create("/apis/resource.k8s.io/v1/deviceclasses", &class);
    }
    let cases: Vec<_> = seeds.map(Case::random).collect();
    let ours = in_parallel(&cases, |case| {
        create(&admin, case);
        allocate(&admin, case)
    });

    // The scheduler reads all objects before it takes its first pod, so it cannot judge by only some of them.
    let flags =
        format!("{GATES} --kubeconfig=admin --leader-elect=false --kube-api-qps=1000 --kube-api-burst=1000");
    let scheduler = plane.scheduler(&flags);
    admin.create(PODS, &pod("first", &cases[0].name, &[]));
    plane.shows(&format!("{PODS}/first"), |pod| pod["spec"]["nodeName"].is_string());
    in_parallel(&cases, |case| admin.create(PODS, &pod(&case.name, &case.name, &case.claims)));
    let deadline = Instant::now() + BATCH_PATIENCE;

    let mut outcomes = Vec::new();
    let mut faults = Vec::new();
    for (case, ours) in cases.iter().zip(ours) {
        let theirs = loop {
            match verdict_of_scheduler(&admin, case) {
                Some(verdict) => break verdict,
                None => {
                    assert!(Instant::now() < deadline, "no verdict on {}: {}", case.name, scheduler.output())
                }
            }
            std::thread::sleep(Duration::from_millis(50));
        };
        let text = json!([case.objects, case.claims]).to_string();
        match check_both(case, &ours, &theirs) {
            Ok(defect) => outcomes.push(Outcome { text, is_met: ours.is_ok(), defect }),
            Err(why) => faults.push(format!(
                "{}: {why:#}\nours: {}\ntheirs: {}\n{text}",
                case.name,
                json!(ours),
                json!(theirs)
            )),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    outcomes
}

/// Checking the scheduler's allocations too shows that the check is not too strict.
fn check_both(case: &Case, ours: &Verdict, theirs: &Verdict) -> anyhow::Result<Option<Defect>> {
    if let Ok(allocations) = ours {
        judge::check(case, allocations).context("our allocation is wrong")?;
        judge::check_tolerations_are_copied(case, allocations)?;
    }
    match theirs.as_ref().map(|allocations| judge::check(case, allocations)) {
        Ok(Ok(())) => ensure!(ours.is_ok(), "only the scheduler meets it"),
        Ok(Err(why)) if why.is::<judge::RepeatedValue>() => return Ok(Some(Defect::RepeatsValue)),
        Ok(Err(why)) => return Err(why.context("the scheduler's allocation is wrong")),
        Err(_) if ours.is_ok() && case.can_leak_counters => return Ok(Some(Defect::LeaksCounters)),
        Err(_) => ensure!(ours.is_err(), "only we meet it"),
    }
    Ok(None)
}

fn in_parallel<T: Send>(cases: &[Case], work: impl Fn(&Case) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let chunks = cases.chunks(cases.len().div_ceil(CREATING_THREADS));
        let threads: Vec<_> =
            chunks.map(|chunk| scope.spawn(|| Vec::from_iter(chunk.iter().map(&work)))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn create(admin: &Admin, case: &Case) {
    let metadata = json!({ "name": case.name, "labels": labels(case) });
    admin.create(
        "/api/v1/nodes",
        &json!({ "metadata": metadata, "status": { "allocatable": { "pods": "9" } } }),
    );
    for object in case.objects.iter().chain(&case.claims) {
        let path = match object["kind"].as_str().unwrap() {
            "ResourceSlice" => "/apis/resource.k8s.io/v1/resourceslices",
            "DeviceClass" => continue,
            "DeviceTaintRule" => "/apis/resource.k8s.io/v1alpha3/devicetaintrules",
            _ => CLAIMS,
        };
        admin.create(&format!("{path}?fieldValidation=Strict"), object);
        if object["status"].is_object() {
            admin.patch(&format!("{}/status", claim_path(object)), json!({ "status": object["status"] }));
        }
    }
}

/// Returns our allocations, once the API server has found them valid.
fn allocate(admin: &Admin, case: &Case) -> Verdict {
    let objects = [case.objects.as_slice(), &case.claims].concat();
    let outcome = nodeplug::allocate_among(&objects, &case.name, labels(case)).unwrap();
    let allocations = outcome.map_err(|refusal| refusal.to_string())?;
    for (claim, allocation) in case.claims.iter().zip(&allocations) {
        let path = format!("{}/status?dryRun=All&fieldValidation=Strict", claim_path(claim));
        admin.patch(&path, json!({ "status": { "allocation": allocation } }));
    }
    Ok(allocations)
}

/// Returns `None` if the scheduler has not decided yet.
fn verdict_of_scheduler(admin: &Admin, case: &Case) -> Option<Verdict> {
    let allocation = |claim| admin.get(&claim_path(claim))["status"]["allocation"].clone();
    let allocations: Vec<_> = case.claims.iter().map(allocation).collect();
    if allocations.iter().all(Value::is_object) {
        return Some(Ok(allocations));
    }
    let pod = admin.get(&format!("{PODS}/{}", case.name));
    let reason = pod["status"]["conditions"][0]["message"].as_str()?;
    assert!(reason.contains("cannot allocate all claims"), "{}: {reason}", case.name);
    Some(Err(reason.to_owned()))
}

fn labels(case: &Case) -> BTreeMap<String, String> {
    [("case".to_owned(), case.name.clone())].into()
}

fn claim_path(claim: &Value) -> String {
    format!("{CLAIMS}/{}", claim["metadata"]["name"].as_str().unwrap())
}

/// It tolerates every taint, since the controller manager taints a Node whose kubelet never reports.
fn pod(name: &str, node: &str, claims: &[Value]) -> Value {
    let names = claims.iter().map(|claim| &claim["metadata"]["name"]);
    let claims = Vec::from_iter(names.map(|name| json!({ "name": name, "resourceClaimName": name })));
    let spec = json!({
        "containers": [{ "name": "main", "image": "none" }],
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": judge::only_node(node) } },
        "tolerations": [{ "operator": "Exists" }],
        "resourceClaims": claims,
    });
    json!({ "metadata": { "name": name }, "spec": spec })
}
