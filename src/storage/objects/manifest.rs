//! Splits a YAML or JSON file into the objects in it.

use serde_json::Value;

use super::Kind;
use crate::base::error::Invalid;
use crate::base::text::{clipped, is_plain_name, listed};
use crate::base::yaml::{self, Lenient};
use crate::kube::server;

/// The limit for all the files of one command together.
pub const MAX_BYTES: usize = 16 << 20;
/// The most objects that the daemon keeps. It is also the limit for one file, counting the items of its lists.
pub const MAX_OBJECTS: usize = 50_000;
/// The kind and version of a list are limited, since each of its items may get a copy of them.
const MAX_KIND_BYTES: usize = 317;
/// A longer kind is not taken for one of Kubernetes'.
const MAX_FOREIGN_KIND_BYTES: usize = 63;
/// A kind that is within this many edits of one of ours is taken for a typo.
const MAX_TYPO_EDITS: usize = 2;

pub struct Document {
    /// Where it is in its file, such as `document 2, item 5`.
    pub place: String,
    pub content: Value,
    pub warning: Option<String>,
}

/// The names of the kinds that `nodeplug apply` takes.
pub fn applied_kinds() -> Vec<&'static str> {
    Kind::ALL
        .map(Kind::name)
        .into_iter()
        .chain(server::Kind::for_commands().map(server::Kind::name))
        .collect()
}

impl Document {
    /// The kind of an object that nodeplug does not take, such as a Pod beside its claim.
    pub fn foreign_kind(&self) -> Option<&str> {
        let is_typo = |kind: &str, ours: &str| {
            strsim::osa_distance(&kind.to_lowercase(), &ours.to_lowercase()) <= MAX_TYPO_EDITS
        };
        let kind =
            self.content["kind"].as_str().filter(|kind| Kind::from_short(&kind.to_lowercase()).is_none())?;
        (is_plain_name(kind, MAX_FOREIGN_KIND_BYTES)
            && !applied_kinds().into_iter().any(|ours| is_typo(kind, ours)))
        .then_some(kind)
    }
}

pub fn split(bytes: &[u8]) -> Result<Vec<Document>, Invalid> {
    let mut documents = Vec::new();
    for (number, Lenient { mut content, repeated_keys }) in (1..).zip(yaml::lenient_documents(bytes)?) {
        if content.is_null() {
            continue;
        }
        let place = format!("document {number}");
        let mut warning =
            describe_repeats(&repeated_keys).map_err(|error| Invalid(format!("{place}: {error}")))?;
        let item_kind =
            content["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
        let (item_kind, items) = match (item_kind, content.get_mut("items").map(Value::take)) {
            (Some(item_kind), Some(Value::Array(items))) => (item_kind, items),
            (Some(_), Some(Value::Null)) => continue,
            _ => {
                documents.push(Document { place, content, warning });
                continue;
            }
        };
        if documents.len() + items.len() > MAX_OBJECTS {
            return Err(Invalid(format!("it has more than {MAX_OBJECTS} objects; split it")));
        }
        let version = content["apiVersion"].as_str().unwrap_or_default();
        if item_kind.len().max(version.len()) > MAX_KIND_BYTES {
            return Err(Invalid(format!(
                "{place}: its kind or apiVersion is longer than {MAX_KIND_BYTES} bytes; correct it"
            )));
        }
        for (number, mut item) in (1..).zip(items) {
            // The API server leaves `kind` and `apiVersion` out of the items of a list that has one kind.
            if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                fields.entry("kind").or_insert_with(|| item_kind.as_str().into());
                fields.entry("apiVersion").or_insert_with(|| version.into());
            }
            let place = format!("{place}, item {number}");
            documents.push(Document { place, content: item, warning: warning.take() });
        }
    }
    Ok(documents)
}

/// Returns a warning about repeated keys, or an error if they show that two objects have run together.
fn describe_repeats(keys: &[String]) -> Result<Option<String>, Invalid> {
    if ["kind", "metadata"].iter().all(|name| keys.iter().any(|key| key == name)) {
        return Err(Invalid(
            "it has kind and metadata twice; put a line with --- between the objects".into(),
        ));
    }
    let keys = clipped(&listed(keys));
    Ok((!keys.is_empty()).then(|| format!("{keys}: given more than once, so the last value counts")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{is_readable, mangled, mangled_values};
    use crate::storage::objects::{Actor, decode, merge};
    use serde_json::json;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn a_list_is_its_items(names in prop::collection::vec("[a-z]{1,3}", 1..4), end in "\r?\n") {
            let bare = |name| json!({ "metadata": { "name": name } });
            let whole = |name| json!({ "metadata": { "name": name }, "kind": "Secret", "apiVersion": "v1" });
            let objects: Vec<_> = names.iter().map(whole).collect();
            for text in [
                String::from_iter(objects.iter().map(|it| format!("---{end}# note{end}{it}{end}---{end}"))),
                json!({ "kind": "List", "items": objects }).to_string(),
                json!({ "kind": "SecretList", "apiVersion": "v1", "items": Vec::from_iter(names.iter().map(bare)) }).to_string(),
            ] {
                prop_assert_eq!(&Vec::from_iter(split(text.as_bytes()).unwrap().into_iter().map(|it| it.content)), &objects);
            }
        }

        #[test]
        fn no_error_shows_a_secret(text in mangled("apiVersion: v1\nkind: Secret\nmetadata: {name: key}\nstringData: {p: hunter2}\n")) {
            let is_still_a_value = text.ends_with(b"\nstringData: {p: hunter2}\n") && text.windows(7).filter(|it| it == b"hunter2").count() == 1;
            let decoded = |it: &Document| decode(&it.place, &it.content.to_string()).map(drop);
            if let Err(error) = split(&text).and_then(|documents| documents.iter().try_for_each(decoded)) {
                prop_assert!(is_readable(&error.0) && !(is_still_a_value && error.0.contains("hunter2")), "{}", error);
            }
        }

        #[test]
        fn an_object_of_any_shape_is_refused_or_can_be_applied_again(content in prop_oneof![
            mangled_values("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: a, namespace: b, labels: {c: d}}, spec: {
                accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, volumeMode: Block, volumeName: v,
                selector: {matchLabels: {e: f}, matchExpressions: [{key: g, operator: In, values: [h]}]}}}"),
            mangled_values("{apiVersion: v1, kind: PersistentVolume, metadata: {name: a}, spec: {accessModes: [ReadWriteOnce],
                capacity: {storage: 1Gi}, csi: {driver: d, volumeHandle: h, nodeStageSecretRef: {name: s, namespace: t}},
                claimRef: {name: c, namespace: t}, mountOptions: [ro],
                nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: g, operator: Gt, values: ['1']}]}]}}}}"),
            mangled_values("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: a}, provisioner: p, reclaimPolicy: Retain,
                parameters: {csi.storage.k8s.io/secret-name: '${pvc.name}', csi.storage.k8s.io/secret-namespace: t},
                allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [a]}]}]}"),
            mangled_values("{apiVersion: v1, kind: Secret, metadata: {name: a}, data: {b: YQ==}, stringData: {c: d}, immutable: true}"),
        ]) {
            match decode("here", &content.to_string()) {
                Ok(manifest) => {
                    let stored = merge(&manifest, None, Actor::new(0)).unwrap();
                    prop_assert!(merge(&manifest, Some(&stored), Actor::new(0)) == Ok(stored));
                }
                Err(error) => prop_assert!(error.0.starts_with("here") && error.0.len() < 8192, "{}", error),
            }
        }
    }
}
