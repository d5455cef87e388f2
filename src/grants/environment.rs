//! The variables that tell a job what it has been given.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::record::Grant;
use super::wants::Wants;
use crate::base::error::Invalid;
use crate::base::text::variable_suffix;
use crate::storage::objects::Key;
use crate::workloads::cdi::Edits;
use crate::workloads::device_files::nvidia;

const CUDA_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// Linux refuses to start a program with a variable whose name and value together are longer than this.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;

#[derive(Clone, Default)]
pub struct Environment {
    pub set: HashMap<String, String>,
    /// The job must not inherit these from the client.
    pub unset: Vec<String>,
}

impl Environment {
    /// Makes a job's variables. `edits` are those of the grant's spec, so the job has every variable that a
    /// container would.
    pub fn of(grant: &Grant, edits: &Edits, warnings: &mut Vec<String>) -> Self {
        let mut environment = Self::default();
        let of_spec = edits.env.iter().filter_map(|variable| variable.split_once('='));
        environment.set.extend(of_spec.map(|(name, value)| (name.to_owned(), value.to_owned())));
        environment
            .set
            .extend(grant.device_parts().map(|part| (ids_variable(&part.resource), part.ids().join(","))));
        let volumes = grant.volumes().into_iter().flat_map(|part| part.host_paths());
        environment.set.extend(volumes.map(|(claim, path)| (volume_variable(claim), path.clone())));
        if let Some(part) = grant.claims() {
            environment
                .set
                .extend(part.ids_by_class().map(|(name, ids)| (ids_variable(name), ids.join(","))));
            environment.set.extend([part.env()]);
        }
        environment.tell_cuda(grant, edits);

        for (name, _) in
            environment.set.extract_if(|name, value| name.len() + value.len() > MAX_VARIABLE_BYTES)
        {
            warnings.push(format!("{name} is too long for a variable, so it is left out; `nodeplug get grants -o json` has the IDs"));
            environment.unset.push(name);
        }
        environment
    }

    /// Tells CUDA which GPUs to use. It gives UUIDs and never indexes, since CUDA numbers only the GPUs that it can
    /// open.
    fn tell_cuda(&mut self, grant: &Grant, edits: &Edits) {
        let ids = grant.devices().map(|(_, id)| id).chain(grant.claim_devices().map(|id| &id.device));
        let mut uuids: Vec<_> = ids.filter_map(|id| nvidia::uuid_of(id)).map(str::to_owned).collect();
        let files: Vec<_> = edits.device_nodes.iter().map(|node| Path::new(&node.path)).collect();
        let has_nvidia_file = files.iter().any(|file| nvidia::is_gpu_file(file));
        // A DRA driver's device names hold no UUID, so the UUID is looked up by the GPU's file. That is not done
        // for a MIG device, since it would give the UUID of the whole GPU.
        let is_mig = files.iter().any(|file| file.starts_with(nvidia::MIG_FILES));
        if has_nvidia_file && !is_mig {
            uuids.extend(
                nvidia::gpu_files()
                    .into_iter()
                    .filter(|(_, file)| files.contains(&&**file))
                    .map(|(uuid, _)| uuid),
            );
        }
        // Several time slices may be of one GPU, and CUDA accepts no list that names a GPU twice.
        uuids.sort();
        uuids.dedup();
        if !uuids.is_empty() {
            self.set.insert(CUDA_DEVICES.to_owned(), uuids.join(","));
        } else if has_nvidia_file {
            // CUDA then uses what the job can open. A list from the client's shell would be of other GPUs.
            self.unset.push(CUDA_DEVICES.to_owned());
        }
    }
}

fn ids_variable(resource: &str) -> String {
    format!("NODEPLUG_DEVICE_IDS_{}", variable_suffix(resource))
}

fn volume_variable(claim: &str) -> String {
    format!("NODEPLUG_VOLUME_{}", variable_suffix(claim))
}

/// Checks that no two resources or volume claims would share a variable, since a job would then take one's value
/// for the other's.
pub fn check_variables(wants: &Wants) -> Result<(), Invalid> {
    let resources = wants.devices.keys().map(|resource| (ids_variable(resource), resource.clone()));
    let claims =
        wants.volumes.claims().into_iter().map(Key::label).map(|claim| (volume_variable(&claim), claim));
    let mut seen = BTreeMap::new();
    for (variable, name) in resources.chain(claims) {
        if let Some(other) = seen.insert(variable.clone(), name.clone()) {
            return Err(Invalid(format!("{other} and {name} would share {variable}; use acquire for them")));
        }
    }
    Ok(())
}
