//! What a driver is asked to create for a claim, and the PersistentVolume that stands for the result.

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume,
    PersistentVolumeSpec, VolumeNodeAffinity,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::kube::{Annotated, Labels, Size, new_uid, now};
use crate::rpc::protos::csi;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::PROVISIONED_BY;
use crate::storage::objects::{Claim, Class, Naming, SecretUse, Volume, VolumePhase};
use crate::storage::volumes::{Access, Order};

/// Returns the order, and the volume as far as it is known beforehand.
pub fn prepare(
    class: &Class,
    claim: &Claim,
    default_fs_type: Option<&str>,
) -> Result<(Order, Volume), Unmet> {
    class
        .check_parameters()
        .map_err(|error| Unmet(format!("in the parameters of the sc {}, {error}", class.name())))?;
    let name = claim.provisioned_name();
    let key = claim.key();
    let is_block = claim.is_block();
    let fs_type = class.fs_type().filter(|name| !name.is_empty()).or(default_fs_type).filter(|_| !is_block);
    let mut volume = Volume(PersistentVolume {
        metadata: ObjectMeta { name: Some(name.clone()), uid: Some(new_uid()), ..Default::default() },
        spec: Some(PersistentVolumeSpec {
            access_modes: claim.spec().access_modes.clone(),
            csi: Some(CSIPersistentVolumeSource {
                driver: class.0.provisioner.clone(),
                fs_type: fs_type.map(str::to_owned),
                ..Default::default()
            }),
            mount_options: class.0.mount_options.clone(),
            persistent_volume_reclaim_policy: class.0.reclaim_policy.clone(),
            storage_class_name: Some(class.name().to_owned()),
            volume_mode: claim.spec().volume_mode.clone(),
            ..Default::default()
        }),
        status: None,
    });
    volume.0.metadata.annotate(PROVISIONED_BY, &class.0.provisioner);
    for (purpose, _) in SecretUse::ALL {
        let secret = class.secret(purpose, Naming::Claim(claim));
        if let Some(secret) = secret.map_err(|error| Unmet(format!("in the sc {}, {error}", class.name())))? {
            volume.set_secret(purpose, secret);
        }
    }

    let access = |mode| Access {
        mode,
        is_block,
        fs_type: fs_type.unwrap_or_default().to_owned(),
        mount_options: class.0.mount_options.clone().unwrap_or_default(),
    };
    let names = [("pvc/name", key.name), ("pvc/namespace", key.namespace), ("pv/name", name.clone())];
    let order = Order {
        name,
        bytes: claim.request().bytes(),
        accesses: claim.modes().iter().map(access).collect(),
        parameters: class.driver_parameters(),
        names: names.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value)),
        secret: volume.secret(SecretUse::Provisioner),
        origin: None,
        checks_room: false,
    };
    Ok((order, volume.promised_to(claim, VolumePhase::Pending)))
}

pub fn complete(mut volume: Volume, created: csi::Volume) -> Volume {
    volume.0.metadata.creation_timestamp = Some(now());
    let spec = volume.spec_mut();
    spec.capacity = Size::from_bytes(created.capacity_bytes).as_resources();
    let topologies = created.accessible_topology.into_iter().filter(|topology| !topology.segments.is_empty());
    let node_selector_terms: Vec<_> =
        topologies.map(|topology| term(topology.segments.into_iter().collect())).collect();
    spec.node_affinity = (!node_selector_terms.is_empty())
        .then_some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms }) });
    let csi = spec.csi.get_or_insert_default();
    csi.volume_handle = created.volume_id;
    csi.volume_attributes = Some(created.volume_context.into_iter().collect::<Labels>())
        .filter(|attributes| !attributes.is_empty());
    volume
}

fn term(segments: Labels) -> NodeSelectorTerm {
    let requirement =
        |(key, value)| NodeSelectorRequirement { key, operator: "In".into(), values: Some(vec![value]) };
    NodeSelectorTerm {
        match_expressions: Some(segments.into_iter().map(requirement).collect()),
        match_fields: None,
    }
}
