//! Checks the types in an object, and writes it as kube-apiserver would: without unknown or empty fields, and with one
//! spelling for each time and quantity. So two objects that mean the same are equal.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value};

use super::{Field, Form, Message, Type};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::size::canonical_quantity;

/// No more unknown fields than this are named.
const MAX_UNKNOWN_FIELDS: usize = 100;

pub struct Checked {
    pub object: Value,
    /// The paths of the fields that were left out, since the schema lacks them.
    pub unknown_fields: Vec<String>,
}

#[derive(Default)]
struct Walk {
    /// The path of the value that is being looked at.
    path: String,
    unknown_fields: Vec<String>,
}

/// An error names the field, and never quotes its value, which may be a secret.
pub fn canonical(object: Value, message: &'static Message) -> Result<Checked, Invalid> {
    let mut walk = Walk::default();
    let object = walk.value(object, Type::Message(message))?;
    Ok(Checked { object, unknown_fields: walk.unknown_fields })
}

impl Walk {
    /// Null counts as the empty value of the type.
    fn value(&mut self, value: Value, value_type: Type) -> Result<Value, Invalid> {
        match (value_type, value) {
            (Type::Message(message), Value::Object(fields)) => self.object(fields, message),
            (Type::Message(message), Value::Null) => self.object(Map::new(), message),
            (Type::Message(_), _) => Err(self.is_not("a map")),
            (Type::AnyJson, value) => Ok(value),
            (Type::Text | Type::Bytes, Value::Null) => Ok("".into()),
            (Type::Text, Value::String(text)) => Ok(text.into()),
            (Type::Text, _) => Err(self.is_not("a string, in quotes")),
            (Type::Bytes, value) => base64_of(&value).ok_or_else(|| self.is_not("base64")),
            (Type::Bool, Value::Null) => Ok(false.into()),
            (Type::Bool, Value::Bool(flag)) => Ok(flag.into()),
            (Type::Bool, _) => Err(self.is_not("true or false")),
            (Type::Int32 | Type::Int64, Value::Null) => Ok(0.into()),
            (Type::Int32, value) if value.as_i64().is_some_and(|it| i32::try_from(it).is_ok()) => Ok(value),
            (Type::Int64, value) if value.is_i64() => Ok(value),
            (Type::Int32 | Type::Int64, _) => Err(self.is_not("a whole number")),
            (Type::Time | Type::MicroTime, Value::Null) => Ok(Value::Null),
            (Type::Time, value) => time_of(&value, 0).ok_or_else(|| self.is_not("an RFC 3339 time")),
            (Type::MicroTime, value) => time_of(&value, 6).ok_or_else(|| self.is_not("an RFC 3339 time")),
            (Type::Quantity, Value::Null) => Ok("0".into()),
            (Type::Quantity, value) => {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                canonical_quantity(&text)
                    .map(Value::from)
                    .ok_or_else(|| self.is_not("a quantity, such as 40Gi"))
            }
        }
    }

    fn object(&mut self, mut given: Map<String, Value>, message: &Message) -> Result<Value, Invalid> {
        let mut object = Map::new();
        self.move_fields(&mut given, &mut object, message)?;
        // kube-apiserver adds `managedFields` to the objects that it returns, so exported manifests have it.
        for name in given.keys().filter(|name| *name != "managedFields") {
            if self.unknown_fields.len() < MAX_UNKNOWN_FIELDS {
                let path = format!("{}.{name}", self.path);
                self.unknown_fields.push(clipped(&path[1..]));
            }
        }
        Ok(object.into())
    }

    fn move_fields(
        &mut self,
        given: &mut Map<String, Value>,
        object: &mut Map<String, Value>,
        message: &Message,
    ) -> Result<(), Invalid> {
        for field in message.fields {
            if let (Form::Inline, Type::Message(inner)) = (field.form, field.value_type) {
                self.move_fields(given, object, inner)?;
                continue;
            }
            let value = given.swap_remove(field.name).unwrap_or_default();
            if value.is_null() && !field.is_always_set {
                continue;
            }
            let value = self.within(format_args!(".{}", field.name), |walk| walk.field(value, field))?;
            if field.is_always_set || !is_left_out(&value, field) {
                object.insert(field.name.to_owned(), value);
            }
        }
        Ok(())
    }

    fn field(&mut self, value: Value, field: &Field) -> Result<Value, Invalid> {
        match (field.form, value) {
            (Form::Single | Form::Optional | Form::Inline, value) => self.value(value, field.value_type),
            (_, Value::Null) => Ok(Value::Null),
            (Form::Map, Value::Object(mut entries)) => {
                entries.sort_keys();
                for (key, value) in &mut entries {
                    *value = self
                        .within(format_args!(".{key}"), |walk| walk.value(value.take(), field.value_type))?;
                }
                Ok(entries.into())
            }
            (Form::Map, _) => Err(self.is_not("a map")),
            (_, Value::Array(items)) if items.is_empty() => Ok(Value::Null),
            (_, Value::Array(mut items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    *item = self.within(format_args!("[{index}]"), |walk| {
                        walk.value(item.take(), field.value_type)
                    })?;
                }
                Ok(items.into())
            }
            _ => Err(self.is_not("a list")),
        }
    }

    fn within<T>(&mut self, step: std::fmt::Arguments, look: impl FnOnce(&mut Self) -> T) -> T {
        let outer_length = self.path.len();
        // Writing to a string cannot fail.
        let _ = self.path.write_fmt(step);
        let result = look(self);
        self.path.truncate(outer_length);
        result
    }

    fn is_not(&self, expected: &str) -> Invalid {
        let path = self.path.strip_prefix('.').unwrap_or("the object");
        Invalid(format!("{} is not {expected}; make it so", clipped(path)))
    }
}

fn is_left_out(value: &Value, field: &Field) -> bool {
    match (field.form, field.value_type, value) {
        (_, _, Value::Null) => true,
        (Form::Map, _, Value::Object(entries)) => entries.is_empty(),
        (Form::Single, Type::Text | Type::Bytes, text) => text == "",
        (Form::Single, Type::Bool, flag) => flag == false,
        (Form::Single, Type::Int32 | Type::Int64, number) => number == 0,
        _ => false,
    }
}

/// The `base64` command wraps its lines, and Kubernetes accepts that.
fn base64_of(value: &Value) -> Option<Value> {
    let text = value.as_str()?.replace(['\r', '\n'], "");
    STANDARD.decode(&text).ok().map(|_| text.into())
}

fn time_of(value: &Value, decimals: usize) -> Option<Value> {
    let time: jiff::Timestamp = value.as_str()?.parse().ok()?;
    // Go cannot read a time before the year 0, and one such object would fail its clients' whole lists.
    Some(format!("{time:.decimals$}")).filter(|text| !text.starts_with('-')).map(Value::from)
}
