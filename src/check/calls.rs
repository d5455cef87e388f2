//! The calls that kubelet makes once a plugin has registered. They block.

use std::path::Path;
use std::time::Duration;

use super::Config;
use super::admission::Admission;
use super::allocations::Allocations;
use super::rules::{Judgement, Rule, Verdicts};
use crate::base::text::listed;
use crate::check::rules::Violation;
use crate::plugins::devices::Allocator;
use crate::plugins::dra::{Service, services_among};
use crate::rpc::protos::csi::{NODE_GET_CAPABILITIES, Nothing};
use crate::rpc::protos::dra::ClaimsRequest;
use crate::rpc::{CallError, Code, Connection};

const PRE_START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long kubelet leaves a DRA driver's slices alone while it cannot connect.
const DRA_PATIENCE: Duration = Duration::from_secs(30);
const UNKNOWN_DEVICE: &str = "nodeplug-check-no-such-device";

/// Allocates every healthy device, with the calls before and after that the plugin has asked for.
pub fn allocation(
    resource: &str,
    plugin: &Allocator,
    healthy: &[String],
    config: &Config,
    admission: &Admission,
    verdicts: &mut Verdicts,
) {
    let Admission { timeout, cancel, .. } = admission;
    let optional = [
        (Rule::PreferredAllocation, plugin.options.get_preferred_allocation_available),
        (Rule::PreStart, plugin.options.pre_start_required),
    ];
    for (rule, _) in optional.into_iter().filter(|(_, is_advertised)| !is_advertised) {
        verdicts.judge(rule, Ok("it is not advertised, so kubelet never calls it".to_owned()));
    }
    if healthy.is_empty() {
        for rule in [
            Rule::PreferredAllocation,
            Rule::Allocate,
            Rule::AllocateSeveral,
            Rule::DistinctDevices,
            Rule::PreStart,
        ] {
            if !verdicts.has(rule) {
                verdicts.skip(rule, "the plugin lists no healthy device");
            }
        }
        return;
    }
    if plugin.options.get_preferred_allocation_available {
        let answer = plugin.preferred(healthy.to_vec(), Vec::new(), 1, *timeout, cancel);
        let answer = answer.map_err(|error| Violation(error.to_string())).and_then(|ids| among(healthy, ids));
        verdicts.step(Rule::PreferredAllocation, answer, |ids| format!("it prefers {ids:?}"));
    }
    let mut allocations = Allocations::new(plugin, admission, &config.vendor_cdi_dirs);
    if verdicts.step(Rule::Allocate, allocations.try_each(healthy), Clone::clone).is_none() {
        return;
    }
    verdicts.judge(Rule::AllocateSeveral, allocations.try_together());
    let covered = allocations.find_covered().map(Violation);
    match covered.clone().map_or_else(|| allocations.judge_distinct(), Err) {
        Err(_) if config.replicated.iter().any(|name| name == resource) => {
            verdicts
                .judge(Rule::DistinctDevices, Ok("--replicas says that its IDs share devices".to_owned()));
        }
        // Many sound plugins do not name their IDs as replicas, so this alone is no fault.
        Err(doubt) if !config.strict && covered.is_none() => {
            verdicts.skip(Rule::DistinctDevices, &format!("{doubt}; if they are replicas, add --replicas"))
        }
        judgement => verdicts.judge(Rule::DistinctDevices, judgement),
    }
    if plugin.options.pre_start_required {
        let start = |id: &String| {
            plugin
                .pre_start(vec![id.clone()], PRE_START_TIMEOUT.min(*timeout), cancel)
                .map_err(|error| Violation(format!("for {id:?}, {error}")))
        };
        verdicts.step(Rule::PreStart, healthy.iter().try_for_each(start), |()| {
            "PreStartContainer succeeds for each device".to_owned()
        });
    }
}

fn among(available: &[String], preferred: Vec<String>) -> Result<Vec<String>, Violation> {
    match preferred.iter().find(|id| available.binary_search(id).is_err()) {
        Some(id) => Err(Violation(format!("it prefers {id:?}, which is not among the available devices"))),
        None => Ok(preferred),
    }
}

/// Allocates an unknown device, as kubelet does when a device has just gone. This may crash a plugin, so it is the
/// last call.
pub fn unknown_device(plugin: &Allocator, Admission { timeout, cancel, .. }: &Admission) -> Judgement {
    match plugin.allocate(vec![UNKNOWN_DEVICE.to_owned()], *timeout, cancel) {
        Ok(_) => Err(Violation(format!("Allocate succeeds for {UNKNOWN_DEVICE:?}"))),
        Err(error @ CallError::TimedOut { .. }) => Err(Violation(error.to_string())),
        Err(error) if plugin.connection.ping(*timeout, cancel).is_err_and(|ping| ping.is_unanswered()) => {
            Err(Violation(format!("{error}, and the plugin no longer answers")))
        }
        Err(_) => Ok("Allocate refuses it".to_owned()),
    }
}

pub fn node_capabilities(driver: &Connection, Admission { timeout, cancel, .. }: &Admission) -> Judgement {
    let reply = driver.call(&NODE_GET_CAPABILITIES, &Nothing::new(), *timeout, cancel);
    reply.map(|_| "NodeGetCapabilities answers".to_owned()).map_err(|error| Violation(error.to_string()))
}

/// Checks that the driver serves each service that it offers. A request with no resource claims shows whether a
/// service is there, and changes nothing. Returns the connection, and the best of the services.
pub fn dra_services(
    endpoint: &Path,
    versions: &[String],
    admission: &Admission,
    verdicts: &mut Verdicts,
) -> Option<(Connection, &'static Service)> {
    let reached = admission.reach(endpoint, DRA_PATIENCE);
    let connection = verdicts.step(Rule::ServesFirst, reached, |_| "its endpoint answers".into())?;
    let offered: Vec<_> = services_among(versions).collect();
    let missing = offered.iter().find_map(|service| {
        let request = ClaimsRequest::new();
        let Admission { timeout, cancel, .. } = admission;
        let prepared = connection.call(&service.prepare, &request, *timeout, cancel).map(drop);
        let unprepared = || connection.call(&service.unprepare, &request, *timeout, cancel).map(drop);
        let is_missing = |error: &CallError| error.is_unanswered() || error.has_code(Code::UNIMPLEMENTED);
        let error = prepared.err().filter(is_missing).or_else(|| unprepared().err().filter(is_missing))?;
        Some(format!("in {}, {error}", service.name))
    });
    let served = format!("it serves {}", listed(offered.iter().map(|service| service.name)));
    verdicts.step(Rule::Services, missing.map_or(Ok(served), Err), Clone::clone)?;
    Some((connection, offered.first()?))
}
