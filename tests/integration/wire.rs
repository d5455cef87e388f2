//! Pins the names and field numbers that Kubernetes fixes. The other tests share our generated code with the
//! daemon, so a slip in a `.proto` file would pass them.

use nodeplug::rpc::protos::{csi, device_plugin, dra, dra_health, plugin_registration, pod_resources};
use nodeplug::rpc::{Method, decode};
use protobuf::Message;
use serde_json::json;

fn reply<Q, R: Message>(_: Method<Q, R>, bytes: &[u8]) -> R {
    decode(bytes).unwrap()
}

fn request<Q: Message, R>(_: Method<Q, R>, bytes: &[u8]) -> Q {
    decode(bytes).unwrap()
}

#[test]
fn method_paths() {
    let paths = [
        (plugin_registration::GET_INFO.path(), "/pluginregistration.Registration/GetInfo"),
        (
            plugin_registration::NOTIFY_REGISTRATION_STATUS.path(),
            "/pluginregistration.Registration/NotifyRegistrationStatus",
        ),
        (device_plugin::REGISTER.path(), "/v1beta1.Registration/Register"),
        (device_plugin::GET_DEVICE_PLUGIN_OPTIONS.path(), "/v1beta1.DevicePlugin/GetDevicePluginOptions"),
        (device_plugin::LIST_AND_WATCH.path(), "/v1beta1.DevicePlugin/ListAndWatch"),
        (device_plugin::ALLOCATE.path(), "/v1beta1.DevicePlugin/Allocate"),
        (device_plugin::GET_PREFERRED_ALLOCATION.path(), "/v1beta1.DevicePlugin/GetPreferredAllocation"),
        (device_plugin::PRE_START_CONTAINER.path(), "/v1beta1.DevicePlugin/PreStartContainer"),
        (csi::NODE_GET_INFO.path(), "/csi.v1.Node/NodeGetInfo"),
        (csi::GET_PLUGIN_CAPABILITIES.path(), "/csi.v1.Identity/GetPluginCapabilities"),
        (csi::CREATE_VOLUME.path(), "/csi.v1.Controller/CreateVolume"),
        (csi::CREATE_SNAPSHOT.path(), "/csi.v1.Controller/CreateSnapshot"),
        (csi::DELETE_SNAPSHOT.path(), "/csi.v1.Controller/DeleteSnapshot"),
        (csi::NODE_GET_VOLUME_STATS.path(), "/csi.v1.Node/NodeGetVolumeStats"),
        (
            dra::NODE_PREPARE_RESOURCES.path(),
            "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources",
        ),
        (
            dra::NODE_UNPREPARE_RESOURCES.path(),
            "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources",
        ),
        (dra_health::NODE_WATCH_RESOURCES.path(), "/v1.DRAResourceHealth/NodeWatchResources"),
        (pod_resources::LIST.path(), "/v1.PodResourcesLister/List"),
        (pod_resources::GET.path(), "/v1.PodResourcesLister/Get"),
        (pod_resources::GET_ALLOCATABLE_RESOURCES.path(), "/v1.PodResourcesLister/GetAllocatableResources"),
    ];
    paths.iter().for_each(|(ours, theirs)| assert_eq!(ours, theirs));
}

#[test]
fn registration_fields() {
    let info = reply(plugin_registration::GET_INFO, b"\x0a\x01t\x12\x01n\x1a\x01e\x22\x01v");
    assert_eq!(
        [info.type_, info.name, info.endpoint, info.supported_versions.concat()],
        ["t", "n", "e", "v"]
    );
    let status = request(plugin_registration::NOTIFY_REGISTRATION_STATUS, b"\x08\x01\x12\x01e");
    assert_eq!((status.plugin_registered, &*status.error), (true, "e"));
    let call = request(device_plugin::REGISTER, b"\x0a\x01v\x12\x01e\x1a\x01r");
    assert_eq!([call.version, call.endpoint, call.resource_name], ["v", "e", "r"]);
}

#[test]
fn device_fields() {
    let options = reply(device_plugin::GET_DEVICE_PLUGIN_OPTIONS, b"\x08\x00\x10\x01");
    assert_eq!((options.pre_start_required, options.get_preferred_allocation_available), (false, true));
    assert_eq!(
        request(device_plugin::ALLOCATE, b"\x0a\x03\x0a\x01d").container_requests[0].device_ids,
        ["d"]
    );

    let allocation = b"\x0a\x13\x0a\x06\x0a\x01k\x12\x01v\x1a\x09\x0a\x01c\x12\x01h\x1a\x01r";
    let container = reply(device_plugin::ALLOCATE, allocation).container_responses.remove(0);
    let node = &container.devices[0];
    assert_eq!(
        [&container.envs["k"], &node.container_path, &node.host_path, &node.permissions],
        ["v", "c", "h", "r"]
    );

    let allocatable = b"\x0a\x0c\x0a\x01r\x12\x01d\x1a\x04\x0a\x02\x08\x05";
    let entry = reply(pod_resources::GET_ALLOCATABLE_RESOURCES, allocatable).devices.remove(0);
    assert_eq!((&*entry.resource_name, &*entry.device_ids[0], entry.topology.nodes[0].id), ("r", "d", 5));
}

#[test]
fn allocation_fields() {
    let question = b"\x0a\x08\x0a\x01a\x12\x01m\x18\x02";
    let asked = request(device_plugin::GET_PREFERRED_ALLOCATION, question).container_requests.remove(0);
    assert_eq!(
        (&*asked.available_device_ids[0], &*asked.must_include_device_ids[0], asked.allocation_size),
        ("a", "m", 2)
    );
    let preferred = reply(device_plugin::GET_PREFERRED_ALLOCATION, b"\x0a\x03\x0a\x01d");
    assert_eq!(preferred.container_responses[0].device_ids, ["d"]);
    assert_eq!(request(device_plugin::PRE_START_CONTAINER, b"\x0a\x01d").device_ids, ["d"]);

    let allocation = b"\x0a\x17\x12\x08\x0a\x01c\x12\x01h\x18\x01\x22\x06\x0a\x01k\x12\x01v\x2a\x03\x0a\x01n";
    let container = reply(device_plugin::ALLOCATE, allocation).container_responses.remove(0);
    let mount = &container.mounts[0];
    assert_eq!((&*mount.container_path, &*mount.host_path, mount.read_only), ("c", "h", true));
    assert_eq!([&container.annotations["k"], &container.cdi_devices[0].name], ["v", "n"]);
}

#[test]
fn pod_fields() {
    let asked = request(pod_resources::GET, b"\x0a\x01p\x12\x01n");
    assert_eq!([asked.pod_name, asked.pod_namespace], ["p", "n"]);
    let bytes = b"\x0a\x10\x0a\x01p\x12\x01n\x1a\x08\x0a\x01c\x12\x03\x0a\x01r";
    let pod = reply(pod_resources::LIST, bytes).pod_resources.remove(0);
    let container = &pod.containers[0];
    assert_eq!(
        [&pod.name, &pod.namespace, &container.name, &container.devices[0].resource_name],
        ["p", "n", "c", "r"]
    );
    assert_eq!(*reply(pod_resources::GET, bytes).pod_resources, pod);
}

#[test]
fn csi_fields() {
    let info = reply(csi::NODE_GET_INFO, b"\x0a\x01n\x10\x07\x1a\x08\x0a\x06\x0a\x01k\x12\x01v");
    assert_eq!(
        (&*info.node_id, info.max_volumes_per_node, &*info.accessible_topology.segments["k"]),
        ("n", 7, "v")
    );
}

/// A length-delimited field.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    [&[number << 3 | 2, content.as_ref().len() as u8], content.as_ref()].concat()
}

/// A map's entry, under the key `k`.
fn entry(number: u8, value: &str) -> Vec<u8> {
    field(number, [field(1, "k"), field(2, value)].concat())
}

/// SINGLE_NODE_MULTI_WRITER, with the file system `t`, the flag `f` and the group `g`.
fn capability(number: u8) -> Vec<u8> {
    field(
        number,
        [field(2, [field(1, "t"), field(2, "f"), field(3, "g")].concat()), field(3, b"\x08\x07")].concat(),
    )
}

fn describe(capability: &csi::VolumeCapability) -> String {
    let mount = &capability.mount;
    format!(
        "{}{}{}{}",
        mount.fs_type,
        mount.mount_flags.concat(),
        mount.volume_mount_group,
        capability.access_mode.mode.value()
    )
}

#[test]
fn csi_controller_fields() {
    let topology = field(7, [field(1, entry(1, "r")), field(2, entry(1, "w"))].concat());
    let it = request(
        csi::CREATE_VOLUME,
        &[field(1, "n"), field(2, b"\x08\x05"), capability(3), entry(4, "p"), entry(5, "s"), topology]
            .concat(),
    );
    let places = &it.accessibility_requirements;
    assert_eq!(
        json!([
            it.name,
            it.capacity_range.required_bytes,
            describe(&it.volume_capabilities[0]),
            it.parameters["k"],
            it.secrets["k"]
        ]),
        json!(["n", 5, "tfg7", "p", "s"])
    );
    assert_eq!([&places.requisite[0].segments["k"], &places.preferred[0].segments["k"]], ["r", "w"]);
    let it = reply(
        csi::CREATE_VOLUME,
        &field(1, [b"\x08\x05".into(), field(2, "i"), entry(3, "c"), field(5, entry(1, "z"))].concat()),
    )
    .volume;
    assert_eq!(
        json!([
            it.capacity_bytes,
            it.volume_id,
            it.volume_context["k"],
            it.accessible_topology[0].segments["k"]
        ]),
        json!([5, "i", "c", "z"])
    );
    assert_eq!(request(csi::DELETE_VOLUME, &entry(2, "s")).secrets["k"], "s");

    let it = request(
        csi::CONTROLLER_PUBLISH_VOLUME,
        &[field(2, "n"), capability(3), b"\x20\x01".into(), entry(5, "s"), entry(6, "c")].concat(),
    );
    assert_eq!(
        json!([
            it.node_id,
            describe(&it.volume_capability),
            it.readonly,
            it.secrets["k"],
            it.volume_context["k"]
        ]),
        json!(["n", "tfg7", true, "s", "c"])
    );
    assert_eq!(reply(csi::CONTROLLER_PUBLISH_VOLUME, &entry(1, "p")).publish_context["k"], "p");
    let it = request(csi::CONTROLLER_UNPUBLISH_VOLUME, &[field(2, "n"), entry(3, "s")].concat());
    assert_eq!([&it.node_id, &it.secrets["k"]], ["n", "s"]);
    let it = request(
        csi::CONTROLLER_EXPAND_VOLUME,
        &[field(2, b"\x08\x05"), entry(3, "s"), capability(4)].concat(),
    );
    assert_eq!(
        json!([it.capacity_range.required_bytes, it.secrets["k"], describe(&it.volume_capability)]),
        json!([5, "s", "tfg7"])
    );
    let it = reply(csi::CONTROLLER_EXPAND_VOLUME, b"\x08\x05\x10\x01");
    assert_eq!((it.capacity_bytes, it.node_expansion_required), (5, true));
    let it = reply(csi::GET_CAPACITY, b"\x08\x05\x12\x02\x08\x03");
    assert_eq!((it.available_capacity, it.maximum_volume_size.value), (5, 3));
}

#[test]
fn csi_snapshot_fields() {
    let it =
        request(csi::CREATE_SNAPSHOT, &[field(1, "v"), field(2, "n"), entry(3, "s"), entry(4, "p")].concat());
    assert_eq!([&it.source_volume_id, &it.name, &it.secrets["k"], &it.parameters["k"]], ["v", "n", "s", "p"]);
    let snapshot = [b"\x08\x05".into(), field(2, "i"), field(4, b"\x08\x03\x10\x02"), b"\x28\x01".into()];
    let it = reply(csi::CREATE_SNAPSHOT, &field(1, snapshot.concat())).snapshot;
    assert_eq!(
        json!([
            it.size_bytes,
            it.snapshot_id,
            it.creation_time.seconds,
            it.creation_time.nanos,
            it.ready_to_use
        ]),
        json!([5, "i", 3, 2, true])
    );
    let it = request(csi::DELETE_SNAPSHOT, &[field(1, "i"), entry(2, "s")].concat());
    assert_eq!([&it.snapshot_id, &it.secrets["k"]], ["i", "s"]);
    let it = request(csi::CREATE_VOLUME, &field(6, field(1, field(1, "s"))));
    assert_eq!(it.volume_content_source.snapshot.id, "s");
    let it = reply(csi::CREATE_VOLUME, &field(1, field(4, field(2, field(1, "v")))));
    assert_eq!(it.volume.content_source.volume.id, "v");
}

#[test]
fn csi_node_fields() {
    let it = request(
        csi::NODE_STAGE_VOLUME,
        &[entry(2, "p"), field(3, "d"), capability(4), entry(5, "s"), entry(6, "c")].concat(),
    );
    assert_eq!(
        [
            &it.publish_context["k"],
            &it.staging_target_path,
            &describe(&it.volume_capability),
            &it.secrets["k"],
            &it.volume_context["k"]
        ],
        ["p", "d", "tfg7", "s", "c"]
    );
    let bytes = [
        entry(2, "p"),
        field(3, "d"),
        field(4, "t"),
        field(5, field(1, "")),
        b"\x30\x01".into(),
        entry(7, "s"),
        entry(8, "c"),
    ];
    let it = request(csi::NODE_PUBLISH_VOLUME, &bytes.concat());
    assert_eq!(
        [
            &it.publish_context["k"],
            &it.staging_target_path,
            &it.target_path,
            &it.secrets["k"],
            &it.volume_context["k"]
        ],
        ["p", "d", "t", "s", "c"]
    );
    assert!(it.readonly && it.volume_capability.block.is_some());
    let it = request(
        csi::NODE_EXPAND_VOLUME,
        &[field(2, "t"), field(3, b"\x08\x05"), field(4, "d"), capability(5), entry(6, "s")].concat(),
    );
    assert_eq!(
        json!([
            it.volume_path,
            it.capacity_range.required_bytes,
            it.staging_target_path,
            describe(&it.volume_capability),
            it.secrets["k"]
        ]),
        json!(["t", 5, "d", "tfg7", "s"])
    );
    let it = &reply(csi::NODE_GET_VOLUME_STATS, &field(1, b"\x08\x01\x10\x03\x18\x02\x20\x01")).usage[0];
    assert_eq!(
        (it.available, it.total, it.used, it.unit.unwrap()),
        (1, 3, 2, csi::volume_usage::Unit::BYTES)
    );
}

#[test]
fn dra_fields() {
    let claim = request(dra::NODE_PREPARE_RESOURCES, b"\x0a\x09\x0a\x01s\x12\x01u\x1a\x01n").claims.remove(0);
    assert_eq!([claim.namespace, claim.uid, claim.name], ["s", "u", "n"]);
    let prepared = b"\x0a\x16\x0a\x01u\x12\x11\x0a\x0c\x12\x01p\x1a\x01d\x22\x01c\x2a\x01s\x12\x01e";
    let result = &reply(dra::NODE_PREPARE_RESOURCES, prepared).claims["u"];
    let device = &result.devices[0];
    assert_eq!(
        json!([device.pool_name, device.device_name, device.cdi_device_ids, device.share_id, result.error]),
        json!(["p", "d", ["c"], "s", "e"])
    );
    assert_eq!(
        reply(dra::NODE_UNPREPARE_RESOURCES, b"\x0a\x08\x0a\x01u\x12\x03\x0a\x01e").claims["u"].error,
        "e"
    );

    let health = b"\x0a\x0f\x0a\x06\x0a\x01p\x12\x01d\x10\x02\x20\x07\x2a\x01m";
    let report = reply(dra_health::NODE_WATCH_RESOURCES, health).devices.remove(0);
    assert_eq!(
        json!([
            report.device.pool_name,
            report.device.device_name,
            report.health_check_timeout_seconds,
            report.message
        ]),
        json!(["p", "d", 7, "m"])
    );
    assert_eq!(report.health, dra_health::HealthStatus::UNHEALTHY.into());

    let pods = b"\x0a\x1d\x1a\x1b\x2a\x19\x12\x01n\x1a\x01s\x22\x11\x0a\x03\x0a\x01c\x12\x01v\x1a\x01p\x22\x01d\x2a\x01i";
    let claim = &reply(pod_resources::LIST, pods).pod_resources[0].containers[0].dynamic_resources[0];
    let it = &claim.claim_resources[0];
    assert_eq!(
        json!([
            claim.claim_name,
            claim.claim_namespace,
            it.cdi_devices[0].name,
            it.driver_name,
            it.pool_name,
            it.device_name,
            it.share_id
        ]),
        json!(["n", "s", "c", "v", "p", "d", "i"])
    );
}
