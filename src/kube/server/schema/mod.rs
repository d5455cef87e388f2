//! The fields of each kind, as `protos/kubernetes/` declares them.

mod binary;
mod canonical;
#[cfg(test)]
mod tests;

pub use binary::decode_binary;
pub use canonical::{Checked, canonical};

/// A static for each message, which `build.rs` writes.
pub mod messages {
    use super::{Field, Form, Message, Type};

    include!(concat!(env!("OUT_DIR"), "/kubernetes.rs"));
}

pub struct Message {
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub number: u32,
    pub form: Form,
    /// The type of the value, or of each item of a list or a map.
    pub value_type: Type,
    /// Whether the JSON has the field even if it is empty.
    pub is_always_set: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Single,
    /// An empty value differs from none.
    Optional,
    /// The fields of the value stand directly in the outer object.
    Inline,
    List,
    /// A patch matches the items by this field, or by themselves if it is empty.
    MergedList(&'static str),
    Map,
}

#[derive(Clone, Copy)]
pub enum Type {
    Text,
    Bytes,
    Bool,
    Int32,
    Int64,
    Time,
    MicroTime,
    Quantity,
    AnyJson,
    Message(&'static Message),
}

impl Message {
    /// Finds a field by its name in JSON.
    pub fn field(&self, name: &str) -> Option<&'static Field> {
        self.fields.iter().find_map(|field| match (field.form, field.value_type) {
            (Form::Inline, Type::Message(inner)) => inner.field(name),
            _ => (field.name == name).then_some(field),
        })
    }
}
