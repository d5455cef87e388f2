//! What is particular to DRA plugins: the versions of their API, which have the same messages in different packages.

use std::time::Duration;

use super::instances::{DialError, Protocol};
use crate::base::error::Invalid;
use crate::base::threads::Cancel;
use crate::rpc::protos::dra::{
    ClaimsRequest, NODE_PREPARE_RESOURCES, NODE_UNPREPARE_RESOURCES, PrepareResponse, UnprepareResponse,
};
use crate::rpc::{Connection, Method};

pub struct Dra;

impl Protocol for Dra {
    const TYPE: &'static str = "DRAPlugin";
    /// kubelet registers a DRA plugin whose endpoint is not up yet.
    const NEEDS_ENDPOINT: bool = false;

    type Details = ();

    fn choose_version(versions: &[String]) -> Result<String, Invalid> {
        services_among(versions).next().map(|best| best.name.to_owned()).ok_or_else(|| {
            let known = SERVICES.each_ref().map(|service| service.name);
            Invalid(format!(
                "none of the services {versions:?} is supported; use a driver that offers one of {known:?}"
            ))
        })
    }

    fn greet(connection: &Connection, timeout: Duration, cancel: &Cancel) -> Result<(), DialError> {
        connection.ping(timeout, cancel).map_err(DialError::unanswered)
    }
}

pub struct Service {
    /// The name by which a plugin lists the service among its versions.
    pub name: &'static str,
    pub prepare: Method<ClaimsRequest, PrepareResponse>,
    pub unprepare: Method<ClaimsRequest, UnprepareResponse>,
}

/// The supported services, best first. This order decides which is used, whatever order the plugin lists them in.
pub static SERVICES: [Service; 2] = [
    Service { name: "v1.DRAPlugin", prepare: NODE_PREPARE_RESOURCES, unprepare: NODE_UNPREPARE_RESOURCES },
    Service {
        name: "v1beta1.DRAPlugin",
        prepare: Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources"),
        unprepare: Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources"),
    },
];

/// Returns the supported services that a plugin offers, best first.
pub fn services_among(versions: &[String]) -> impl Iterator<Item = &'static Service> {
    SERVICES.iter().filter(|service| versions.iter().any(|offered| offered == service.name))
}
