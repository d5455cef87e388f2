//! The two versions of a hook's configuration, as they are written.

use std::time::Duration;

use serde::Deserialize;
use serde::de::{Deserializer, Error};
use serde_json::Value;

use super::{Binding, MAIN_QUEUE, Settings, Trigger};
use crate::hooks::cron::{Schedule, parse_duration};
use crate::text::clipped;

type Parts = (Vec<Binding>, Settings);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct V0 {
    on_startup: Option<i64>,
    #[serde(default)]
    schedule: Vec<ScheduleV0>,
    #[serde(default)]
    on_kubernetes_event: Vec<Cluster>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct V1 {
    #[serde(rename = "configVersion")]
    _version: String,
    on_startup: Option<i64>,
    #[serde(default, deserialize_with = "not_empty")]
    schedule: Vec<ScheduleV1>,
    #[serde(default, deserialize_with = "not_empty")]
    nodeplug: Vec<Nodeplug>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes: Vec<Cluster>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes_validating: Vec<Cluster>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes_mutating: Vec<Cluster>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes_custom_resource_conversion: Vec<Cluster>,
    settings: Option<WrittenSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ScheduleV0 {
    name: Option<String>,
    crontab: String,
    #[serde(default)]
    allow_failure: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ScheduleV1 {
    name: Option<String>,
    crontab: String,
    #[serde(default)]
    allow_failure: bool,
    queue: Option<String>,
    group: Option<String>,
    #[serde(default, deserialize_with = "not_empty")]
    include_snapshots_from: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Nodeplug {
    name: Option<String>,
    #[serde(deserialize_with = "not_empty")]
    events: Vec<String>,
    jq_filter: Option<String>,
    queue: Option<String>,
    #[serde(default)]
    allow_failure: bool,
    #[serde(default)]
    blocking: bool,
}

/// As much as it takes to list a binding that needs an API server.
#[derive(Deserialize)]
struct Cluster {
    name: Option<String>,
    queue: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WrittenSettings {
    execution_min_interval: Option<Value>,
    execution_burst: Option<u32>,
    execution_timeout: Option<Value>,
    combine: Option<bool>,
}

impl V0 {
    pub fn into_parts(self) -> Result<Parts, String> {
        let mut bindings: Vec<_> = self.on_startup.map(startup).into_iter().collect();
        for ScheduleV0 { name, crontab, allow_failure } in self.schedule {
            bindings.push(ScheduleV1 { name, crontab, allow_failure, ..Default::default() }.into_binding()?);
        }
        bindings.extend(self.on_kubernetes_event.into_iter().map(|it| it.into_binding("onKubernetesEvent")));
        Ok((bindings, WrittenSettings { combine: Some(false), ..Default::default() }.into_settings()?))
    }
}

impl V1 {
    pub fn into_parts(self) -> Result<Parts, String> {
        for source in self.schedule.iter().flat_map(|schedule| &schedule.include_snapshots_from) {
            let named =
                self.kubernetes.iter().filter(|it| it.name.as_deref().unwrap_or("kubernetes") == source);
            if named.count() != 1 {
                let source = clipped(source);
                return Err(format!(
                    "includeSnapshotsFrom has {source:?}; name exactly one kubernetes binding"
                ));
            }
        }
        let mut bindings: Vec<_> = self.on_startup.map(startup).into_iter().collect();
        for schedule in self.schedule {
            bindings.push(schedule.into_binding()?);
        }
        bindings.extend(self.nodeplug.into_iter().map(Nodeplug::into_binding));
        for (key, list) in [
            ("kubernetes", self.kubernetes),
            ("kubernetesValidating", self.kubernetes_validating),
            ("kubernetesMutating", self.kubernetes_mutating),
            ("kubernetesCustomResourceConversion", self.kubernetes_custom_resource_conversion),
        ] {
            bindings.extend(list.into_iter().map(|binding| binding.into_binding(key)));
        }
        Ok((bindings, self.settings.unwrap_or_default().into_settings()?))
    }
}

impl ScheduleV1 {
    fn into_binding(self) -> Result<Binding, String> {
        let schedule = Schedule::parse(&self.crontab);
        let schedule =
            schedule.map_err(|error| format!("the crontab {:?}: {error}", clipped(&self.crontab)))?;
        let trigger = Trigger::Schedule { crontab: self.crontab, schedule, group: given(self.group) };
        Ok(binding(self.name, self.queue, self.allow_failure, trigger))
    }
}

impl Nodeplug {
    fn into_binding(self) -> Binding {
        let trigger =
            Trigger::Events { types: self.events, filter: given(self.jq_filter), blocking: self.blocking };
        binding(self.name, self.queue, self.allow_failure, trigger)
    }
}

impl Cluster {
    fn into_binding(self, key: &'static str) -> Binding {
        binding(self.name, self.queue, false, Trigger::Cluster(key))
    }
}

impl WrittenSettings {
    fn into_settings(self) -> Result<Settings, String> {
        let duration = |key: &str, written: Option<Value>| {
            let text = written.map(|it| it.as_str().map_or_else(|| it.to_string(), String::from));
            text.map(|text| parse_duration(&text).map_err(|error| format!("settings.{key}: {error}")))
                .transpose()
        };
        let timeout = duration("executionTimeout", self.execution_timeout)?;
        if timeout == Some(Duration::ZERO) {
            return Err(
                "settings.executionTimeout is 0, and every run needs a limit; write a long one, such as 24h"
                    .into(),
            );
        }
        Ok(Settings {
            min_interval: duration("executionMinInterval", self.execution_min_interval)?.unwrap_or_default(),
            burst: self.execution_burst.unwrap_or(1).max(1),
            timeout,
            combine: self.combine.unwrap_or(true),
        })
    }
}

fn startup(order: i64) -> Binding {
    binding(None, None, false, Trigger::Startup { order })
}

fn binding(name: Option<String>, queue: Option<String>, allow_failure: bool, trigger: Trigger) -> Binding {
    let queue = given(queue).unwrap_or_else(|| MAIN_QUEUE.to_owned());
    let unnamed = Binding { name: String::new(), queue, allow_failure, trigger };
    Binding { name: given(name).unwrap_or_else(|| unnamed.kind().to_owned()), ..unnamed }
}

/// Go does not tell an empty string from none.
fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.trim().is_empty())
}

fn not_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    let items = Option::<Vec<T>>::deserialize(list)?.filter(|items| !items.is_empty());
    items.ok_or_else(|| D::Error::custom("the list is empty; put an item in it"))
}
