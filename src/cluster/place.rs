//! The paths of the API.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A collection, an object, or an object's status.
#[derive(Clone, Default)]
pub struct Place {
    api_version: &'static str,
    plural: &'static str,
    namespace: String,
    name: String,
    is_status: bool,
    field_selector: String,
}

impl Place {
    pub fn of<Kind: k8s_openapi::Resource>() -> Self {
        Self { api_version: Kind::API_VERSION, plural: Kind::URL_PATH_SEGMENT, ..Self::default() }
    }

    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub fn status(&self) -> Self {
        Self { is_status: true, ..self.clone() }
    }

    /// The object that this is, or is the status of.
    pub fn object(&self) -> Self {
        Self { is_status: false, ..self.clone() }
    }

    pub fn collection(&self) -> Self {
        self.object().named("")
    }

    /// A cluster before 1.34 has no DRA.
    pub(super) fn may_be_unknown(&self) -> bool {
        self.api_version.starts_with("resource.k8s.io/")
    }

    /// Narrows a collection.
    pub fn with_field(self, field: &str, value: &str) -> Self {
        Self { field_selector: format!("{field}={value}"), ..self }
    }

    /// Parameters with an empty value are left out.
    pub(super) fn path(&self, query: &[(&str, &str)]) -> String {
        let encoded = |text| utf8_percent_encode(text, RESERVED);
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        let mut path = format!("/{root}/{}", self.api_version);
        let namespaces = if self.namespace.is_empty() { "" } else { "namespaces" };
        let status = if self.is_status { "status" } else { "" };
        let segments = [namespaces, &self.namespace, self.plural, &self.name, status];
        path.extend(segments.into_iter().filter(|it| !it.is_empty()).map(|it| format!("/{}", encoded(it))));
        let parameters = [("fieldSelector", &*self.field_selector)].into_iter().chain(query.iter().copied());
        for (position, (name, value)) in parameters.filter(|(_, value)| !value.is_empty()).enumerate() {
            path += &format!("{}{name}={}", if position == 0 { '?' } else { '&' }, encoded(value));
        }
        path
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.namespace, &*self.name) {
            (_, "") => f.write_str(self.plural),
            ("", name) => write!(f, "{} {name}", self.plural),
            (namespace, name) => write!(f, "{} {namespace}/{name}", self.plural),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;
    use k8s_openapi::api::storage::v1::CSINode;

    use super::*;

    #[test]
    fn names_stay_within_their_segment() {
        let secret = Place::of::<Secret>().within("a/b").named("c?d#e");
        assert_eq!(secret.status().path(&[]), "/api/v1/namespaces/a%2Fb/secrets/c%3Fd%23e/status");
        assert_eq!(
            Place::of::<CSINode>()
                .with_field("metadata.name", "n")
                .path(&[("continue", ""), ("limit", "1&2")]),
            "/apis/storage.k8s.io/v1/csinodes?fieldSelector=metadata.name%3Dn&limit=1%262"
        );
    }
}
