//! What clients and the journal are told about grants. It changes nothing.

use super::entry::Entry;
use super::forecast::Prospect;
use super::queue::{Obstacle, Request};
use super::supply::Supply;
use super::table::Table;
use crate::base::timestamp::{Now, Timestamp, in_two_units};
use crate::grants::Acquired;
use crate::grants::error::{Refusal, StepError};
use crate::grants::limits::Limits;
use crate::grants::parts::{resource_claim_views, volume_views};
use crate::grants::record::{Grant, Phase, User};
use crate::grants::wants::Wants;
use crate::plugins::devices::no_plugin;
use crate::storage::objects::Key;
use crate::telemetry::events::GrantSummary;
use crate::views::{ContainerView, GrantState, GrantView, Health, HeldDevice, ResourceClaimView, WantView};
use crate::workloads::cdi::device_name;
use crate::workloads::jobs::Job;

const MAX_DEVICES_IN_AN_EVENT: usize = 256;

pub struct Report<'a> {
    pub grants: &'a Table,
    pub supply: &'a Supply,
    pub now: Now,
}

impl Report<'_> {
    pub fn acquired(&self, entry: &Entry) -> Box<Acquired> {
        let environment = entry.spec.as_ref().and_then(|spec| spec.environment.as_deref());
        let paths = entry.grant.volumes().into_iter().flat_map(|part| part.host_paths());
        Box::new(Acquired {
            grant: self.view(entry),
            environment: environment.cloned().unwrap_or_default(),
            token: entry.grant.token(),
            host_paths: paths.map(|(_, path)| path.clone()).collect(),
            mark: entry.grant.job.as_ref().and_then(Job::mark),
        })
    }

    pub fn view(&self, entry: &Entry) -> GrantView {
        let grant = &entry.grant;
        let state = entry.state();
        let lack = entry.spec.as_ref().and_then(|spec| spec.lack.clone());
        let error = entry.latest_error().or_else(|| entry.hook_error()).or_else(|| lack.clone());
        let warnings = entry.spec.iter().flat_map(|spec| spec.warnings.clone());
        let containers = entry.running_containers();
        GrantView {
            state: if state == GrantState::Ready && lack.is_some() { GrantState::Preparing } else { state },
            standing: grant.standing,
            time_seconds: entry.time_limit.map(|limit| limit.time.as_secs_f64()),
            until: entry.time_limit.map(|limit| self.now.timestamp_at(limit.ends)),
            reason: self.reason_not_ready(entry),
            blocked_by: grant.blockers().to_vec(),
            error: error.or_else(|| self.supply.trouble(grant)),
            warnings: lack.into_iter().chain(warnings).collect(),
            devices: self.held(grant).collect(),
            volumes: volume_views(
                &grant.wants.volumes,
                grant.volumes().filter(|_| state != GrantState::Preparing),
            ),
            resource_claims: self.resource_claims(grant),
            pid: entry.running_command().map(|command| command.pid),
            lingering: entry.job.iter().flat_map(|job| job.survivors.listed.clone()).collect(),
            containers: containers
                .map(|it| ContainerView { id: it.id.clone(), pid: it.process.pid })
                .collect(),
            ..bare_view(&grant.name, &grant.user, &grant.wants, grant.acquired)
        }
    }

    pub fn waiting_view(&self, request: &Request, prospect: Prospect, limits: &Limits) -> GrantView {
        let reason = self.reason_to_wait(request);
        GrantView {
            standing: request.is_standing(),
            error: request.is_standing().then(|| reason.clone()),
            reason: Some(reason),
            time_seconds: request.time_limit(limits).map(|time| time.as_secs_f64()),
            position: Some(prospect.position),
            waits_for: prospect.waits_for,
            expected_start: prospect.start.map(|start| self.now.timestamp_of(start)),
            pid: request.command().map(|command| command.pid),
            ..bare_view(&request.name, &request.user, &request.wants, request.since)
        }
    }

    /// Why no container can start with it.
    pub fn reason_not_ready(&self, entry: &Entry) -> Option<String> {
        let error = entry.latest_error();
        match entry.state() {
            GrantState::Ready => entry.spec.as_ref()?.lack.clone().or_else(|| {
                let resource = self.supply.absent_starter(&entry.grant)?;
                Some(format!("it needs PreStartContainer, and {}", no_plugin(resource)))
            }),
            GrantState::Releasing if entry.is_in_use() && entry.time_is_up() => {
                Some(format!("its time is up, and it is still in use by {}", entry.users()))
            }
            GrantState::Releasing if entry.is_in_use() => {
                Some(format!("it is released, and still in use by {}", entry.users()))
            }
            GrantState::Releasing if error.is_none() && !entry.grant.blockers().is_empty() => {
                let waits = || format!("it is released, and waits for the hook {}", entry.awaited_hooks());
                Some(entry.hook_error().unwrap_or_else(waits))
            }
            GrantState::Releasing => error.or_else(|| Some("it is being released".to_owned())),
            _ => self
                .supply
                .trouble(&entry.grant)
                .or(error)
                .or_else(|| entry.task.as_ref()?.awaited.clone())
                .or_else(|| Some("it is being prepared".to_owned())),
        }
    }

    pub fn reason_to_wait(&self, request: &Request) -> String {
        let name = &request.name;
        match (&request.obstacle, &request.fault) {
            (Obstacle::Shortage(shortage), _) => {
                shortage.explain(self.supply, |holder| self.describe_holder(holder))
            }
            (Obstacle::TooManyGrants(limit), _) => format!("{limit}; release some"),
            (Obstacle::OverLimit(excess), _) => excess.to_string(),
            (Obstacle::TooLong(longest), _) => {
                let asked = in_two_units(request.time.unwrap_or_default());
                format!(
                    "the time limit of {} is {}, with {asked} asked for",
                    request.user.name,
                    in_two_units(*longest)
                )
            }
            (Obstacle::Absent, _) => "its client has yet to ask again since the daemon's start".to_owned(),
            (Obstacle::Behind(earlier), None) => {
                format!("{earlier} is ahead, and gets its DRA devices first")
            }
            (Obstacle::Leaver(grant), _) => {
                format!("the grant {grant} is still letting go of one of its claims")
            }
            (Obstacle::Fault | Obstacle::Behind(_), Some(fault)) => fault.error.clone(),
            (obstacle, _) => {
                let entry = self.grants.get(name);
                let is_stuck = *obstacle == Obstacle::NameTaken && entry.is_some_and(|it| it.fault.is_some());
                match entry.and_then(|entry| self.reason_not_ready(entry)) {
                    Some(reason) if is_stuck => format!("an earlier grant {name} is still there: {reason}"),
                    Some(reason) => format!("{name} is not ready: {reason}"),
                    None => format!("the name is taken by {}; release that", self.describe_holder(name)),
                }
            }
        }
    }

    /// Takes the result of a release's task, and returns a notice if the grant keeps anything.
    pub fn explain_release(
        &self,
        name: &str,
        result: Result<(), StepError>,
    ) -> Result<Option<String>, Refusal> {
        let Some(entry) = self.grants.get(name).filter(|entry| entry.grant.phase != Phase::Held) else {
            return result.map(|()| None).map_err(|error| Refusal::Failed(error.to_string()));
        };
        if let Err(error) = result {
            let needs_drivers = entry.grant.needs_drivers();
            let way_out = if needs_drivers { ". If the driver is gone for good, add --abandon" } else { "" };
            let error =
                format!("{name} is not wholly released yet, and that will be retried: {error}{way_out}");
            return Err(Refusal::Failed(error));
        }
        let users = entry.users();
        let hooks = entry.awaited_hooks();
        if !hooks.is_empty() {
            let first =
                if users.is_empty() { String::new() } else { format!("while in use by {users}, and ") };
            let trouble = entry.hook_error().map(|error| format!("; {error}")).unwrap_or_default();
            return Ok(Some(format!(
                "{name} keeps its devices {first}until the hook {hooks} has succeeded{trouble}"
            )));
        }
        let has_devices = entry.grant.has_devices() || entry.grant.claims().is_some();
        let kept = match (has_devices, entry.grant.wants.has_volumes()) {
            (_, false) => "devices",
            (true, true) => "devices and volumes",
            (false, true) => "volumes",
        };
        let notice = format!("{name} keeps its {kept} while in use by {users}; --force kills that first");
        Ok((!users.is_empty()).then_some(notice))
    }

    fn describe_holder(&self, name: &str) -> String {
        let Some(entry) = self.grants.get(name) else { return name.to_owned() };
        let user = &entry.grant.user.name;
        if entry.state() == GrantState::Releasing && entry.is_in_use() {
            format!("{name} ({user}; released, in use by {})", entry.users())
        } else if entry.is_lingering() {
            format!("{name} ({user}; its command has ended, and left {})", entry.users())
        } else if !entry.grant.blockers().is_empty() {
            format!("{name} ({user}; released, waiting for the hook {})", entry.awaited_hooks())
        } else {
            format!("{name} ({user})")
        }
    }

    pub fn summary(&self, grant: &Grant) -> GrantSummary {
        GrantSummary {
            name: grant.name.clone(),
            user: grant.user.name.clone(),
            devices: self.held(grant).take(MAX_DEVICES_IN_AN_EVENT).collect(),
            claims: grant.wants.volumes.claims().into_iter().map(Key::label).collect(),
            resource_claims: self.resource_claims(grant),
            skipped_hooks: grant.pending_hooks.iter().flat_map(|hooks| hooks.skipped.clone()).collect(),
        }
    }

    /// It lists every device, since a hook may have to wipe each.
    pub fn summary_for_hooks(&self, grant: &Grant) -> GrantSummary {
        GrantSummary { devices: self.held(grant).collect(), ..self.summary(grant) }
    }

    fn held(&self, grant: &Grant) -> impl Iterator<Item = HeldDevice> {
        grant.device_parts().flat_map(move |part| {
            part.held.iter().map(move |(id, numa_nodes)| HeldDevice {
                resource: part.resource.clone(),
                id: id.clone(),
                health: self.supply.health(&part.resource, id),
                numa_nodes: numa_nodes.clone(),
            })
        })
    }

    fn resource_claims(&self, grant: &Grant) -> Vec<ResourceClaimView> {
        resource_claim_views(&grant.wants.claims, grant.claims(), |device| self.supply.dra_health(device))
    }
}

pub fn want_views(wants: &Wants) -> Vec<WantView> {
    let request = wants.devices.iter().flat_map(|(resource, want)| {
        let view = |count, ids, selectors| WantView { resource: resource.clone(), count, ids, selectors };
        let has_plain = want.count > 0 || !want.ids.is_empty();
        let plain = has_plain.then(|| view(want.count, want.ids.iter().cloned().collect(), Vec::new()));
        let narrowed = want.narrowed.iter();
        let narrowed =
            narrowed.map(move |it| view(it.count, Vec::new(), it.selectors.iter().cloned().collect()));
        plain.into_iter().chain(narrowed)
    });
    request.collect()
}

fn bare_view(name: &str, user: &User, wants: &Wants, since: Timestamp) -> GrantView {
    GrantView {
        name: name.to_owned(),
        cdi_name: device_name(name),
        state: GrantState::Waiting,
        user: user.name.clone(),
        uid: user.uid,
        standing: false,
        since,
        time_seconds: None,
        until: None,
        position: None,
        waits_for: Vec::new(),
        expected_start: None,
        request: want_views(wants),
        devices: Vec::new(),
        volumes: volume_views(&wants.volumes, None),
        resource_claims: resource_claim_views(&wants.claims, None, |_| Health::Unknown),
        claim_templates: wants.templates.iter().map(ToString::to_string).collect(),
        fs_group: wants.volumes.group,
        pid: None,
        containers: Vec::new(),
        lingering: Vec::new(),
        blocked_by: Vec::new(),
        reason: None,
        error: None,
        warnings: Vec::new(),
    }
}
