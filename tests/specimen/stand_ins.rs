//! The specimen in place of the vendors' plugins that the guides install. Each has the names and the replies of the
//! real one, as far as a guide depends on them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use nodeplug::rpc::protos::csi::*;
use nodeplug::rpc::protos::{device_plugin, dra};
use nodeplug::rpc::{Feed, Service};
use serde_json::{Value, json};

use super::client::DRA_API;
use super::volumes::STORAGE;
use super::{ARGUMENTS, in_pod};

/// Like NVIDIA's device plugin, it names no file in its reply. Its devices are those in the variable `UUIDS`.
pub fn nvidia_plugin(service: Service) -> Service {
    use device_plugin::*;
    static OPEN: Mutex<Vec<Feed>> = Mutex::new(Vec::new());
    service
        .unary(&GET_DEVICE_PLUGIN_OPTIONS, |_| Ok(Default::default()))
        .stream(&LIST_AND_WATCH, |mut feed| {
            let device = |id: &str| Device { id: id.into(), health: "Healthy".into(), ..Default::default() };
            let devices = std::env::var("UUIDS").unwrap().split_whitespace().map(device).collect();
            assert!(feed.send(&ListAndWatchResponse { devices, ..Default::default() }));
            OPEN.lock().unwrap().push(feed);
        })
        .unary(&ALLOCATE, |request| {
            let ids = request.container_requests[0].device_ids.join(",");
            let envs = [("NVIDIA_VISIBLE_DEVICES".into(), ids)].into();
            let reply = ContainerAllocateResponse { envs, ..Default::default() };
            Ok(AllocateResponse { container_responses: vec![reply], ..Default::default() })
        })
}

/// Like dra-example-driver, it publishes eight GPUs, and gives a container a variable for each.
pub fn example_dra_driver(service: Service) -> Service {
    use dra::*;
    let node = std::env::var("NODE_NAME").unwrap();
    let devices = Vec::from_iter((0..8).map(example_gpu));
    let pool = json!({ "name": node, "generation": 1, "resourceSliceCount": 1 });
    let spec = json!({ "driver": ARGUMENTS[2], "nodeName": node, "pool": pool, "devices": devices });
    let slice = json!({ "metadata": { "name": "example" }, "spec": spec });
    in_pod::api().send("POST", &format!("{DRA_API}/resourceslices"), &slice);
    service
        .unary(&NODE_PREPARE_RESOURCES, |request| {
            let claims = request.claims.iter().map(|claim| (claim.uid.clone(), prepare(claim)));
            Ok(PrepareResponse { claims: claims.collect(), ..Default::default() })
        })
        .unary(&NODE_UNPREPARE_RESOURCES, |request| {
            let claims = request.claims.iter().map(|claim| (claim.uid.clone(), Default::default()));
            Ok(UnprepareResponse { claims: claims.collect(), ..Default::default() })
        })
}

fn example_gpu(index: u8) -> Value {
    json!({
        "name": format!("gpu-{index}"),
        "attributes": {
            "driverVersion": { "version": "1.0.0" },
            "index": { "int": index },
            "model": { "string": "LATEST-GPU-MODEL" },
            "uuid": { "string": format!("gpu-{}", uuid::Uuid::from_bytes([index; 16])) },
        },
        "capacity": { "compute": { "value": "100" }, "memory": { "value": "80Gi" } },
    })
}

fn prepare(dra::Claim { namespace, name, uid, .. }: &dra::Claim) -> dra::PrepareResult {
    let claim = in_pod::api().get(&format!("{DRA_API}/namespaces/{namespace}/resourceclaims/{name}"));
    let mut prepared = dra::PrepareResult::new();
    let mut cdi_devices = Vec::new();
    for result in claim["status"]["allocation"]["devices"]["results"].as_array().unwrap() {
        let [request, pool, device] = ["request", "pool", "device"].map(|key| result[key].as_str().unwrap());
        let variable = format!("GPU_DEVICE_{}={device}", device.trim_start_matches("gpu-"));
        cdi_devices
            .push(json!({ "name": format!("{uid}-{device}"), "containerEdits": { "env": [variable] } }));
        prepared.devices.push(dra::Device {
            request_names: vec![request.into()],
            pool_name: pool.into(),
            device_name: device.into(),
            cdi_device_ids: vec![format!("example.com/gpu={uid}-{device}")],
            ..Default::default()
        });
    }
    let spec = json!({ "cdiVersion": "0.5.0", "kind": "example.com/gpu", "devices": cdi_devices });
    fs::write(format!("/var/run/cdi/{uid}.json"), spec.to_string()).unwrap();
    prepared
}

/// Like csi-driver-host-path, it serves its controller beside its node, and copies a directory for a snapshot.
pub fn hostpath_driver(service: Service) -> Service {
    // The CSI specification gives these numbers to the capabilities.
    const CONTROLLER_SERVICE: i32 = 1;
    const CREATES_VOLUMES: i32 = 1;
    const CREATES_SNAPSHOTS: i32 = 5;
    const EXPANDS_VOLUMES: i32 = 9;
    let number = |number| Some(CapabilityNumber { number, ..Default::default() }).into();
    super::volumes::node(super::services::csi(service))
        .unary(&GET_PLUGIN_INFO, |_| {
            Ok(GetPluginInfoResponse { name: ARGUMENTS[2].clone(), ..Default::default() })
        })
        .unary(&GET_PLUGIN_CAPABILITIES, move |_| {
            let controller = PluginCapability { service: number(CONTROLLER_SERVICE), ..Default::default() };
            Ok(GetPluginCapabilitiesResponse { capabilities: vec![controller], ..Default::default() })
        })
        .unary(&CONTROLLER_GET_CAPABILITIES, move |_| {
            let capabilities = [CREATES_VOLUMES, CREATES_SNAPSHOTS, EXPANDS_VOLUMES]
                .map(|it| ServiceCapability { rpc: number(it), ..Default::default() });
            Ok(CapabilitiesResponse { capabilities: capabilities.into(), ..Default::default() })
        })
        .unary(&CREATE_VOLUME, |request| {
            let content_source = request.volume_content_source;
            match content_source.snapshot.as_ref() {
                Some(snapshot) => copy(&snapshot.id, &request.name),
                None => fs::create_dir_all(Path::new(STORAGE).join(&request.name)).unwrap(),
            }
            let volume = Volume { volume_id: request.name, content_source, ..Default::default() };
            Ok(CreateVolumeResponse { volume: Some(volume).into(), ..Default::default() })
        })
        .unary(&CONTROLLER_EXPAND_VOLUME, |request| {
            let capacity_bytes = request.capacity_range.required_bytes;
            Ok(ControllerExpandVolumeResponse { capacity_bytes, ..Default::default() })
        })
        .unary(&CREATE_SNAPSHOT, |request| {
            copy(&request.source_volume_id, &request.name);
            let snapshot = Snapshot { snapshot_id: request.name, ready_to_use: true, ..Default::default() };
            Ok(CreateSnapshotResponse { snapshot: Some(snapshot).into(), ..Default::default() })
        })
        .unary(&DELETE_VOLUME, |request| Ok(delete(&request.volume_id)))
        .unary(&DELETE_SNAPSHOT, |request| Ok(delete(&request.snapshot_id)))
}

fn copy(from: &str, to: &str) {
    assert!(Command::new("cp").args(["-aT", from, to]).current_dir(STORAGE).status().unwrap().success());
}

fn delete(id: &str) -> Nothing {
    let _ = fs::remove_dir_all(Path::new(STORAGE).join(id));
    Nothing::new()
}
