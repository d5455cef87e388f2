//! What a driver says that it can do. The numbers are the CSI specification's; those we do not know are ignored.

use crate::rpc::protos::csi::{CapabilitiesResponse, GetPluginCapabilitiesResponse};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Can {
    ServeController,
    Topology,
    ExpandOnline,
    ExpandOffline,
    CreateAndDelete,
    Attach,
    TellCapacity,
    TakeSnapshots,
    CloneVolumes,
    AttachReadOnly,
    Stage,
    TellUsage,
    Expand,
    /// The driver distinguishes a single writer on a node from several writers.
    CountWriters,
    MountForGroup,
}

const SERVICES: &[(i32, Can)] = &[(1, Can::ServeController), (2, Can::Topology)];
const EXPANSION: &[(i32, Can)] = &[(1, Can::ExpandOnline), (2, Can::ExpandOffline)];
const CONTROLLER: &[(i32, Can)] = &[
    (1, Can::CreateAndDelete),
    (2, Can::Attach),
    (4, Can::TellCapacity),
    (5, Can::TakeSnapshots),
    (7, Can::CloneVolumes),
    (8, Can::AttachReadOnly),
    (9, Can::Expand),
    (13, Can::CountWriters),
];
const NODE: &[(i32, Can)] = &[
    (1, Can::Stage),
    (2, Can::TellUsage),
    (3, Can::Expand),
    (5, Can::CountWriters),
    (6, Can::MountForGroup),
];

pub fn of_plugin(reply: &GetPluginCapabilitiesResponse) -> Vec<Can> {
    let services = known(SERVICES, reply.capabilities.iter().map(|it| it.service.number));
    let expansion = known(EXPANSION, reply.capabilities.iter().map(|it| it.volume_expansion.number));
    [services, expansion].concat()
}

pub fn of_controller(reply: &CapabilitiesResponse) -> Vec<Can> {
    known(CONTROLLER, reply.capabilities.iter().map(|it| it.rpc.number))
}

pub fn of_node(reply: &CapabilitiesResponse) -> Vec<Can> {
    known(NODE, reply.capabilities.iter().map(|it| it.rpc.number))
}

fn known(table: &[(i32, Can)], given: impl Iterator<Item = i32> + Clone) -> Vec<Can> {
    table
        .iter()
        .filter(|(number, _)| given.clone().any(|given| given == *number))
        .map(|(_, can)| *can)
        .collect()
}
