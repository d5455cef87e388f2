//! Splits a YAML or JSON file into the objects in it.

use serde_json::Value;

use super::Kind;
use crate::text::{clipped, is_label};

/// Of all the files of one command.
pub const MAX_BYTES: usize = 16 << 20;
const MAX_DOCUMENTS: usize = 50_000;
const MAX_NODES: usize = 4_000_000;

pub struct Document {
    /// Where it is in its file, such as `document 2, item 5`.
    pub place: String,
    pub content: Value,
}

impl Document {
    /// The kind of an object that has nothing to do with storage here, such as a Pod beside its claim.
    pub fn foreign_kind(&self) -> Option<&str> {
        let is_slip = |kind: &str, ours: Kind| {
            strsim::osa_distance(&kind.to_lowercase(), &ours.name().to_lowercase()) <= 2
        };
        let kind =
            self.content["kind"].as_str().filter(|kind| Kind::from_short(&kind.to_lowercase()).is_none())?;
        (is_label(kind, 63) && !Kind::ALL.into_iter().any(|ours| is_slip(kind, ours))).then_some(kind)
    }
}

pub fn split(bytes: &[u8]) -> Result<Vec<Document>, String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; save it as UTF-8")?;
    let budget = serde_saphyr::budget! { max_documents: MAX_DOCUMENTS, max_nodes: MAX_NODES, max_events: 2 * MAX_NODES };
    // kubectl reads YAML 1.1. A snippet could show a line of a secret.
    let options = serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, with_snippet: false };
    let contents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let hint = "; if a new document begins there, put a line with --- before it";
        let error =
            clipped(&error.to_string()).replace(", set DuplicateKeyPolicy in Options if acceptable", "");
        format!(
            "it is not valid YAML or JSON: {error}{}",
            if error.starts_with("duplicate") { hint } else { "" }
        )
    })?;

    let mut documents = Vec::new();
    for (number, mut content) in (1..).zip(contents).filter(|(_, content)| !content.is_null()) {
        let place = format!("document {number}");
        let item_kind =
            content["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
        let (Some(item_kind), Some(Value::Array(items))) =
            (item_kind, content.get_mut("items").map(Value::take))
        else {
            documents.push(Document { place, content });
            continue;
        };
        for (number, mut item) in (1..).zip(items) {
            // The API server leaves both out of the items of a list that has one kind.
            if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                fields.entry("kind").or_insert_with(|| item_kind.as_str().into());
                fields.entry("apiVersion").or_insert_with(|| content["apiVersion"].clone());
            }
            documents.push(Document { place: format!("{place}, item {number}"), content: item });
        }
    }
    Ok(documents)
}
