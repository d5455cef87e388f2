//! The paths of the API.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A collection, an object, or an object's subresource.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct ApiPath {
    api_version: String,
    plural: String,
    namespace: String,
    name: String,
    subresource: String,
    label_selector: String,
    field_selector: String,
}

impl ApiPath {
    pub fn of<Kind: k8s_openapi::Resource>() -> Self {
        Self::new(Kind::API_VERSION, Kind::URL_PATH_SEGMENT)
    }

    /// With an empty `plural`, the path lists that version's kinds. If `api_version` is empty too, it lists the
    /// groups.
    pub fn new(api_version: &str, plural: &str) -> Self {
        Self { api_version: api_version.to_owned(), plural: plural.to_owned(), ..Self::default() }
    }

    pub(super) fn server_version() -> Self {
        Self::new("", "version")
    }

    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub fn status(&self) -> Self {
        self.clone().part("status")
    }

    pub fn part(self, subresource: &str) -> Self {
        Self { subresource: subresource.to_owned(), ..self }
    }

    /// The path of the object itself, without any subresource.
    pub fn object(&self) -> Self {
        self.clone().part("")
    }

    pub fn collection(&self) -> Self {
        self.object().named("")
    }

    /// Whether the server may lack this kind. A cluster before 1.34 has no DRA.
    pub(super) fn may_be_unknown(&self) -> bool {
        self.api_version.starts_with("resource.k8s.io/")
    }

    /// Narrows a collection.
    pub fn with_field(self, field: &str, value: &str) -> Self {
        Self { field_selector: format!("{field}={value}"), ..self }
    }

    /// Narrows a collection by selectors in the API's own syntax.
    pub fn selecting(self, labels: &str, fields: &str) -> Self {
        Self { label_selector: labels.to_owned(), field_selector: fields.to_owned(), ..self }
    }

    /// The path and the query of the URL. Parameters with an empty value are left out.
    pub(super) fn to_uri(&self, query: &[(&str, &str)]) -> String {
        if *self == Self::server_version() {
            return "/version".to_owned();
        }
        let encoded = |text| utf8_percent_encode(text, RESERVED);
        let (group, version) = self.api_version.split_once('/').unwrap_or(("", &self.api_version));
        let mut path = if group.is_empty() && !version.is_empty() { "/api" } else { "/apis" }.to_owned();
        let namespaces = if self.namespace.is_empty() { "" } else { "namespaces" };
        let segments =
            [group, version, namespaces, &self.namespace, &self.plural, &self.name, &self.subresource];
        path.extend(segments.into_iter().filter(|it| !it.is_empty()).map(|it| format!("/{}", encoded(it))));
        let selectors = [("labelSelector", &*self.label_selector), ("fieldSelector", &self.field_selector)];
        let parameters = selectors.into_iter().chain(query.iter().copied());
        for (position, (name, value)) in parameters.filter(|(_, value)| !value.is_empty()).enumerate() {
            path += &format!("{}{name}={}", if position == 0 { '?' } else { '&' }, encoded(value));
        }
        path
    }
}

impl fmt::Display for ApiPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.namespace, &*self.name) {
            _ if self.plural.is_empty() => f.write_str("its kinds"),
            (_, "") => f.write_str(&self.plural),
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
        let secret = ApiPath::of::<Secret>().within("a/b").named("c?d#e");
        assert_eq!(secret.status().to_uri(&[]), "/api/v1/namespaces/a%2Fb/secrets/c%3Fd%23e/status");
        assert_eq!(
            ApiPath::of::<CSINode>()
                .with_field("metadata.name", "n")
                .to_uri(&[("continue", ""), ("limit", "1&2")]),
            "/apis/storage.k8s.io/v1/csinodes?fieldSelector=metadata.name%3Dn&limit=1%262"
        );
    }
}
