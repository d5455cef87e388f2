//! The two versions of a hook's configuration, as they are written.

use std::time::Duration;

use serde::Deserialize;
use serde::de::{Deserializer, Error};
use serde_json::Value;

use super::watches::{WatchV0, WatchV1};
use super::webhooks::{WrittenAdmission, WrittenConversion};
use super::{Binding, CONVERSION, MAIN_QUEUE, MUTATING, Settings, Trigger, VALIDATING, Version};
use crate::base::error::Invalid;
use crate::base::text::{clipped, given};
use crate::hooks::cron::{Schedule, parse_duration};

type Parts = (Vec<Binding>, Settings);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct V0 {
    on_startup: Option<i64>,
    #[serde(default)]
    schedule: Vec<ScheduleV0>,
    #[serde(default)]
    on_kubernetes_event: Vec<WatchV0>,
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
    kubernetes: Vec<WatchV1>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes_validating: Vec<WrittenAdmission>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes_mutating: Vec<WrittenAdmission>,
    #[serde(default, deserialize_with = "not_empty")]
    kubernetes_custom_resource_conversion: Vec<WrittenConversion>,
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

/// What bindings of several kinds have.
#[derive(Default)]
pub struct Common {
    pub name: Option<String>,
    pub queue: Option<String>,
    pub allow_failure: bool,
    pub group: Option<String>,
    pub snapshots: Vec<String>,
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
    pub fn into_parts(self) -> Result<Parts, Invalid> {
        let mut bindings: Vec<_> = self.on_startup.map(startup).into_iter().collect();
        for ScheduleV0 { name, crontab, allow_failure } in self.schedule {
            bindings.push(ScheduleV1 { name, crontab, allow_failure, ..Default::default() }.into_binding()?);
        }
        bindings.extend(each("onKubernetesEvent", self.on_kubernetes_event, WatchV0::into_binding)?);
        Ok((bindings, WrittenSettings { combine: Some(false), ..Default::default() }.into_settings()?))
    }
}

impl V1 {
    pub fn into_parts(self) -> Result<Parts, Invalid> {
        let mut bindings: Vec<_> = self.on_startup.map(startup).into_iter().collect();
        for schedule in self.schedule {
            bindings.push(schedule.into_binding()?);
        }
        bindings.extend(self.nodeplug.into_iter().map(Nodeplug::into_binding));
        bindings.extend(each("kubernetes", self.kubernetes, |it| it.into_binding(Version::V1))?);
        bindings.extend(each(VALIDATING, self.kubernetes_validating, |it| it.into_binding(false))?);
        bindings.extend(each(MUTATING, self.kubernetes_mutating, |it| it.into_binding(true))?);
        let conversions = self.kubernetes_custom_resource_conversion;
        bindings.extend(each(CONVERSION, conversions, WrittenConversion::into_binding)?);
        Ok((bindings, self.settings.unwrap_or_default().into_settings()?))
    }
}

impl ScheduleV1 {
    fn into_binding(self) -> Result<Binding, Invalid> {
        let schedule = Schedule::parse(&self.crontab);
        let schedule = schedule
            .map_err(|error| Invalid(format!("the crontab {:?}: {error}", clipped(&self.crontab))))?;
        let Self { name, crontab, allow_failure, queue, group, include_snapshots_from: snapshots } = self;
        Ok(Common { name, queue, allow_failure, group, snapshots }
            .bind(Trigger::Schedule { crontab, schedule }))
    }
}

impl Nodeplug {
    fn into_binding(self) -> Binding {
        let trigger =
            Trigger::Events { types: self.events, filter: given(self.jq_filter), blocking: self.blocking };
        let Self { name, queue, allow_failure, .. } = self;
        Common { name, queue, allow_failure, ..Common::default() }.bind(trigger)
    }
}

impl Common {
    pub fn bind(self, trigger: Trigger) -> Binding {
        let Self { name, queue, allow_failure, group, snapshots } = self;
        let queue = given(queue).unwrap_or_else(|| MAIN_QUEUE.to_owned());
        let unnamed =
            Binding { name: String::new(), queue, allow_failure, group: given(group), snapshots, trigger };
        let queue = if unnamed.is_webhook() { String::new() } else { unnamed.queue.clone() };
        Binding { name: given(name).unwrap_or_else(|| unnamed.kind().to_owned()), queue, ..unnamed }
    }
}

impl WrittenSettings {
    fn into_settings(self) -> Result<Settings, Invalid> {
        let duration = |key: &str, written: Option<Value>| {
            let text = written.map(|it| it.as_str().map_or_else(|| it.to_string(), String::from));
            text.map(|text| {
                parse_duration(&text).map_err(|error| Invalid(format!("settings.{key}: {error}")))
            })
            .transpose()
        };
        let timeout = duration("executionTimeout", self.execution_timeout)?;
        if timeout == Some(Duration::ZERO) {
            return Err(Invalid(
                "settings.executionTimeout is 0, and every run needs a limit; write a long one, such as 24h"
                    .into(),
            ));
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
    Common::default().bind(Trigger::Startup { order })
}

/// Makes a binding of each item. An error names the index of its item.
fn each<T>(
    key: &str,
    list: Vec<T>,
    bind: impl Fn(T) -> Result<Binding, Invalid>,
) -> Result<Vec<Binding>, Invalid> {
    let numbered = list.into_iter().enumerate();
    numbered
        .map(|(index, it)| bind(it).map_err(|error| Invalid(format!("{key}[{index}]: {error}"))))
        .collect()
}

pub fn not_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    let items = Option::<Vec<T>>::deserialize(list)?.filter(|items| !items.is_empty());
    items.ok_or_else(|| D::Error::custom("the list is empty; put an item in it"))
}
