//! Works out whether this daemon is a member of the cluster and what troubles it has, and tells the other owners, the
//! journal and `status`.

use std::time::{Duration, Instant};

use super::node::{kubelet_version, labels_of};
use super::writes::{HOST, LeaseState};
use super::{Publisher, Task};
use crate::kube::{ApiError, Membership};
use crate::telemetry::events::Event;
use crate::views::ClusterView;

/// A trouble is announced only once it has lasted this long. A server that has just started refuses everyone until it
/// has read its roles.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(5);

pub struct Trouble {
    error: ApiError,
    since: Instant,
    is_announced: bool,
}

impl Publisher {
    pub(super) fn note_trouble(&mut self, topic: String, error: Option<ApiError>) {
        let Some(error) = error else {
            self.troubles.remove(&topic);
            return;
        };
        let earlier = self.troubles.remove(&topic).filter(|earlier| earlier.error.message == error.message);
        let mut trouble = earlier.unwrap_or(Trouble { error, since: Instant::now(), is_announced: false });
        if !trouble.is_announced
            && trouble.since.elapsed() >= ANNOUNCE_AFTER
            && !self.is_part_of_outage(&trouble.error)
        {
            trouble.is_announced = true;
            self.events.emit(Event::DaemonDegraded { error: format!("{topic}: {}", trouble.error) });
        }
        self.troubles.insert(topic, trouble);
    }

    /// Whether the error is already reported as the outage. One cause gets only one line.
    fn is_part_of_outage(&self, error: &ApiError) -> bool {
        self.outage.as_ref().is_some_and(|outage| {
            error.is_outage() || *outage == error.message || matches!(self.membership, Membership::Barred(_))
        })
    }

    /// Why this daemon must leave the Node alone.
    fn rival(&self) -> Option<String> {
        let name = &self.cluster.node_name;
        if let Some(version) = self.node().and_then(kubelet_version) {
            return Some(format!(
                "kubelet {version} maintains the Node {name}; choose another --node-name, or delete the Node if \
                 that kubelet is gone for good"
            ));
        }
        let Some(LeaseState::Theirs { lease, .. }) = &self.lease else { return None };
        let host =
            lease["metadata"]["annotations"][HOST].as_str().map(|host| format!("another daemon, on {host},"));
        Some(format!(
            "{} holds the Lease of the Node {name}; choose another --node-name, or stop that and wait {}s",
            host.unwrap_or_else(|| lease["spec"]["holderIdentity"].to_string()),
            lease["spec"]["leaseDurationSeconds"]
        ))
    }

    pub(super) fn announce(&mut self) {
        let node = self.node().filter(|_| self.lease.is_some());
        let membership = match (self.rival(), node, &self.membership) {
            (Some(rival), ..) => Membership::Barred(rival),
            (None, Some(node), _) => Membership::Joined(labels_of(node)),
            // The Node is being made again.
            (None, None, Membership::Joined(_)) => self.membership.clone(),
            (None, None, _) => self
                .troubles
                .values()
                .next()
                .map_or(Membership::Joining, |it| Membership::Barred(it.error.to_string())),
        };
        if membership != self.membership {
            for listener in &self.listeners {
                listener(membership.clone());
            }
            self.membership = membership;
        }

        let outage = match &self.membership {
            Membership::Joining => return,
            Membership::Barred(reason) => Some(reason.clone()),
            Membership::Joined(_) => self.troubles.get(&Task::Lease.topic()).map(|it| it.error.to_string()),
        };
        match (std::mem::replace(&mut self.outage, outage.clone()), outage) {
            (None, Some(error)) => self.events.emit(Event::ClusterUnavailable { error }),
            (Some(_), None) => {
                self.events.emit(Event::ClusterRecovered);
                self.hasten(Task::Node);
                self.hasten(Task::CsiNode);
            }
            _ => {}
        }
    }

    pub(super) fn view(&self) -> ClusterView {
        let is_member = matches!(self.membership, Membership::Joined(_));
        let troubles = self.troubles.iter().map(|(topic, trouble)| (topic, &trouble.error));
        let troubles = troubles.filter(|(_, error)| !self.is_part_of_outage(error));
        let conflicts =
            self.node().filter(|_| is_member).into_iter().flat_map(|node| self.offer.conflicts(node));
        ClusterView {
            server: self.cluster.api.server.to_string(),
            node: self.cluster.node_name.to_string(),
            connected: is_member && self.outage.is_none(),
            error: self.outage.clone(),
            problems: troubles.map(|(topic, error)| format!("{topic}: {error}")).chain(conflicts).collect(),
        }
    }
}
