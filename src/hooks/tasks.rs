//! One run in the daemon, with its output in the log and its operations carried out.

use std::io::PipeReader;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::PollFlags;
use serde_json::Map;

use super::config::REQUESTED;
use super::core::RunSpec;
use super::error::RunFailed;
use super::filter::Filters;
use super::metrics::Operations;
use super::run::{LogProxy, Outcome, Responses, Stream, Usage};
use super::{Config, patch};
use crate::base::threads::is_ready;
use crate::kube::Api;
use crate::telemetry::logging;

pub struct HookRun {
    pub spec: RunSpec,
    pub settings: Arc<Config>,
    pub api: Option<Api>,
    /// The run is ended once the other end of this pipe is closed.
    pub stop: PipeReader,
    /// Its operations are only checked.
    pub is_dry_run: bool,
}

pub enum Ran {
    Ended(Ended),
    /// The run does not count, since the hook's file has changed since it gave its configuration.
    Stale,
}

pub struct Ended {
    pub result: Result<Operations, RunFailed>,
    pub has_error_code: bool,
    pub usage: Option<Usage>,
    pub dropped_lines: u64,
}

impl Ran {
    pub fn failed(error: RunFailed) -> Self {
        Self::Ended(Ended { result: Err(error), has_error_code: false, usage: None, dropped_lines: 0 })
    }
}

impl HookRun {
    /// `read` sees a webhook's answer, and its error fails the run.
    pub fn run(self, read: &mut dyn FnMut(&Responses) -> Result<(), RunFailed>) -> Ran {
        self.run_watched(read, &mut |_, _| {})
    }

    /// As [`Self::run`], and `watch` sees the output too.
    pub fn run_watched(
        mut self,
        read: &mut dyn FnMut(&Responses) -> Result<(), RunFailed>,
        watch: &mut dyn FnMut(Stream, &[u8]),
    ) -> Ran {
        let contexts = std::mem::take(&mut self.spec.contexts);
        let RunSpec { file, binding, timeout, grant_id, .. } = &self.spec;
        let deadline = Instant::now() + *timeout;
        if !file.is_current() {
            return Ran::Stale;
        }
        let fields = [
            ("hook", &*file.name),
            ("binding", &binding.name),
            ("event", binding.kind()),
            ("task", "HookRun"),
            ("queue", &binding.queue),
        ];
        let fields = Map::from_iter(fields.map(|(key, value)| (key.to_owned(), value.into())));
        let mut log = LogProxy::new(fields, self.settings.json_key.clone(), logging::log_with_fields);
        let output = &mut |stream, chunk: &_| {
            watch(stream, chunk);
            log.take(stream, chunk);
        };
        let Outcome { result, has_error_code, usage, kept_files, patch, responses } =
            self.settings.runner.run(file, Some(*timeout), contexts, &self.stop, output);
        if let Some(dir) = kept_files {
            log::info!("hook {}: its files are kept in {}", file.name, dir.display());
        }
        let dropped_lines = log.finish();
        let answered = read(&responses);
        let result = result.and_then(|metrics| answered.map(|()| metrics));
        let patched = patch.and_then(|written| self.patch(&written, result.is_ok(), deadline));
        if let (Err(_), Err(error)) = (&result, &patched) {
            log::warn!("hook {}: {error}", file.name);
        }
        // A run that blocks a release or a request counts only if the file is still unchanged. A script that an editor
        // has just emptied exits with 0, although it has wiped or checked nothing.
        let is_judge = binding.is_blocking() && binding.takes(REQUESTED);
        if (grant_id.is_some() || is_judge) && !file.is_current() {
            return Ran::Stale;
        }
        Ran::Ended(Ended {
            result: result.and_then(|metrics| patched.map(|()| metrics)),
            has_error_code,
            usage,
            dropped_lines,
        })
    }

    fn patch(&self, written: &[u8], has_succeeded: bool, deadline: Instant) -> Result<(), RunFailed> {
        if written.is_empty() {
            return Ok(());
        }
        let mut filters = Filters::new(self.settings.runner.environment.clone());
        let mut operations = patch::parse(written, &mut filters)?;
        operations.retain(|operation| !self.is_dry_run && (has_succeeded || operation.ignores_hook_error));
        let must_end = || Instant::now() > deadline || is_ready(&self.stop, PollFlags::IN);
        match &self.api {
            _ if operations.is_empty() => Ok(()),
            Some(api) => patch::apply(&operations, api, &mut filters, &must_end),
            None => Err(RunFailed(
                "it wrote to KUBERNETES_PATCH_PATH, and the daemon has no API server; remove --api-address=off"
                    .into(),
            )),
        }
    }
}
