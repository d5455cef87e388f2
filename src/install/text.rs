//! Text for a container, with gaps for what is known only once its pod starts, and with its secret parts marked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A value that may differ from one start of a pod to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fact {
    NodeName,
    HostIp,
    PodIp,
    PodUid,
    ApiHost,
    ApiPort,
    ApiCertificate,
    ApiToken,
}

pub type Facts = BTreeMap<Fact, String>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Part {
    Plain(String),
    Secret(String),
    Fact(Fact),
}

/// It has no `Debug` and no `Display`, since it may hold secrets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Text(Vec<Part>);

impl Fact {
    fn placeholder(self) -> &'static str {
        match self {
            Self::NodeName => "<the node's name>",
            Self::HostIp => "<the machine's IP address>",
            Self::PodIp => "<the pod's IP address>",
            Self::PodUid => "<the pod's UID>",
            Self::ApiHost => "<the API's address>",
            Self::ApiPort => "<the API's port>",
            Self::ApiCertificate => "<the API's certificate>",
            Self::ApiToken => "<the API's token>",
        }
    }
}

impl Text {
    pub fn plain(text: &str) -> Self {
        Self(vec![Part::Plain(text.to_owned())])
    }

    pub fn secret(text: String) -> Self {
        Self(vec![Part::Secret(text)])
    }

    pub fn fact(fact: Fact) -> Self {
        Self(vec![Part::Fact(fact)])
    }

    pub fn append(&mut self, other: &Self) {
        for part in &other.0 {
            match (self.0.last_mut(), part) {
                (Some(Part::Plain(last)), Part::Plain(next)) => last.push_str(next),
                _ => self.0.push(part.clone()),
            }
        }
    }

    pub fn has_secret(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Secret(_) | Part::Fact(Fact::ApiToken)))
    }

    /// About how many bytes it takes.
    pub fn size(&self) -> usize {
        let size = |part: &Part| match part {
            Part::Plain(text) | Part::Secret(text) => size_of::<Part>() + text.len(),
            Part::Fact(_) => size_of::<Part>(),
        };
        self.0.iter().map(size).sum()
    }

    /// For the container. A fact that is not known is empty.
    pub fn filled(&self, facts: &Facts) -> String {
        let parts = self.0.iter().map(|part| match part {
            Part::Plain(text) | Part::Secret(text) => text,
            Part::Fact(fact) => facts.get(fact).map_or("", String::as_str),
        });
        parts.collect()
    }

    /// For people. Secrets and unknown facts are described in angle brackets.
    pub fn shown(&self, facts: &Facts) -> String {
        let parts = self.0.iter().map(|part| match part {
            Part::Plain(text) => text,
            Part::Secret(_) => "<secret>",
            Part::Fact(fact) => facts.get(fact).map_or(fact.placeholder(), String::as_str),
        });
        parts.collect()
    }
}
