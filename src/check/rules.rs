//! The rules, and the verdicts on them. docs/reference/check.md says what each asks for.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Serialize;

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::ApiError;

/// The rules, in the order of the report. Their names are part of the report's JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Rule {
    Registers,
    Expect,
    KeepsRunning,
    Stops,
    GetInfo,
    Type,
    Name,
    Version,
    Endpoint,
    ServesFirst,
    Options,
    NodeInfo,
    Notify,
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
    NodeCapabilities,
    UniqueName,
    Services,
    Slices,
    Prepare,
    PrepareAgain,
    Unprepare,
    UnprepareAgain,
    Restart,
    RemovesSocket,
}

impl Rule {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::Registers => {
                "keep the plugin in the foreground, and have it call Register on device-plugins/kubelet.sock or \
                 listen in plugins_registry/; give a container -v {root}:/var/lib/kubelet"
            }
            Self::Expect => "check the plugin's settings and this machine's devices, or change --expect",
            Self::KeepsRunning => "keep serving until SIGTERM; the plugin's output may say why it ended",
            Self::Stops => "exit on SIGTERM, and have a script pass the signal on or use exec",
            Self::GetInfo => {
                "answer GetInfo from memory, and keep sockets that serve something else out of plugins_registry/"
            }
            Self::Type => "answer GetInfo with the type DevicePlugin, CSIPlugin or DRAPlugin",
            Self::Name => "name a resource like example.com/gpu, and a driver like gpu.example.com",
            Self::Version => "offer v1beta1 for devices, a version such as 1.0.0 for CSI, or v1.DRAPlugin",
            Self::Endpoint => {
                "give a file name in Register, or an absolute path with no scheme in GetInfo, and keep it short"
            }
            Self::ServesFirst => "start the gRPC server at the endpoint first, and register once it answers",
            Self::Options => "implement GetDevicePluginOptions, even if it has nothing to advertise",
            Self::NodeInfo => "answer NodeGetInfo with a node ID, and with a topology of valid labels",
            Self::Notify => "answer NotifyRegistrationStatus with an empty response, without delay",
            Self::Lists => "send the whole list as soon as ListAndWatch is called, even if it is empty",
            Self::ListSize => "offer fewer devices, or use shorter IDs",
            Self::DeviceIds => {
                "give each device an ID of its own; add a suffix to the copies of a shared one"
            }
            Self::DeviceHealth => "use exactly \"Healthy\" or \"Unhealthy\"",
            Self::PreferredAllocation => {
                "answer GetPreferredAllocation with some of the available IDs, or do not advertise it"
            }
            Self::Allocate => {
                "answer Allocate for each listed device with one container response, which a runtime can apply"
            }
            Self::AllocateSeveral => {
                "go through every ID of a request, and add the files and variables of each"
            }
            Self::DistinctDevices => {
                "give each ID its own device; for replicas, name them like DEVICE::1, or check with --replicas RESOURCE"
            }
            Self::PreStart => "implement PreStartContainer, or do not set pre_start_required",
            Self::StreamStaysOpen => {
                "do not return from ListAndWatch until the host goes: kubelet never reopens it"
            }
            Self::UnknownDevice => {
                "look each ID up in Allocate, and return an error for one that is not there"
            }
            Self::NodeCapabilities => "implement NodeGetCapabilities, which kubelet calls before each mount",
            Self::UniqueName => "run one instance of a CSI driver on a node",
            Self::Services => "serve each service that GetInfo lists, or take it off the list",
            Self::Slices => {
                "publish whole pools of valid devices, under the name that GetInfo gives, for the node in NODE_NAME or {node}"
            }
            Self::Prepare => {
                "answer for each resource claim's UID with its allocated devices, and write their CDI spec first, to a \
                 --vendor-cdi-dir or to {root}/cdi"
            }
            Self::PrepareAgain => {
                "remember what is prepared, and give the same answer: kubelet asks again after a restart"
            }
            Self::Unprepare => "answer NodeUnprepareResources for each resource claim's UID, with no error",
            Self::UnprepareAgain => {
                "succeed for a resource claim that is not prepared, without reading it from the API"
            }
            Self::Restart => {
                "listen and call Register again when kubelet.sock is created or the plugin's own socket goes; \
                 in plugins_registry/, keep serving after the first handshake"
            }
            Self::RemovesSocket => "unlink the socket on SIGTERM",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    /// The rule could not be checked.
    Skip,
}

/// Why a rule holds, or why it does not.
pub type Judgement = Result<String, Violation>;

/// How a plugin breaks a rule.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(pub String);

impl From<Invalid> for Violation {
    fn from(Invalid(message): Invalid) -> Self {
        Self(message)
    }
}

impl From<ApiError> for Violation {
    fn from(error: ApiError) -> Self {
        Self(error.message)
    }
}

/// The verdicts on one plugin or on the command, each with its reason.
#[derive(Default)]
pub struct Verdicts(BTreeMap<Rule, (Verdict, String)>);

impl Verdicts {
    /// Records a verdict. A failure is never replaced by a later verdict.
    pub fn judge(&mut self, rule: Rule, judgement: Judgement) {
        match judgement {
            Ok(reason) => self.note(rule, Verdict::Pass, &reason),
            Err(reason) => self.note(rule, Verdict::Fail, &reason.0),
        }
    }

    /// Judges a step, and returns its result for the next step.
    pub fn step<T>(
        &mut self,
        rule: Rule,
        result: Result<T, impl Display>,
        reason: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        self.judge(rule, result.as_ref().map(reason).map_err(|error| Violation(error.to_string())));
        result.ok()
    }

    pub fn skip(&mut self, rule: Rule, reason: &str) {
        self.note(rule, Verdict::Skip, reason);
    }

    /// Skips those of `rules` that have no verdict. The reason given is the first failure, or `otherwise` if there
    /// is none.
    pub fn skip_rest(&mut self, rules: impl IntoIterator<Item = Rule>, otherwise: &str) {
        let failed = self.failures().next().map(|(rule, _)| format!("{} has failed", rule.name()));
        for rule in rules {
            self.0.entry(rule).or_insert((Verdict::Skip, failed.as_deref().unwrap_or(otherwise).to_owned()));
        }
    }

    pub fn has(&self, rule: Rule) -> bool {
        self.0.contains_key(&rule)
    }

    pub fn failures(&self) -> impl Iterator<Item = (Rule, &str)> {
        self.iter()
            .filter(|(_, verdict, _)| *verdict == Verdict::Fail)
            .map(|(rule, _, reason)| (rule, reason))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rule, Verdict, &str)> {
        self.0.iter().map(|(rule, (verdict, reason))| (*rule, *verdict, reason.as_str()))
    }

    fn note(&mut self, rule: Rule, verdict: Verdict, reason: &str) {
        if !matches!(self.0.get(&rule), Some((Verdict::Fail, _))) {
            self.0.insert(rule, (verdict, clipped(reason)));
        }
    }
}
