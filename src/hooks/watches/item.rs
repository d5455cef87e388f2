//! What is kept of one object: its JSON text, its filter's result, or both.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::hooks::config::Watched;
use crate::hooks::filter::{Filters, discreet};
use crate::kube::ServedKind;

/// Identifies an object. A key can also describe a scope, in which an empty part matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Box<str>,
    pub name: Box<str>,
}

#[derive(Debug, Default)]
pub struct Item {
    pub uid: Box<str>,
    pub version: Box<str>,
    pub object: Option<Box<str>>,
    /// The filter's result. An error completes a sentence that begins with "the filter".
    pub filtered: Option<Result<Box<str>, Box<str>>>,
}

#[derive(Deserialize)]
pub struct Head {
    kind: Option<IgnoredAny>,
    pub metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    namespace: Box<str>,
    pub name: Box<str>,
    uid: Box<str>,
    pub resource_version: Box<str>,
}

impl Head {
    /// `json` is the object that this is the head of.
    pub fn item(
        self,
        json: &str,
        kind: &ServedKind,
        watched: &Watched,
        filters: &mut Filters,
    ) -> (Key, Item) {
        let whole = match json.strip_prefix('{').filter(|_| self.kind.is_none()) {
            // The items of a list lack `kind` and `apiVersion`.
            Some(rest) => Cow::from(format!(
                r#"{{"kind":{},"apiVersion":{},{rest}"#,
                json!(kind.name),
                json!(kind.api_version)
            )),
            None => json.into(),
        };
        let filtered = watched.filter.as_ref().map(|filter| match filters.apply(filter, &whole) {
            Ok(mut result) => {
                // Results are compared as text, and `del` reorders keys.
                result.sort_all_objects();
                Ok(result.to_string().into())
            }
            Err(error) => Err(discreet(&error, &kind.name).into()),
        });
        let object = watched.keeps_objects.then(|| whole.replace('\n', "").into());
        let Metadata { namespace, name, uid, resource_version: version } = self.metadata;
        (Key { namespace, name }, Item { uid, version, object, filtered })
    }
}

impl Key {
    pub fn covers(&self, key: &Self) -> bool {
        let fits = |wanted: &str, part: &str| wanted.is_empty() || wanted == part;
        fits(&self.namespace, &key.namespace) && fits(&self.name, &key.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{}{separator}{}", self.namespace, self.name)
    }
}

impl Item {
    pub fn filter_error(&self) -> Option<&str> {
        self.filtered.as_ref()?.as_ref().err().map(|error| &**error)
    }

    pub fn filter_result(&self) -> Option<&str> {
        self.filtered.as_ref().map(|result| result.as_deref().unwrap_or("null"))
    }

    /// Whether a hook would see a change: in the filter's result if there is a filter, and otherwise in the version.
    pub fn differs_from(&self, earlier: &Self) -> bool {
        if self.filtered.is_some() {
            self.filtered != earlier.filtered
        } else {
            self.version != earlier.version
        }
    }

    /// Roughly how many bytes the item takes in a context.
    pub fn bytes(&self) -> usize {
        const PUNCTUATION: usize = 32;
        let parts = [self.object.as_deref(), self.filter_result(), self.filter_error()];
        PUNCTUATION + parts.into_iter().flatten().map(str::len).sum::<usize>()
    }
}
