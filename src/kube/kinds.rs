//! Finds a kind in what the server says that it serves.

use serde::Deserialize;

use super::{Api, ApiError, ApiPath, NOT_FOUND};
use crate::base::text::listed;

const CORE: &str = "v1";
const UNAVAILABLE: u16 = 503;

#[derive(Clone)]
pub struct ServedKind {
    pub api_version: String,
    pub name: String,
    /// The kind's plural and its group. For a custom kind, this is the name of its CustomResourceDefinition.
    pub resource: String,
    pub is_namespaced: bool,
    pub path: ApiPath,
}

#[derive(Deserialize)]
struct Groups {
    groups: Vec<Group>,
}

/// The preferred version comes first.
#[derive(Deserialize)]
struct Group {
    versions: Vec<GroupVersion>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupVersion {
    group_version: String,
}

#[derive(Deserialize)]
struct Resources {
    resources: Option<Vec<Resource>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resource {
    name: String,
    kind: String,
    singular_name: String,
    short_names: Vec<String>,
    namespaced: bool,
}

impl Resource {
    fn is_called(&self, wanted: &str) -> bool {
        let mut names = [&self.kind, &self.name, &self.singular_name].into_iter().chain(&self.short_names);
        !self.name.contains('/') && names.any(|name| name.eq_ignore_ascii_case(wanted))
    }
}

impl Api {
    /// Finds a kind by any of its names, in upper or lower case. Without `api_version`, returns the first match in
    /// the server's own order.
    pub fn find_kind(&self, api_version: Option<&str>, name: &str) -> Result<ServedKind, ApiError> {
        if let Some(found) = self.find_in(api_version.unwrap_or(CORE), name)? {
            return Ok(found);
        }
        let groups: Option<Groups> =
            if api_version.is_none() { self.get(&ApiPath::new("", ""))? } else { None };
        let mut unsearched = Vec::new();
        for version in groups.into_iter().flat_map(|it| it.groups).flat_map(|group| group.versions) {
            match self.find_in(&version.group_version, name) {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                // An extension server that is down must not hide the kinds of the others.
                Err(error) if error.is(UNAVAILABLE) => unsearched.push(version.group_version),
                Err(error) => return Err(error),
            }
        }
        let within = match api_version {
            Some(version) => format!(" in {version}"),
            None if unsearched.is_empty() => String::new(),
            None => format!(", unless in {}, which is down", listed(unsearched)),
        };
        let message = match self.is_built_in() {
            true => format!(
                "the built-in API has no kind {name:?}{within}; give the daemon --kubeconfig for a cluster"
            ),
            false => format!(
                "the cluster has no kind {name:?}{within}; create its CustomResourceDefinition, or see `kubectl api-resources`"
            ),
        };
        Err(ApiError { code: Some(NOT_FOUND), message })
    }

    fn find_in(&self, api_version: &str, name: &str) -> Result<Option<ServedKind>, ApiError> {
        let served = self.get::<Resources>(&ApiPath::new(api_version, ""))?.and_then(|it| it.resources);
        Ok(served.into_iter().flatten().find(|it| it.is_called(name)).map(|it| ServedKind {
            api_version: api_version.to_owned(),
            name: it.kind,
            resource: api_version
                .split_once('/')
                .map_or(it.name.clone(), |(group, _)| format!("{}.{group}", it.name)),
            is_namespaced: it.namespaced,
            path: ApiPath::new(api_version, &it.name),
        }))
    }
}
