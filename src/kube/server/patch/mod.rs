//! The three forms of patch that the built-in API server takes.

mod strategic;

use json_patch::PatchOperation;
use serde_json::Value;

use super::body::parse_json;
use super::error::Refusal;
use super::request::{MAX_BODY_BYTES, Request};
use super::schema::Message;
use crate::kube::json::{MAX_DEPTH, depth_of};

pub const SERVER_SIDE_APPLY: &str = "application/apply-patch+yaml";
pub const PATCH_TYPES: [&str; 3] =
    ["application/json-patch+json", "application/merge-patch+json", "application/strategic-merge-patch+json"];
/// As kube-apiserver allows.
const MAX_OPERATIONS: usize = 10_000;

pub enum Patch {
    Operations(Vec<PatchOperation>),
    Merge(Value),
    StrategicMerge(Value),
}

impl Patch {
    pub fn read(request: &Request) -> Result<Self, Refusal> {
        let Some(form) = PATCH_TYPES.iter().position(|known| *known == request.content_type) else {
            let advice = match request.content_type {
                SERVER_SIDE_APPLY => {
                    "the built-in API has no server-side apply, so use client-side apply".to_owned()
                }
                _ => format!("send one of {}", PATCH_TYPES.join(", ")),
            };
            return Err(Refusal::unsupported_type(&advice));
        };
        match (form, parse_json(request.body)?) {
            (0, Value::Array(operations)) if operations.len() > MAX_OPERATIONS => {
                let message = format!("a patch has up to {MAX_OPERATIONS} operations; split it");
                Err(Refusal::new(413, "RequestEntityTooLarge", message))
            }
            // The parser's error is left out, since it could quote a secret.
            (0, operations) => serde_json::from_value(operations).map(Self::Operations).map_err(|_| {
                Refusal::bad_request("the body is not a list of JSON Patch operations; correct it")
            }),
            (1, patch @ Value::Object(_)) => Ok(Self::Merge(patch)),
            (_, patch @ Value::Object(_)) => Ok(Self::StrategicMerge(patch)),
            _ => Err(Refusal::bad_request("the patch is not a map; make it one")),
        }
    }

    pub fn apply(&self, object: &mut Value, message: &'static Message) -> Result<(), Refusal> {
        match self {
            Self::Operations(operations) => apply_operations(object, operations),
            Self::Merge(patch) => {
                json_patch::merge(object, patch);
                Ok(())
            }
            Self::StrategicMerge(patch) => Ok(strategic::merge(object, patch, Some(message))?),
        }
    }
}

/// Each operation is checked first, since a few copies could make an object of any size or depth.
fn apply_operations(object: &mut Value, operations: &[PatchOperation]) -> Result<(), Refusal> {
    let mut copied_bytes = 0;
    for operation in operations {
        let inserted = match operation {
            PatchOperation::Add(add) => Some(&add.value),
            PatchOperation::Replace(replace) => Some(&replace.value),
            PatchOperation::Copy(copy) => object.pointer(copy.from.as_str()),
            PatchOperation::Move(movement) => object.pointer(movement.from.as_str()),
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        if let Some(inserted) = inserted {
            copied_bytes += inserted.to_string().len();
            if copied_bytes > MAX_BODY_BYTES || operation.path().count() + depth_of(inserted) > MAX_DEPTH {
                return Err(Refusal::unprocessable(
                    "the patch makes the object too large or too deep; correct it",
                ));
            }
        }
        // The caller drops the object after an error, so nothing has to be undone.
        json_patch::patch_unsafe(object, std::slice::from_ref(operation)).map_err(|cause| {
            Refusal::unprocessable(format!("the patch fails at {}: {}", cause.path, cause.kind))
        })?;
    }
    Ok(())
}
