//! Checks and runs hooks with no daemon, through the daemon's own parts.

use std::io::PipeReader;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use prometheus::TextEncoder;
use serde_json::{Value, json};

use super::config::{Config, Means, RELEASED, Trigger};
use super::context::{self, Contexts};
use super::discovery::{Directory, Found, HookFile};
use super::filter::Filters;
use super::metrics::Series;
use super::patch;
use super::run::{Responses, Runner, Stream, Usage};
use super::view::describe;
use crate::base::text::nearest;
use crate::base::timestamp::Timestamp;
use crate::hooks::error::RunFailed;
use crate::kube::check_node_count;
use crate::views::{HookState, HookView};

const CALLS_AT_ONCE: usize = 32;

pub struct Trials {
    runner: Runner,
    found: Found,
    /// Ends any call once it is readable.
    stop: PipeReader,
}

/// A hook that is ready to be run.
pub struct Trial<'a> {
    trials: &'a Trials,
    file: &'a HookFile,
    config: Config,
}

pub struct Tried {
    /// A line on each thing that it wrote, and a warning about its metrics.
    pub result: Result<(Vec<String>, Option<String>), RunFailed>,
    pub usage: Option<Usage>,
    pub kept_files: Option<PathBuf>,
}

impl Trials {
    pub fn new(runner: Runner, stop: PipeReader) -> Self {
        Self { found: Directory(runner.hooks_dir.clone()).find(&mut |_| {}), runner, stop }
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.found.problems()
    }

    pub fn check_all(&self, means: Means) -> Result<Vec<HookView>> {
        let mut views = Vec::new();
        for files in self.found.hooks.chunks(CALLS_AT_ONCE) {
            thread::scope(|scope| -> Result<()> {
                let start =
                    |file| thread::Builder::new().spawn_scoped(scope, move || self.check(file, means));
                let calls = files
                    .iter()
                    .map(start)
                    .collect::<Result<Vec<_>, _>>()
                    .context("cannot start a thread")?;
                for call in calls {
                    views.push(call.join().map_err(|_| anyhow!("internal error: a check panicked"))?);
                }
                Ok(())
            })?;
        }
        Ok(views)
    }

    fn check(&self, file: &HookFile, means: Means) -> HookView {
        match self.runner.load(file, &self.stop) {
            Ok(config) => {
                let error = config.inactive_because(means);
                let state = if error.is_some() { HookState::Inactive } else { HookState::Ready };
                HookView { state, error, ..describe(file, Some(&config)) }
            }
            Err(error) => HookView { state: HookState::Broken, error: Some(error.0), ..describe(file, None) },
        }
    }

    /// Takes a hook's name, or its path.
    pub fn load(&self, name: &str) -> Result<Trial<'_>> {
        let path = std::path::absolute(name).unwrap_or_default();
        let hooks = || self.found.hooks.iter();
        let Some(file) =
            hooks().find(|file| file.name == name).or_else(|| hooks().find(|file| file.path == path))
        else {
            let dir = self.runner.hooks_dir.display();
            match nearest(name, hooks().map(|file| &file.name)) {
                Some(other) => bail!("there is no hook {name:?} in {dir}; did you mean {other}?"),
                None => bail!("there is no hook {name:?} in {dir}; `nodeplug validate` lists them"),
            }
        };
        let config =
            self.runner.load(file, &self.stop).map_err(|error| anyhow!("hook {}: {error}", file.name))?;
        Ok(Trial { trials: self, file, config })
    }
}

impl Trial<'_> {
    pub fn name(&self) -> &str {
        &self.file.name
    }

    /// Makes up a context for the hook's first binding. A made-up event has only the fields that all events have.
    pub fn made_up_contexts(&self) -> Result<Contexts> {
        let binding = &self.config.bindings[0];
        let context = match &binding.trigger {
            Trigger::Events { types, .. } => {
                let event =
                    json!({ "type": types[0], "time": Timestamp::now(), "message": "a trial of the hook" });
                context::of_event(binding, &event, None)
            }
            // A hook that is told of no objects might delete what belongs to them.
            _ if binding.watched().is_some() || binding.is_webhook() || !binding.snapshots.is_empty() => {
                bail!("no context can be made up for its {} binding; give one with --context", binding.kind())
            }
            _ => context::of_time(binding, self.config.version),
        };
        Ok(Contexts::from_iter([context]))
    }

    /// Reads JSON contexts and events, either of which may be in arrays. An event goes to each binding that takes it.
    pub fn contexts_from(&self, text: &[u8]) -> Result<Contexts> {
        check_node_count(text)?;
        let values =
            serde_json::Deserializer::from_slice(text).into_iter().collect::<Result<Vec<Value>, _>>();
        let values = values.map_err(|cause| anyhow!("it is not JSON: {cause}; correct it"))?;
        let mut filters = Filters::new(self.trials.runner.environment.clone());
        let mut contexts = Vec::new();
        for item in values
            .iter()
            .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
        {
            match (item.get("binding"), item["type"].as_str()) {
                (Some(_), _) => {
                    contexts.extend(self.complete(item, &mut filters).map_err(anyhow::Error::msg)?)
                }
                (None, Some(event_type)) => contexts.extend(self.route(item, event_type, &mut filters)?),
                (None, None) => bail!("an item is no context and no event; give it a binding or a type"),
            }
        }
        ensure!(
            !contexts.is_empty(),
            "it has no context, and no event that the hook's bindings and filters take"
        );
        Ok(Contexts::from_iter(contexts))
    }

    /// A context for each binding that takes the event.
    fn route(&self, event: &Value, event_type: &str, filters: &mut Filters) -> Result<Vec<String>> {
        let frees_devices = event_type == RELEASED && event["devices"][0].is_object();
        let mut contexts = Vec::new();
        for binding in self.config.bindings.iter().filter(|binding| binding.takes(event_type)) {
            ensure!(
                !(frees_devices && binding.is_blocking()),
                "it has a past release for the blocking binding {0:?}, whose devices may be another user's by now; \
                 if they are free, give it as {{\"binding\": {0:?}, \"type\": \"NodeplugEvent\", \"event\": EVENT}}",
                binding.name
            );
            contexts.extend(context::of_filtered_event(binding, event, filters).map_err(anyhow::Error::msg)?);
        }
        Ok(contexts)
    }

    /// A context that has an event and lacks its `filterResult` goes through the filter.
    fn complete(&self, given: &Value, filters: &mut Filters) -> Result<Option<String>, RunFailed> {
        match self.config.filters().find(|(binding, _)| given["binding"] == binding.name) {
            Some((binding, _)) if given["event"].is_object() && given.get("filterResult").is_none() => {
                context::of_filtered_event(binding, &given["event"], filters)
                    .map_err(|error| RunFailed(error.0))
            }
            _ => Ok(Some(given.to_string())),
        }
    }

    /// Runs the hook. Its patch operations are checked, but not carried out.
    pub fn run(&self, contexts: Contexts, output: &mut dyn FnMut(Stream, &[u8])) -> Tried {
        let Trials { runner, stop, .. } = self.trials;
        let outcome = runner.run(self.file, self.config.settings.timeout, contexts, stop, output);
        let result = outcome.result.and_then(|operations| {
            let mut series = Series::default();
            let warning = series.apply(&self.file.name, operations)?;
            let metrics = TextEncoder::new()
                .encode_to_string(&series.gather())
                .map_err(|cause| RunFailed(cause.to_string()))?;
            let samples =
                metrics.lines().filter(|line| !line.starts_with('#')).map(|it| format!("the metric {it}"));
            let operations = patch::parse(&outcome.patch?, &mut Filters::new(runner.environment.clone()))?;
            let operations = operations.iter().map(|it| format!("a {it}, which a trial does not carry out"));
            let Responses { admission, conversion } = outcome.responses;
            let answers = [admission?, conversion?].into_iter().filter(|answer| !answer.is_empty());
            let answers =
                answers.map(|it| format!("the answer {}", String::from_utf8_lossy(it.trim_ascii())));
            Ok((samples.chain(operations).chain(answers).collect(), warning))
        });
        Tried { result, usage: outcome.usage, kept_files: outcome.kept_files }
    }
}
