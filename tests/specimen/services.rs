//! What a device plugin and a CSI driver serve at their endpoints.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nodeplug::rpc::protos::csi::{NODE_GET_CAPABILITIES, NODE_GET_INFO, NodeGetInfoResponse, Topology};
use nodeplug::rpc::protos::device_plugin::*;
use nodeplug::rpc::{Code, Feed, Service, Status};

use super::{has, or_fail};

const IDS: [&str; 4] = ["a", "b", "c", "d"];
const FILES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random"];

pub fn devices(service: Service) -> Service {
    static OPEN: Mutex<Vec<Feed>> = Mutex::new(Vec::new());
    let options = DevicePluginOptions {
        pre_start_required: true,
        get_preferred_allocation_available: true,
        ..Default::default()
    };
    service
        .unary(&GET_DEVICE_PLUGIN_OPTIONS, move |_| or_fail("fails-options", options.clone()))
        .stream(&LIST_AND_WATCH, |mut feed| {
            lists().iter().for_each(|list| assert!(feed.send(list)));
            OPEN.lock().unwrap().extend((!has("ends-stream")).then_some(feed));
        })
        .unary(&GET_PREFERRED_ALLOCATION, |request| {
            let last = request.container_requests[0].available_device_ids.last().cloned();
            let device_ids =
                if has("prefers-foreign") { vec!["z".into()] } else { last.into_iter().collect() };
            let reply = ContainerPreferredAllocationResponse { device_ids, ..Default::default() };
            or_fail(
                "fails-preference",
                PreferredAllocationResponse { container_responses: vec![reply], ..Default::default() },
            )
        })
        .unary(&ALLOCATE, |request| allocate(&request.container_requests[0].device_ids))
        .unary(&PRE_START_CONTAINER, |_| or_fail("fails-pre-start", Default::default()))
}

/// One fault comes after a sound list and one before, for a host that looks only at the first or the last.
fn lists() -> Vec<ListAndWatchResponse> {
    let device =
        |id: &str, health: &str| Device { id: id.into(), health: health.into(), ..Default::default() };
    let health = if has("all-unhealthy") { "Unhealthy" } else { "Healthy" };
    let usual: Vec<_> = IDS.iter().map(|id| device(id, health)).collect();
    static HAS_LISTED: AtomicBool = AtomicBool::new(false);
    let is_repeat = HAS_LISTED.swap(true, SeqCst);
    let with = |id, health| [&usual[..], &[device(id, health)]].concat();
    let lists = match () {
        () if has("never-lists") => vec![],
        () if is_repeat && has("returns-empty") => vec![vec![]],
        () if is_repeat && has("returns-odd") => vec![with("e", "")],
        () if has("twin-ids") => vec![usual.clone(), with("a", "Healthy")],
        () if has("odd-health") => vec![with("e", "healthy"), usual.clone()],
        () if has("empty-id") => vec![with("", "Unhealthy")],
        () if has("huge-list") => vec![(0..60_000).map(|n| device(&format!("{n:060}"), "Healthy")).collect()],
        () => vec![usual.clone()],
    };
    lists.into_iter().map(|devices| ListAndWatchResponse { devices, ..Default::default() }).collect()
}

fn allocate(ids: &[String]) -> Result<AllocateResponse, Status> {
    if !ids.iter().all(|id| IDS.contains(&&**id)) && !has("takes-any-id") {
        if has("crashes-on-unknown") {
            std::process::exit(2);
        }
        return Err(Status::new(Code::NOT_FOUND, "no such device"));
    }
    let pick = |fault, bad: &str, good: &str| if has(fault) { bad } else { good }.to_owned();
    let device = |id: &String| {
        let own = IDS
            .iter()
            .position(|known| known == id)
            .filter(|_| !has("one-file"))
            .map_or(FILES[0], |at| FILES[at]);
        DeviceSpec {
            host_path: pick(
                "missing-device",
                "/dev/no-such-device",
                &pick("plain-file", "/proc/version", &pick("no-path", "", own)),
            ),
            container_path: pick("one-container-path", "/dev/card", own),
            permissions: pick("odd-permissions", "read", "rw"),
            ..Default::default()
        }
    };
    if has("fails-first-device") && ids.contains(&IDS[0].to_owned()) {
        return Err(Status::new(Code::INTERNAL, "index out of range"));
    }
    let names_first =
        ["first-id-only", "first-variable-only", "all-files-first-variable"].into_iter().any(has);
    let served = if names_first { &ids[..1] } else { ids };
    let with_files: Vec<String> = match () {
        () if has("first-variable-only") || has("one-variable") => Vec::new(),
        () if has("all-files-first-variable") => ids.to_vec(),
        () if has("no-file-for-last") => ids.iter().filter(|id| *id != "d").cloned().collect(),
        () if has("adds-first-file") => ids.iter().cloned().chain([IDS[0].to_owned()]).collect(),
        () => served.to_vec(),
    };
    let cdi_name = [("odd-cdi-name", "gpu0"), ("undefined-cdi-name", "a.com/none=0")]
        .into_iter()
        .find(|(fault, _)| has(fault));
    let mount = Mount {
        host_path: pick("relative-mount", "lib", &pick("missing-mount", "/usr/no-such.so", "/usr")),
        container_path: "/opt".into(),
        ..Default::default()
    };
    let reply = ContainerAllocateResponse {
        envs: [
            (pick("odd-variable", "A=B", "IDS"), pick("one-variable", IDS[0], &served.join(","))),
            ("TOKEN".into(), "hunter22".into()),
        ]
        .into(),
        devices: with_files.iter().map(device).collect(),
        mounts: vec![mount],
        cdi_devices: cdi_name
            .map(|(_, name)| CdiDevice { name: name.into(), ..Default::default() })
            .into_iter()
            .collect(),
        ..Default::default()
    };
    let container_responses = if has("empty-reply") { Vec::new() } else { vec![reply] };
    Ok(AllocateResponse { container_responses, ..Default::default() })
}

pub fn csi(service: Service) -> Service {
    let zone = if has("odd-topology") { "not a label" } else { "a" };
    let info = NodeGetInfoResponse {
        node_id: if has("no-node-id") { "" } else { "node-1" }.into(),
        accessible_topology: Some(Topology {
            segments: [("zone".into(), zone.into())].into(),
            ..Default::default()
        })
        .into(),
        ..Default::default()
    };
    let service = if has("mounts") { super::volumes::node(service) } else { service };
    service
        .unary(&NODE_GET_INFO, move |_| Ok(info.clone()))
        .unary(&NODE_GET_CAPABILITIES, |_| or_fail("fails-capabilities", Default::default()))
}
