//! The rules for the metadata of every kind.

use std::collections::HashSet;

use super::part::Part;
use crate::kube::items;
use crate::kube::json::text;
use crate::kube::server::Kind;

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// The finalizers that need no domain on the kinds that ask for one.
const PLAIN_FINALIZERS: [&str; 3] = ["kubernetes", "orphan", "foregroundDeletion"];

pub fn check(kind: Kind, metadata: &Part) {
    if metadata.old.is_none() {
        check_names(kind, metadata);
    }
    check_labels_and_annotations(metadata);
    check_owners(&metadata.field("ownerReferences"));

    let finalizers = metadata.field("finalizers");
    let earlier: HashSet<_> = finalizers.old.into_iter().flat_map(items).map(text).collect();
    for finalizer in finalizers.items(usize::MAX).iter().filter(|it| !earlier.contains(it.text())) {
        let name = finalizer.text();
        finalizers.check_label_key(name);
        if ![Kind::Event, Kind::Lease].contains(&kind)
            && !name.contains('/')
            && !PLAIN_FINALIZERS.contains(&name)
        {
            finalizer.invalid(&format!("{name:?}; begin it with a domain and a slash"));
        }
        if metadata.field("deletionTimestamp").is_set() {
            finalizers.forbidden("no finalizer can be added to an object that is being deleted");
        }
    }
}

/// Checks the metadata that a template gives to its resource claims.
pub fn check_template(metadata: &Part) {
    check_labels_and_annotations(metadata);
    for (name, _) in metadata.entries().filter(|(name, _)| !["labels", "annotations"].contains(name)) {
        metadata.field(name).forbidden("a template sets only labels and annotations; remove it");
    }
}

fn check_names(kind: Kind, metadata: &Part) {
    let check_name = |part: &Part, name: &str| match kind {
        Kind::Namespace => part.check_dns_label(name),
        // The binder has its own rule for these.
        Kind::CsiDriver => {}
        // An Event is named after its object, whose name may follow other rules.
        Kind::Event if ![".", ".."].contains(&name) && !name.contains(['/', '%']) => {}
        _ => part.check_dns_name(name),
    };
    let prefix = metadata.field("generateName");
    if prefix.is_set() {
        let text = prefix.text();
        check_name(&prefix, &text.strip_suffix('-').map_or(text.to_owned(), |start| format!("{start}a")));
    }
    let name = metadata.field("name");
    if name.is_set() {
        check_name(&name, name.text());
    } else {
        name.required("set name or generateName");
    }
}

fn check_labels_and_annotations(metadata: &Part) {
    let labels = metadata.field("labels");
    for (key, value) in labels.entries() {
        labels.check_label_key(key);
        labels.check_label_value(value.text());
    }
    let annotations = metadata.field("annotations");
    let mut bytes = 0;
    for (key, value) in annotations.entries() {
        annotations.check_label_key(&key.to_lowercase());
        bytes += key.len() + value.text().len();
    }
    if bytes > MAX_ANNOTATION_BYTES {
        annotations.too_long(MAX_ANNOTATION_BYTES);
    }
}

fn check_owners(owners: &Part) {
    for field in ["apiVersion", "kind", "name", "uid"] {
        if items(owners.value).iter().any(|owner| text(&owner[field]).is_empty()) {
            owners.field(field).invalid("it is empty; set it");
        }
    }
    if items(owners.value).iter().filter(|owner| owner["controller"] == true).count() > 1 {
        owners.invalid("only one owner can be the controller");
    }
}
