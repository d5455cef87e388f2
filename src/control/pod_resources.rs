//! kubelet's PodResources API, which monitoring agents read. There are no pods here, only devices.

use crate::devices::{Devices, Resource};
use crate::rpc::protos::pod_resources::{
    AllocatableResourcesResponse, ContainerDevices, GET, GET_ALLOCATABLE_RESOURCES, LIST,
    ListPodResourcesResponse, NumaNode, TopologyInfo,
};
use crate::rpc::{Code, Service, Status};
use crate::threads::Pool;

pub fn pod_resources_service(pool: &Pool, devices: &Devices) -> Service {
    let devices = devices.clone();
    Service::new(pool)
        .unary(&GET_ALLOCATABLE_RESOURCES, move |_| {
            let devices = devices.resources()?.iter().flat_map(allocatable).collect();
            Ok(AllocatableResourcesResponse { devices, ..Default::default() })
        })
        .unary(&LIST, |_| Ok(ListPodResourcesResponse::new()))
        .unary(&GET, |request| {
            let message =
                format!("there is no pod {:?} in namespace {:?}", request.pod_name, request.pod_namespace);
            // The code that kubelet gives for an unknown pod.
            Err(Status::new(Code::UNKNOWN, message))
        })
}

/// One entry for each healthy device and NUMA node, as kubelet reports them.
fn allocatable(resource: &Resource) -> Vec<ContainerDevices> {
    let mut entries = Vec::new();
    for (device, _) in resource.devices().filter(|(_, healthy)| *healthy) {
        let entry = |node: Option<i64>| ContainerDevices {
            resource_name: resource.name.clone(),
            device_ids: vec![device.id.clone()],
            topology: node
                .map(|id| TopologyInfo {
                    nodes: vec![NumaNode { id, ..Default::default() }],
                    ..Default::default()
                })
                .into(),
            ..Default::default()
        };
        if device.numa_nodes.is_empty() {
            entries.push(entry(None));
        }
        entries.extend(device.numa_nodes.iter().map(|&node| entry(Some(node))));
    }
    entries
}
