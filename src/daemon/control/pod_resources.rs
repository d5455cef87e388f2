//! kubelet's PodResources API, which monitoring agents read. Each grant is a pod with one container.

use std::sync::Arc;

use super::Control;
use crate::base::threads::Pool;
use crate::plugins::devices::Resource;
use crate::rpc::protos::pod_resources::{
    AllocatableResourcesResponse, CdiDevice, ClaimResource, ContainerDevices, ContainerResources,
    DynamicResource, GET, GET_ALLOCATABLE_RESOURCES, GetPodResourcesResponse, LIST, ListPodResourcesRequest,
    ListPodResourcesResponse, NumaNode, PodResources, TopologyInfo,
};
use crate::rpc::{Code, Method, Service, Status};
use crate::views::{GrantView, POD_NAMESPACE, ResourceClaimView};

/// Older agents call this, as kubelet still serves it. Its messages are those of v1 with fewer fields.
const LIST_V1ALPHA1: Method<ListPodResourcesRequest, ListPodResourcesResponse> =
    Method::at("/v1alpha1.PodResourcesLister/List");

impl Control {
    pub fn pod_resources_service(self: &Arc<Self>, pool: &Pool) -> Service {
        let for_allocatable = self.clone();
        let for_list = self.clone();
        let for_get = self.clone();
        let list = move |_| {
            let pod_resources = for_list.grants.list(None)?.into_iter().filter_map(pod).collect();
            Ok(ListPodResourcesResponse { pod_resources, ..Default::default() })
        };
        Service::new(pool)
            .unary(&GET_ALLOCATABLE_RESOURCES, move |_| {
                let devices = for_allocatable.devices.resources()?.iter().flat_map(allocatable).collect();
                Ok(AllocatableResourcesResponse { devices, ..Default::default() })
            })
            .unary(&LIST, list.clone())
            .unary(&LIST_V1ALPHA1, list)
            .unary(&GET, move |request| {
                let name = &request.pod_name;
                let namespace = &request.pod_namespace;
                match for_get.grants.list(Some(name))?.into_iter().find_map(pod) {
                    Some(pod) if *namespace == POD_NAMESPACE => {
                        Ok(GetPodResourcesResponse { pod_resources: Some(pod).into(), ..Default::default() })
                    }
                    // The code that kubelet gives for an unknown pod.
                    _ => Err(Status::new(
                        Code::UNKNOWN,
                        format!(
                            "there is no pod {name:?} in namespace {namespace:?}; grants are in {POD_NAMESPACE:?}"
                        ),
                    )),
                }
            })
    }
}

fn pod(grant: GrantView) -> Option<PodResources> {
    let held =
        grant.devices.iter().flat_map(|device| entries(&device.resource, &device.id, &device.numa_nodes));
    let claims = grant.resource_claims.into_iter().filter(|claim| !claim.devices.is_empty());
    let container = ContainerResources {
        name: grant.name.clone(),
        devices: held.collect(),
        dynamic_resources: claims.map(dynamic_resource).collect(),
        ..Default::default()
    };
    (!container.devices.is_empty() || !container.dynamic_resources.is_empty()).then(|| PodResources {
        name: grant.name,
        namespace: POD_NAMESPACE.to_owned(),
        containers: vec![container],
        ..Default::default()
    })
}

fn dynamic_resource(claim: ResourceClaimView) -> DynamicResource {
    let devices = claim.devices.into_iter().map(|device| ClaimResource {
        cdi_devices: device
            .cdi_devices
            .into_iter()
            .map(|name| CdiDevice { name, ..Default::default() })
            .collect(),
        driver_name: device.driver,
        pool_name: device.pool,
        device_name: device.device,
        share_id: device.share_id,
        ..Default::default()
    });
    DynamicResource {
        claim_name: claim.name,
        claim_namespace: claim.namespace,
        claim_resources: devices.collect(),
        ..Default::default()
    }
}

fn allocatable(resource: &Resource) -> impl Iterator<Item = ContainerDevices> {
    let healthy = resource.devices().filter(|(_, healthy)| *healthy);
    healthy.flat_map(|(device, _)| entries(&resource.name, &device.id, &device.numa_nodes))
}

/// One entry for each NUMA node of the device, as kubelet reports them.
fn entries(resource: &str, id: &str, numa_nodes: &[i64]) -> Vec<ContainerDevices> {
    let entry = |node: Option<i64>| ContainerDevices {
        resource_name: resource.to_owned(),
        device_ids: vec![id.to_owned()],
        topology: node
            .map(|id| TopologyInfo {
                nodes: vec![NumaNode { id, ..Default::default() }],
                ..Default::default()
            })
            .into(),
        ..Default::default()
    };
    if numa_nodes.is_empty() {
        vec![entry(None)]
    } else {
        numa_nodes.iter().map(|&node| entry(Some(node))).collect()
    }
}
