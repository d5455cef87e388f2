//! Puts together what a grant gives a container, from its parts and from vendors' CDI specs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use super::allocation::{LoosePath, Translation};
use super::environment::Environment;
use super::parts::DevicePart;
use super::record::Grant;
use crate::workloads::cdi::{Catalog, Edits, allow_writing, fit_devices};
use crate::workloads::device_files::{DeviceFile, Giver, GrantFiles, Holding, nvidia};

const MAX_WARNINGS: usize = 32;
/// The newest version of CDI that Podman 4.3 reads.
const WIDELY_READ_VERSION: &str = "0.5.0";

/// What there is to know about a spec that was written.
#[derive(Clone)]
pub struct Spec {
    pub warnings: Vec<String>,
    /// Why a file or a CDI device that a plugin named is missing from the spec. Containers are refused while this
    /// is set.
    pub lack: Option<String>,
    /// The vendors' specs that this spec draws on, if any.
    pub catalog: Option<Arc<Catalog>>,
    pub loose_paths: Arc<[LoosePath]>,
    /// Set for a job.
    pub environment: Option<Arc<Environment>>,
}

pub struct Draft {
    /// All the edits except for our own hook.
    pub edits: Edits,
    pub spec: Spec,
    /// Why a CDI device is missing. Unlike a missing mount, this matters to a job too.
    pub undefined_device: Option<String>,
}

/// Whether the grant's spec draws on vendors' specs.
pub fn needs_catalog(grant: &Grant) -> bool {
    !cdi_names(grant).is_empty()
        || grant.device_parts().any(|part| !part.allocation.implied_cdi_names().is_empty())
}

fn cdi_names(grant: &Grant) -> Vec<&str> {
    let of_plugins = grant.device_parts().flat_map(|part| part.allocation.cdi_names());
    of_plugins.chain(grant.claims().into_iter().flat_map(|part| part.cdi_names())).collect()
}

/// Drafts a grant's spec. It looks at the host's files, and fails only if the machine is short of resources.
pub fn draft(grant: &Grant, catalog: &Arc<Catalog>) -> io::Result<Draft> {
    let mut translation = Translation::default();
    for part in grant.device_parts() {
        translation.add(&part.resource, &part.allocation, catalog)?;
    }
    let Translation { mut edits, mut warnings, loose_paths, lack, .. } = translation;
    warnings.extend(grant.claims().into_iter().flat_map(|part| part.warnings()));
    warnings.truncate(MAX_WARNINGS);

    let names = cdi_names(grant);
    let (vendor_edits, undefined) = catalog.resolve(&names);
    let undefined_device = undefined.into_iter().next();
    edits.append(vendor_edits);
    // The volumes come last, so that a path that the user chose wins over a plugin's.
    let mut volumes = Edits::default();
    if let Some(part) = grant.volumes() {
        part.add_to(&mut volumes, &mut warnings);
    }
    edits.device_nodes.append(&mut volumes.device_nodes);
    // The volumes' mounts are added after this call. It looks at the source of each mount, which for a volume might
    // hang.
    fit_devices(&mut edits);
    edits.append(volumes);
    edits.simplify();

    let version = edits.version(&grant.name);
    if version > WIDELY_READ_VERSION && grant.command.is_none() {
        warnings.push(format!("a vendor's edits need CDI {version}, which Podman reads only from 5.1 on"));
    }
    let lack =
        undefined_device.clone().or(lack).map(|lack| format!("containers cannot start with it yet: {lack}"));
    let catalog = needs_catalog(grant).then(|| catalog.clone());
    let environment = grant.job_command().map(|_| Arc::new(Environment::of(grant, &edits, &mut warnings)));
    let spec = Spec { warnings, lack, catalog, loose_paths: loose_paths.into(), environment };
    Ok(Draft { edits, spec, undefined_device })
}

/// Lists the device files behind each part of the grant. It fails only if the machine is short of resources.
pub fn device_files(grant: &Grant, catalog: &Catalog) -> io::Result<GrantFiles> {
    let mut holdings =
        grant.device_parts().map(|part| holding_of(part, catalog)).collect::<io::Result<Vec<_>>>()?;
    let mut by_driver = BTreeMap::<_, (BTreeSet<_>, Vec<_>)>::new();
    for device in grant.claims().into_iter().flat_map(|part| part.prepared_devices()) {
        let (ids, names) = by_driver.entry(&device.id.driver).or_default();
        ids.insert(device.id.label());
        names.extend(device.cdi_names.iter().map(String::as_str));
    }
    for (driver, (ids, names)) in by_driver {
        holdings.push(cdi_holding(Giver::DraDriver(driver.clone()), ids, &names, catalog));
    }
    holdings.extend(grant.volumes().into_iter().flat_map(|part| part.holdings()));
    holdings.retain(|holding| !holding.files.is_empty());
    Ok(GrantFiles { id: grant.id, name: grant.name.clone(), holdings })
}

pub fn holding_of(part: &DevicePart, catalog: &Catalog) -> io::Result<Holding> {
    let giver = Giver::Resource(part.resource.clone());
    let implied = part.allocation.implied_cdi_names();
    let names = Vec::from_iter(part.allocation.cdi_names().chain(implied.iter().map(String::as_str)));
    let mut holding = cdi_holding(giver, part.held.keys().cloned().collect(), &names, catalog);
    holding.files.extend(part.allocation.device_files()?);
    if holding.files.is_empty() {
        holding.files.extend(
            nvidia::files_for(part.held.keys()).into_iter().filter_map(|path| DeviceFile::at(path, true)),
        );
    }
    Ok(holding)
}

pub fn cdi_holding(giver: Giver, ids: BTreeSet<String>, names: &[&str], catalog: &Catalog) -> Holding {
    let nodes = catalog.resolve(names).0.device_nodes;
    let files =
        nodes.iter().filter_map(|node| DeviceFile::at(node.on_host(), allow_writing(&node.permissions)));
    let kinds = names.iter().filter_map(|name| Some(name.split_once('=')?.0.to_owned()));
    Holding { giver, ids: Arc::new(ids), files: files.collect(), cdi_kinds: kinds.collect() }
}
