//! What a grant is asked to hold.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::error::Invalid;
use crate::base::text::{check_name, clipped, listed};
use crate::dra::{ClaimKey, ClassRequest, is_class_name};
use crate::plugins::devices::check_resource_name;
use crate::rpc::protos::control::{AcquireRequest, DeviceRequest, VolumeRequest};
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
/// The API server takes no more selectors in one request, and no longer expression.
const MAX_SELECTORS: usize = 32;
const MAX_SELECTOR_BYTES: usize = 10 << 10;
const MAX_BYTES_OF_SELECTORS: usize = 64 << 10;

pub const NOTHING_TO_NARROW: &str =
    "--where narrows the --device before it, and there is none; put it after --device CLASS=N";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Want {
    /// How many devices are left to our choice, beside `ids`.
    pub count: usize,
    pub ids: BTreeSet<String>,
    /// The further devices that `--where` has narrowed, sorted by their selectors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub narrowed: Vec<ClassRequest>,
}

impl Want {
    pub fn total(&self) -> usize {
        self.count + self.ids.len() + self.narrowed.iter().map(|request| request.count).sum::<usize>()
    }

    /// What it asks of a DeviceClass.
    pub fn class_requests(&self) -> Vec<ClassRequest> {
        let plain = (self.count > 0).then(|| ClassRequest { count: self.count, selectors: BTreeSet::new() });
        plain.into_iter().chain(self.narrowed.iter().cloned()).collect()
    }

    fn add(&mut self, DeviceRequest { count, ids, selectors, .. }: &DeviceRequest) {
        self.ids.extend(ids.iter().cloned());
        let selectors: BTreeSet<_> = selectors.iter().map(|selector| selector.trim().to_owned()).collect();
        let sum = if selectors.is_empty() { &mut self.count } else { self.count_with(selectors) };
        *sum = sum.saturating_add(*count as usize).min(MAX_DEVICES + 1);
    }

    fn count_with(&mut self, selectors: BTreeSet<String>) -> &mut usize {
        let found = self.narrowed.binary_search_by(|request| request.selectors.cmp(&selectors));
        let position = found.unwrap_or_else(|position| {
            self.narrowed.insert(position, ClassRequest { count: 0, selectors });
            position
        });
        &mut self.narrowed[position].count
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
    /// By the name that was asked for. Whether that is a plugin's resource or a DeviceClass is decided when the
    /// request is met.
    pub devices: BTreeMap<String, Want>,
    #[serde(default)]
    pub volumes: VolumeWants,
    #[serde(default)]
    pub claims: BTreeSet<ClaimKey>,
    /// They are sorted. A template that is named twice makes two resource claims.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<ClaimKey>,
}

impl Wants {
    pub fn of(request: &AcquireRequest) -> Result<Self, Invalid> {
        let volumes = VolumeWants::new(&request.volumes, request.fs_group)?;
        Self::new(&request.devices, volumes, &request.claims, &request.claim_templates)
    }

    pub fn new(
        requests: &[DeviceRequest],
        volumes: VolumeWants,
        claims: &[String],
        templates: &[String],
    ) -> Result<Self, Invalid> {
        if claims.len() + templates.len() > MAX_CLAIMS {
            return Err(Invalid(format!("a grant holds up to {MAX_CLAIMS} resource claims; ask for fewer")));
        }
        let claims: BTreeSet<_> =
            claims.iter().map(|claim| ClaimKey::parse(claim)).collect::<Result<_, _>>()?;
        let mut templates: Vec<_> =
            templates.iter().map(|template| ClaimKey::parse(template)).collect::<Result<_, _>>()?;
        templates.sort();
        check_ids(requests)?;
        check_selectors(requests)?;
        let mut devices = BTreeMap::<_, Want>::new();
        for request in requests {
            check_device_name(request)?;
            devices.entry(request.resource.clone()).or_default().add(request);
        }
        if devices.is_empty() && volumes.mounts.is_empty() && claims.is_empty() && templates.is_empty() {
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
            Ok(Self { devices, volumes, claims, templates })
        }
    }

    pub fn has_volumes(&self) -> bool {
        !self.volumes.mounts.is_empty()
    }

    /// The namespaces that the user needs access to. Outside a cluster, each volume claim has an owner instead.
    pub fn guarded_namespaces(&self, is_in_cluster: bool) -> impl Iterator<Item = &String> {
        let of_volumes =
            self.volumes.mounts.values().filter(move |_| is_in_cluster).map(|want| &want.claim.namespace);
        of_volumes.chain(self.claims.iter().chain(&self.templates).map(|claim| &claim.namespace))
    }
}

/// Checks the name of the resource or DeviceClass that the request asks for.
pub fn check_device_name(DeviceRequest { resource, ids, .. }: &DeviceRequest) -> Result<(), Invalid> {
    match (is_class_name(resource), ids.is_empty()) {
        (true, true) => Ok(()),
        (true, false) => Err(Invalid(format!(
            "device-id takes a plugin's resource, as DOMAIN/NAME; to choose among the devices of a class, use \
             --device {resource} with --where"
        ))),
        (false, _) if resource.contains('/') => check_resource_name(resource),
        (false, _) => Err(Invalid(format!(
            "{:?} is no resource name and no class name; write DOMAIN/NAME, such as example.com/gpu, or a device \
             class in lower case, such as gpu.example.com",
            clipped(resource)
        ))),
    }
}

fn check_selectors(requests: &[DeviceRequest]) -> Result<(), Invalid> {
    let selectors = || requests.iter().flat_map(|request| &request.selectors);
    let has_no_count = |request: &DeviceRequest| request.count == 0 || !request.ids.is_empty();
    let problem = if requests.iter().any(|request| !request.selectors.is_empty() && has_no_count(request)) {
        NOTHING_TO_NARROW.to_owned()
    } else if selectors().any(|selector| selector.trim().is_empty()) {
        "--where is empty; give it an expression, such as device.driver == 'gpu.example.com'".to_owned()
    } else if requests.iter().any(|request| request.selectors.len() > MAX_SELECTORS) {
        format!("one --device takes up to {MAX_SELECTORS} of --where; join some with &&")
    } else if selectors().any(|selector| selector.len() > MAX_SELECTOR_BYTES)
        || selectors().map(String::len).sum::<usize>() > MAX_BYTES_OF_SELECTORS
    {
        format!(
            "one --where has up to {} KiB, and all of a request up to {} KiB; shorten them",
            MAX_SELECTOR_BYTES >> 10,
            MAX_BYTES_OF_SELECTORS >> 10
        )
    } else {
        return Ok(());
    };
    Err(Invalid(problem))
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
        let devices = self.devices.iter().flat_map(|(resource, Want { count, ids, narrowed })| {
            let plain = match (count, listed(ids)) {
                (0, ids) if ids.is_empty() => None,
                (count, ids) if ids.is_empty() => Some(format!("{resource}={count}")),
                (0, ids) => Some(format!("{resource} ({ids})")),
                (count, ids) => Some(format!("{resource} ({ids} and {count} others)")),
            };
            plain.into_iter().chain(narrowed.iter().map(|request| request.describe(resource)))
        });
        let volumes = self.volumes.mounts.iter().map(|(path, want)| {
            format!("{}:{path}{}", want.claim.label(), if want.read_only { ":ro" } else { "" })
        });
        let group = self.volumes.group.map(|group| format!("fs-group {group}"));
        let claims = self.claims.iter().map(|claim| format!("claim {claim}"));
        let templates = self.templates.iter().map(|template| format!("claim-template {template}"));
        f.write_str(&listed(devices.chain(claims).chain(templates).chain(volumes).chain(group)))
    }
}

pub fn check_grant_name(name: &str) -> Result<(), Invalid> {
    check_name("grant", name)
}
