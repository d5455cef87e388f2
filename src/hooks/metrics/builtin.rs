//! The counters and histograms about runs, under shell-operator's names. The names and their labels must not change.

use std::collections::HashSet;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, Result};

use crate::hooks::config::Binding;
use crate::hooks::run::Usage;
use crate::views::RunResult;

const SECONDS: [f64; 15] =
    [0.0, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0];
const LABELS: [&str; 3] = ["hook", "binding", "queue"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RunLabels([String; 3]);

impl RunLabels {
    pub fn new(hook: &str, binding: &Binding) -> Self {
        let labels =
            if binding.is_startup() { [hook, "", ""] } else { [hook, &binding.name, &binding.queue] };
        Self(labels.map(String::from))
    }
}

pub struct Builtin {
    registry: Registry,
    in_use: HashSet<RunLabels>,
    /// Wall, user and system time.
    times: [HistogramVec; 3],
    /// Successes, errors and allowed errors.
    results: [CounterVec; 3],
    waited: CounterVec,
    max_rss: GaugeVec,
}

impl Builtin {
    pub fn new() -> Result<Self> {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> Result<C> {
            registry.register(Box::new(collector.clone())).map(|()| collector)
        }
        let registry = Registry::new_custom(Some("shell_operator".to_owned()), None)?;
        let counter = |name, help| add(&registry, CounterVec::new(Opts::new(name, help), &LABELS)?);
        let histogram = |name, help| {
            add(
                &registry,
                HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), &LABELS)?,
            )
        };
        let max_rss = Opts::new("hook_run_max_rss_bytes", "The peak resident memory of a hook's latest run.");
        Ok(Self {
            in_use: HashSet::new(),
            times: [
                histogram("hook_run_seconds", "The time that a run of a hook took.")?,
                histogram("hook_run_user_cpu_seconds", "The CPU time of a run in user mode.")?,
                histogram("hook_run_sys_cpu_seconds", "The CPU time of a run in the kernel.")?,
            ],
            results: [
                counter("hook_run_success_total", "Runs that succeeded.")?,
                counter("hook_run_errors_total", "Runs that failed, without allowFailure.")?,
                counter("hook_run_allowed_errors_total", "Runs that failed, with allowFailure.")?,
            ],
            waited: counter("task_wait_in_queue_seconds_total", "The time that runs waited in their queue.")?,
            max_rss: add(&registry, GaugeVec::new(max_rss, &LABELS)?)?,
            registry,
        })
    }

    /// Starts the counters at zero, so that Prometheus sees their first step.
    pub fn declare(&mut self, labels: &RunLabels) {
        if self.in_use.insert(labels.clone()) {
            for counter in &self.results {
                counter.with_label_values(&labels.0);
            }
        }
    }

    pub fn count(
        &mut self,
        labels: &RunLabels,
        result: RunResult,
        waited: Duration,
        took: Duration,
        usage: Option<Usage>,
    ) {
        self.declare(labels);
        let [wall, user, system] = &self.times;
        let [successes, errors, allowed] = &self.results;
        let counter = match result {
            RunResult::Succeeded => successes,
            RunResult::Failed => errors,
            RunResult::AllowedToFail => allowed,
        };
        counter.with_label_values(&labels.0).inc();
        self.waited.with_label_values(&labels.0).inc_by(waited.as_secs_f64());
        wall.with_label_values(&labels.0).observe(took.as_secs_f64());
        if let Some(usage) = usage {
            user.with_label_values(&labels.0).observe(usage.user.as_secs_f64());
            system.with_label_values(&labels.0).observe(usage.system.as_secs_f64());
            self.max_rss.with_label_values(&labels.0).set(usage.max_rss_bytes as f64);
        }
    }

    /// Drops the hook's series, except those of the bindings that it still has.
    pub fn keep_only(&mut self, hook: &str, kept: &[RunLabels]) {
        for RunLabels(labels) in self.in_use.extract_if(|it| it.0[0] == hook && !kept.contains(it)) {
            // A removal fails if no run has made that series, which does no harm.
            for histogram in &self.times {
                let _ = histogram.remove_label_values(&labels);
            }
            for counter in self.results.iter().chain([&self.waited]) {
                let _ = counter.remove_label_values(&labels);
            }
            let _ = self.max_rss.remove_label_values(&labels);
        }
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }
}
