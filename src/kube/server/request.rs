//! A request to the built-in API server, and its reply. Neither depends on whether it came over a socket.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::Kind;
use super::accounts::Account;
use super::error::Refusal;
use super::object::Key;
use super::watch::Watch;
use crate::base::text::clipped;

/// As kube-apiserver allows.
pub const MAX_BODY_BYTES: usize = 3 << 20;
pub const JSON: &str = "application/json";
pub const BINARY: &str = "application/vnd.kubernetes.protobuf";

pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    /// Without parameters such as the character set.
    pub content_type: &'a str,
    pub accept: &'a str,
    pub body: &'a [u8],
    /// The name of the program that asks. It is unset for the daemon itself.
    pub client: Option<&'a str>,
    /// Set if the client may do only what this service account may.
    pub account: Option<&'a Account>,
    query: HashMap<String, String>,
}

pub enum Reply {
    Whole { code: u16, content_type: &'static str, body: String, warnings: Vec<String> },
    Stream(Box<Watch>),
}

/// The parts of a path that lies within a group and a version.
pub struct Route {
    pub group: String,
    pub version: String,
    /// Each of these is empty if the path lacks it.
    pub namespace: String,
    pub plural: String,
    pub name: String,
    pub subresource: String,
}

/// What a request is about, once it is known to be served.
pub struct Target {
    pub kind: Kind,
    pub api_version: String,
    pub namespace: String,
    pub name: String,
    pub is_status: bool,
}

impl<'a> Request<'a> {
    /// `uri` is the path with its query.
    pub fn new(method: &'a str, uri: &'a str, content_type: &'a str, body: &'a [u8]) -> Self {
        let (path, query) = uri.split_once('?').unwrap_or((uri, ""));
        Self {
            method,
            path: path.trim_end_matches('/'),
            content_type: content_type.split(';').next().unwrap_or_default().trim(),
            accept: JSON,
            body,
            client: None,
            account: None,
            query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
        }
    }

    /// A parameter that is missing is empty.
    pub fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.query.get(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    /// A parameter that is missing is 0.
    pub fn number(&self, name: &str) -> Result<u64, Refusal> {
        match self.parameter(name) {
            "" => Ok(0),
            given => given.parse().map_err(|_| {
                Refusal::bad_request(format!("{name} is {:?}; give a whole number", clipped(given)))
            }),
        }
    }

    pub fn is_dry_run(&self) -> Result<bool, Refusal> {
        match self.parameter("dryRun") {
            "" => Ok(false),
            "All" => Ok(true),
            _ => Err(Refusal::unprocessable("dryRun has an unsupported value; give All, or leave it out")),
        }
    }

    /// What the request does, in the word that roles and discovery use.
    pub fn verb(&self, has_name: bool) -> &'static str {
        match (self.method, has_name) {
            ("GET", true) => "get",
            ("GET", false) if self.flag("watch") == Some(true) => "watch",
            ("GET", false) => "list",
            ("POST", _) => "create",
            ("PUT", _) => "update",
            ("PATCH", _) => "patch",
            ("DELETE", true) => "delete",
            ("DELETE", false) => "deletecollection",
            _ => "use",
        }
    }
}

impl Reply {
    pub fn json(code: u16, body: String) -> Self {
        Self::Whole { code, content_type: JSON, body, warnings: Vec::new() }
    }

    pub fn of(value: &Value) -> Self {
        Self::json(200, value.to_string())
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::json(refusal.code, refusal.to_json().to_string())
    }
}

impl Route {
    /// Returns `None` unless the path names a resource.
    pub fn parse(path: &str) -> Option<Self> {
        let decoded: Vec<_> =
            path.split('/').skip(1).map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = decoded.iter().map(AsRef::as_ref).collect();
        if segments.iter().any(|segment| segment.is_empty() || segment.contains('/')) {
            return None;
        }
        let (group, version, rest) = match &segments[..] {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] => (*group, *version, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        Some(Self {
            group: group.to_owned(),
            version: version.to_owned(),
            namespace: namespace.to_owned(),
            plural: (*rest.first()?).to_owned(),
            name: rest.get(1).copied().unwrap_or_default().to_owned(),
            subresource: rest.get(2..).unwrap_or_default().join("/"),
        })
    }

    /// Returns `None` if the server does not do this.
    pub fn target(&self, verb: &str) -> Option<Target> {
        let is_named = |kind: &Kind| kind.group() == self.group && kind.plural() == self.plural;
        let kind = Kind::ALL.iter().copied().find(is_named)?;
        let is_status = self.subresource == "status";
        let is_about_one = matches!(verb, "get" | "update" | "patch" | "delete");
        let has_right_scope = match (kind.is_namespaced(), self.namespace.is_empty()) {
            (true, true) => matches!(verb, "list" | "watch"),
            (is_namespaced, lacks_namespace) => is_namespaced != lacks_namespace,
        };
        let is_served = kind.versions().contains(&&*self.version)
            && kind.verbs().contains(&verb)
            && has_right_scope
            && is_about_one != self.name.is_empty()
            && (self.subresource.is_empty() || (is_status && kind.has_status() && verb != "delete"));
        is_served.then(|| Target {
            kind,
            api_version: kind.api_version(&self.version),
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            is_status,
        })
    }

    /// Such as `apps/v1 deployments`. It has no name of an object, since members can see it.
    pub fn describe(&self) -> String {
        let subresource = self.subresource.split('/').next().unwrap_or_default();
        let resource = format!("{}/{subresource}", self.plural);
        let api_version = format!("{}/{}", self.group, self.version);
        format!("{} {}", api_version.trim_start_matches('/'), resource.trim_end_matches('/'))
    }
}

impl Target {
    pub fn key(&self) -> Key {
        Key::new(self.kind, &self.namespace, &self.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled;
    use crate::kube::ApiPath;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn what_our_client_writes_is_read_back(
            namespace in "[a%?+ é]{0,3}", name in "[a%?#.é]{1,3}", is_status: bool, selector in "[a&=+% é]{1,5}",
        ) {
            let path = ApiPath::new("a.io/v1", "things").within(&namespace).named(&name).selecting(&selector, "");
            let uri = if is_status { path.status() } else { path }.to_uri(&[]);
            let request = Request::new("GET", &uri, "", &[]);
            let route = Route::parse(request.path).unwrap();
            prop_assert_eq!((route.namespace, route.name, route.subresource == "status"), (namespace, name, is_status));
            prop_assert_eq!(request.parameter("labelSelector"), selector);
        }

        #[test]
        fn a_mangled_path_names_nothing_or_one_object(
            path in mangled("/apis/resource.k8s.io/v1/namespaces/a%2Eb/resourceclaims/c%2Ed%2E%2E%2E/status"),
        ) {
            if let Some(target) = Route::parse(&String::from_utf8_lossy(&path)).and_then(|route| route.target("get")) {
                let key = target.key();
                prop_assert_eq!((key.namespace(), key.name()), (&*target.namespace, &*target.name));
            }
        }
    }
}
