//! The names by which `--device` can ask for a DeviceClass.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Deserialize;

use crate::base::text::is_dns_name;

/// Every DeviceClass has this, followed by its own name, as an extended resource name.
const IMPLICIT_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

/// Whether the name can only be that of a DeviceClass. A device plugin's resource has a slash and no such prefix.
pub fn is_class_name(name: &str) -> bool {
    is_dns_name(name.strip_prefix(IMPLICIT_PREFIX).unwrap_or(name))
}

/// The fields of a DeviceClass that decide which names it has.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Naming {
    metadata: Metadata,
    spec: Option<Spec>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    /// It is in UTC and in whole seconds, so a later time also sorts later as text.
    creation_timestamp: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    extended_resource_name: Option<String>,
}

impl Naming {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }
}

/// For each name and each extended resource name, the name of its DeviceClass.
#[derive(Clone, Default, PartialEq)]
pub struct ClassNames(BTreeMap<String, String>);

impl ClassNames {
    /// If classes share an extended resource name, the newest has it, and then the first by name, as in Kubernetes.
    pub fn new<'a>(classes: impl IntoIterator<Item = &'a Naming>) -> Self {
        let mut classes = Vec::from_iter(classes);
        classes.sort_by_key(|class| (&class.metadata.creation_timestamp, Reverse(class.name())));
        let mut names = BTreeMap::new();
        for class in classes {
            let extended = class.spec.as_ref().and_then(|spec| spec.extended_resource_name.as_deref());
            for name in extended.filter(|name| name.contains('/')).into_iter().chain([class.name()]) {
                names.insert(name.to_owned(), class.name().to_owned());
            }
        }
        Self(names)
    }

    /// Takes pairs of a class's name and its extended resource name.
    #[cfg(test)]
    pub fn of<'a>(classes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self::new(&Vec::from_iter(
            classes.into_iter().map(|(name, extended)| tests::class(name, extended, 0)),
        ))
    }

    pub fn resolve(&self, name: &str) -> Option<&String> {
        match name.strip_prefix(IMPLICIT_PREFIX) {
            Some(class) => self.0.get(class).filter(|found| *found == class),
            None => self.0.get(name),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    pub fn class(name: &str, extended: &str, second: u8) -> Naming {
        let metadata = json!({ "name": name, "creationTimestamp": format!("2026-01-01T00:00:0{second}Z") });
        Naming::deserialize(json!({ "metadata": metadata, "spec": { "extendedResourceName": extended } }))
            .unwrap()
    }

    #[test]
    fn the_newest_class_has_a_shared_name() {
        let names =
            ClassNames::new(&[class("c", "x/gpu", 2), class("b", "x/gpu", 2), class("a", "x/gpu", 1)]);
        let cases = [
            ("a", Some("a")),
            ("x/gpu", Some("b")),
            ("deviceclass.resource.kubernetes.io/c", Some("c")),
            ("deviceclass.resource.kubernetes.io/x/gpu", None),
            ("d", None),
        ];
        for (name, class) in cases {
            assert_eq!(names.resolve(name).map(String::as_str), class, "{name}");
        }
    }
}
