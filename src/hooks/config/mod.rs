//! What a hook prints for `--config`, checked and with its defaults filled in.

mod rules;
mod schema;
mod selectors;
#[cfg(test)]
mod tests;
mod watches;
mod webhooks;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cron::Schedule;
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::yaml;

pub use selectors::escaped;
pub use watches::{MAX_WATCHES, Namespaces, WatchEvent, Watched, check_kind};
pub use webhooks::{Admission, Conversion, Rule};

pub const MAIN_QUEUE: &str = "main";
pub const MAX_BYTES: usize = 1 << 20;
const VALIDATING: &str = "kubernetesValidating";
const MUTATING: &str = "kubernetesMutating";
const CONVERSION: &str = "kubernetesCustomResourceConversion";
const EVERY_TYPE: &str = "*";
pub const RELEASED: &str = "GrantReleased";
pub const REQUESTED: &str = "GrantRequested";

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
    /// Empty for a webhook.
    pub queue: String,
    pub allow_failure: bool,
    pub group: Option<String>,
    /// The names of the bindings whose objects its contexts hold. Each name belongs to exactly one `kubernetes`
    /// binding.
    pub snapshots: Vec<String>,
    pub trigger: Trigger,
}

#[derive(Debug, PartialEq)]
pub enum Trigger {
    Startup { order: i64 },
    Schedule { crontab: String, schedule: Schedule },
    Events { types: Vec<String>, filter: Option<String>, blocking: bool },
    Watch(Arc<Watched>),
    Admission(Admission),
    Conversion(Conversion),
}

/// Says whether the daemon has the things that only some bindings need.
#[derive(Clone, Copy)]
pub struct Means {
    /// Whether it has an API server, be it the built-in one.
    pub api: bool,
    pub cluster: bool,
    pub webhooks: bool,
}

impl Config {
    pub fn parse(printed: &[u8]) -> Result<Self, Invalid> {
        let mut documents = yaml::lenient_documents(printed)?;
        documents.retain(|document| !document.content.is_null());
        // A repeated key would lose its first value, and with that perhaps a binding.
        if let Some(key) = documents.iter().find_map(|document| document.repeated_keys.first()) {
            return Err(Invalid(format!("{} is a duplicate key; join the two", clipped(key))));
        }
        let document = match &documents[..] {
            [document] if document.content.is_object() => &document.content,
            [] => {
                return Err(Invalid(
                    "it is empty; print one such as {\"configVersion\": \"v1\", \"onStartup\": 1}".into(),
                ));
            }
            _ => {
                return Err(Invalid(
                    "it is not one YAML or JSON object; print anything else to standard error".into(),
                ));
            }
        };
        let (version, (mut bindings, settings)) = match document.get("configVersion") {
            Some(version) if version == "v1" => (Version::V1, decode::<schema::V1>(document)?.into_parts()?),
            Some(other) => {
                return Err(Invalid(format!("configVersion is {}; use v1", clipped(&other.to_string()))));
            }
            None => {
                let v0 = decode::<schema::V0>(document)
                    .map_err(|error| Invalid(format!("{error}; or add configVersion: v1")))?;
                (Version::V0, v0.into_parts()?)
            }
        };
        rules::check(&bindings, &settings)?;
        rules::gather_snapshots(&mut bindings)?;
        Ok(Self { version, bindings: bindings.into_iter().map(Arc::new).collect(), settings })
    }

    /// Why the hook cannot be run by this daemon, although its configuration is valid.
    pub fn inactive_because(&self, means: Means) -> Option<String> {
        self.bindings.iter().find_map(|binding| {
            let lack = match binding.is_webhook() {
                false if !means.api && binding.watched().is_some() => {
                    "needs an API server, and the daemon has none; remove --api-address=off, or give it --kubeconfig"
                }
                true if !means.cluster => "needs an API server that calls webhooks; give the daemon --kubeconfig",
                true if !means.webhooks => {
                    "is called by the API server, and the daemon does not listen for that; give it --webhook-address"
                }
                _ => return None,
            };
            Some(format!("its {} binding {lack}", binding.kind()))
        })
    }

    pub fn filters(&self) -> impl Iterator<Item = (&Binding, &str)> {
        self.bindings.iter().filter_map(|binding| Some((&**binding, binding.filter()?)))
    }

    /// The bindings that block releases.
    pub fn blocking(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.bindings.iter().filter(|binding| binding.is_blocking() && binding.takes(RELEASED))
    }

    /// The bindings that may refuse a request.
    pub fn judges(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.bindings.iter().filter(|binding| binding.is_blocking() && binding.takes(REQUESTED))
    }
}

impl Binding {
    /// Its key in the configuration.
    pub fn kind(&self) -> &'static str {
        match self.trigger {
            Trigger::Startup { .. } => "onStartup",
            Trigger::Schedule { .. } => "schedule",
            Trigger::Events { .. } => "nodeplug",
            Trigger::Watch(ref watched) if watched.version == Version::V0 => "onKubernetesEvent",
            Trigger::Watch(_) => "kubernetes",
            Trigger::Admission(Admission { is_mutating: false, .. }) => VALIDATING,
            Trigger::Admission(_) => MUTATING,
            Trigger::Conversion(_) => CONVERSION,
        }
    }

    pub fn is_startup(&self) -> bool {
        matches!(self.trigger, Trigger::Startup { .. })
    }

    pub fn is_blocking(&self) -> bool {
        matches!(self.trigger, Trigger::Events { blocking: true, .. })
    }

    pub fn filter(&self) -> Option<&str> {
        match &self.trigger {
            Trigger::Events { filter, .. } => filter.as_deref(),
            Trigger::Watch(watched) => watched.filter.as_deref(),
            _ => None,
        }
    }

    pub fn takes_events(&self) -> bool {
        matches!(self.trigger, Trigger::Events { .. })
    }

    pub fn watched(&self) -> Option<&Arc<Watched>> {
        if let Trigger::Watch(watched) = &self.trigger { Some(watched) } else { None }
    }

    pub fn is_webhook(&self) -> bool {
        matches!(self.trigger, Trigger::Admission(_) | Trigger::Conversion(_))
    }

    /// [`REQUESTED`] has to be named. Otherwise a hook that wipes devices and takes every event would judge requests.
    pub fn takes(&self, event_type: &str) -> bool {
        let is_taken = |name: &String| name == event_type || (name == EVERY_TYPE && event_type != REQUESTED);
        matches!(&self.trigger, Trigger::Events { types, .. } if types.iter().any(is_taken))
    }
}

pub fn decode<T: DeserializeOwned>(document: &Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(document).map_err(|error| {
        let error = clipped(&error.to_string());
        let is_unquoted = error.ends_with("expected a string")
            && ["boolean `", "integer `"].iter().any(|it| error.contains(it));
        Invalid(if is_unquoted { error + "; put it in quotes" } else { error })
    })
}
