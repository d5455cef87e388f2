//! The versions of the DRA API. They have the same messages, in different packages.

use crate::rpc::Method;
use crate::rpc::protos::dra::{
    ClaimsRequest, NODE_PREPARE_RESOURCES, NODE_UNPREPARE_RESOURCES, PrepareResponse, UnprepareResponse,
};

pub struct Service {
    /// As a plugin lists it among its versions.
    pub name: &'static str,
    pub prepare: Method<ClaimsRequest, PrepareResponse>,
    pub unprepare: Method<ClaimsRequest, UnprepareResponse>,
}

/// Best first. Our order decides, not the plugin's.
pub static SERVICES: [Service; 2] = [
    Service { name: "v1.DRAPlugin", prepare: NODE_PREPARE_RESOURCES, unprepare: NODE_UNPREPARE_RESOURCES },
    Service {
        name: "v1beta1.DRAPlugin",
        prepare: Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources"),
        unprepare: Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources"),
    },
];

/// Best first.
pub fn services_among(versions: &[String]) -> impl Iterator<Item = &'static Service> {
    SERVICES.iter().filter(|service| versions.iter().any(|offered| offered == service.name))
}
