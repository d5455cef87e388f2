//! The standing grants that the `--grant` flags declare, and how the grants are brought in line with them.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Core;
use super::entry::{Entry, Purpose};
use super::messages::Declared;
use super::queue::Request;
use super::supply::Supply;
use super::table::Table;
use crate::base::timestamp::Now;
use crate::grants::record::{Grant, Phase, User};
use crate::grants::wants::Wants;
use crate::views::GrantState;

pub struct Standing {
    /// They belong to this user.
    user: User,
    /// Its members may start containers with them.
    control_group: Option<u32>,
    /// Their names, as the flags have them.
    order: Vec<String>,
    wants: HashMap<String, Wants>,
    /// By resource, the devices that they ask for by ID.
    named: HashMap<String, BTreeSet<String>>,
}

impl Standing {
    pub fn new(user: User) -> Self {
        Self { user, control_group: None, order: Vec::new(), wants: HashMap::new(), named: HashMap::new() }
    }

    /// Of two with one name, the later wins.
    pub fn declare(&mut self, standing: Vec<(String, Wants)>, control_group: Option<u32>) {
        self.control_group = control_group;
        self.order = standing.iter().map(|(name, _)| name.clone()).collect();
        self.wants = standing.into_iter().collect();
        self.named.clear();
        for (resource, want) in self.wants.values().flat_map(|wants| &wants.devices) {
            self.named.entry(resource.clone()).or_default().extend(want.ids.iter().cloned());
        }
    }

    pub fn control_group(&self) -> Option<u32> {
        self.control_group
    }

    pub fn has(&self, name: &str) -> bool {
        self.wants.contains_key(name)
    }

    pub fn named_devices(&self, resource: &str) -> &BTreeSet<String> {
        static NONE: BTreeSet<String> = BTreeSet::new();
        self.named.get(resource).unwrap_or(&NONE)
    }

    /// An ordinary grant counts too, if it is just what the flags would make.
    pub fn declares(&self, grant: &Grant) -> bool {
        let could_be_ours = grant.user.uid == self.user.uid && grant.command.is_none();
        self.wants.get(&grant.name) == Some(&grant.wants) && (grant.standing || could_be_ours)
    }

    /// Whether the flags still ask for this, and no grant meets it.
    pub fn is_unmet(&self, request: &Request, grants: &Table) -> bool {
        let meets_it = |entry: &Entry| {
            let is_under_way = matches!(entry.purpose(), Some(Purpose::Acquire(_)));
            entry.grant.standing && !entry.is_undeclared && (entry.grant.phase == Phase::Held || is_under_way)
        };
        self.wants.get(&request.name) == Some(&request.wants)
            && !grants.get(&request.name).is_some_and(meets_it)
    }

    /// `None` unless the flags declare a grant of this name.
    fn request(&self, name: &str, now: Now, supply: &Supply) -> Option<Request> {
        let mut request =
            Request::new(name.to_owned(), self.wants.get(name)?.clone(), self.user.clone(), now, None);
        request.amounts = supply.amounts_of(&request.wants);
        Some(request)
    }
}

impl Core {
    /// Takes other declarations while the daemon runs, with the result that a restart would have.
    pub(super) fn redeclare(&mut self, Declared { standing, control_group, limits }: Declared) {
        self.limits = limits;
        let has_other_group = self.standing.control_group != control_group;
        self.standing.declare(standing, control_group);
        for name in self.grants.names_where(|_| true) {
            let Some(entry) = self.grants.get_mut(&name) else { continue };
            let is_declared = self.standing.declares(&entry.grant);
            let is_held = entry.grant.phase == Phase::Held && entry.state() != GrantState::Releasing;
            if entry.grant.standing && !is_declared {
                entry.is_undeclared = true;
            } else if is_declared && is_held {
                entry.is_unsaved |= !entry.grant.standing;
                // Others may now read its spec.
                entry.spec_is_stale |= has_other_group || !entry.grant.standing;
                entry.grant.standing = true;
                self.supply.book_for_good(&entry.grant);
                self.charge_as_recorded(&name);
            }
            self.lengthen_time(&name);
            self.review_time_limit(&name);
            self.advance(&name);
        }
        self.queue
            .withdraw(|request| request.is_standing() && !self.standing.is_unmet(request, &self.grants));
        self.request_standing();
    }

    /// Queues a request for each standing grant that is neither held nor on its way, in the order declared.
    pub(super) fn request_standing(&mut self) {
        let queued = self.queue.iter().filter(|request| request.is_standing());
        let mut seen: HashSet<_> = queued.map(|request| &request.name).collect();
        let names = self.standing.order.iter().filter(|name| seen.insert(name));
        let requests = names.filter_map(|name| self.standing.request(name, self.now, &self.supply));
        let unmet = requests.filter(|request| self.standing.is_unmet(request, &self.grants)).collect();
        self.queue.add_standing(unmet);
    }

    /// For a standing grant that has given its devices back. It goes ahead of the requests that wait for them.
    /// If it is then in the queue twice, serving the queue drops the later request.
    pub(super) fn request_standing_again(&mut self, name: &str) {
        if let Some(request) = self.standing.request(name, self.now, &self.supply) {
            self.queue.add_first(request);
        }
    }
}
