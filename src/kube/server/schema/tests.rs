//! Holds the binary form against JSON, for random objects that have any field of any kind.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use protobuf::CodedOutputStream;
use serde_json::{Map, Value, json};

use super::*;
use crate::kube::server::Kind;

/// One value in both forms.
struct Twin {
    json: Value,
    /// With its field's number.
    binary: Vec<u8>,
}

fn encoded(write: impl FnOnce(&mut CodedOutputStream) -> protobuf::Result<()>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut output = CodedOutputStream::vec(&mut bytes);
    write(&mut output).and_then(|()| output.flush()).unwrap();
    drop(output);
    bytes
}

fn bytes_field(number: u32, bytes: &[u8]) -> Vec<u8> {
    encoded(|output| output.write_bytes(number, bytes))
}

fn number_field(number: u32, value: i64) -> Vec<u8> {
    encoded(|output| output.write_int64(number, value))
}

fn any_value(number: u32, value_type: Type, random: &mut Rng) -> Twin {
    let of_number = |json, value| Twin { json, binary: number_field(number, value) };
    let of_bytes = |json, bytes: &[u8]| Twin { json, binary: bytes_field(number, bytes) };
    match value_type {
        Type::Bool => random.choice([of_number(json!(false), 0), of_number(json!(true), 1)]),
        Type::Int32 => random.choice([0, -1, i32::MAX]).map(|it| of_number(json!(it), it.into())),
        Type::Int64 => random.choice([0, i64::MIN, i64::MAX]).map(|it| of_number(json!(it), it)),
        Type::Text => random.choice(["", "a", "é\"\n"]).map(|it| of_bytes(json!(it), it.as_bytes())),
        Type::Bytes => Some(of_bytes(json!("/wA="), b"\xff\0")),
        Type::Time => Some(of_bytes(json!("1970-01-01T01:01:00+01:00"), &number_field(1, 60))),
        Type::MicroTime => {
            let time = [number_field(1, -1), number_field(2, 5000)].concat();
            Some(of_bytes(json!("1969-12-31T23:59:59.000005Z"), &time))
        }
        Type::Quantity => Some(of_bytes(json!("1024Mi"), &bytes_field(1, b"1Gi"))),
        Type::AnyJson => Some(of_bytes(json!({ "a": [1] }), &bytes_field(1, br#"{"a": [1]}"#))),
        Type::Message(message) => {
            let (json, bytes) = any_object(message, random);
            Some(of_bytes(json.into(), &bytes))
        }
    }
    .unwrap()
}

/// Each field is set half of the time.
fn any_object(message: &Message, random: &mut Rng) -> (Map<String, Value>, Vec<u8>) {
    let mut object = Map::new();
    let mut bytes = Vec::new();
    for field in message.fields {
        if random.bool() {
            continue;
        }
        let mut value_at = |number| any_value(number, field.value_type, random);
        let mut twin = match field.form {
            Form::Single | Form::Optional | Form::Inline => value_at(field.number),
            Form::List | Form::MergedList(_) => {
                let [first, second] = [field.number; 2].map(value_at);
                Twin {
                    json: json!([first.json, second.json]),
                    binary: [first.binary, second.binary].concat(),
                }
            }
            Form::Map => {
                let Twin { json, binary } = value_at(2);
                let entry = [bytes_field(1, b"key"), binary].concat();
                Twin { json: json!({ "key": json }), binary: bytes_field(field.number, &entry) }
            }
        };
        match field.form {
            Form::Inline => object.append(twin.json.as_object_mut().unwrap()),
            _ => drop(object.insert(field.name.to_owned(), twin.json)),
        }
        bytes.extend(twin.binary);
    }
    (object, bytes)
}

fn decoded(bytes: &[u8], kind: Kind) -> Option<Value> {
    let body = [b"k8s\0".to_vec(), bytes_field(2, bytes)].concat();
    let mut room = usize::MAX;
    decode_binary(&body, kind.schema(), &mut room)
}

fn checked(object: Value, kind: Kind) -> Option<Value> {
    canonical(object, kind.schema()).ok().map(|checked| checked.object)
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(1000))]

    #[test]
    fn both_forms_give_the_same_object(kind in select(Kind::ALL), seed: u64) {
        let (json, bytes) = any_object(kind.schema(), &mut Rng::with_seed(seed));
        let object = checked(json.into(), kind).unwrap();
        prop_assert_eq!(checked(decoded(&bytes, kind).unwrap(), kind), Some(object));
    }

    #[test]
    fn damaged_bytes_are_refused_or_give_an_object_that_a_second_check_leaves_alone(
        kind in select(Kind::ALL), seed: u64, damage in prop::collection::vec(any::<(Index, u8)>(), 1..3),
    ) {
        let (_, mut bytes) = any_object(kind.schema(), &mut Rng::with_seed(seed));
        for (place, byte) in damage {
            if !bytes.is_empty() {
                *place.get_mut(&mut bytes) = byte;
            }
        }
        if let Some(object) = decoded(&bytes, kind).and_then(|object| checked(object, kind)) {
            prop_assert_eq!(checked(object.clone(), kind), Some(object));
        }
    }
}
