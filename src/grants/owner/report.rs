//! What clients and the journal are told about grants.

use super::admission::Obstacle;
use super::entry::Entry;
use super::{Owner, Request};
use crate::base::text::listed;
use crate::base::timestamp::Timestamp;
use crate::grants::record::{Grant, Phase, User};
use crate::grants::wants::Wants;
use crate::grants::{Acquired, claims, mounts};
use crate::plugins::devices::no_plugin;
use crate::storage::objects::Key;
use crate::telemetry::events::{Event, GrantSummary};
use crate::views::{ContainerView, GrantState, GrantView, Health, HeldDevice, WantView};
use crate::workloads::cdi::device_name;
use crate::workloads::jobs::Job;

const MAX_DEVICES_IN_AN_EVENT: usize = 256;

impl Owner {
    pub(super) fn views(&self, name: Option<&str>) -> Vec<GrantView> {
        let mut views: Vec<_> = match name {
            Some(name) => self.grants.get(name).into_iter().map(|entry| self.view(entry)).collect(),
            None => self.grants.values().map(|entry| self.view(entry)).collect(),
        };
        let waiting = self.queue.iter().filter(|request| request.obstacle != Obstacle::Twin);
        let wanted = waiting.filter(|request| name.is_none_or(|name| name == request.name));
        views.extend(wanted.map(|request| self.waiting_view(request)));
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    pub(super) fn acquired(&self, entry: &Entry) -> Acquired {
        let environment = entry.spec.as_ref().and_then(|spec| spec.environment.as_deref());
        Acquired {
            grant: self.view(entry),
            environment: environment.cloned().unwrap_or_default(),
            mark: entry.grant.job.as_ref().and_then(Job::mark),
        }
    }

    fn view(&self, entry: &Entry) -> GrantView {
        let (grant, state, spec) = (&entry.grant, entry.state(), entry.spec.as_ref());
        let fault = entry.latest_error();
        let lack = spec.and_then(|spec| spec.lack.clone());
        GrantView {
            state: if state == GrantState::Ready && lack.is_some() { GrantState::Preparing } else { state },
            standing: grant.standing,
            reason: self.reason_not_ready(entry),
            blocked_by: grant.owed().to_vec(),
            error: fault
                .or_else(|| entry.hook_error())
                .or_else(|| lack.clone())
                .or_else(|| self.trouble(grant)),
            warnings: lack
                .into_iter()
                .chain(spec.into_iter().flat_map(|spec| spec.warnings.clone()))
                .collect(),
            devices: self.held(grant).collect(),
            volumes: mounts::views(
                &grant.wants.volumes,
                grant.volumes().filter(|_| state != GrantState::Preparing),
            ),
            resource_claims: self.claim_views(grant),
            pid: entry.running_command().map(|command| command.pid),
            lingering: entry.job.iter().flat_map(|job| job.survivors.clone()).collect(),
            containers: entry
                .running_containers()
                .map(|it| ContainerView { id: it.id.clone(), pid: it.process.pid })
                .collect(),
            ..bare_view(&grant.name, &grant.user, &grant.wants, grant.acquired)
        }
    }

    fn waiting_view(&self, request: &Request) -> GrantView {
        let (reason, standing) = (self.reason_to_wait(request), request.client.is_none());
        GrantView {
            standing,
            error: standing.then(|| reason.clone()),
            reason: Some(reason),
            pid: request.command().map(|command| command.pid),
            ..bare_view(&request.name, &request.user, &request.wants, request.since)
        }
    }

    /// Why no container can start with it.
    pub(super) fn reason_not_ready(&self, entry: &Entry) -> Option<String> {
        let fault = entry.latest_error();
        match entry.state() {
            GrantState::Ready => entry.spec.as_ref()?.lack.clone().or_else(|| {
                Some(format!(
                    "it needs PreStartContainer, and {}",
                    no_plugin(self.absent_starter(&entry.grant)?)
                ))
            }),
            GrantState::Releasing if entry.is_in_use() => {
                Some(format!("it is released, and still in use by {}", entry.users()))
            }
            GrantState::Releasing if fault.is_none() && !entry.grant.owed().is_empty() => entry
                .hook_error()
                .or_else(|| Some(format!("it is released, and waits for the hook {}", entry.owed_hooks()))),
            GrantState::Releasing => fault.or_else(|| Some("it is being released".to_owned())),
            _ => self.trouble(&entry.grant).or(fault).or_else(|| Some("it is being prepared".to_owned())),
        }
    }

    /// Takes the result of a release's task, and returns a notice if the grant keeps anything.
    pub(super) fn explain_release(
        &self,
        name: &str,
        result: Result<(), String>,
    ) -> Result<Option<String>, String> {
        let Some(entry) = self.grants.get(name).filter(|entry| entry.grant.phase != Phase::Held) else {
            return result.map(|()| None);
        };
        let (users, has_volumes) = (entry.users(), entry.grant.wants.has_volumes());
        let way_out = if entry.grant.wants.needs_drivers() {
            ". If the driver is gone for good, add --abandon"
        } else {
            ""
        };
        result.map_err(|error| {
            format!("{name} is not wholly released yet, and that will be retried: {error}{way_out}")
        })?;
        let hooks = entry.owed_hooks();
        if !hooks.is_empty() {
            let first =
                if users.is_empty() { String::new() } else { format!("while in use by {users}, and ") };
            let trouble = entry.hook_error().map(|error| format!("; {error}")).unwrap_or_default();
            return Ok(Some(format!(
                "{name} keeps its devices {first}until the hook {hooks} has succeeded{trouble}"
            )));
        }
        let kept = match (entry.grant.has_devices(), has_volumes) {
            (_, false) => "devices",
            (true, true) => "devices and volumes",
            (false, true) => "volumes",
        };
        Ok((!users.is_empty())
            .then(|| format!("{name} keeps its {kept} while in use by {users}; --force kills that first")))
    }

    pub(super) fn describe_holder(&self, name: &str) -> String {
        match self.grants.get(name) {
            Some(entry) if entry.state() == GrantState::Releasing && entry.is_in_use() => {
                format!("{name} ({}; released, in use by {})", entry.grant.user.name, entry.users())
            }
            Some(entry) if entry.is_lingering() => {
                format!(
                    "{name} ({}; its command has ended, and left {})",
                    entry.grant.user.name,
                    entry.users()
                )
            }
            Some(entry) if !entry.grant.owed().is_empty() => {
                format!(
                    "{name} ({}; released, waiting for the hook {})",
                    entry.grant.user.name,
                    entry.owed_hooks()
                )
            }
            Some(entry) => format!("{name} ({})", entry.grant.user.name),
            None => name.to_owned(),
        }
    }

    /// The resource, if any, whose plugin is away and has asked for PreStartContainer.
    pub(super) fn absent_starter<'a>(&self, grant: &'a Grant) -> Option<&'a String> {
        let starters = grant.device_parts().filter(|part| part.pre_start);
        starters.map(|part| &part.resource).find(|resource| !self.allocators.contains_key(*resource))
    }

    pub(super) fn held<'a>(&'a self, grant: &'a Grant) -> impl Iterator<Item = HeldDevice> + 'a {
        grant.device_parts().flat_map(move |part| {
            part.held.iter().map(move |(id, numa_nodes)| HeldDevice {
                resource: part.resource.clone(),
                id: id.clone(),
                health: self.health(&part.resource, id),
                numa_nodes: numa_nodes.clone(),
            })
        })
    }

    /// What is wrong with its devices.
    pub(super) fn trouble(&self, grant: &Grant) -> Option<String> {
        let mut resources = grant.device_parts().map(|part| &part.resource);
        if let Some(resource) = resources.find(|resource| !self.allocators.contains_key(*resource)) {
            return Some(no_plugin(resource));
        }
        let ill = grant.devices().filter_map(|(resource, id)| match self.health(resource, id) {
            Health::Healthy => None,
            Health::Unhealthy => Some(format!("device {id} of {resource} is unhealthy")),
            Health::Missing | Health::Unknown => Some(format!("device {id} of {resource} is missing")),
        });
        Some(listed(ill)).filter(|ill| !ill.is_empty()).or_else(|| self.claim_trouble(grant))
    }

    pub(super) fn announce_health(&mut self, name: &str) {
        let Some(entry) = self.grants.get(name).filter(|entry| entry.grant.phase != Phase::Acquiring) else {
            return;
        };
        let trouble = self.trouble(&entry.grant);
        if trouble != entry.announced {
            let grant = self.summary(&entry.grant);
            self.around.events.emit(match trouble.clone() {
                Some(error) => Event::GrantDegraded { grant, error },
                None => Event::GrantRecovered(grant),
            });
            self.grants.entry(name.to_owned()).and_modify(|entry| entry.announced = trouble);
        }
    }

    pub(super) fn summary(&self, grant: &Grant) -> GrantSummary {
        let devices = self.held(grant).take(MAX_DEVICES_IN_AN_EVENT).collect();
        let claims = grant.wants.volumes.claims().into_iter().map(Key::label).collect();
        let skipped_hooks = grant.dues.iter().flat_map(|dues| dues.skipped.clone()).collect();
        GrantSummary {
            name: grant.name.clone(),
            user: grant.user.name.clone(),
            devices,
            claims,
            resource_claims: self.claim_views(grant),
            skipped_hooks,
        }
    }
}

fn bare_view(name: &str, user: &User, wants: &Wants, since: Timestamp) -> GrantView {
    let request = wants.devices.iter().map(|(resource, want)| WantView {
        resource: resource.clone(),
        count: want.count,
        ids: want.ids.iter().cloned().collect(),
    });
    GrantView {
        name: name.to_owned(),
        cdi_name: device_name(name),
        state: GrantState::Waiting,
        user: user.name.clone(),
        uid: user.uid,
        standing: false,
        since,
        request: request.collect(),
        devices: Vec::new(),
        volumes: mounts::views(&wants.volumes, None),
        resource_claims: claims::views(&wants.claims, None, |_| Health::Unknown),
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
