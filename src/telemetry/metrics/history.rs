//! The counters and histograms. Their names and labels are a promise.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use prometheus::proto::MetricFamily;
use prometheus::{DEFAULT_BUCKETS, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, Result};

use super::pod_resources::PodResources;
use super::{Exchange, Sample};

/// The buckets for durations. A local call takes well under a millisecond, and a CSI call may take minutes.
const SECONDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0];
/// The most resources that get series of their own. A plugin can make up names, and a series is never dropped.
const MAX_RESOURCES: usize = 1024;
const MAX_NAME_BYTES: usize = 320;
/// The label of the resources beyond those limits. No resource has this name, since it has no slash.
const OTHER: &str = "other";
/// The status codes that gRPC defines. A plugin can answer with any number.
const DEFINED_CODES: RangeInclusive<i32> = 0..=16;

pub struct History {
    registry: Registry,
    resources: HashSet<String>,
    register_calls: IntCounterVec,
    allocations: HistogramVec,
    registrations: HistogramVec,
    registration_failures: IntCounterVec,
    calls: HistogramVec,
    requests: HistogramVec,
    api_requests: IntCounterVec,
    dra_operations: HistogramVec,
    pod_resources: PodResources,
}

impl History {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| {
            let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let histogram = |name, help, labels: &[&str], buckets: &[f64]| {
            let histogram =
                HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), labels)?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        Ok(Self {
            register_calls: counter(
                "kubelet_device_plugin_registration_total",
                "Calls to Register, accepted or not.",
                &["resource_name"],
            )?,
            // The buckets are kubelet's, so that its series and ours can be summed.
            allocations: histogram(
                "kubelet_device_plugin_alloc_duration_seconds",
                "The time that a device plugin took over Allocate.",
                &["resource_name"],
                DEFAULT_BUCKETS,
            )?,
            registrations: histogram(
                "nodeplug_registration_duration_seconds",
                "The time that a successful attempt to register a plugin took.",
                &["type", "route"],
                &SECONDS,
            )?,
            registration_failures: counter(
                "nodeplug_registration_failures_total",
                "Failed attempts to register a plugin.",
                &["type", "route", "reason"],
            )?,
            calls: histogram(
                "nodeplug_plugin_call_duration_seconds",
                "The time that a call to a plugin took.",
                &["service", "method", "code"],
                &SECONDS,
            )?,
            requests: histogram(
                "nodeplug_request_duration_seconds",
                "The time that the daemon took to answer a call.",
                &["service", "method", "code"],
                &SECONDS,
            )?,
            api_requests: counter(
                "nodeplug_api_requests_total",
                "Requests to the Kubernetes API server.",
                &["method", "code"],
            )?,
            dra_operations: histogram(
                "dra_operations_duration_seconds",
                "The time that DRA drivers took over the claims of a grant.",
                &["operation_name", "is_error"],
                &SECONDS,
            )?,
            pod_resources: PodResources::new(&registry)?,
            resources: HashSet::new(),
            registry,
        })
    }

    pub fn add(&mut self, sample: Sample) {
        match sample {
            Sample::RegisterCall { resource } => {
                let resource = self.admit(&resource);
                self.register_calls.with_label_values(&[resource]).inc();
            }
            Sample::Allocate { resource, call } => {
                observe(&self.calls, &call);
                let resource = self.admit(&resource);
                self.allocations.with_label_values(&[resource]).observe(call.took.as_secs_f64());
            }
            Sample::Registered { plugin_type, route, took } => {
                self.registrations.with_label_values(&[&*plugin_type, route]).observe(took.as_secs_f64());
            }
            Sample::RegistrationFailed { plugin_type, route, reason } => {
                self.registration_failures.with_label_values(&[&*plugin_type, route, reason]).inc();
            }
            Sample::ApiRequest { method, code } => {
                let code = code.map_or_else(|| "none".to_owned(), |code| code.to_string());
                self.api_requests.with_label_values(&[method, code]).inc();
            }
            Sample::DraOperation { operation, failed, took } => {
                self.dra_operations
                    .with_label_values(&[operation, &failed.to_string()])
                    .observe(took.as_secs_f64());
            }
            Sample::Call(exchange) => observe(&self.calls, &exchange),
            Sample::Request(exchange) => {
                observe(&self.requests, &exchange);
                self.pod_resources.count(&exchange);
            }
        }
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    /// The label under which `resource` is counted.
    fn admit<'a>(&mut self, resource: &'a str) -> &'a str {
        if self.resources.len() < MAX_RESOURCES && resource.len() <= MAX_NAME_BYTES {
            self.resources.insert(resource.to_owned());
        }
        if self.resources.contains(resource) { resource } else { OTHER }
    }
}

fn observe(histogram: &HistogramVec, Exchange { path, code, took }: &Exchange) {
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    let code = if DEFINED_CODES.contains(&i32::from(*code)) { code.to_string() } else { String::new() };
    let name = code.split_once('-').map_or("UNKNOWN", |(_, name)| name);
    histogram.with_label_values(&[service, method, name]).observe(took.as_secs_f64());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_names_share_one_series() {
        let mut history = History::new().unwrap();
        let names = (0..MAX_RESOURCES + 5).map(|number| format!("example.com/{number}"));
        for resource in ["x".repeat(1 << 20)].into_iter().chain(names).chain(["example.com/0".into()]) {
            history.add(Sample::RegisterCall { resource });
        }
        assert_eq!(history.gather()[0].get_metric().len(), MAX_RESOURCES + 1);
        let count = |name| history.register_calls.with_label_values(&[name]).get();
        assert_eq!((count(OTHER), count("example.com/0")), (6, 2));
    }
}
