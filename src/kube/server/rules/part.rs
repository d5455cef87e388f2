//! A value within an object that is being validated. It knows its path, and notes what is wrong with it.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value;

use crate::base::text::{clipped, is_dns_label, is_dns_name, listed};
use crate::kube::json::text;
use crate::kube::server::error::Cause;
use crate::kube::{Size, is_valid_label, items};

/// No more faults than this are reported for one object.
const MAX_CAUSES: usize = 100;
const MAX_LABEL: usize = 63;

pub struct Part<'a> {
    pub value: &'a Value,
    /// The value at the same path before the change. It is unset for a new object.
    pub old: Option<&'a Value>,
    path: String,
    causes: &'a RefCell<Vec<Cause>>,
}

impl<'a> Part<'a> {
    pub fn root(value: &'a Value, old: Option<&'a Value>, causes: &'a RefCell<Vec<Cause>>) -> Self {
        Self { value, old, path: String::new(), causes }
    }

    pub fn field(&self, name: &str) -> Self {
        let path = if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) };
        Self { value: &self.value[name], old: self.old.map(|old| &old[name]), path, causes: self.causes }
    }

    /// The items of a list, which may have up to `max`. A longer list is refused without a look at them.
    pub fn items(&self, max: usize) -> Vec<Self> {
        if !self.has_at_most(max) {
            return Vec::new();
        }
        items(self.value).iter().enumerate().map(|(index, value)| self.element(index, value)).collect()
    }

    /// As [`Self::items`], for a list whose items must differ in the field `key`, or as a whole if that is empty.
    pub fn distinct_items(&self, max: usize, key: &str) -> Vec<Self> {
        let items = self.items(max);
        let mut seen = HashSet::new();
        for item in &items {
            let field = (!key.is_empty()).then(|| item.field(key));
            let identity = field.as_ref().unwrap_or(item);
            if !seen.insert(identity.text()) {
                identity.duplicate(identity.text());
            }
        }
        items
    }

    /// The keys and the values of a map.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Self)> {
        self.value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), self.element(key, value)))
    }

    fn element(&self, index: impl std::fmt::Display, value: &'a Value) -> Self {
        Self { value, old: None, path: format!("{}[{index}]", self.path), causes: self.causes }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// Whether a change leaves it as it was.
    pub fn is_unchanged(&self) -> bool {
        self.old == Some(self.value)
    }

    pub fn text(&self) -> &'a str {
        text(self.value)
    }

    pub fn number(&self) -> i64 {
        self.value.as_i64().unwrap_or_default()
    }

    /// A negative quantity has no size.
    pub fn size(&self) -> Option<Size> {
        self.text().parse().ok()
    }

    /// The number of its items or entries.
    pub fn len(&self) -> usize {
        self.value.as_object().map_or(items(self.value).len(), |entries| entries.len())
    }

    fn note(&self, reason: &'static str, message: String) {
        let mut causes = self.causes.borrow_mut();
        if causes.len() < MAX_CAUSES {
            causes.push(Cause { reason, message: clipped(&message), field: clipped(&self.path) });
        }
    }

    pub fn invalid(&self, why: &str) {
        self.note("FieldValueInvalid", format!("Invalid value: {why}"));
    }

    pub fn required(&self, advice: &str) {
        self.note("FieldValueRequired", format!("Required value: {advice}"));
    }

    pub fn forbidden(&self, why: &str) {
        self.note("FieldValueForbidden", format!("Forbidden: {why}"));
    }

    pub fn duplicate(&self, identity: &str) {
        self.note("FieldValueDuplicate", format!("Duplicate value: {identity:?} is there twice; remove one"));
    }

    pub fn too_long(&self, max: usize) {
        self.note("FieldValueTooLong", format!("Too long: shorten it to {max} bytes"));
    }

    pub fn has_at_most(&self, max: usize) -> bool {
        if self.len() > max {
            self.note(
                "FieldValueTooMany",
                format!("Too many: it has {} items, and may have {max}", self.len()),
            );
        }
        self.len() <= max
    }

    /// Returns whether the string is not empty.
    pub fn is_given(&self) -> bool {
        if self.text().is_empty() {
            self.required("set it");
        }
        !self.text().is_empty()
    }

    pub fn check_one_of(&self, supported: &[&str]) {
        if !supported.contains(&self.text()) {
            let message = format!("Unsupported value: {:?}; use one of {}", self.text(), listed(supported));
            self.note("FieldValueNotSupported", message);
        }
    }

    pub fn check_unchanged(&self) {
        if self.old.is_some() && !self.is_unchanged() {
            self.invalid("field is immutable; delete the object and create it anew");
        }
    }

    /// Each of these checks `name`, which is this value or a part of it.
    pub fn check_dns_label(&self, name: &str) {
        if name.len() > MAX_LABEL || !is_dns_label(name) {
            self.invalid(&format!(
                "{name:?}; use up to 63 lower-case letters and digits, with '-' between them"
            ));
        }
    }

    pub fn check_dns_name(&self, name: &str) {
        if !is_dns_name(name) {
            self.invalid(&format!(
                "{name:?}; use up to 253 lower-case letters and digits, with '-' or '.' between them"
            ));
        }
    }

    pub fn check_label_key(&self, key: &str) {
        if !is_valid_label(key, "") {
            self.invalid(&format!(
                "{key:?}; use up to 63 letters and digits, with '-', '_' or '.' between them, after an optional DOMAIN/"
            ));
        }
    }

    pub fn check_label_value(&self, value: &str) {
        if !is_valid_label("any", value) {
            self.invalid(&format!(
                "{value:?}; use up to 63 letters and digits, with '-', '_' or '.' between them"
            ));
        }
    }
}
