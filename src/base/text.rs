//! Keeps text from plugins and users harmless in logs and on terminals.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::base::error::Invalid;

/// The longest name that DNS allows.
pub const MAX_DNS_NAME: usize = 253;
/// The longest name of a driver or a grant, and of the part of a resource's name after the slash.
pub const MAX_PLAIN_NAME: usize = 63;

/// Spells out control characters and direction overrides, so that text cannot forge a line or a column.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if steers_terminals(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Escapes the characters that JSON allows in a string and a terminal obeys. A parser reads the same value.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        // Line breaks inside JSON strings are already escaped, so a raw line break is between values and can stay.
        if steers_terminals(character) && character != '\n' {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Whether it is a control character, a line separator, or a mark that changes the direction of text.
pub fn steers_terminals(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Cuts text to a size that is safe to keep and to repeat.
pub fn clipped(text: &str) -> String {
    const MAX_CHARACTERS: usize = 1024;
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A key that sorts `gpu2` before `gpu10`.
pub fn counting_order(name: &str) -> (&str, usize, &str) {
    (name.trim_end_matches(|character: char| character.is_ascii_digit()), name.len(), name)
}

/// Turns the name of a resource or a volume claim into the end of an environment variable's name.
pub fn variable_suffix(name: &str) -> String {
    name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Returns a command's argument with every `placeholder` replaced by `value`.
pub fn filled_in(argument: &OsStr, placeholder: &str, value: &OsStr) -> OsString {
    let filled = argument.as_bytes().utf8_chunks().flat_map(|chunk| {
        let between: Vec<_> = chunk.valid().split(placeholder).map(str::as_bytes).collect();
        [&between.join(value.as_bytes()), chunk.invalid()].concat()
    });
    OsString::from_vec(filled.collect())
}

/// Reads UTF-8, or the UTF-16 that a byte order mark announces, as PowerShell writes it.
pub fn decoded(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') { Err(NotText) } else { Ok(text) }
}

#[derive(Debug, thiserror::Error)]
#[error("it is not UTF-8 text, nor UTF-16 with a byte order mark; save it as UTF-8")]
pub struct NotText;

/// Whether `text` is at most `max` ASCII letters and digits, with `-`, `_` or `.` allowed between them.
pub fn is_plain_name(text: &str, max: usize) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= max
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

pub fn is_dns_name(text: &str) -> bool {
    text.len() <= MAX_DNS_NAME && text.split('.').all(is_dns_label)
}

pub fn is_dns_label(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || c == '-')
}

/// The rule for the names of drivers and grants, which also become parts of paths and of CDI names.
pub fn check_name(noun: &str, name: &str) -> Result<(), Invalid> {
    if is_plain_name(name, MAX_PLAIN_NAME) {
        return Ok(());
    }
    Err(Invalid(format!(
        "the {noun} name {:?} is not valid; use up to {MAX_PLAIN_NAME} letters and digits, with '-', '_' or '.' between them",
        clipped(name)
    )))
}

/// Kubernetes' rule for the names of namespaces, containers and volumes. `noun` says what the name is, for the error.
pub fn check_dns_label(noun: &str, name: &str) -> Result<(), Invalid> {
    if name.len() <= MAX_PLAIN_NAME && is_dns_label(name) {
        return Ok(());
    }
    Err(Invalid(format!(
        "the {noun} {:?} is not valid; use up to {MAX_PLAIN_NAME} lower-case letters and digits, with '-' between them",
        clipped(name)
    )))
}

/// Treats a blank string as missing, because Go programs do not distinguish an empty string from a missing one.
pub fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.trim().is_empty())
}

/// Joins the first few items with commas, and says how many more there are.
pub fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    listed_with_more(items, 0)
}

/// Like [`listed`], where `unnamed` further items are only counted.
pub fn listed_with_more(items: impl IntoIterator<Item = impl AsRef<str>>, unnamed: usize) -> String {
    const MAX_SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(MAX_SHOWN).map(|item| item.as_ref().to_owned()).collect();
    // Use the size hint if it is exact. Counting builds every remaining item, which is too slow for a caller with
    // many lists.
    let (at_least, at_most) = items.size_hint();
    match unnamed + at_most.filter(|most| *most == at_least).unwrap_or_else(|| items.count()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Returns the name that `typed` is most likely a misspelling of, if any is similar enough.
pub fn nearest<Name: AsRef<str>>(typed: &str, names: impl IntoIterator<Item = Name>) -> Option<Name> {
    const MIN_SIMILARITY: f64 = 0.7;
    let rated = names.into_iter().map(|name| (strsim::jaro(typed, name.as_ref()), name));
    let similar = rated.filter(|(similarity, _)| *similarity > MIN_SIMILARITY);
    similar.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dangerous_characters_are_spelled_out() {
        assert_eq!(printable("é 'a' \\ b"), "é 'a' \\ b");
        assert_eq!(printable("a\n\t\x1b[2J\u{202e}"), "a\\n\\t\\u{1b}[2J\\u{202e}");
    }

    #[test]
    fn json_keeps_its_value_and_its_lines() {
        let value = serde_json::json!({ "id": "a\u{9b}2J\u{202e}\u{7f}\n\u{e9}" });
        let safe = printable_json(&format!("{value:#}"));
        assert_eq!(safe, "{\n  \"id\": \"a\\u009b2J\\u202e\\u007f\\n\u{e9}\"\n}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&safe).unwrap(), value);
    }

    #[test]
    fn clipping_keeps_whole_characters() {
        assert_eq!(clipped(&"é".repeat(1024)), "é".repeat(1024));
        assert_eq!(clipped(&"é".repeat(1025)), "é".repeat(1024) + "...");
    }
}
