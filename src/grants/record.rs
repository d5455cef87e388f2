//! A grant and a waiting request as the store holds them, in JSON. Every later release must read these records: a change to any type
//! in them needs a default for old records, or a migration.

use std::ffi::CString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::core::{Amounts, Moved};
use super::parts::{ClaimPart, DevicePart, Part, VolumePart};
use super::wants::Wants;
use crate::base::timestamp::Timestamp;
use crate::dra::DeviceId;
use crate::views::{Blocker, Ending, HoldView};
use crate::workloads::jobs::{Cgroup, Job, Process};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// The grant is only an intent, and no client has been told that it has it. After a crash it is undone.
    Acquiring,
    Held,
    /// The grant keeps its parts until nothing runs with it, and is then undone.
    Released,
}

/// Who has asked for a grant. That decides when it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Asker {
    /// A command or the flag file.
    #[default]
    User,
    /// A container's runtime, which is the grant's `command`. The grant ends when nothing runs with it any more.
    Runtime,
    /// The volume driver, which releases the grant itself. It also ends at a reboot.
    VolumeDriver,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub name: String,
    /// As they were when the user asked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<u32>,
}

impl User {
    /// May block on a directory service.
    pub fn look_up(uid: u32) -> Self {
        let Ok(Some(entry)) = nix::unistd::User::from_uid(uid.into()) else {
            return Self { uid, name: uid.to_string(), groups: Vec::new() };
        };
        // The groups come from the machine's database and not from the process, which may have dropped some.
        let groups =
            CString::new(&*entry.name).ok().and_then(|name| nix::unistd::getgrouplist(&name, entry.gid).ok());
        let groups = groups.into_iter().flatten().map(|group| group.as_raw()).collect();
        Self { uid, name: entry.name, groups }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub process: Process,
    /// Who started it.
    #[serde(default)]
    pub user: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub name: String,
    /// The ID tells the grant from other grants that have had its name. It is never zero.
    pub id: u64,
    pub phase: Phase,
    pub user: User,
    pub standing: bool,
    #[serde(default)]
    pub asker: Asker,
    pub acquired: Timestamp,
    pub wants: Wants,
    pub parts: Vec<Part>,
    /// The boot in which its parts were prepared, and to which its processes belong.
    pub boot: String,
    /// The command of a job, or a container's runtime. A job's grant is released once this process and the rest of
    /// its `job` are gone.
    pub command: Option<Process>,
    #[serde(default)]
    pub job: Option<Job>,
    /// Some of these containers may have ended. An exit is not committed, since it can be detected again.
    pub containers: Vec<Container>,
    /// It is set once the grant is released.
    #[serde(rename = "dues")]
    pub pending_hooks: Option<PendingHooks>,
    #[serde(default)]
    pub timing: Timing,
    /// It is set once the grant is released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
    /// What the history is to have of it. It is set once nothing runs with the released grant, before its parts go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<HoldView>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Timing {
    /// What `--time` has asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked: Option<Duration>,
    /// Its user's limit when it was acquired.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest: Option<Duration>,
    pub waited: Duration,
    /// When it was handed out, counted from the grant's `boot`.
    pub began_millis: i64,
}

/// A request that waits. Its times in milliseconds are counted from its `boot`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ticket {
    pub name: String,
    pub user: User,
    pub wants: Wants,
    pub time: Option<Duration>,
    pub asker: Asker,
    /// It is unset for a client in another PID namespace.
    pub pid: Option<i32>,
    /// Where a job's command waits.
    pub cgroup: Option<Cgroup>,
    pub boot: String,
    pub since: Timestamp,
    pub arrival: u64,
    pub moved: Moved,
    pub queued_millis: i64,
    pub first_since_millis: Option<i64>,
}

/// The blocking hooks that must succeed before a released grant's devices are free.
#[derive(Clone, Serialize, Deserialize)]
pub struct PendingHooks {
    #[serde(serialize_with = "Timestamp::in_microseconds")]
    pub released: Timestamp,
    #[serde(rename = "owed")]
    pub remaining: Vec<Blocker>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Blocker>,
}

impl Grant {
    pub fn device_parts(&self) -> impl DoubleEndedIterator<Item = &DevicePart> {
        self.parts.iter().filter_map(Part::devices)
    }

    /// The command, if the grant is a job's.
    pub fn job_command(&self) -> Option<Process> {
        self.command.filter(|_| self.asker == Asker::User)
    }

    /// Whether it is a runtime's, and the runtime has yet to name the container's process.
    pub fn awaits_its_container(&self) -> bool {
        self.asker == Asker::Runtime && self.containers.is_empty()
    }

    pub fn has_devices(&self) -> bool {
        self.device_parts().next().is_some()
    }

    /// Whether every member may start containers with it. That is so if it has only devices, of plugins or of classes.
    pub fn is_for_all_members(&self) -> bool {
        let Wants { claims, templates, .. } = &self.wants;
        self.standing && !self.wants.has_volumes() && claims.is_empty() && templates.is_empty()
    }

    /// What it counts for, as far as its parts are known.
    pub fn amounts(&self) -> Amounts {
        let mut amounts = self.claims().map(ClaimPart::amounts).unwrap_or_default();
        amounts.extend(self.device_parts().map(|part| (part.resource.clone(), part.held.len())));
        amounts
    }

    /// The blocking bindings that have yet to succeed for it.
    pub fn blockers(&self) -> &[Blocker] {
        self.pending_hooks.as_ref().map_or(&[], |hooks| &hooks.remaining)
    }

    /// Whether it has been handed out in this boot, so that processes may run with it.
    pub fn may_be_in_use(&self, boot: &str) -> bool {
        self.boot == boot && self.phase != Phase::Acquiring
    }

    pub fn volumes(&self) -> Option<&VolumePart> {
        self.parts.iter().find_map(Part::volumes)
    }

    pub fn volumes_mut(&mut self) -> Option<&mut VolumePart> {
        self.parts.iter_mut().find_map(|part| if let Part::Volumes(part) = part { Some(part) } else { None })
    }

    pub fn claims(&self) -> Option<&ClaimPart> {
        self.parts.iter().find_map(Part::claims)
    }

    pub fn claim_devices(&self) -> impl Iterator<Item = &DeviceId> {
        self.claims().into_iter().flat_map(ClaimPart::devices)
    }

    /// Whether it has volumes or resource claims, which drivers may take long to set up and to undo.
    pub fn needs_drivers(&self) -> bool {
        self.parts.iter().any(|part| part.devices().is_none())
    }

    /// Pairs of resource and device ID.
    pub fn devices(&self) -> impl Iterator<Item = (&String, &String)> {
        self.device_parts().flat_map(|part| part.held.keys().map(|id| (&part.resource, id)))
    }

    /// The pairs of resource and device ID that the store keeps from other grants. A grant that is only an intent
    /// holds none.
    pub fn holds(&self) -> Vec<(String, String)> {
        let devices = self.devices().filter(|_| self.phase != Phase::Acquiring);
        devices.map(|(resource, id)| (resource.clone(), id.clone())).collect()
    }

    pub fn devices_of(&mut self, resource: &str) -> Option<&mut DevicePart> {
        self.parts.iter_mut().filter_map(Part::devices_mut).find(|part| part.resource == resource)
    }

    /// The number that a container must present to start. It changes when volumes are mounted again, since a
    /// container that was made before that may have an empty directory in place of a volume. It is never zero.
    pub fn token(&self) -> u64 {
        self.id.wrapping_add(self.volumes().map_or(0, |part| part.preparations)).max(1)
    }

    pub fn drop_devices(&mut self) {
        self.parts.retain(|part| part.devices().is_none());
    }

    pub fn processes(&self) -> impl Iterator<Item = Process> {
        self.command.into_iter().chain(self.containers.iter().map(|container| container.process))
    }
}
