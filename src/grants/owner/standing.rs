//! Brings the grants in line with the `--grant` flags.

use std::collections::HashSet;

use super::entry::{Entry, Purpose};
use super::{Owner, Request};
use crate::grants::record::{Grant, Phase};
use crate::grants::wants::Wants;
use crate::views::{GrantState, Health};

impl Owner {
    /// Takes other declarations while the daemon runs, with the result that a restart would have.
    pub(super) fn redeclare(&mut self, standing: &[(String, Wants)], control_group: Option<u32>) {
        let is_regrouped = std::mem::replace(&mut self.control_group, control_group) != control_group;
        self.declare(standing);
        for name in self.grants.keys().cloned().collect::<Vec<_>>() {
            let is_declared = self.is_declared(&self.grants[&name].grant);
            let Some(entry) = self.grants.get_mut(&name) else { continue };
            if entry.grant.standing && !is_declared {
                entry.is_undeclared = true;
                self.advance(&name);
            } else if is_declared
                && entry.grant.phase == Phase::Held
                && entry.state() != GrantState::Releasing
            {
                entry.is_adopted |= !entry.grant.standing;
                // Others may now read its spec.
                entry.spec_is_stale |= is_regrouped || !entry.grant.standing;
                entry.grant.standing = true;
                for (resource, id) in entry.grant.devices() {
                    self.stocks.entry(resource.clone()).or_default().keep(id);
                }
                self.advance(&name);
            }
        }
        let mut queue = std::mem::take(&mut self.queue);
        queue.retain(|request| request.client.is_some() || self.is_owed(request));
        self.queue = queue;
        self.request_standing(standing);
    }

    /// Of two with one name, the later wins.
    pub(super) fn declare(&mut self, standing: &[(String, Wants)]) {
        self.standing = standing.iter().cloned().collect();
        self.named.clear();
        for (resource, want) in self.standing.values().flat_map(|wants| &wants.devices) {
            self.named.entry(resource.clone()).or_default().extend(want.ids.iter().cloned());
        }
    }

    /// An ordinary grant counts too, if it is just what the flags would make.
    pub(super) fn is_declared(&self, grant: &Grant) -> bool {
        self.standing.get(&grant.name) == Some(&grant.wants)
            && (grant.standing || (grant.user.uid == self.daemon_user.uid && grant.command.is_none()))
    }

    /// Queues a request for each that is neither held nor on its way, in the order declared. As at a start,
    /// they come before the clients.
    pub(super) fn request_standing(&mut self, standing: &[(String, Wants)]) {
        let queued = self.queue.iter().filter(|request| request.client.is_none());
        let mut seen: HashSet<_> = queued.map(|request| request.name.clone()).collect();
        let first_client = self.queue.iter().position(|request| request.client.is_some());
        let mut clients = self.queue.split_off(first_client.unwrap_or(self.queue.len()));
        for (name, _) in standing.iter().filter(|(name, _)| seen.insert(name.clone())) {
            let request = self.standing_request(name).filter(|request| self.is_owed(request));
            self.queue.extend(request);
        }
        self.queue.append(&mut clients);
    }

    /// `None` unless the flags declare a grant of this name.
    pub(super) fn standing_request(&self, name: &str) -> Option<Request> {
        Some(Request::new(name.to_owned(), self.standing.get(name)?.clone(), self.daemon_user.clone(), None))
    }

    /// For one that has given its devices back. It goes ahead of the requests that wait for them. Serving the
    /// queue drops the later of two such requests.
    pub(super) fn request_standing_again(&mut self, name: &str) {
        if let Some(request) = self.standing_request(name) {
            self.queue.push_front(request);
        }
    }

    /// Whether an idle standing grant has a broken device of our choice, and enough others are free.
    pub(super) fn should_replace_devices(&self, entry: &Entry) -> bool {
        let grant = &entry.grant;
        if !grant.standing || grant.phase != Phase::Held || entry.is_in_use() {
            return false;
        }
        let mut has_broken_device = false;
        for part in grant.device_parts() {
            let (Some(stock), Some(want)) =
                (self.stocks.get(&part.resource), grant.wants.devices.get(&part.resource))
            else {
                return false;
            };
            let broken: Vec<_> = part.held.keys().filter(|id| stock.health(id) != Health::Healthy).collect();
            // Its release also frees the IDs that lead to its files, such as the new name of a replugged device.
            let is_healthy_alias = |(resource, id): &&(String, String)| {
                *resource == part.resource && stock.health(id) == Health::Healthy
            };
            let free = stock.free() + entry.aliases.iter().filter(is_healthy_alias).count();
            if broken.len() > free || broken.iter().any(|id| want.ids.contains(*id)) {
                return false;
            }
            has_broken_device |= !broken.is_empty();
        }
        has_broken_device
    }

    /// Whether the flags still ask for this, and no grant meets it.
    pub(super) fn is_owed(&self, request: &Request) -> bool {
        let meets_it = |entry: &Entry| {
            let is_under_way = matches!(entry.task, Some(Purpose::Acquire(_)));
            entry.grant.standing && !entry.is_undeclared && (entry.grant.phase == Phase::Held || is_under_way)
        };
        self.standing.get(&request.name) == Some(&request.wants)
            && !self.grants.get(&request.name).is_some_and(meets_it)
    }
}
