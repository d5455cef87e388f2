//! What a grant is asked to hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::error::Invalid;
use crate::base::text::{check_name, clipped, listed};
use crate::dra::ClaimKey;
use crate::plugins::devices::check_resource_name;
use crate::rpc::protos::control::{DeviceRequest, VolumeRequest};
use crate::storage::objects::{Key, Kind};

/// Some plugins offer a device for each MiB of a GPU's memory.
pub const MAX_DEVICES: usize = 100_000;
const MAX_RESOURCES: usize = 64;
const MAX_VOLUMES: usize = 64;
const MAX_CLAIMS: usize = 64;
const MAX_PATH_BYTES: usize = 4096;
/// No plugin can list a longer ID.
const MAX_ID_BYTES: usize = 4096;
const MAX_BYTES_OF_IDS: usize = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Want {
    /// How many devices are left to our choice, beside `ids`.
    pub count: usize,
    pub ids: BTreeSet<String>,
}

impl Want {
    pub fn total(&self) -> usize {
        self.count + self.ids.len()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeWant {
    pub claim: Key,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeWants {
    /// By the path in the container.
    pub mounts: BTreeMap<String, VolumeWant>,
    /// The group that is to own the files.
    pub group: Option<u32>,
}

impl VolumeWants {
    pub fn new(requests: &[VolumeRequest], group: Option<u32>) -> Result<Self, Invalid> {
        if requests.len() > MAX_VOLUMES {
            return Err(Invalid(format!("a grant holds up to {MAX_VOLUMES} volumes; ask for fewer")));
        }
        if group.is_some_and(|group| requests.is_empty() || group == u32::MAX) {
            return Err(Invalid(
                "fs-group needs a volume, and a group that exists; add one, or leave it out".into(),
            ));
        }
        let mut mounts = BTreeMap::new();
        for VolumeRequest { claim, path, read_only, .. } in requests {
            let want = VolumeWant { claim: Key::parse(Kind::Claim, claim)?, read_only: *read_only };
            if mounts.insert(container_path(path)?, want.clone()).is_some_and(|other| other != want) {
                return Err(Invalid(format!(
                    "two volumes are to be at {}; give each its own path",
                    clipped(path)
                )));
            }
        }
        Ok(Self { mounts, group })
    }

    pub fn claims(&self) -> BTreeSet<&Key> {
        self.mounts.values().map(|want| &want.claim).collect()
    }
}

/// Returns the path in its shortest form, so that two ways to write one path compare equal.
fn container_path(path: &str) -> Result<String, Invalid> {
    let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
    let is_usable = path.starts_with('/') && path.len() <= MAX_PATH_BYTES && !path.contains('\0');
    if !is_usable || parts.is_empty() || parts.contains(&"..") {
        return Err(Invalid(format!(
            "the path {:?} is not valid; give an absolute one below /, without \"..\"",
            clipped(path)
        )));
    }
    Ok(format!("/{}", parts.join("/")))
}

/// All that a grant is asked to hold. Requests that differ only in order are equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wants {
    /// By resource.
    pub devices: BTreeMap<String, Want>,
    #[serde(default)]
    pub volumes: VolumeWants,
    #[serde(default)]
    pub claims: BTreeSet<ClaimKey>,
}

impl Wants {
    pub fn new(requests: &[DeviceRequest], volumes: VolumeWants, claims: &[String]) -> Result<Self, Invalid> {
        if claims.len() > MAX_CLAIMS {
            return Err(Invalid(format!("a grant holds up to {MAX_CLAIMS} resource claims; ask for fewer")));
        }
        let claims: BTreeSet<_> =
            claims.iter().map(|claim| ClaimKey::parse(claim)).collect::<Result<_, _>>()?;
        check_ids(requests)?;
        let mut devices = BTreeMap::<_, Want>::new();
        for DeviceRequest { resource, count, ids, .. } in requests {
            check_resource_name(resource)?;
            let want = devices.entry(resource.clone()).or_default();
            want.count = want.count.saturating_add(*count as usize).min(MAX_DEVICES + 1);
            want.ids.extend(ids.iter().cloned());
        }
        if devices.is_empty() && volumes.mounts.is_empty() && claims.is_empty() {
            Err(Invalid(
                "no device, volume or claim is asked for; give one, such as example.com/gpu=1 or data:/data"
                    .into(),
            ))
        } else if devices.values().any(|want| want.total() == 0) {
            Err(Invalid(
                "no device is asked for; give a resource and a count, such as example.com/gpu=1".into(),
            ))
        } else if devices.len() > MAX_RESOURCES
            || devices.values().map(Want::total).sum::<usize>() > MAX_DEVICES
        {
            Err(Invalid(format!(
                "a grant holds up to {MAX_DEVICES} devices of {MAX_RESOURCES} resources; ask for fewer"
            )))
        } else {
            Ok(Self { devices, volumes, claims })
        }
    }

    pub fn has_volumes(&self) -> bool {
        !self.volumes.mounts.is_empty()
    }

    /// Whether it has volumes or resource claims, which drivers may take long to set up and to undo.
    pub fn needs_drivers(&self) -> bool {
        self.has_volumes() || !self.claims.is_empty()
    }

    /// The namespaces that the user needs access to. Outside a cluster, each volume claim has an owner instead.
    pub fn guarded_namespaces(&self, is_in_cluster: bool) -> impl Iterator<Item = &String> {
        let of_volumes =
            self.volumes.mounts.values().filter(move |_| is_in_cluster).map(|want| &want.claim.namespace);
        of_volumes.chain(self.claims.iter().map(|claim| &claim.namespace))
    }
}

fn check_ids(requests: &[DeviceRequest]) -> Result<(), Invalid> {
    let lengths = || requests.iter().flat_map(|request| &request.ids).map(String::len);
    if lengths().any(|length| length > MAX_ID_BYTES) {
        return Err(Invalid(format!(
            "a device's ID has up to {MAX_ID_BYTES} bytes; `nodeplug get devices RESOURCE` lists them"
        )));
    }
    if lengths().sum::<usize>() > MAX_BYTES_OF_IDS {
        return Err(Invalid(format!(
            "the IDs of one request have up to {} MiB; ask for a count",
            MAX_BYTES_OF_IDS >> 20
        )));
    }
    Ok(())
}

impl fmt::Display for Wants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(resource, Want { count, ids }): (&String, &Want)| match (count, listed(ids)) {
            (count, ids) if ids.is_empty() => format!("{resource}={count}"),
            (0, ids) => format!("{resource} ({ids})"),
            (count, ids) => format!("{resource} ({ids} and {count} others)"),
        };
        let volumes = self.volumes.mounts.iter().map(|(path, want)| {
            format!("{}:{path}{}", want.claim.label(), if want.read_only { ":ro" } else { "" })
        });
        let group = self.volumes.group.map(|group| format!("fs-group {group}"));
        let claims = self.claims.iter().map(|claim| format!("claim {claim}"));
        f.write_str(&listed(self.devices.iter().map(describe).chain(claims).chain(volumes).chain(group)))
    }
}

pub fn check_grant_name(name: &str) -> Result<(), Invalid> {
    check_name("grant", name)
}
