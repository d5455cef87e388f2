//! Allocates each of a plugin's devices, and then several at once, and checks the replies against the rules.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use super::admission::Admission;
use super::rules::Judgement;
use crate::base::text::listed;
use crate::check::rules::Violation;
use crate::grants::Allocation;
use crate::plugins::devices::{Allocator, physical_id};
use crate::rpc::protos::device_plugin::ContainerAllocateResponse;
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::DeviceNumber;

/// What a reply gives a container, with the vendors' CDI devices filled in.
#[derive(Default)]
struct Given {
    devices: BTreeSet<DeviceNumber>,
    /// The first device file, for the report.
    first_file: Option<PathBuf>,
    cdi_names: BTreeSet<String>,
    mounts: BTreeSet<String>,
    variables: BTreeMap<String, String>,
    has_annotations: bool,
}

impl Given {
    fn is_empty(&self) -> bool {
        self.devices.is_empty()
            && self.cdi_names.is_empty()
            && self.mounts.is_empty()
            && self.variables.is_empty()
            && !self.has_annotations
    }
}

pub struct Allocations<'a> {
    plugin: &'a Allocator,
    admission: &'a Admission,
    vendor_dirs: &'a [PathBuf],
    catalog: Arc<Catalog>,
    /// The reply for each device alone.
    alone: BTreeMap<String, Given>,
}

impl<'a> Allocations<'a> {
    pub fn new(plugin: &'a Allocator, admission: &'a Admission, vendor_dirs: &'a [PathBuf]) -> Self {
        Self { plugin, admission, vendor_dirs, catalog: Arc::default(), alone: BTreeMap::new() }
    }

    pub fn try_each(&mut self, ids: &[String]) -> Judgement {
        for id in ids {
            let given =
                self.allocate(vec![id.clone()]).map_err(|fault| Violation(format!("for {id:?}, {fault}")))?;
            self.alone.insert(id.clone(), given);
        }
        self.find_unserved(|given| given.devices.is_empty(), "no device file")?;
        self.find_unserved(Given::is_empty, "nothing")?;
        Ok(match ids {
            [only] => format!("the reply for {only:?} is usable"),
            _ => format!("the reply for each of {} devices is usable", ids.len()),
        })
    }

    /// Fails if the replies for some IDs lack what the others have. It is no fault if all of them lack it.
    fn find_unserved(&self, lacks: fn(&Given) -> bool, what: &str) -> Result<(), Violation> {
        let first = |wanted: bool| self.alone.iter().find(|(_, given)| lacks(given) == wanted);
        match (first(true), first(false)) {
            (Some((unserved, _)), Some((served, _))) => {
                Err(Violation(format!("the reply for {unserved:?} has {what}, unlike that for {served:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Allocates one ID of each physical device in a single request, and compares that with the replies for each.
    pub fn try_together(&mut self) -> Judgement {
        const MAX_DEVICES: usize = 64;
        let mut physical = BTreeSet::new();
        let ids: Vec<_> = self
            .alone
            .keys()
            .filter(|id| physical.insert(physical_id(id)))
            .take(MAX_DEVICES)
            .cloned()
            .collect();
        if ids.len() < 2 {
            return Ok("there is only one device".to_owned());
        }
        let together = match self.allocate(ids.clone()) {
            // NVIDIA's plugin can be set to give a container no more than one time slice.
            Err(_) if ids.iter().all(|id| physical_id(id) != id) => {
                return Ok("it gives one replica at a time".to_owned());
            }
            reply => reply.map_err(|fault| Violation(format!("for {}, {fault}", listed(&ids))))?,
        };
        match ids.iter().find_map(|id| Some((id, self.left_out(id, &together)?))) {
            Some((id, what)) => {
                Err(Violation(format!("the reply for {} lacks {what} of {id:?}", listed(&ids))))
            }
            None => Ok(format!("the reply for {} devices has all of each", ids.len())),
        }
    }

    /// What the reply for `id` alone has, and the reply for several lacks.
    fn left_out(&self, id: &str, together: &Given) -> Option<String> {
        let own = &self.alone[id];
        if !own.devices.is_subset(&together.devices) {
            return Some("a device file".to_owned());
        }
        // A plugin may make up new CDI names and directories for each request. So they count as lost only if the
        // joint reply has exactly those of a single device.
        let is_anothers = |of: fn(&Given) -> &BTreeSet<String>| {
            !of(own).is_subset(of(together)) && self.alone.values().any(|other| of(other) == of(together))
        };
        if own.devices.is_empty()
            && (is_anothers(|given| &given.cdi_names) || is_anothers(|given| &given.mounts))
        {
            return Some("the CDI device or the mount".to_owned());
        }
        let mut variables =
            own.variables.iter().filter(|(name, value)| together.variables.get(*name) != Some(value));
        let lost = variables.find(|(name, value)| {
            let joint = together.variables.get(*name);
            let is_anothers = self.alone.values().any(|other| other.variables.get(*name) == joint);
            is_anothers && !joint.is_some_and(|joint| joint.contains(*value))
        });
        lost.map(|(name, _)| format!("the part of {name}"))
    }

    /// Finds an ID whose device files all come with other, different devices too.
    pub fn find_covered(&self) -> Option<String> {
        let sets: BTreeMap<_, _> = self.alone.iter().rev().map(|(id, given)| (&given.devices, id)).collect();
        let mut uses = HashMap::<_, usize>::new();
        for number in sets.keys().copied().flatten() {
            *uses.entry(number).or_default() += 1;
        }
        let is_covered = |set: &BTreeSet<_>| !set.is_empty() && set.iter().all(|number| uses[number] > 1);
        let (_, id) = sets.iter().find(|(set, _)| is_covered(set))?;
        Some(format!("{id:?} has no device file of its own: the replies for other IDs have each of them"))
    }

    /// Finds two IDs that give the very same devices, and are not named as replicas of one.
    pub fn judge_distinct(&self) -> Judgement {
        let mut firsts = HashMap::new();
        for (id, given) in self.alone.iter().filter(|(_, given)| !given.devices.is_empty()) {
            let first: &String = firsts.entry(&given.devices).or_insert(id);
            if physical_id(first) != physical_id(id) {
                let file = given.first_file.clone().unwrap_or_default();
                return Err(Violation(format!(
                    "{first:?} and {id:?} both lead to {}, and to no other device",
                    file.display()
                )));
            }
        }
        self.judge_distinct_without_files()?;
        Ok("no two IDs lead to the same device, unless they are named as its replicas".to_owned())
    }

    /// Finds two IDs with equal replies that have no device file, but name a mount, a CDI device or an ID.
    fn judge_distinct_without_files(&self) -> Result<(), Violation> {
        let mut firsts = HashMap::new();
        for (id, given) in
            self.alone.iter().filter(|(_, given)| given.devices.is_empty() && !given.has_annotations)
        {
            let first: &String =
                firsts.entry((&given.variables, &given.mounts, &given.cdi_names)).or_insert(id);
            let names_a_device = !given.mounts.is_empty()
                || !given.cdi_names.is_empty()
                || given.variables.values().any(|value| self.alone.contains_key(value));
            if names_a_device && physical_id(first) != physical_id(id) {
                return Err(Violation(format!("{first:?} and {id:?} get the very same reply")));
            }
        }
        Ok(())
    }

    fn allocate(&mut self, ids: Vec<String>) -> Result<Given, Violation> {
        let reply = self
            .plugin
            .allocate(ids, self.admission.timeout, &self.admission.cancel)
            .map_err(|error| Violation(error.to_string()))?;
        check_paths(&reply)?;
        let mut given = Given {
            mounts: reply.mounts.iter().map(|mount| mount.host_path.clone()).collect(),
            variables: reply.envs.clone().into_iter().collect(),
            has_annotations: !reply.annotations.is_empty(),
            ..Given::default()
        };
        let allocation = Allocation::from(reply);
        if let Some(fault) = allocation.first_fault() {
            return Err(Violation(fault));
        }
        let device_files = allocation.device_files().map_err(|cause| Violation(cause.to_string()))?;
        let mut files: Vec<_> = device_files.into_iter().map(|file| file.path).collect();
        let names: Vec<_> = allocation.cdi_names().collect();
        files.extend(files_of(&names, &mut self.catalog, self.vendor_dirs)?);
        given.cdi_names = names.into_iter().map(str::to_owned).collect();
        given.devices = files.iter().filter_map(|file| DeviceNumber::at(file)).collect();
        given.first_file = files.into_iter().next();
        Ok(given)
    }
}

/// Lists the device files of these CDI devices. Each device must be defined, and the paths that it names must
/// exist.
pub fn files_of(
    names: &[&str],
    catalog: &mut Arc<Catalog>,
    vendor_dirs: &[PathBuf],
) -> Result<Vec<PathBuf>, Violation> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    // A plugin may write its spec during the call.
    *catalog = catalog.refreshed(vendor_dirs).map_err(|cause| Violation(cause.to_string()))?;
    let (edits, undefined) = catalog.resolve(names);
    if let Some(fault) = undefined.into_iter().next() {
        return Err(Violation(fault));
    }
    // A runtime needs no file on the host for a node whose type and numbers are given.
    let nodes = edits.device_nodes.iter().filter(|node| node.kind.is_empty() || node.major.is_none());
    let binds =
        edits.mounts.iter().filter(|mount| mount.options.iter().any(|option| option.ends_with("bind")));
    let mut needed = nodes.map(|node| node.on_host()).chain(binds.map(|mount| mount.host_path.as_str()));
    if let Some(missing) = needed.find(|path| !std::path::Path::new(path).exists()) {
        return Err(Violation(format!(
            "the CDI spec of {} names {missing}, which is not there",
            listed(names)
        )));
    }
    Ok(edits.device_nodes.iter().map(|node| node.on_host().into()).collect())
}

/// Checks that the paths in a reply are complete and do not collide. The daemon fills in a missing path from its
/// counterpart, but kubelet does not.
fn check_paths(reply: &ContainerAllocateResponse) -> Result<(), Violation> {
    let lacks_path = reply.devices.iter().any(|device| device.host_path.is_empty())
        || reply.mounts.iter().any(|mount| mount.host_path.is_empty() || mount.container_path.is_empty());
    if lacks_path {
        return Err(Violation("a device or a mount lacks a path".into()));
    }
    let devices = reply.devices.iter().map(|device| (&device.container_path, &device.host_path));
    let mounts = reply.mounts.iter().map(|mount| (&mount.container_path, &mount.host_path));
    let mut sources = HashMap::new();
    for (inside, source) in devices.chain(mounts).filter(|(inside, _)| !inside.is_empty()) {
        if let Some(other) = sources.insert(inside, source).filter(|other| *other != source) {
            return Err(Violation(format!("{other} and {source} would both be {inside} in the container")));
        }
    }
    Ok(())
}
