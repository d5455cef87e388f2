//! What the metadata of all Kubernetes objects has in common: names, annotations, UIDs and times.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::base::error::Invalid;
use crate::base::text::{check_dns_label, clipped, is_dns_name};
use crate::base::timestamp::Now;

pub const DEFAULT_NAMESPACE: &str = "default";

pub fn check_object_name(name: &str) -> Result<(), Invalid> {
    if is_dns_name(name) {
        return Ok(());
    }
    Err(Invalid(format!(
        "the name {:?} is not valid; use up to 253 lower-case letters and digits, with '-' or '.' between them",
        clipped(name)
    )))
}

pub fn check_namespace(namespace: &str) -> Result<(), Invalid> {
    check_dns_label("namespace", namespace)
}

pub trait Annotated {
    fn annotation(&self, name: &str) -> Option<&str>;
    fn annotate(&mut self, name: &str, value: impl ToString);
}

impl Annotated for ObjectMeta {
    fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(name).map(String::as_str)
    }

    fn annotate(&mut self, name: &str, value: impl ToString) {
        self.annotations.get_or_insert_with(BTreeMap::new).insert(name.to_owned(), value.to_string());
    }
}

/// Kubernetes makes no difference between a string that is unset and one that is empty.
pub fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

/// Returns a random UID. Volumes on a shared server are named after UIDs, so these must also differ from those of
/// every other machine.
pub fn new_uid() -> String {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel gives 16 random bytes");
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}

/// In whole seconds, which is all that the JSON keeps.
pub fn time_of(now: Now) -> Time {
    Time(jiff::Timestamp::from_second(now.timestamp().unix_seconds().cast_signed()).unwrap_or_default())
}

pub fn now() -> Time {
    time_of(Now::read())
}
