//! Splits a YAML or JSON file into the objects in it.

use serde_json::Value;

use super::Kind;
use crate::text::is_label;
use crate::yaml;

/// Of all the files of one command.
pub const MAX_BYTES: usize = 16 << 20;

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
    let contents = yaml::documents(bytes).map_err(|error| {
        let hint = "; if a new document begins there, put a line with --- before it";
        if error.contains("JSON: duplicate") { error + hint } else { error }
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
