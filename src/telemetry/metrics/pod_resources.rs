//! kubelet's counters for the PodResources API.

use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result};

use super::Exchange;

/// The part of a call's path between the version and the method.
const SERVICE: &str = ".PodResourcesLister/";
/// Each method, with the suffix of its counters' names.
const METHODS: [(&str, &str); 3] =
    [("List", "list"), ("Get", "get"), ("GetAllocatableResources", "get_allocatable")];
const LABEL: &str = "server_api_version";

pub struct PodResources {
    total: IntCounterVec,
    /// The counts of requests and of errors, for each of `METHODS`. They only go up, but are declared as gauges
    /// because promtool refuses a counter whose name does not end in `_total`.
    by_method: Vec<[IntGaugeVec; 2]>,
}

impl PodResources {
    pub fn new(registry: &Registry) -> Result<Self> {
        let named =
            |name: &str, help: &str| Opts::new(format!("kubelet_pod_resources_endpoint_{name}"), help);
        let total = IntCounterVec::new(named("requests_total", "PodResources calls."), &[LABEL])?;
        registry.register(Box::new(total.clone()))?;
        let count = |name: String, help: String| {
            let count = IntGaugeVec::new(named(&name, &help), &[LABEL])?;
            count.with_label_values(&["v1"]).set(0);
            registry.register(Box::new(count.clone())).map(|()| count)
        };
        let by_method = METHODS.iter().map(|(method, end)| {
            let requests = count(format!("requests_{end}"), format!("{method} calls so far."))?;
            Ok([requests, count(format!("errors_{end}"), format!("Failed {method} calls so far."))?])
        });
        Ok(Self { total, by_method: by_method.collect::<Result<_>>()? })
    }

    /// Counts a call to the PodResources API, and ignores calls to other services.
    pub fn count(&self, Exchange { path, code, .. }: &Exchange) {
        let Some((version, name)) = path.trim_start_matches('/').split_once(SERVICE) else { return };
        let called = METHODS.iter().position(|(method, _)| *method == name);
        let Some([requests, errors]) = called.map(|index| &self.by_method[index]) else { return };
        self.total.with_label_values(&[version]).inc();
        requests.with_label_values(&[version]).inc();
        errors.with_label_values(&[version]).add((*code != grpcio::RpcStatusCode::OK).into());
    }
}
