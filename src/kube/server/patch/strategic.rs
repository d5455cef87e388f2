//! Kubernetes' strategic merge patch, which `kubectl apply` and `kubectl patch` send. It is a merge patch that matches
//! the items of some lists by a key, and has directives that begin with `$`.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::items;
use crate::kube::json::text;
use crate::kube::server::schema::{Form, Message, Type};

const DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const ORDER_OF: &str = "$setElementOrder/";
const DELETE_FROM: &str = "$deleteFromPrimitiveList/";

/// `message` describes the object, if the schema has it.
pub fn merge(object: &mut Value, patch: &Value, message: Option<&Message>) -> Result<(), Invalid> {
    let Some(changes) = patch.as_object() else {
        *object = patch.clone();
        return Ok(());
    };
    let mut fields = match (text(&patch[DIRECTIVE]), object.take()) {
        ("delete", _) => {
            *object = Map::new().into();
            return Ok(());
        }
        ("", Value::Object(fields)) => fields,
        ("" | "replace", _) => Map::new(),
        (other, _) => return Err(unknown_directive(other)),
    };
    if let Some(kept) = patch[RETAIN_KEYS].as_array() {
        let kept: HashSet<_> = kept.iter().map(text).collect();
        fields.retain(|name, _| kept.contains(name.as_str()));
    }

    let mut merged_lists = HashSet::new();
    for (written, change) in
        changes.iter().filter(|(name, _)| ![DIRECTIVE, RETAIN_KEYS].contains(&name.as_str()))
    {
        let name = written.strip_prefix(ORDER_OF).or(written.strip_prefix(DELETE_FROM)).unwrap_or(written);
        let field = message.and_then(|message| message.field(name));
        let inner = field.and_then(|field| match (field.form, field.value_type) {
            (Form::Map, _) => None,
            (_, Type::Message(inner)) => Some(inner),
            _ => None,
        });
        match field.map(|field| field.form) {
            _ if changes.get(name).is_some_and(Value::is_null) => drop(fields.swap_remove(name)),
            Some(Form::MergedList(key)) if changes.get(name).is_none_or(Value::is_array) => {
                if merged_lists.insert(name) {
                    let list = fields.entry(name).or_insert(Value::Null);
                    *list = merged_list(items(list), patch, name, key, inner)?.into();
                }
            }
            _ if name != written => {}
            _ => merge(fields.entry(name).or_insert(Value::Null), change, inner)?,
        }
    }
    *object = fields.into();
    Ok(())
}

fn unknown_directive(directive: &str) -> Invalid {
    Invalid(format!("{DIRECTIVE} is {:?}; use replace or delete", clipped(directive)))
}

/// Applies all that `patch` says about the list `name`.
fn merged_list(
    old: &[Value],
    patch: &Value,
    name: &str,
    key: &str,
    message: Option<&Message>,
) -> Result<Vec<Value>, Invalid> {
    let identity = |item: &Value| if key.is_empty() { item.to_string() } else { item[key].to_string() };
    let (directives, changes): (Vec<_>, Vec<_>) =
        items(&patch[name]).iter().partition(|it| it[DIRECTIVE].is_string());
    if !key.is_empty() && changes.iter().any(|item| item[key].is_null()) {
        return Err(Invalid(format!("an item of {name} in the patch has no {key}; give it one")));
    }
    let mut written = directives.iter().map(|item| text(&item[DIRECTIVE]));
    if let Some(other) = written.find(|directive| !["replace", "delete"].contains(directive)) {
        return Err(unknown_directive(other));
    }
    let is_replaced = directives.iter().any(|item| item[DIRECTIVE] == "replace");
    let deleted = directives.into_iter().chain(items(&patch[format!("{DELETE_FROM}{name}")]));
    let deleted: HashSet<_> = deleted.map(identity).collect();
    let kept: Vec<_> = old.iter().filter(|item| !is_replaced && !deleted.contains(&identity(item))).collect();
    // Only a merge removes the duplicates that a list has.
    if changes.is_empty() && patch[format!("{ORDER_OF}{name}")].is_null() {
        return Ok(kept.into_iter().cloned().collect());
    }

    let mut merged: HashMap<_, _> = kept.iter().map(|item| (identity(item), (*item).clone())).collect();
    for change in &changes {
        merge(merged.entry(identity(change)).or_default(), change, message)?;
    }
    let stated = items(&patch[format!("{ORDER_OF}{name}")]).iter().chain(changes);
    let order = interleave(kept.into_iter().map(identity).collect(), stated.map(identity).collect());
    Ok(order.iter().filter_map(|identity| merged.remove(identity)).collect())
}

/// Keeps the order of `stated`. An old item that is not stated goes before the first stated one that used to follow it.
fn interleave(old: Vec<String>, stated: Vec<String>) -> Vec<String> {
    let places: HashMap<_, _> = old.iter().zip(0..).collect();
    let is_stated: HashSet<_> = stated.iter().collect();
    let mut others = old.iter().filter(|item| !is_stated.contains(item)).peekable();
    let mut order = Vec::new();
    for item in &stated {
        while let Some(other) =
            others.next_if(|other| places.get(item).is_some_and(|place| places[other] < *place))
        {
            order.push(other.clone());
        }
        order.push(item.clone());
    }
    order.extend(others.cloned());
    order
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use serde_json::json;

    use super::*;
    use crate::base::testing::{mangled, mangled_values};
    use crate::kube::server::schema::messages::OBJECT_META;

    #[test]
    fn patches() {
        let old =
            "{labels: {a: b, c: d}, finalizers: [f, g], ownerReferences: [{uid: u, name: m}, {uid: v}]}";
        let cases = [
            ("{labels: {a: null, e: f}}", "labels", "{c: d, e: f}"),
            ("{labels: {$patch: replace, e: f}}", "labels", "{e: f}"),
            ("{labels: {$patch: delete}}", "labels", "{}"),
            ("{labels: {$retainKeys: [c]}}", "labels", "{c: d}"),
            ("{finalizers: [h, g]}", "finalizers", "[h, f, g]"),
            ("{finalizers: null}", "finalizers", "null"),
            ("{$deleteFromPrimitiveList/finalizers: [f]}", "finalizers", "[g]"),
            ("{$setElementOrder/finalizers: [g, f, h], finalizers: [h]}", "finalizers", "[g, f, h]"),
            (
                "{ownerReferences: [{uid: u, kind: k}]}",
                "ownerReferences",
                "[{uid: u, name: m, kind: k}, {uid: v}]",
            ),
            ("{ownerReferences: [{uid: u, $patch: delete}]}", "ownerReferences", "[{uid: v}]"),
            ("{ownerReferences: [{$patch: replace}, {uid: w}]}", "ownerReferences", "[{uid: w}]"),
        ];
        let read = |yaml| serde_saphyr::from_str::<Value>(yaml).unwrap();
        for (patch, field, want) in cases {
            let mut object = read(old);
            merge(&mut object, &read(patch), Some(&OBJECT_META)).unwrap();
            assert_eq!(object[field], read(want), "{patch}");
        }
        assert!(merge(&mut read(old), &read("{ownerReferences: [{name: m}]}"), Some(&OBJECT_META)).is_err());
    }

    const PLAIN: &str = "{a: {b: {c: 1, d: [2]}, e: f}, g: [{h: i}]}";

    fn finalizers() -> impl Strategy<Value = Vec<&'static str>> {
        subsequence(vec!["a", "b", "c", "d", "e"], 0..=5).prop_shuffle()
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn without_a_schema_or_a_directive_it_is_a_merge_patch(old in mangled_values(PLAIN), patch in mangled_values(PLAIN)) {
            let mut want = old.clone();
            json_patch::merge(&mut want, &patch);
            let mut object = old;
            merge(&mut object, &patch, None).unwrap();
            prop_assert_eq!(object, want);
        }

        #[test]
        fn the_patch_that_kubectl_would_send_gives_the_wanted_list(old in finalizers(), wanted in finalizers()) {
            let without = |all: &[&str], others: &[&str]| json!(Vec::from_iter(all.iter().filter(|it| !others.contains(it))));
            let patch = json!({
                "finalizers": without(&wanted, &old),
                "$deleteFromPrimitiveList/finalizers": without(&old, &wanted),
                "$setElementOrder/finalizers": wanted,
            });
            let mut object = json!({ "finalizers": old });
            merge(&mut object, &patch, Some(&OBJECT_META)).unwrap();
            prop_assert_eq!(object, json!({ "finalizers": wanted }));
        }

        #[test]
        fn only_the_directive_delete_removes_an_item(directive in mangled("delete")) {
            let directive = String::from_utf8_lossy(&directive);
            let mut object = json!({ "ownerReferences": [{ "uid": "u" }] });
            let patch = json!({ "ownerReferences": [{ "uid": "u", "$patch": directive }] });
            prop_assert_eq!(merge(&mut object, &patch, Some(&OBJECT_META)).is_ok(), directive == "delete");
        }
    }
}
