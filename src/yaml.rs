//! Reads YAML as Kubernetes' tools do, and with it JSON.

use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;

use crate::text::clipped;

const MAX_DOCUMENTS: usize = 50_000;
/// 16 MiB of real manifests have about 1,500,000 keys and values.
const MAX_NODES: usize = 2_000_000;

pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, String> {
    read(bytes, false)
}

/// `yes`, `off` and the like stay text, as in YAML 1.2.
pub fn strict_documents(bytes: &[u8]) -> Result<Vec<Value>, String> {
    read(bytes, true)
}

fn read(bytes: &[u8], is_strict: bool) -> Result<Vec<Value>, String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; save it as UTF-8")?;
    let budget = serde_saphyr::budget! { max_documents: MAX_DOCUMENTS, max_nodes: MAX_NODES, max_events: 2 * MAX_NODES };
    // kubectl reads YAML 1.1. A snippet could show a line of a secret.
    let options = serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, strict_booleans: is_strict, with_snippet: false };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        if let Some(BudgetBreach::Nodes { .. } | BudgetBreach::Events { .. }) = error.budget_breach() {
            return format!("it has more than {MAX_NODES} keys and values; split it");
        }
        let error =
            clipped(&error.to_string()).replace(", set DuplicateKeyPolicy in Options if acceptable", "");
        let advice = if error.contains("unknown anchor") { "; quote a value that begins with *" } else { "" };
        format!("it is not valid YAML or JSON: {error}{advice}")
    })
}
