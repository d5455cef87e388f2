//! Requests to the API server. They block, so they run on pools and on threads of their own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use ureq::Body;
use ureq::http::{Method, Request, Response, header};

use super::ApiPath;
use super::credentials::{Credentials, Session};
use super::error::{
    ApiError, CONFLICT, GONE, NOT_FOUND, TOO_LARGE, TOO_MANY_REQUESTS, UNAUTHORIZED, refusal, unreachable,
};
use super::server::{self, BINARY, Reply, Server, Storing};
use crate::base::text::clipped;
use crate::base::threads::Cancel;
use crate::telemetry::metrics::{self, Sample};

/// A list moves on to the next size if a page is too large, as 250 of the largest Secrets are.
const PAGE_SIZES: [&str; 2] = ["250", "10"];
const MAX_REPLY_BYTES: u64 = 256 << 20;
/// The limit on attempts at a request that fails because others keep changing the objects.
pub const MAX_ATTEMPTS: usize = 8;
/// The server sends a bookmark about once a minute, so a watch that is silent for longer may be dead.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(75);

/// What a request carries.
#[derive(Clone, Copy)]
pub(super) enum Content<'a> {
    None,
    /// The request has no body, and asks for the reply in the binary form.
    NoneForBinary,
    Json(&'a Value),
    Binary(&'a [u8]),
}

impl Content<'_> {
    /// The type and the bytes of the body, if there is one.
    fn encoded(&self, method: &Method) -> Option<(&'static str, Vec<u8>)> {
        match *self {
            Self::Json(body) => {
                let format = match *method {
                    Method::PATCH if body.is_array() => "application/json-patch+json",
                    Method::PATCH => "application/merge-patch+json",
                    _ => "application/json",
                };
                Some((format, body.to_string().into()))
            }
            Self::Binary(body) => Some((BINARY, body.to_vec())),
            Self::None | Self::NoneForBinary => None,
        }
    }
}

/// Reads one object from its JSON.
pub trait Reader<T>: Fn(&str) -> serde_json::Result<T> {}

impl<T, Read: Fn(&str) -> serde_json::Result<T>> Reader<T> for Read {}

pub struct List<T> {
    pub items: Vec<T>,
    pub version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Position {
    pub resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Page {
    metadata: Position,
    items: Option<Vec<Box<RawValue>>>,
}

#[derive(Clone)]
pub struct Api {
    pub(super) server: Arc<str>,
    transport: Transport,
    pub(super) timeout: Duration,
    pub(super) cancel: Cancel,
    /// The shipped roles do not cover what hooks ask for, so a refusal calls for other advice.
    pub(super) is_for_hooks: bool,
    /// A command reaches only the built-in server, which words its refusals for users.
    pub(super) is_for_command: bool,
}

/// How requests reach the server.
#[derive(Clone)]
enum Transport {
    Network(Credentials),
    /// The request is worked on by the caller's thread, with no socket between.
    BuiltIn(Server),
}

impl Api {
    pub(super) fn over_network(server: Arc<str>, credentials: Credentials, timeout: Duration) -> Self {
        Self::new(server, Transport::Network(credentials), timeout)
    }

    /// The daemon's own writes are marks that matter only with a grant, so they are stored with its record.
    pub fn of_built_in(server: Server) -> Self {
        let server = server.storing(Storing::Later);
        Self::new(server.url().into(), Transport::BuiltIn(server), Duration::MAX)
    }

    fn new(server: Arc<str>, transport: Transport, timeout: Duration) -> Self {
        Self {
            server,
            transport,
            timeout,
            cancel: Cancel::never(),
            is_for_hooks: false,
            is_for_command: false,
        }
    }

    pub fn is_built_in(&self) -> bool {
        matches!(self.transport, Transport::BuiltIn(_))
    }

    /// Returns a client that sends nothing more once `cancel` fires, not even a request that the server told it to
    /// repeat.
    pub fn until(self, cancel: Cancel) -> Self {
        Self { cancel, ..self }
    }

    pub fn for_hooks(self) -> Self {
        let transport = match self.transport {
            Transport::BuiltIn(server) => Transport::BuiltIn(server.storing(Storing::AtOnce)),
            network => network,
        };
        Self { is_for_hooks: true, transport, ..self }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &ApiPath) -> Result<Option<T>, ApiError> {
        unless_missing(self.exchange(Method::GET, path, &[], Content::None))
    }

    /// `path` is the path that the new object will have.
    pub fn create<T: DeserializeOwned>(&self, path: &ApiPath, object: &Value) -> Result<T, ApiError> {
        self.exchange(Method::POST, &path.collection(), &[], Content::Json(object))
    }

    /// Merges `patch` into the object, if the object is still at `version`.
    pub fn patch(&self, path: &ApiPath, version: &str, patch: Value) -> Result<Value, ApiError> {
        self.patch_as(path, version, patch)
    }

    /// As [`Self::patch`], for a caller that has no use for the whole object as a [`Value`].
    pub fn patch_as<T: DeserializeOwned>(
        &self,
        path: &ApiPath,
        version: &str,
        mut patch: Value,
    ) -> Result<T, ApiError> {
        patch["metadata"]["resourceVersion"] = version.into();
        self.exchange(Method::PATCH, path, &[], Content::Json(&patch))
    }

    /// Applies a JSON patch if `patch` is an array, and otherwise merges it.
    pub fn patch_blindly(&self, path: &ApiPath, patch: &Value) -> Result<Value, ApiError> {
        self.exchange(Method::PATCH, path, &[], Content::Json(patch))
    }

    /// Fails with a conflict unless the stored object is still at the version that `object` has.
    pub fn replace(&self, path: &ApiPath, object: &Value) -> Result<Value, ApiError> {
        self.exchange(Method::PUT, path, &[], Content::Json(object))
    }

    /// The object in the server's binary form.
    pub fn get_binary(&self, path: &ApiPath) -> Result<Vec<u8>, ApiError> {
        self.read_all(self.send(&Method::GET, path, &[], Content::NoneForBinary)?)
    }

    /// As `replace`, with the binary form.
    pub fn replace_binary(&self, path: &ApiPath, object: &[u8]) -> Result<Box<RawValue>, ApiError> {
        self.exchange(Method::PUT, path, &[], Content::Binary(object))
    }

    /// Returns the object if its deletion has to wait, or else a Status. Returns `None` if there was no such object.
    pub fn delete_in_manner(&self, path: &ApiPath, propagation: &str) -> Result<Option<Value>, ApiError> {
        let options = json!({ "propagationPolicy": propagation });
        unless_missing(self.exchange(Method::DELETE, path, &[], Content::Json(&options)))
    }

    /// Deletes the object that has this UID. A later object of the same name is left alone.
    pub fn delete(&self, path: &ApiPath, uid: &str) -> Result<(), ApiError> {
        let options = json!({ "preconditions": { "uid": uid } });
        match self.exchange::<Value>(Method::DELETE, path, &[], Content::Json(&options)) {
            Err(error) if !error.is(NOT_FOUND) && !error.is(CONFLICT) => Err(error),
            _ => Ok(()),
        }
    }

    /// Applies the patch that `change` makes for the object, if any, and calls `change` again after a conflict.
    /// Returns the resulting object, or `None` if it does not exist. Passing a `known` copy saves the first read.
    pub fn amend(
        &self,
        path: &ApiPath,
        known: Option<Value>,
        change: impl FnMut(&Value) -> Option<Value>,
    ) -> Result<Option<Value>, ApiError> {
        self.amend_with(Self::patch, path, known, change)
    }

    /// Like [`Self::amend`], but sends the patch with `write` instead of [`Self::patch`].
    pub fn amend_with(
        &self,
        write: fn(&Self, &ApiPath, &str, Value) -> Result<Value, ApiError>,
        path: &ApiPath,
        mut known: Option<Value>,
        mut change: impl FnMut(&Value) -> Option<Value>,
    ) -> Result<Option<Value>, ApiError> {
        despite_conflicts(|| {
            let object = known.take().map_or_else(|| self.get(&path.object()), |known| Ok(Some(known)))?;
            let Some(object) = object else { return Ok(None) };
            let Some(patch) = change(&object) else { return Ok(Some(object)) };
            unless_missing(write(self, path, version_of(&object), patch))
        })
    }

    /// Lists page by page, so that only one page is in memory beside the results. An object that `read` refuses is
    /// left out.
    pub fn list<T>(&self, path: &ApiPath, read: impl Reader<T>) -> Result<List<T>, ApiError> {
        let mut items = Vec::new();
        let mut rest = String::new();
        let mut attempts = 1..MAX_ATTEMPTS;
        let [mut page_size, smaller_size] = PAGE_SIZES;
        loop {
            let query = [("limit", page_size), ("continue", &rest)];
            let page: Page = match self.exchange(Method::GET, path, &query, Content::None) {
                Err(error) if error.is(GONE) && attempts.next().is_some() => {
                    items.clear();
                    rest.clear();
                    continue;
                }
                Err(error) if error.is(TOO_LARGE) && page_size != smaller_size => {
                    page_size = smaller_size;
                    continue;
                }
                page => page?,
            };
            items.extend(page.items.iter().flatten().filter_map(|item| read_or_skip(path, item, &read)));
            rest = page.metadata.r#continue;
            if rest.is_empty() {
                return Ok(List { items, version: page.metadata.resource_version });
            }
        }
    }

    /// Such as `v1.34.3-eks-2d5f260`. `None` if the server does not tell us.
    pub fn server_version(&self) -> Result<Option<String>, ApiError> {
        match self.exchange::<Value>(Method::GET, &ApiPath::server_version(), &[], Content::None) {
            Ok(info) => Ok(info["gitVersion"].as_str().map(clipped)),
            Err(error) if error.is_outage() => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Whether the server has not reached `version`, as happens after it was restored from a backup.
    pub fn is_behind(&self, path: &ApiPath, version: &str) -> Result<bool, ApiError> {
        Ok(is_older(&self.current_version(path)?, version))
    }

    pub fn current_version(&self, path: &ApiPath) -> Result<String, ApiError> {
        let page: Page = self.exchange(Method::GET, path, &[("limit", "1")], Content::None)?;
        Ok(page.metadata.resource_version)
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &ApiPath,
        query: &[(&str, &str)],
        body: Content,
    ) -> Result<T, ApiError> {
        let bytes = self.read_all(self.send(&method, path, query, body)?)?;
        // The parser's error is left out, since it could quote a secret.
        serde_json::from_slice(&bytes).map_err(|_| {
            unreachable(&self.server, format!("its answer about {path} is not what Kubernetes sends"))
        })
    }

    fn read_all(&self, mut reply: Body) -> Result<Vec<u8>, ApiError> {
        let bytes = reply.with_config().limit(MAX_REPLY_BYTES).read_to_vec();
        bytes.map_err(|cause| match cause {
            ureq::Error::BodyExceedsLimit(_) => ApiError {
                code: Some(TOO_LARGE),
                message: format!(
                    "a reply of the API server has more than {} MiB; select fewer objects",
                    MAX_REPLY_BYTES >> 20
                ),
            },
            cause => unreachable(&self.server, cause),
        })
    }

    pub(super) fn send(
        &self,
        method: &Method,
        path: &ApiPath,
        query: &[(&str, &str)],
        body: Content,
    ) -> Result<Body, ApiError> {
        let server = match &self.transport {
            Transport::Network(credentials) => {
                return self.send_over_network(credentials, method, path, query, body);
            }
            Transport::BuiltIn(server) => server,
        };
        self.check_wanted()?;
        let (format, bytes) = body.encoded(method).unwrap_or_default();
        match server.answer(&server::Request::new(method.as_str(), &path.to_uri(query), format, &bytes)) {
            Reply::Stream(watch) => Ok(Body::builder().reader(watch.into_reader(self.cancel.clone()))),
            Reply::Whole { code: 200..300, body, .. } => Ok(Body::builder().data(body)),
            Reply::Whole { code, body, .. } => {
                Err(refusal(self, code, path, &serde_json::from_str(&body).unwrap_or_default()))
            }
        }
    }

    fn check_wanted(&self) -> Result<(), ApiError> {
        if self.cancel.is_cancelled() {
            Err(ApiError::unanswered("the request was withdrawn"))
        } else {
            Ok(())
        }
    }

    /// Renews the credentials once if they are refused, and waits and repeats the request when the server asks for
    /// that, for up to the timeout.
    fn send_over_network(
        &self,
        credentials: &Credentials,
        method: &Method,
        path: &ApiPath,
        query: &[(&str, &str)],
        body: Content,
    ) -> Result<Body, ApiError> {
        let began = Instant::now();
        let url = format!("{}{}", self.server, path.to_uri(query));
        let is_watch = query.iter().any(|(name, _)| *name == "watch");
        let session = |refused| {
            let no_login = |cause| ApiError::unanswered(format!("cannot log in to the cluster: {cause}"));
            credentials.session(refused).map_err(no_login)
        };
        let mut current = session(None)?;
        let mut may_renew = true;
        loop {
            self.check_wanted()?;
            let response = self.attempt(&current, method, &url, body, is_watch);
            let code = response.as_ref().ok().map(|response| response.status().as_u16());
            metrics::record(Sample::ApiRequest { method: method.to_string(), code });
            let (head, mut body) = response.map_err(|cause| unreachable(&self.server, cause))?.into_parts();
            let seconds = head.headers.get(header::RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
            let pause = Duration::from_secs(seconds.unwrap_or(1u16).max(1).into())
                .mul_f32(1.0 + fastrand::f32() / 4.0);
            let has_time = began.elapsed() + pause < self.timeout;
            match head.status.as_u16() {
                200..300 => return Ok(body),
                UNAUTHORIZED if std::mem::take(&mut may_renew) => current = session(Some(current))?,
                TOO_MANY_REQUESTS if has_time => self.cancel.sleep(pause),
                500.. if has_time && seconds.is_some() => self.cancel.sleep(pause),
                code => {
                    let status = serde_json::from_slice(&body.read_to_vec().unwrap_or_default());
                    return Err(refusal(self, code, path, &status.unwrap_or_default()));
                }
            }
        }
    }

    fn attempt(
        &self,
        session: &Session,
        method: &Method,
        url: &str,
        body: Content,
        is_watch: bool,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &session.identity.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if let Some((format, bytes)) = body.encoded(method) {
            return session.agent.run(request.header(header::CONTENT_TYPE, format).body(bytes)?);
        }
        if matches!(body, Content::NoneForBinary) {
            request = request.header(header::ACCEPT, BINARY);
        }
        let mut request = request.body(())?;
        if is_watch {
            let timeout = Some(self.timeout);
            let lasting = session
                .agent
                .configure_request(request)
                .timeout_global(None)
                .timeout_per_read(Some(LONGEST_SILENCE));
            request = lasting
                .timeout_resolve(timeout)
                .timeout_connect(timeout)
                .timeout_recv_response(timeout)
                .build();
        }
        session.agent.run(request)
    }
}

pub(super) fn read_or_skip<T>(path: &ApiPath, object: &RawValue, read: impl Reader<T>) -> Option<T> {
    let warn = |cause: &_| {
        log::warn!("one of the cluster's {path} is passed over: {}", clipped(&format!("{cause}")))
    };
    read(object.get()).inspect_err(warn).ok()
}

pub fn despite_conflicts<T>(mut attempt: impl FnMut() -> Result<T, ApiError>) -> Result<T, ApiError> {
    let mut attempts = 1..MAX_ATTEMPTS;
    loop {
        match attempt() {
            Err(error) if error.is(CONFLICT) && attempts.next().is_some() => {}
            result => return result,
        }
    }
}

fn unless_missing<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    result.map(Some).or_else(|error| if error.is(NOT_FOUND) { Ok(None) } else { Err(error) })
}

pub fn version_of(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}

/// Compares two resource versions. Returns false unless both are numbers, which they are on every server in use.
pub fn is_older(version: &str, other: &str) -> bool {
    version.parse::<u128>().is_ok_and(|version| other.parse().is_ok_and(|other| version < other))
}
