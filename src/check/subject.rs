//! One plugin under the check.

use super::admission::{Arrival, Contact};
use super::host::TYPES;
use super::lists::Lists;
use super::rules::Rule;
use crate::check::rules::Violation;
use crate::plugins::csi::Csi;
use crate::plugins::devices::DevicePlugin;
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::plugins::registration::{Progress, SocketReport};
use crate::views::Route;

pub struct Subject {
    pub arrival: Arrival,
    /// The number of the arrival, or 0 while the plugin has not reached a handler.
    pub number: u64,
    pub lists: Lists,
    /// How the latest handshake has ended. A refusal counts as a handshake that went well.
    handshake: Option<Result<(), Violation>>,
}

impl Subject {
    pub fn new(arrival: Arrival, number: u64) -> Self {
        let handshake = (arrival.route == Route::RegisterCall).then_some(Ok(()));
        Self { arrival, number, lists: Lists::default(), handshake }
    }

    /// Takes a new arrival of the same plugin. The failures are kept, since registering again must not clear the
    /// faults of the lists that the plugin has sent.
    pub fn replace(&mut self, mut arrival: Arrival, number: u64) {
        for (rule, reason) in self.arrival.verdicts.failures().filter(|_| self.arrival.contact.is_some()) {
            arrival.verdicts.judge(rule, Err(Violation(reason.to_owned())));
        }
        self.arrival = arrival;
        self.number = number;
        self.lists = Lists::default();
    }

    pub fn note_handshake(&mut self, SocketReport { identity, progress, .. }: SocketReport) {
        if let Some(identity) = identity.filter(|_| self.number == 0) {
            self.arrival.identity = identity;
        }
        match progress {
            Progress::Registering => {}
            // A registrar exits when it is refused, which is no further fault.
            _ if self.is_refused() => self.handshake = Some(Ok(())),
            Progress::Failing { refused: false, error, .. } => self.handshake = Some(Err(Violation(error))),
            Progress::Failing { .. } => self.handshake = None,
            Progress::Registered => self.handshake = Some(Ok(())),
        }
    }

    /// Whether waiting longer would tell nothing more. A broken handshake is waited for, since kubelet retries it.
    pub fn is_settled(&self) -> bool {
        self.handshake == Some(Ok(())) && !self.lacks_list()
    }

    pub fn is_registered(&self) -> bool {
        self.handshake == Some(Ok(())) && self.arrival.contact.is_some()
    }

    /// Whether the plugin has registered and, if it is a device plugin, has sent a list.
    pub fn serves(&self) -> bool {
        self.is_registered()
            && (self.lists.healthy.is_some() || !matches!(self.arrival.contact, Some(Contact::Device(_))))
    }

    /// Why it does not serve.
    pub fn trouble(&self) -> &str {
        match (self.arrival.verdicts.failures().next(), &self.handshake) {
            (Some((_, reason)), _) => reason,
            (_, Some(Err(error))) => &error.0,
            _ if self.lacks_list() => "it registers, but sends no list",
            _ => "its handshake has not ended",
        }
    }

    fn lacks_list(&self) -> bool {
        matches!(self.arrival.contact, Some(Contact::Device(_))) && !self.lists.has_answered()
    }

    fn has_answered(&self) -> bool {
        self.arrival.identity != Default::default()
    }

    fn has_known_type(&self) -> bool {
        TYPES.contains(&&*self.arrival.identity.plugin_type)
    }

    fn is_refused(&self) -> bool {
        if self.number == 0 {
            self.has_answered() && !self.has_known_type()
        } else {
            self.arrival.contact.is_none()
        }
    }

    /// Gives the verdicts on the handshake, once the wait for it is over.
    pub fn judge_handshake(&mut self) {
        if self.arrival.route == Route::RegisterCall {
            return;
        }
        let has_answered = self.has_answered();
        let has_known_type = self.has_known_type();
        let Arrival { identity, verdicts, contact, .. } = &mut self.arrival;
        let handshake =
            self.handshake.clone().unwrap_or_else(|| Err(Violation("the handshake has not ended".into())));
        if !has_answered {
            return verdicts.judge(Rule::GetInfo, handshake.map(|()| String::new()));
        }
        verdicts.judge(Rule::GetInfo, Ok("it answers within 1s".to_owned()));
        let name = &identity.plugin_type;
        let known = has_known_type.then(|| "kubelet has a handler for it".to_owned());
        verdicts.judge(
            Rule::Type,
            known.ok_or_else(|| Violation(format!("kubelet has no handler for the type {name:?}"))),
        );
        if contact.is_some() {
            verdicts
                .judge(Rule::Notify, handshake.map(|()| "it takes the news of its registration".to_owned()));
        }
    }

    /// All the rules that apply to a plugin of this type and route.
    pub fn rules(&self) -> Vec<Rule> {
        use Rule::*;
        let of_type: &[_] = match &*self.arrival.identity.plugin_type {
            DevicePlugin::TYPE => &[
                Options,
                Lists,
                ListSize,
                DeviceIds,
                DeviceHealth,
                PreferredAllocation,
                Allocate,
                AllocateSeveral,
                DistinctDevices,
                PreStart,
                StreamStaysOpen,
                UnknownDevice,
            ],
            Csi::TYPE => &[NodeInfo, NodeCapabilities, UniqueName],
            Dra::TYPE => &[Services, Slices, Prepare, PrepareAgain, Unprepare, UnprepareAgain],
            _ => &[],
        };
        let of_route: &[_] =
            if self.arrival.route == Route::Watcher { &[GetInfo, Type, Notify] } else { &[] };
        [&[Name, Version, Endpoint, ServesFirst, Restart, RemovesSocket], of_route, of_type].concat()
    }
}
