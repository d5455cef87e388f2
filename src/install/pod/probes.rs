//! Runs a container's startup and liveness probes, and stops a container that fails them.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};

use super::container::{ContainerRunner, LONGEST_START};
use crate::base::threads::Cancel;
use crate::install::plan::Probe;

const LOOK_PERIOD: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
enum Verdict {
    Passed,
    /// The container has ended or has been stopped, or the pod is stopping.
    Over,
}

/// Follows each start of the container, until `done`.
pub fn follow(runner: ContainerRunner, done: &Cancel) {
    let mut probed = None;
    while !done.is_cancelled() {
        let Some(start) = runner.start_time().filter(|start| Some(*start) != probed) else {
            done.sleep(LOOK_PERIOD);
            continue;
        };
        probed = Some(start);
        let prober = Prober { runner, start, done };
        let container = runner.container;
        let startup = container.startup_probe.as_ref().map(|probe| prober.repeat("startup", probe, true));
        if let Some(probe) = container.liveness_probe.as_ref().filter(|_| startup != Some(Verdict::Over)) {
            prober.repeat("liveness", probe, false);
        }
    }
}

/// Returns once a sidecar runs and has passed its startup probe, since the next container may need it.
pub fn await_start(runner: ContainerRunner, stop: &Cancel) -> Result<()> {
    let name = &runner.container.name;
    let began = Instant::now();
    let start = loop {
        if let Some(start) = runner.start_time() {
            break start;
        }
        ensure!(
            !stop.is_cancelled() && began.elapsed() < LONGEST_START,
            "the init container {name} has not started"
        );
        stop.sleep(super::LOOK_PERIOD);
    };
    let verdict = runner
        .container
        .startup_probe
        .as_ref()
        .map(|probe| Prober { runner, start, done: stop }.repeat("startup", probe, true));
    ensure!(verdict != Some(Verdict::Over), "the init container {name} has not passed its startup probe");
    Ok(())
}

/// The probes of one start of a container.
struct Prober<'a> {
    runner: ContainerRunner<'a>,
    start: SystemTime,
    done: &'a Cancel,
}

impl Prober<'_> {
    fn repeat(&self, kind: &str, probe: &Probe, until_success: bool) -> Verdict {
        let seconds = |count: u32| Duration::from_secs(count.into());
        let name = &self.runner.container.name;
        let mut failures = 0;
        self.done.sleep(seconds(probe.delay_seconds));
        while self.is_current() {
            match self.runner.perform(&probe.action, seconds(probe.timeout_seconds), self.done) {
                Ok(()) if until_success => return Verdict::Passed,
                Ok(()) => failures = 0,
                Err(error) => {
                    failures += 1;
                    if failures >= probe.failures && self.is_current() {
                        log::warn!(
                            "the {kind} probe of {name} has failed {failures} times, so it is stopped: {error:#}"
                        );
                        match self.runner.stop(self.runner.pod.pod.grace_seconds) {
                            Ok(()) => break,
                            Err(error) => log::error!("cannot stop {name}: {error:#}"),
                        }
                    }
                }
            }
            self.done.sleep(seconds(probe.period_seconds));
        }
        Verdict::Over
    }

    fn is_current(&self) -> bool {
        !self.done.is_cancelled() && self.runner.start_time() == Some(self.start)
    }
}
