//! Reads the object in a request, whether it is JSON, YAML or the binary form.

use serde_json::{Value, json};

use super::error::Refusal;
use super::object::{TYPE_FIELDS, depth_of, remove_fields, text};
use super::request::{BINARY, JSON, Request, Target};
use super::schema::{Checked, Message, canonical, decode_binary, messages};
use crate::base::error::Invalid;
use crate::base::text::{clipped, listed};
use crate::base::yaml;

/// Lists and watch events wrap an object in a few more levels, and common parsers stop at 128.
pub const MAX_DEPTH: usize = 100;

/// An object as a client wants it, without its kind and version.
pub struct Submitted {
    pub content: Value,
    pub warnings: Vec<String>,
}

pub fn parse(request: &Request, message: &Message) -> Result<Value, Refusal> {
    match request.content_type {
        "" | JSON => parse_json(request.body),
        BINARY => decode_binary(request.body, message).ok_or_else(|| {
            Refusal::bad_request("the body is not an object in Kubernetes' binary form; send JSON")
        }),
        // The parser's error is left out, since it could quote a secret.
        "application/yaml" => match yaml::documents(request.body).as_deref_mut() {
            Ok([document]) => Ok(document.take()),
            _ => Err(Refusal::bad_request("the body is not one YAML document; correct it")),
        },
        _ => Err(Refusal::unsupported_type(&format!("send {JSON}, application/yaml or {BINARY}"))),
    }
}

pub fn parse_json(body: &[u8]) -> Result<Value, Refusal> {
    serde_json::from_slice(body)
        .map_err(|cause| Refusal::bad_request(format!("the body is not JSON: {cause}; correct it")))
}

/// Reads the whole object that a POST or a PUT carries.
pub fn read_object(request: &Request, target: &Target) -> Result<Submitted, Refusal> {
    let mut content = parse(request, target.kind.schema())?;
    // The binary form has every empty field, which the binder would take for set.
    if request.content_type == BINARY && target.kind.is_storage() {
        content = canonical(content, target.kind.schema())?.object;
    }
    Ok(check(content, request, target)?)
}

/// Checks the types and the names of the fields.
pub fn check(mut content: Value, request: &Request, target: &Target) -> Result<Submitted, Invalid> {
    if !content.is_object() {
        return Err(Invalid("the object is not a map; make it one".to_owned()));
    }
    if depth_of(&content) > MAX_DEPTH {
        return Err(Invalid(format!("the object is more than {MAX_DEPTH} levels deep; flatten it")));
    }
    for (field, expected) in TYPE_FIELDS.into_iter().zip([target.kind.name(), &target.api_version]) {
        let given = text(&content[field]);
        if !given.is_empty() && given != expected {
            return Err(Invalid(format!(
                "its {field} is {:?}, and this path takes {expected}",
                clipped(given)
            )));
        }
    }
    remove_fields(&mut content, &TYPE_FIELDS);

    let Checked { object, unknown_fields } = if target.kind.is_storage() {
        // The binder checks the rest, and knows more of its fields.
        let mut checked = canonical(json!({ "metadata": content["metadata"].take() }), &messages::READ_ONLY)?;
        content["metadata"] = checked.object["metadata"].take();
        Checked { object: content, ..checked }
    } else {
        canonical(content, target.kind.schema())?
    };
    let warnings: Vec<_> = unknown_fields.iter().map(|path| format!("unknown field {path:?}")).collect();
    match request.parameter("fieldValidation") {
        "Strict" if !warnings.is_empty() => Err(Invalid(format!(
            "strict decoding error: {}; check the spelling and the indentation",
            listed(warnings)
        ))),
        "Ignore" => Ok(Submitted { content: object, warnings: Vec::new() }),
        _ => Ok(Submitted { content: object, warnings }),
    }
}
