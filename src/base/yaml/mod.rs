//! Reads YAML as Kubernetes' tools do, and with it JSON, also as a stream of objects. It writes YAML too.

mod lenient;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, Options};

use super::text::{NotText, clipped, printable_json, steers_terminals};
use crate::base::error::Invalid;

pub use lenient::Lenient;

const MAX_DEPTH: usize = 64;
const MAX_DOCUMENTS: usize = 50_000;
/// The most keys and values, including those that an alias repeats. 16 MiB of real manifests have about 1,500,000.
pub const MAX_NODES: usize = 2_000_000;

pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, Invalid> {
    read(bytes, options())
}

/// Like [`documents`], but with lower limits on the keys and values and on their text. What an alias repeats counts
/// each time.
pub fn small_documents(bytes: &[u8], max_nodes: usize, max_bytes: usize) -> Result<Vec<Value>, Invalid> {
    let mut options = options();
    if let Some(budget) = &mut options.budget {
        budget.max_nodes = max_nodes;
        budget.max_total_scalar_bytes = max_bytes;
    }
    read(bytes, options)
}

/// Like [`documents`], but `yes`, `off` and the like stay text, as in YAML 1.2.
pub fn strict_documents(bytes: &[u8]) -> Result<Vec<Value>, Invalid> {
    let mut options = options();
    options.strict_booleans = true;
    read(bytes, options)
}

/// For what kubectl and shell-operator read: manifests, kubeconfigs and hooks' configurations.
pub fn lenient_documents(bytes: &[u8]) -> Result<Vec<Lenient>, Invalid> {
    let mut options = options();
    options.duplicate_keys = DuplicateKeyPolicy::PassThrough;
    options.merge_keys = MergeKeyPolicy::AsOrdinary;
    read(bytes, options)
}

/// Writes a value so that Kubernetes' tools read it back, and a terminal obeys nothing in it.
pub fn text_of(value: &Value) -> Result<String, Invalid> {
    let text = serde_saphyr::to_string(value).map_err(|cause| Invalid(cause.to_string()))?;
    if text.chars().any(|character| steers_terminals(character) && !"\n\t".contains(character)) {
        // The library cannot escape a mark that turns the direction of text. JSON can, and it is YAML too.
        return Ok(printable_json(&format!("{value:#}\n")));
    }
    Ok(text)
}

fn options() -> Options {
    let budget = serde_saphyr::budget! {
        max_depth: MAX_DEPTH,
        max_documents: MAX_DOCUMENTS,
        max_nodes: MAX_NODES,
        max_events: 2 * MAX_NODES,
        max_aliases: MAX_NODES,
        max_anchors: MAX_NODES,
        max_merge_keys: MAX_NODES,
        // Many aliases of one anchor are normal: that is how people avoid repeating themselves.
        enforce_alias_anchor_ratio: false,
    };
    // Octal numbers follow YAML 1.1, which Kubernetes' tools read. Errors have no snippet, as it could show a
    // secret.
    serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, with_snippet: false }
}

fn read<T: DeserializeOwned>(bytes: &[u8], options: Options) -> Result<Vec<T>, Invalid> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined may each have a byte order mark. kubectl also takes a comment right after a separator.
    let text = text.replace("\n\u{feff}", "\n").replace("\n---#", "\n--- #");
    // Malformed bytes are an error only if they end up in a value. A comment in another encoding does no harm.
    let is_garbled =
        |documents: Vec<Value>| Value::from(documents).to_string().contains(char::REPLACEMENT_CHARACTER);
    if text.contains('\0') || (is_malformed && parse(&text, options.clone()).is_ok_and(is_garbled)) {
        return Err(Invalid(NotText.to_string()));
    }
    parse(&text, options).map_err(|error| match text.contains('\u{a0}') {
        true => Invalid(format!(
            "{error}. It has a no-break space, as text from a web page may; type a plain one there"
        )),
        false => error,
    })
}

fn parse<T: DeserializeOwned>(text: &str, options: Options) -> Result<Vec<T>, Invalid> {
    let Some(after_brace) = text.trim_start().strip_prefix('{') else { return as_yaml(text, options) };
    // kubectl reads text that starts with a brace as JSON first, and then as YAML in flow style.
    as_json(text).or_else(|cause| {
        let is_meant_as_json = after_brace.trim_start().starts_with('"') && !text.contains("\n---");
        as_yaml(text, options).map_err(|error| if is_meant_as_json { cause } else { error })
    })
}

fn as_json<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Invalid> {
    // Estimate the number of nodes. One of these characters precedes every key or value, except an object's
    // first key.
    if text.matches([',', ':', '[']).count() > MAX_NODES {
        return Err(Invalid(too_many_nodes()));
    }
    let stream = serde_json::Deserializer::from_str(text).into_iter().take(MAX_DOCUMENTS + 1);
    let documents = stream.collect::<Result<Vec<_>, _>>();
    match documents.map_err(|cause| Invalid(format!("it is not valid JSON: {cause}; correct that")))? {
        documents if documents.len() > MAX_DOCUMENTS => Err(Invalid(too_many_documents())),
        documents => Ok(documents),
    }
}

pub fn too_many_nodes() -> String {
    format!("it has more than {MAX_NODES} keys and values; split it")
}

fn too_many_documents() -> String {
    format!("it has more than {MAX_DOCUMENTS} documents; split it")
}

fn as_yaml<T: DeserializeOwned>(text: &str, options: Options) -> Result<Vec<T>, Invalid> {
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| {
            match error.budget_breach() {
                Some(BudgetBreach::Nodes { .. } | BudgetBreach::Events { .. }) => return too_many_nodes(),
                Some(BudgetBreach::Documents { .. }) => return too_many_documents(),
                Some(BudgetBreach::Depth { .. }) => {
                    return format!("it is nested more than {MAX_DEPTH} deep; flatten it");
                }
                _ => {}
            }
            let error =
                clipped(&error.to_string()).replace(", set DuplicateKeyPolicy in Options if acceptable", "");
            let advice = match error.contains("unknown anchor") {
                true => "; quote a value that begins with *",
                false if text.lines().any(|line| line.trim_start().starts_with("//")) => {
                    "; a comment begins with #, not //"
                }
                false => "",
            };
            format!("it is not valid YAML or JSON: {error}{advice}")
        })
        .map_err(Invalid)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{is_readable, mangled};

    #[test]
    fn the_limit_on_depth_is_named() {
        let nested = |depth| documents(("[".repeat(depth) + &"]".repeat(depth)).as_bytes());
        assert!(nested(MAX_DEPTH).is_ok());
        assert!(nested(MAX_DEPTH + 1).is_err_and(|error| error.0.contains("more than 64 deep")));
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn what_is_written_is_read_back(
            key in "[-a:#&*!|>'\"<{~ \n]{0,3}",
            text in "[-a01:#&*!|>'\"%@`{\\[,._~ \t\r\n\u{85}\u{a0}\u{feff}é]{0,5}|yes|off|y|null|0o7|0x1f|1e3|\\.inf|1_0|---|2020-01-01",
        ) {
            let value = serde_json::json!({ &key: text, "list": [text, { "below": text }] });
            let written = text_of(&value).unwrap();
            prop_assert_eq!(documents(written.as_bytes()), Ok(vec![value]), "{}", written);
        }

        #[test]
        fn the_lenient_reader_takes_what_the_strict_one_does(text in mangled("a: &b {c: [1, 'd']}\n---\ne:\n  - f: |\n      g\n  - 010\n")) {
            match (documents(&text), lenient_documents(&text)) {
                (Ok(strict), Ok(lenient)) => prop_assert_eq!(strict.len(), lenient.len()),
                (Ok(_), Err(error)) => prop_assert!(false, "{}", error),
                (Err(error), _) => prop_assert!(is_readable(&error.0)),
            }
        }
    }
}
