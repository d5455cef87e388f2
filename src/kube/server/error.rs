//! How the built-in API server refuses a request. Clients act on the code and the reason, so both are Kubernetes'.

use serde::Serialize;
use serde_json::{Value, json};

use super::Kind;
use super::object::Key;
use crate::base::error::Invalid;
use crate::base::text::{clipped, listed};
use crate::base::threads::NoAnswer;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: u16,
    pub reason: &'static str,
    pub message: String,
    /// The kind and the name of the object, and the causes.
    details: Option<Box<Value>>,
}

/// What is wrong with one field.
#[derive(Clone, Serialize)]
pub struct Cause {
    pub reason: &'static str,
    pub message: String,
    pub field: String,
}

impl Refusal {
    pub fn new(code: u16, reason: &'static str, message: impl ToString) -> Self {
        Self { code, reason, message: message.to_string(), details: None }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(400, "BadRequest", message)
    }

    pub fn unauthorized() -> Self {
        Self::new(401, "Unauthorized", "Unauthorized")
    }

    pub fn forbidden(key: &Key, why: &str) -> Self {
        Self::new(403, "Forbidden", format!("{} is forbidden: {why}", title(key))).about(key)
    }

    pub fn not_found(key: &Key) -> Self {
        Self::new(404, "NotFound", format!("{} not found", title(key))).about(key)
    }

    pub fn not_served() -> Self {
        Self::new(404, "NotFound", "the server could not find the requested resource")
    }

    pub fn already_exists(key: &Key) -> Self {
        Self::new(409, "AlreadyExists", format!("{} already exists", title(key))).about(key)
    }

    pub fn conflict(key: &Key, why: &str) -> Self {
        Self::new(409, "Conflict", format!("Operation cannot be fulfilled on {}: {why}", title(key)))
            .about(key)
    }

    /// Some clients look for the first words of this message.
    pub fn modified(key: &Key) -> Self {
        Self::conflict(key, "the object has been modified; read it again, and repeat the change")
    }

    pub fn expired(version: u64) -> Self {
        Self::new(410, "Expired", format!("too old resource version: {version}; list the objects again"))
    }

    pub fn too_large(what: &str, limit: usize) -> Self {
        Self::new(
            413,
            "RequestEntityTooLarge",
            format!("{what} is larger than {} KiB; make it smaller", limit >> 10),
        )
    }

    pub fn too_many_parts(limit: usize) -> Self {
        Self::new(
            413,
            "RequestEntityTooLarge",
            format!("the body has more than {limit} maps and lists; split it"),
        )
    }

    pub fn unsupported_type(advice: &str) -> Self {
        Self::new(415, "UnsupportedMediaType", format!("the body's Content-Type is not supported; {advice}"))
    }

    pub fn unprocessable(message: impl ToString) -> Self {
        Self::new(422, "Invalid", message)
    }

    pub fn invalid(kind: Kind, name: &str, causes: &[Cause]) -> Self {
        let name = clipped(name);
        let faults = listed(causes.iter().map(|cause| format!("{}: {}", cause.field, cause.message)));
        let details = json!({ "name": name, "group": kind.group(), "kind": kind.name(), "causes": causes });
        let message = format!("{} {name:?} is invalid: {faults}", kind.with_group(kind.name().to_owned()));
        Self { details: Some(details.into()), ..Self::unprocessable(message) }
    }

    pub fn too_many(message: impl ToString) -> Self {
        Self::new(429, "TooManyRequests", message)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(500, "InternalError", message)
    }

    /// client-go knows this answer by its cause, and then lists without a version.
    pub fn future_version(version: u64) -> Self {
        let cause = json!({ "reason": "ResourceVersionTooLarge", "message": "Too large resource version" });
        let refusal =
            Self::new(504, "Timeout", format!("Too large resource version: {version}; list without one"));
        Self { details: Some(json!({ "causes": [cause] }).into()), ..refusal }
    }

    fn about(self, key: &Key) -> Self {
        Self { details: Some(details_of(key).into()), ..self }
    }

    /// The message, without the kind and the name of an invalid object.
    pub fn faults(&self) -> &str {
        self.message.split_once(" is invalid: ").map_or(&self.message, |(_, faults)| faults)
    }

    /// The Status object that clients get.
    pub fn to_json(&self) -> Value {
        let Self { code, reason, message, details } = self;
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": message, "reason": reason, "code": code,
        });
        if let Some(details) = details {
            status["details"] = (**details).clone();
        }
        status
    }
}

/// How a Status names an object.
pub fn details_of(key: &Key) -> Value {
    let mut details = json!({ "name": clipped(key.name()), "kind": key.kind.plural() });
    if !key.kind.group().is_empty() {
        details["group"] = key.kind.group().into();
    }
    details
}

fn title(key: &Key) -> String {
    format!("{} {:?}", key.kind.resource(), clipped(key.name()))
}

impl From<Invalid> for Refusal {
    fn from(error: Invalid) -> Self {
        Self::bad_request(error)
    }
}

impl From<NoAnswer> for Refusal {
    fn from(error: NoAnswer) -> Self {
        Self::new(503, "ServiceUnavailable", error)
    }
}
