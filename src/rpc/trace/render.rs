//! Puts a traced call in JSON, with its secrets hidden. Fields that `protos/` lacks are left out.

use std::collections::HashMap;

use protobuf::descriptor::FileDescriptorSet;
use protobuf::reflect::{FileDescriptor, MessageDescriptor, ReflectFieldRef, ReflectValueRef};
use protobuf::{Message, MessageDyn};
use serde_json::{Map, Value, json};

use super::{Body, Entry};
use crate::base::secrets::{HIDDEN, hide};
use crate::base::text::clipped;

/// The CSI specification says that these fields may be sensitive. A driver may repeat their values in its
/// answer, so the values are hidden there too.
const SECRET_FIELDS: [&str; 2] = ["secrets", "mount_flags"];
/// These fields may hold a secret too, so they are hidden. Their values are not hidden elsewhere, because they
/// mostly repeat the IDs and paths in other fields.
const PRIVATE_FIELDS: [&str; 2] = ["envs", "annotations"];

/// The types of the request and the reply of each `Service/Method`, whatever the version of its package.
pub struct Schema(HashMap<String, [MessageDescriptor; 2]>);

impl Schema {
    pub fn load() -> Self {
        let set = FileDescriptorSet::parse_from_bytes(include_bytes!(concat!(env!("OUT_DIR"), "/traced.pb")));
        let files = set.and_then(|set| FileDescriptor::new_dynamic_fds(set.file, &[]));
        let mut methods = HashMap::new();
        for service in files.expect("build.rs wrote them").iter().flat_map(FileDescriptor::services) {
            for method in service.methods() {
                let name = format!("{}/{}", service.proto().name(), method.proto().name());
                methods.insert(name, [method.input_type(), method.output_type()]);
            }
        }
        Self(methods)
    }

    pub fn fields(&self, entry: Entry) -> Map<String, Value> {
        let Entry { method, socket, took, request, reply, status, .. } = entry;
        let types = method.rsplit('.').next().and_then(|name| self.0.get(name));
        let mut fields = Map::new();
        fields.insert("ms".into(), json!(took.as_micros() as f64 / 1000.0));
        if let Some((code, _)) = &status {
            fields.insert("status".into(), json!(code_name(*code)));
        }
        if let Some(socket) = socket {
            fields.insert("socket".into(), json!(socket.to_string_lossy()));
        }

        // If a CSI request was too large to keep, its secrets are unknown. So its whole answer must be hidden.
        let may_hide_secrets = matches!(request, Some(Body::TooLarge(_))) && method.starts_with("/csi.");
        let mut renderer = Renderer::default();
        for (side, (name, body)) in [("request", request), ("reply", reply)].into_iter().enumerate() {
            let shown = match (body, types) {
                (None, _) | (_, None) => continue,
                (Some(Body::TooLarge(size)), _) => json!(format!("{size} bytes")),
                (Some(Body::Whole(_)), _) if may_hide_secrets => json!(HIDDEN),
                (Some(Body::Whole(bytes)), Some(types)) => match types[side].parse_from_bytes(&bytes) {
                    Ok(message) => renderer.message(&*message),
                    Err(_) => json!(format!("{} malformed bytes", bytes.len())),
                },
            };
            fields.insert(name.into(), shown);
        }
        if let Some((_, error)) = status.filter(|(_, error)| !error.is_empty()) {
            let is_safe = types.is_some() && !may_hide_secrets;
            fields.insert("error".into(), json!(if is_safe { renderer.text(&error) } else { HIDDEN.into() }));
        }
        fields
    }
}

fn code_name(code: super::Code) -> String {
    code.to_string().trim_start_matches(|c: char| !c.is_ascii_alphabetic()).to_owned()
}

#[derive(Default)]
struct Renderer {
    /// The secrets that have been found so far.
    secrets: Vec<String>,
}

impl Renderer {
    fn message(&mut self, message: &dyn MessageDyn) -> Value {
        let mut object = Map::new();
        for field in message.descriptor_dyn().fields() {
            let mut render = |value: ReflectValueRef| self.value(field.name(), &value);
            let value = match field.get_reflect(message) {
                ReflectFieldRef::Optional(value) => value.value().map(render),
                ReflectFieldRef::Repeated(list) => {
                    (!list.is_empty()).then(|| list.into_iter().map(render).collect())
                }
                ReflectFieldRef::Map(map) => {
                    let mut entries: Map<_, _> =
                        (&map).into_iter().map(|(key, value)| (key.to_string(), render(value))).collect();
                    entries.sort_keys();
                    (!entries.is_empty()).then_some(entries.into())
                }
            };
            if let Some(value) = value {
                object.insert(field.name().to_owned(), value);
            }
        }
        object.into()
    }

    fn value(&mut self, field: &str, value: &ReflectValueRef) -> Value {
        match value {
            secret if SECRET_FIELDS.contains(&field) => {
                self.secrets.push(secret.to_string());
                json!(HIDDEN)
            }
            _ if PRIVATE_FIELDS.contains(&field) => json!(HIDDEN),
            ReflectValueRef::Message(message) => self.message(&**message),
            ReflectValueRef::String(text) => json!(self.text(text)),
            ReflectValueRef::Bool(truth) => json!(truth),
            ReflectValueRef::I32(number) => json!(number),
            ReflectValueRef::I64(number) => json!(number),
            other => json!(other.to_string()),
        }
    }

    fn text(&self, text: &str) -> String {
        clipped(&hide(&self.secrets, text))
    }
}
