//! Pins the names and field numbers that Kubernetes fixes. The other tests share our generated code with the
//! daemon, so a slip in a `.proto` file would pass them.

use nodeplug::rpc::protos::{csi, device_plugin, plugin_registration, pod_resources};
use nodeplug::rpc::{Method, decode};
use protobuf::Message;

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
