//! The metrics that describe the current state, taken at each scrape. Their names and labels must stay stable.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::Control;
use crate::base::threads::PoolTotals;
use crate::plugins::registration::{Progress, Survey};
use crate::storage::objects::{Kind, Object};
use crate::storage::volumes::Usage;
use crate::views::{GrantState, HookView, ResourceView};

/// kubelet measures volumes as often as this.
const USAGE_PERIOD: Duration = Duration::from_secs(60);
/// `shell_operator_live_ticks` goes up by one in each such period.
const SECONDS_PER_LIVE_TICK: u64 = 10;

/// One scrape's gauges.
#[derive(Default)]
struct Gauges(Registry);

impl Gauges {
    /// Rows with the same labels add up.
    fn add<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], usize)>,
    ) -> Result<()> {
        let gauge = IntGaugeVec::new(Opts::new(name, help), &labels)?;
        for (values, count) in rows {
            gauge.with_label_values(&values.each_ref().map(AsRef::as_ref)).add(count.try_into()?);
        }
        Ok(self.0.register(Box::new(gauge))?)
    }

    /// Adds a counter whose totals an owner keeps by itself.
    fn add_totals<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], u64)>,
    ) -> Result<()> {
        let counter = IntCounterVec::new(Opts::new(name, help), &labels)?;
        for (values, total) in rows {
            counter.with_label_values(&values.each_ref().map(AsRef::as_ref)).inc_by(total);
        }
        Ok(self.0.register(Box::new(counter))?)
    }

    fn add_one(&self, name: &str, help: &str, value: usize) -> Result<()> {
        self.add(name, help, [], [([""; 0], value)])
    }
}

impl Control {
    /// Returns the metrics in Prometheus' text format. While a thread is stuck, only the metrics that need no
    /// thread's answer are included.
    pub fn metrics(&self) -> Result<String> {
        let gauges = Gauges::default();
        let mut families = Vec::new();
        if self.thread_gauges(&gauges)? {
            let survey = self.manager.survey()?;
            self.daemon_gauges(&gauges, &survey)?;
            self.plugin_gauges(&gauges, survey)?;
            self.grants.look_for_outsiders(None);
            self.device_gauges(&gauges)?;
            self.grant_gauges(&gauges)?;
            self.sharing_gauges(&gauges)?;
            self.storage_gauges(&gauges)?;
            self.hook_gauges(&gauges)?;
            families = [self.recorder.gather()?, self.hooks.metrics_of_runs()?].concat();
        }
        families.extend(gauges.0.gather());
        Ok(TextEncoder::new().encode_to_string(&families)? + "# What hooks write is at /metrics/hooks.\n")
    }

    pub fn hook_metrics(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.hooks.written_metrics()?)?)
    }

    /// Returns whether every owner answers.
    fn thread_gauges(&self, gauges: &Gauges) -> Result<bool> {
        // The queues are measured before the roll call, which both adds to them and waits for them to empty.
        let backlogs = self.probes.iter().filter_map(|probe| Some(([probe.name], probe.backlog()?)));
        gauges.add(
            "nodeplug_thread_queue_length",
            "Messages that wait for an owner thread.",
            ["thread"],
            backlogs,
        )?;

        let threads = PoolTotals::all().map(|pool| ([&pool.name], pool.threads.get()));
        gauges.add("nodeplug_pool_threads", "Threads in a pool, busy or not.", ["pool"], threads)?;
        let tasks = PoolTotals::all().flat_map(|pool| {
            [([&pool.name, "running"], pool.running.get()), ([&pool.name, "queued"], pool.queued.get())]
        });
        gauges.add("nodeplug_pool_jobs", "Unfinished jobs of a pool.", ["pool", "state"], tasks)?;

        let silent = self.silent_owners();
        let answers = self.probes.iter().map(|probe| ([probe.name], (!silent.contains(&probe.name)).into()));
        gauges.add("nodeplug_thread_up", "Whether an owner thread answers.", ["thread"], answers)?;
        Ok(silent.is_empty())
    }

    fn daemon_gauges(&self, gauges: &Gauges, survey: &Survey) -> Result<()> {
        let version = [([env!("CARGO_PKG_VERSION")], 1)];
        gauges.add("nodeplug_build_info", "Always 1.", ["version"], version)?;
        let started = self.started.unix_seconds().try_into()?;
        gauges.add_one("process_start_time_seconds", "When the daemon started, since 1970.", started)?;

        let flags = self.flag_report()?;
        let reloaded = (!flags.reload_failed).into();
        gauges.add_one("nodeplug_last_reload_successful", "0 if the latest reload failed.", reloaded)?;
        let restart = flags.needs_restart.into();
        gauges.add_one("nodeplug_restart_needed", "1 if a reloaded flag needs a restart.", restart)?;
        if let Some(cluster) = self.cluster_view()? {
            let help = "1 while the daemon has its Node, and its heartbeats arrive.";
            gauges.add_one("nodeplug_cluster_up", help, cluster.connected.into())?;
            let help = "What else cannot be read or written in the cluster.";
            gauges.add_one("nodeplug_cluster_problems", help, cluster.problems.len())?;
        }
        let problems = survey.problems.len() + self.own_problems().chain(self.history.problem()).count();
        gauges.add_one("nodeplug_daemon_problems", "Faults in the daemon's own sockets and files.", problems)
    }

    fn plugin_gauges(&self, gauges: &Gauges, survey: Survey) -> Result<()> {
        // A map removes duplicates, since two paths that are not UTF-8 can have the same label.
        let mut sockets = BTreeMap::new();
        for socket in self.manager.sockets()? {
            let path = socket.path.display().to_string();
            sockets.insert([path.clone(), "desired_state_of_world".to_owned()], 1);
            if matches!(socket.progress, Progress::Registered) {
                sockets.insert([path, "actual_state_of_world".to_owned()], 1);
            }
        }
        let help = "Sockets in plugins_registry that were found (desired) and are registered (actual).";
        gauges.add("plugin_manager_total_plugins", help, ["socket_path", "state"], sockets)?;

        let plugins = self.plugins(survey.ignored)?.into_iter();
        let rows =
            plugins.map(|plugin| ([plugin.plugin_type, plugin.name, format!("{:?}", plugin.state)], 1));
        gauges.add("nodeplug_plugins", "Plugins by state.", ["type", "name", "state"], rows)
    }

    fn device_gauges(&self, gauges: &Gauges) -> Result<()> {
        let resources = self.supplies()?;
        let counts = resources.iter().flat_map(
            |ResourceView { name, capacity, allocatable, free, withheld, .. }| {
                let held = allocatable - free - withheld;
                [
                    ("free", *free),
                    ("held", held),
                    ("withheld", *withheld),
                    ("unhealthy", capacity - allocatable),
                ]
                .map(|(state, count)| ([name.as_str(), state], count))
            },
        );
        let claims = self.claims.report()?.claims_in_use.into_iter().map(|(driver, count)| ([driver], count));
        gauges.add(
            "dra_resource_claims_in_use",
            "Resource claims that are prepared.",
            ["driver_name"],
            claims,
        )?;
        gauges.add("nodeplug_devices", "Devices by state.", ["resource_name", "state"], counts)?;
        let active = resources.iter().map(|resource| ([&resource.name], resource.active.into()));
        gauges.add(
            "nodeplug_resource_active",
            "Whether a plugin serves a resource.",
            ["resource_name"],
            active,
        )
    }

    fn storage_gauges(&self, gauges: &Gauges) -> Result<()> {
        let summary = self.storage.binder.summary()?;
        let phases = summary.phases.iter().map(|((kind, phase), count)| ([kind.short(), phase], *count));
        gauges.add("nodeplug_storage_objects", "Claims and volumes by phase.", ["kind", "phase"], phases)?;
        let troubled =
            summary.problems.iter().map(|(key, _)| ([key.kind.short(), &key.namespace, &key.name], 1));
        let help = "Present for each claim or volume that needs attention.";
        gauges.add("nodeplug_storage_problems", help, ["kind", "namespace", "name"], troubled)?;

        let usage = self.storage.volumes.usage(USAGE_PERIOD)?;
        // In a cluster the listing can fail, since the volume claims may not be known yet.
        let claims = if usage.is_empty() {
            Vec::new()
        } else {
            self.storage.binder.list(Kind::Claim, None).unwrap_or_default()
        };
        let measured: Vec<_> = claims
            .iter()
            .filter_map(|object| match object {
                Object::Claim(claim) if claim.is_bound() => {
                    Some((claim.key(), usage.get(claim.volume_name()?)?))
                }
                _ => None,
            })
            .collect();
        let add = |name, help, figure: fn(&Usage) -> i64| {
            let rows =
                measured.iter().map(|(key, usage)| ([&key.namespace, &key.name], figure(usage) as usize));
            gauges.add(name, help, ["namespace", "persistentvolumeclaim"], rows)
        };
        add("kubelet_volume_stats_capacity_bytes", "The size of a mounted volume.", |usage| usage.total)?;
        add("kubelet_volume_stats_used_bytes", "The space in use on a mounted volume.", |usage| usage.used)?;
        add("kubelet_volume_stats_available_bytes", "The space left on a mounted volume.", |usage| {
            usage.available
        })
    }

    fn hook_gauges(&self, gauges: &Gauges) -> Result<()> {
        let report = self.hooks.report()?;
        let states = report.hooks.iter().map(|hook| ([hook.name.clone(), format!("{:?}", hook.state)], 1));
        gauges.add("nodeplug_hooks", "Hooks by state.", ["hook", "state"], states)?;
        let drops = report.hooks.iter().flat_map(|HookView { name, dropped, .. }| {
            [([name, "tasks"], dropped.tasks), ([name, "lines"], dropped.lines)]
        });
        let help = "Tasks of a hook that were dropped, and lines of its output.";
        gauges.add_totals("nodeplug_hook_dropped_total", help, ["hook", "what"], drops)?;
        let queues = report.queues.iter().map(|(queue, tasks)| ([queue], *tasks));
        gauges.add("shell_operator_tasks_queue_length", "Tasks that wait in a queue.", ["queue"], queues)?;
        let snapshots = report.hooks.iter().flat_map(|hook| {
            hook.bindings
                .iter()
                .filter_map(|binding| Some(([&hook.name, &binding.name, &binding.queue], binding.objects?)))
        });
        let help = "Objects that a kubernetes binding has.";
        gauges.add("shell_operator_kube_snapshot_objects", help, ["hook", "binding", "queue"], snapshots)?;
        let ticks = [([""; 0], report.age.as_secs() / SECONDS_PER_LIVE_TICK)];
        gauges.add_totals(
            "shell_operator_live_ticks",
            "One for every 10 s that the hooks are served.",
            [],
            ticks,
        )
    }

    fn sharing_gauges(&self, gauges: &Gauges) -> Result<()> {
        let queue = self.grants.queue(None)?;
        let waiting: Vec<_> = queue.iter().filter(|request| !request.standing).collect();
        gauges.add_one("nodeplug_queue_requests", "Requests that wait.", waiting.len())?;
        let longest = waiting.iter().map(|request| request.since.age().as_secs()).max().unwrap_or(0);
        let help = "How long the oldest of them has waited.";
        gauges.add_one("nodeplug_queue_longest_wait_seconds", help, longest.try_into()?)?;
        let awaited = waiting.iter().flat_map(|request| {
            request.request.iter().map(|want| ([&want.resource, &request.user], want.count + want.ids.len()))
        });
        gauges.add(
            "nodeplug_queue_devices",
            "Devices that they ask for.",
            ["resource_name", "user"],
            awaited,
        )?;

        let holds = self.grants.current_holds()?;
        let held = holds.iter().map(|row| &row.hold).filter(|hold| hold.until.is_none());
        let held = held
            .flat_map(|hold| hold.counts.iter().map(|(resource, count)| ([resource, &hold.user], *count)));
        gauges.add("nodeplug_user_devices", "Devices that a user holds.", ["resource_name", "user"], held)?;

        let withheld = self.grants.withheld()?;
        let cordons = withheld.cordons().map(|cordon| ([&cordon.device.resource], 1));
        gauges.add("nodeplug_cordons", "Devices that are cordoned.", ["resource_name"], cordons)?;
        let outsiders = withheld.outsiders().iter().map(|it| ([&it.view.resource, &it.view.user], 1));
        let help = "Uses of a device by a process that has no grant for it.";
        gauges.add("nodeplug_outsiders", help, ["resource_name", "user"], outsiders)
    }

    fn grant_gauges(&self, gauges: &Gauges) -> Result<()> {
        use GrantState::{Preparing, Ready, Releasing, Waiting};
        let grants = self.grants.list(None)?;
        let counts = [Waiting, Preparing, Ready, Releasing].map(|state| {
            ([format!("{state:?}")], grants.iter().filter(|grant| grant.state == state).count())
        });
        gauges.add("nodeplug_grants", "Grants and waiting requests by state.", ["state"], counts)?;
        let troubled = grants.iter().filter(|grant| grant.error.is_some()).map(|grant| ([&grant.name], 1));
        gauges.add(
            "nodeplug_grant_problems",
            "Present for each grant that needs attention.",
            ["grant"],
            troubled,
        )
    }
}
