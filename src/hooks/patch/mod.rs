//! The operations that a hook writes to `KUBERNETES_PATCH_PATH`, read and checked.

mod apply;

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use super::config::{check_kind, decode};
use super::filter::Filters;
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::yaml;

pub use apply::apply;

const MAX_OPERATIONS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Verb {
    Create,
    CreateIfNotExists,
    CreateOrUpdate,
    Delete,
    DeleteInBackground,
    DeleteNonCascading,
    MergePatch,
    #[serde(rename = "JSONPatch")]
    JsonPatch,
    #[serde(rename = "JQPatch")]
    JqPatch,
}

#[derive(Debug, PartialEq)]
enum Action {
    Create(Value),
    /// With the propagation policy.
    Delete(&'static str),
    /// An object is merged, and an array is a JSON patch.
    Patch(Value),
    Filter(String),
}

#[derive(Debug, PartialEq)]
pub struct Operation {
    verb: Verb,
    target: Target,
    action: Action,
    ignores_missing: bool,
    /// It is carried out even after the hook has failed.
    pub ignores_hook_error: bool,
}

#[derive(Debug, Default, PartialEq)]
struct Target {
    api_version: Option<String>,
    kind: String,
    namespace: String,
    name: String,
    subresource: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    operation: Verb,
    api_version: Option<String>,
    kind: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    subresource: Option<String>,
    object: Option<Value>,
    merge_patch: Option<Value>,
    json_patch: Option<Value>,
    jq_filter: Option<String>,
    ignore_missing_object: Option<bool>,
    ignore_hook_error: Option<bool>,
}

/// Takes a stream of JSON objects, or YAML documents.
pub fn parse(written: &[u8], filters: &mut Filters) -> Result<Vec<Operation>, Invalid> {
    // shell-operator reads the file as YAML 1.2, and the strings in it as 1.1.
    let mut documents = yaml::strict_documents(written)
        .map_err(|error| Invalid(format!("its KUBERNETES_PATCH_PATH is wrong: {error}")))?;
    documents.retain(|document| !document.is_null());
    if documents.len() > MAX_OPERATIONS {
        return Err(Invalid(format!(
            "it wrote over {MAX_OPERATIONS} operations; spread them over several runs"
        )));
    }
    let mut read = |document: &Value| {
        if !document.is_object() {
            return Err(Invalid(
                "it is no object; write each operation as one, with no array around them".into(),
            ));
        }
        let operation = decode::<Written>(document)?.check()?;
        if let Action::Filter(filter) = &operation.action {
            filters.check(filter).map_err(|error| Invalid(format!("its jqFilter {error}")))?;
        }
        Ok(operation)
    };
    let wrong =
        |number, error| Invalid(format!("operation {number} is wrong, so none was carried out: {error}"));
    documents.iter().zip(1..).map(|(it, number)| read(it).map_err(|error| wrong(number, error))).collect()
}

impl Written {
    fn check(self) -> Result<Operation, Invalid> {
        let verb = self.operation;
        let subresource = self.subresource.unwrap_or_default().trim_start_matches('/').to_owned();
        let mut target = Target {
            api_version: self.api_version,
            kind: self.kind.unwrap_or_default(),
            namespace: self.namespace.unwrap_or_default(),
            name: self.name.unwrap_or_default(),
            subresource,
        };
        let action = match verb {
            Verb::Create | Verb::CreateIfNotExists | Verb::CreateOrUpdate => {
                let object = body("object", self.object, Value::is_object)?;
                target = Target::of(&object, verb == Verb::Create)?;
                Action::Create(object)
            }
            Verb::Delete => Action::Delete("Foreground"),
            Verb::DeleteInBackground => Action::Delete("Background"),
            Verb::DeleteNonCascading => Action::Delete("Orphan"),
            Verb::MergePatch => Action::Patch(body("mergePatch", self.merge_patch, Value::is_object)?),
            Verb::JsonPatch => Action::Patch(body("jsonPatch", self.json_patch, Value::is_array)?),
            Verb::JqPatch => {
                Action::Filter(self.jq_filter.ok_or_else(|| Invalid("it has no jqFilter; give one".into()))?)
            }
        };
        target.api_version.take_if(|version| version.is_empty());
        check_kind(target.api_version.as_deref(), &target.kind)?;
        // An empty name would address the whole collection, and a segment that is a path could address another
        // collection.
        let segments = [&target.namespace, &target.name, &target.subresource];
        if target.name.is_empty()
            || segments.iter().any(|it| it.contains('/') || matches!(&***it, "." | ".."))
        {
            return Err(Invalid(
                "its name is missing, or that, its namespace or its subresource is a path; correct it".into(),
            ));
        }
        if matches!(action, Action::Delete(_)) && !target.subresource.is_empty() {
            return Err(Invalid(
                "a subresource cannot be deleted; remove that key to delete the whole object".into(),
            ));
        }
        let ignores_missing =
            self.ignore_missing_object == Some(true) && !matches!(action, Action::Create(_));
        let ignores_hook_error = self.ignore_hook_error == Some(true) && target.subresource == "status";
        Ok(Operation { verb, target, action, ignores_missing, ignores_hook_error })
    }
}

/// Reads an operation's object or patch, which may be written inline, or as a string of JSON or YAML.
fn body(key: &str, written: Option<Value>, has_shape: fn(&Value) -> bool) -> Result<Value, Invalid> {
    let body = match written.ok_or_else(|| Invalid(format!("it has no {key}; give one")))? {
        Value::String(text) => {
            let mut all =
                yaml::documents(text.as_bytes()).map_err(|error| Invalid(format!("{key}: {error}")))?;
            all.retain(|document| !document.is_null());
            all.pop().filter(|_| all.is_empty()).unwrap_or_default()
        }
        inline => inline,
    };
    let shape = if has_shape(&Value::Array(Vec::new())) { "array" } else { "object" };
    Some(body).filter(has_shape).ok_or_else(|| Invalid(format!("its {key} is not one {shape}; correct it")))
}

impl Target {
    fn of(object: &Value, may_generate_name: bool) -> Result<Self, Invalid> {
        let text = |path| object.pointer(path).and_then(Value::as_str).map(String::from);
        let needed = |found: Option<_>, key| {
            found.ok_or_else(|| Invalid(format!("its object has no {key}; give it one")))
        };
        let name = text("/metadata/name").or(text("/metadata/generateName").filter(|_| may_generate_name));
        Ok(Self {
            api_version: Some(needed(text("/apiVersion"), "apiVersion")?),
            kind: needed(text("/kind"), "kind")?,
            namespace: text("/metadata/namespace").unwrap_or_default(),
            name: needed(name, "metadata.name")?,
            subresource: String::new(),
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { kind, namespace, name, .. } = &self.target;
        let verb = format!("{:?}", self.verb).replace("Json", "JSON").replace("Jq", "JQ");
        write!(f, "{verb} of {kind} {}", clipped(format!("{namespace}/{name}").trim_start_matches('/')))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled_values;

    fn read(written: &str) -> Result<Vec<Operation>, Invalid> {
        parse(written.as_bytes(), &mut Filters::new(Default::default()))
    }

    #[test]
    fn every_spelling_gives_the_same_operations() {
        let clean = read(concat!(
            r#"{"operation":"JSONPatch","kind":"Pod","name":"a","subresource":"status","jsonPatch":[{"op":"remove","path":"/a"}]}"#,
            r#"{"operation":"Delete","kind":"Pod","name":"b"}"#
        ));
        assert_eq!(
            Vec::from_iter(clean.iter().flatten().map(|it| it.to_string())),
            ["JSONPatch of Pod a", "Delete of Pod b"]
        );
        for spelling in [
            "\u{feff}---\r\n# one\r\noperation: JSONPatch \r\nkind: Pod\r\nname: a\r\nsubresource: /status\r\njsonPatch: |\r\n  - {op: remove, path: /a}\r\n\r\n---\r\n---\r\n{operation: Delete, kind: Pod, name: b, note: c, apiVersion: ''}\r\n",
            "{\n\t\"operation\": \"JSONPatch\", \"kind\": \"Pod\", \"name\": \"a\", \"subresource\": \"status\",\n\t\"jsonPatch\": \"[{\\\"op\\\": \\\"remove\\\", \\\"path\\\": \\\"/a\\\"}]\"\n}\n\n{\"operation\": \"Delete\", \"kind\": \"Pod\", \"name\": \"b\", \"namespace\": null}\n",
        ] {
            assert_eq!(read(spelling), clean, "{spelling}");
        }
        let merged = |patch| {
            read(&format!("{{operation: MergePatch, kind: a, name: b, mergePatch: {patch}}}")).unwrap()
        };
        assert_eq!(merged("{a: yes, b: true}"), merged(r#"'{a: "yes", b: yes}'"#));
        assert_eq!(read(" \n# nothing\n"), Ok(Vec::new()));
    }

    #[test]
    fn an_error_names_the_operation_and_its_cause() {
        for (written, cause) in [
            ("{operation: Delete, kind: Pod, name: a}\n---\n{operation: Remove}", "operation 2 is wrong"),
            ("{operation: Delete, kind: Pod}", "name is missing"),
            ("{operation: Delete, kind: Pod, name: '..'}", "is a path"),
            ("{operation: Delete, name: a}", "is no kind"),
            ("{operation: Delete, kind: Pod, name: a, apiVersion: ../v1}", "is no apiVersion"),
            ("{operation: Delete, kind: Pod, name: a, subresource: status}", "cannot be deleted"),
            ("{operation: MergePatch, kind: Pod, name: a}", "no mergePatch"),
            ("{operation: MergePatch, kind: Pod, name: a, mergePatch: [1]}", "not one object"),
            ("{operation: JSONPatch, kind: Pod, name: a, jsonPatch: 'a: b'}", "not one array"),
            ("{operation: Create, object: {kind: Pod, metadata: {name: a}}}", "no apiVersion"),
            (
                "{operation: CreateOrUpdate, object: {apiVersion: v1, kind: Pod, metadata: {generateName: a}}}",
                "no metadata.name",
            ),
            ("[{operation: Delete}]", "no array around them"),
            ("{\"operation\": \"Delete\"}\n{\"kind\": }", "line 2"),
            (&"{}".repeat(MAX_OPERATIONS + 1), "over 10000 operations"),
        ] {
            let error = read(written).unwrap_err();
            assert!(error.0.contains(cause), "{written:.80}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn a_stream_equals_documents_and_no_target_is_a_path(written in prop_oneof![
            mangled_values("{operation: MergePatch, apiVersion: v1, kind: Pod, namespace: a, name: b, subresource: status, mergePatch: {c: d}}"),
            mangled_values("{operation: Create, object: {apiVersion: v1, kind: Pod, metadata: {name: a, namespace: b}}}"),
        ]) {
            prop_assume!(written.is_object());
            let operations = read(&format!("{written}{written}"));
            prop_assert_eq!(&operations, &read(&format!("---\n{written}\n---\n{written:#}\n")));
            for Operation { target: Target { namespace, name, subresource, .. }, .. } in operations.iter().flatten() {
                prop_assert!(!name.is_empty() && [namespace, name, subresource].iter().all(|it| !it.contains('/') && *it != ".."));
            }
        }
    }
}
