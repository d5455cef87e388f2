//! Turns Kubernetes' binary form into JSON. client-go's typed clients send their objects in that form.
//!
//! The recursion is bounded, since no message of the schema contains itself.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use protobuf::CodedInputStream;
use protobuf::rt::WireType;
use serde_json::{Map, Value};

use super::{Field, Form, Message, Type, messages};
use crate::kube::json::count_maps_and_lists;

const PREFIX: &[u8] = b"k8s\0";
/// Go writes a time that is not set as the first second of the year 1.
const UNSET_TIME: i64 = -62_135_596_800;

/// One field, as it is encoded.
#[derive(Clone, Copy)]
enum Encoded<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Returns `None` if the body is malformed. A field that the schema lacks is left out.
///
/// Each map takes one from `room`. Once that is 0, it returns `None` too.
pub fn decode_binary(body: &[u8], message: &Message, room: &mut usize) -> Option<Value> {
    let envelope = split(body.strip_prefix(PREFIX)?)?;
    let type_fields = split(bytes_of(&envelope, 1)?)?;
    let mut object = decode_message(bytes_of(&envelope, 2)?, message, room)?;
    for (number, name) in [(1, "apiVersion"), (2, "kind")] {
        object.insert(name.to_owned(), str::from_utf8(bytes_of(&type_fields, number)?).ok()?.into());
    }
    Some(object.into())
}

/// Returns the fields of a message, each with its number.
fn split(bytes: &[u8]) -> Option<Vec<(u32, Encoded<'_>)>> {
    let mut input = CodedInputStream::from_bytes(bytes);
    let mut fields = Vec::new();
    while let Some(tag) = input.read_raw_tag_or_eof().ok()? {
        let number = tag >> 3;
        match WireType::new(tag & 7)? {
            WireType::Varint => fields.push((number, Encoded::Number(input.read_raw_varint64().ok()?))),
            WireType::LengthDelimited => {
                let length = input.read_raw_varint32().ok()?;
                let rest = bytes.get(usize::try_from(input.pos()).ok()?..)?;
                fields.push((number, Encoded::Bytes(rest.get(..usize::try_from(length).ok()?)?)));
                input.skip_raw_bytes(length).ok()?;
            }
            fixed @ (WireType::Fixed32 | WireType::Fixed64) => input.skip_field(fixed).ok()?,
            WireType::StartGroup | WireType::EndGroup => return None,
        }
    }
    Some(fields)
}

fn last_of<'a>(fields: &[(u32, Encoded<'a>)], wanted: u32) -> Option<Encoded<'a>> {
    fields.iter().rfind(|(number, _)| *number == wanted).map(|(_, encoded)| *encoded)
}

/// A missing field is empty. Returns `None` if the field is a number.
fn bytes_of<'a>(fields: &[(u32, Encoded<'a>)], wanted: u32) -> Option<&'a [u8]> {
    match last_of(fields, wanted) {
        Some(Encoded::Bytes(bytes)) => Some(bytes),
        Some(Encoded::Number(_)) => None,
        None => Some(&[]),
    }
}

fn decode_message(bytes: &[u8], message: &Message, room: &mut usize) -> Option<Map<String, Value>> {
    *room = room.checked_sub(1)?;
    let mut object = Map::new();
    for (number, encoded) in split(bytes)? {
        if let Some(field) = message.fields.iter().find(|field| field.number == number) {
            add_field(&mut object, field, encoded, room)?;
        }
    }
    Some(object)
}

fn add_field(
    object: &mut Map<String, Value>,
    field: &Field,
    encoded: Encoded,
    room: &mut usize,
) -> Option<()> {
    match field.form {
        Form::Single | Form::Optional => {
            object.insert(field.name.to_owned(), decode_value(encoded, field.value_type, room)?);
        }
        Form::Inline => object.append(decode_value(encoded, field.value_type, room)?.as_object_mut()?),
        Form::List | Form::MergedList(_) => {
            let list = object.entry(field.name).or_insert(Value::Array(Vec::new())).as_array_mut()?;
            list.extend(decode_items(encoded, field.value_type, room)?);
        }
        Form::Map => {
            let Encoded::Bytes(entry) = encoded else { return None };
            let entry = split(entry)?;
            let key = str::from_utf8(bytes_of(&entry, 1)?).ok()?;
            let value = decode_value(Encoded::Bytes(bytes_of(&entry, 2)?), field.value_type, room)?;
            let map = object.entry(field.name).or_insert(Value::Object(Map::new())).as_object_mut()?;
            map.insert(key.to_owned(), value);
        }
    }
    Some(())
}

/// Several numbers may be packed into one field.
fn decode_items(encoded: Encoded, value_type: Type, room: &mut usize) -> Option<Vec<Value>> {
    let (Encoded::Bytes(packed), Type::Bool | Type::Int32 | Type::Int64) = (encoded, value_type) else {
        return Some(vec![decode_value(encoded, value_type, room)?]);
    };
    let mut input = CodedInputStream::from_bytes(packed);
    let mut items = Vec::new();
    while !input.eof().ok()? {
        items.push(decode_value(Encoded::Number(input.read_raw_varint64().ok()?), value_type, room)?);
    }
    Some(items)
}

fn decode_value(encoded: Encoded, value_type: Type, room: &mut usize) -> Option<Value> {
    let bytes = match (encoded, value_type) {
        (Encoded::Number(number), Type::Bool) => return Some((number != 0).into()),
        (Encoded::Number(number), Type::Int32 | Type::Int64) => return Some(number.cast_signed().into()),
        (Encoded::Number(_), _) => return None,
        (Encoded::Bytes(bytes), _) => bytes,
    };
    Some(match value_type {
        Type::Bool | Type::Int32 | Type::Int64 => return None,
        Type::Text => String::from_utf8_lossy(bytes).into(),
        Type::Bytes => STANDARD.encode(bytes).into(),
        Type::Time => time_from(&decode_message(bytes, &messages::TIME, room)?)?,
        Type::MicroTime => time_from(&decode_message(bytes, &messages::MICRO_TIME, room)?)?,
        Type::Quantity => {
            decode_message(bytes, &messages::QUANTITY, room)?.remove("text").unwrap_or_default()
        }
        Type::AnyJson => {
            match decode_message(bytes, &messages::ANY_JSON, room)?.get("text").and_then(Value::as_str) {
                None | Some("") => Value::Null,
                Some(json) => {
                    *room = room.saturating_sub(count_maps_and_lists(json.as_bytes()));
                    (*room > 0).then(|| serde_json::from_str(json).ok())??
                }
            }
        }
        Type::Message(message) => decode_message(bytes, message, room)?.into(),
    })
}

fn time_from(fields: &Map<String, Value>) -> Option<Value> {
    let number = |name| fields.get(name).and_then(Value::as_i64);
    let Some(seconds) = number("seconds").filter(|seconds| *seconds != UNSET_TIME) else {
        return Some(Value::Null);
    };
    let nanoseconds = number("nanos").unwrap_or_default().try_into().ok()?;
    Some(jiff::Timestamp::new(seconds, nanoseconds).ok()?.to_string().into())
}
