//! What a hook prints for `--config`, checked and with its defaults filled in.

mod schema;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use strum::VariantNames;

use super::cron::Schedule;
use crate::events::Event;
use crate::text::{clipped, nearest};
use crate::yaml;

pub const MAIN_QUEUE: &str = "main";
pub const MAX_BYTES: usize = 1 << 20;
const MAX_BINDINGS: usize = 256;
const MAX_NAME_BYTES: usize = 256;
const MAX_BURST: u32 = 1_000_000;
const EVERY_TYPE: &str = "*";
pub const RELEASED: &str = "GrantReleased";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    V0,
    V1,
}

#[derive(Debug, PartialEq)]
pub struct Config {
    pub version: Version,
    pub bindings: Vec<Arc<Binding>>,
    pub settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub min_interval: Duration,
    pub burst: u32,
    pub timeout: Option<Duration>,
    pub combine: bool,
}

#[derive(Debug, PartialEq)]
pub struct Binding {
    pub name: String,
    pub queue: String,
    pub allow_failure: bool,
    pub trigger: Trigger,
}

#[derive(Debug, PartialEq)]
pub enum Trigger {
    Startup {
        order: i64,
    },
    Schedule {
        crontab: String,
        schedule: Schedule,
        group: Option<String>,
    },
    Events {
        types: Vec<String>,
        filter: Option<String>,
        blocking: bool,
    },
    /// One that needs an API server, by its key in the configuration.
    Cluster(&'static str),
}

impl Config {
    pub fn parse(printed: &[u8]) -> Result<Self, String> {
        let mut documents = yaml::documents(printed)?;
        documents.retain(|document| !document.is_null());
        let document = match &documents[..] {
            [document] if document.is_object() => document,
            [] => {
                return Err(
                    "it is empty; print one such as {\"configVersion\": \"v1\", \"onStartup\": 1}".into()
                );
            }
            _ => {
                return Err("it is not one YAML or JSON object; print anything else to standard error".into());
            }
        };
        let (version, (bindings, settings)) = match document.get("configVersion") {
            Some(version) if version == "v1" => (Version::V1, decode::<schema::V1>(document)?.into_parts()?),
            Some(other) => {
                return Err(format!("configVersion is {}; use v1", clipped(&other.to_string())));
            }
            None => {
                let v0 = decode::<schema::V0>(document);
                (Version::V0, v0.map_err(|error| format!("{error}; or add configVersion: v1"))?.into_parts()?)
            }
        };
        check(&bindings, &settings)?;
        Ok(Self { version, bindings: bindings.into_iter().map(Arc::new).collect(), settings })
    }

    /// Why it cannot be run here, though it is valid.
    pub fn inactive_because(&self) -> Option<String> {
        let binding = self.bindings.iter().find(|binding| matches!(binding.trigger, Trigger::Cluster(_)))?;
        Some(format!("its {} binding needs an API server, and the daemon has none", binding.kind()))
    }

    pub fn filters(&self) -> impl Iterator<Item = (&Binding, &str)> {
        self.bindings.iter().filter_map(|binding| Some((&**binding, binding.filter()?)))
    }

    pub fn blocking(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.bindings.iter().filter(|binding| binding.is_blocking())
    }
}

impl Binding {
    /// Its key in the configuration.
    pub fn kind(&self) -> &'static str {
        match self.trigger {
            Trigger::Startup { .. } => "onStartup",
            Trigger::Schedule { .. } => "schedule",
            Trigger::Events { .. } => "nodeplug",
            Trigger::Cluster(key) => key,
        }
    }

    pub fn is_startup(&self) -> bool {
        matches!(self.trigger, Trigger::Startup { .. })
    }

    pub fn is_blocking(&self) -> bool {
        matches!(self.trigger, Trigger::Events { blocking: true, .. })
    }

    pub fn filter(&self) -> Option<&str> {
        if let Trigger::Events { filter, .. } = &self.trigger { filter.as_deref() } else { None }
    }

    pub fn group(&self) -> Option<&str> {
        if let Trigger::Schedule { group, .. } = &self.trigger { group.as_deref() } else { None }
    }

    pub fn takes(&self, event_type: &str) -> bool {
        matches!(&self.trigger, Trigger::Events { types, .. } if types.iter().any(|it| it == event_type || it == EVERY_TYPE))
    }
}

fn decode<T: DeserializeOwned>(document: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(document).map_err(|error| clipped(&error.to_string()))
}

fn check(bindings: &[Binding], settings: &Settings) -> Result<(), String> {
    if bindings.is_empty() {
        return Err("it has no binding; add onStartup, schedule or nodeplug".into());
    }
    if bindings.len() > MAX_BINDINGS {
        return Err(format!("it has more than {MAX_BINDINGS} bindings; split the hook"));
    }
    if settings.burst > MAX_BURST {
        return Err(format!("settings.executionBurst is above {MAX_BURST}; lower it"));
    }
    for binding in bindings {
        let Binding { name, queue, .. } = binding;
        if [name, queue, binding.group().unwrap_or_default()].iter().any(|it| it.len() > MAX_NAME_BYTES) {
            return Err(format!(
                "a binding, queue or group has a name of over {MAX_NAME_BYTES} bytes; shorten it"
            ));
        }
        check_events(binding, bindings).map_err(|error| format!("the nodeplug binding {name:?} {error}"))?;
    }
    Ok(())
}

fn check_events(binding: &Binding, all: &[Binding]) -> Result<(), String> {
    let Trigger::Events { types, blocking, .. } = &binding.trigger else { return Ok(()) };
    // That one only tells a client of its own gap.
    let known = || Event::VARIANTS.iter().copied().filter(|name| *name != "EventsMissed");
    if let Some(unknown) = types.iter().find(|it| *it != EVERY_TYPE && !known().any(|name| name == *it)) {
        let unknown = clipped(unknown);
        return Err(match nearest(&unknown, known()) {
            Some(name) => format!("has the unknown event {unknown:?}; did you mean {name}?"),
            None => {
                format!("has the unknown event {unknown:?}; use {}", known().collect::<Vec<_>>().join(", "))
            }
        });
    }
    let namesakes = all.iter().filter(|other| other.is_blocking() && other.name == binding.name);
    match blocking {
        true if !binding.takes(RELEASED) => {
            Err(format!("is blocking, which only {RELEASED} can be; add it to events"))
        }
        true if binding.allow_failure => Err("has both blocking and allowFailure; remove one".into()),
        // A grant's record knows what it owes by this name.
        true if namesakes.count() > 1 => Err("shares its name with another blocking one; rename it".into()),
        _ => Ok(()),
    }
}
