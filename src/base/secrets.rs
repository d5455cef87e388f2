//! Takes secrets out of the text that a driver sends back.

use std::cmp::Reverse;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// The text that replaces a secret.
pub const HIDDEN: &str = "***";
/// The shortest text that is hidden. Hiding a shorter one would garble the words that contain it, and so reveal it.
const SHORTEST: usize = 4;
/// The most bytes that a driver may spend on one character, as in `\U0001f511` or `%F0%9F%94%91`.
const LONGEST_ESCAPE: usize = 12;

/// Hides each secret, whether the driver has repeated it as it is, quoted, escaped or encoded.
pub fn hide<'a>(secrets: impl IntoIterator<Item = &'a String>, text: &str) -> String {
    let mut forms: Vec<String> = secrets.into_iter().flat_map(|secret| forms_of(secret)).collect();
    forms.retain(|form| form.len() >= SHORTEST);
    forms.sort_by_key(|form| Reverse(form.len()));
    forms.iter().fold(text.to_owned(), |text, form| hide_form(form, &text))
}

/// The values in mount options such as `password=VALUE`, which the CSI spec counts as sensitive.
pub fn in_mount_options(options: &[String]) -> Vec<String> {
    let settings = options.iter().flat_map(|option| option.split(',')).filter_map(|it| it.split_once('='));
    settings.filter(|(name, _)| is_credential(name)).map(|(_, value)| value.to_owned()).collect()
}

/// The option, with `***` for each credential in it.
pub fn without_credentials(option: &str) -> String {
    let censor = |setting: &str| match setting.split_once('=') {
        Some((name, _)) if is_credential(name) => format!("{name}={HIDDEN}"),
        _ => setting.to_owned(),
    };
    option.split(',').map(censor).collect::<Vec<_>>().join(",")
}

fn is_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["pass", "secret", "token", "key"].iter().any(|word| name.contains(word))
}

/// Returns the forms in which a driver may print a secret: any one line of it, or all of it in an encoding.
fn forms_of(secret: &str) -> Vec<String> {
    let mut forms: Vec<String> = secret.lines().map(|line| line.trim().to_owned()).collect();
    if secret.len() >= SHORTEST {
        forms.extend([STANDARD_NO_PAD.encode(secret), URL_SAFE_NO_PAD.encode(secret), hex::encode(secret)]);
        forms.extend(inside_base64(secret));
        // This is how Go and Rust print bytes.
        let numbers: Vec<_> = secret.bytes().map(|byte| byte.to_string()).collect();
        forms.extend([numbers.join(" "), numbers.join(", ")]);
    }
    forms
}

/// Returns what the secret becomes inside a longer text in base64, such as `user:secret`.
///
/// There are three forms, depending on how many bytes come before the secret. The characters at both ends are
/// left out, because they also depend on the neighbouring bytes.
fn inside_base64(secret: &str) -> impl Iterator<Item = String> {
    const BITS_PER_BYTE: usize = 8;
    const BITS_PER_CHARACTER: usize = 6;
    [0usize, 1, 2].into_iter().map(move |before| {
        let encoded = STANDARD_NO_PAD.encode(" ".repeat(before) + secret);
        let start = (before * BITS_PER_BYTE).div_ceil(BITS_PER_CHARACTER);
        let end = (before + secret.len()) * BITS_PER_BYTE / BITS_PER_CHARACTER;
        encoded[start..end].to_owned()
    })
}

fn hide_form(form: &str, text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        match length_of_match(form, rest) {
            Some(length) => {
                safe += HIDDEN;
                rest = &rest[length..];
            }
            None => {
                safe.push(first);
                rest = &rest[first.len_utf8()..];
            }
        }
    }
    safe
}

/// Returns how many bytes at the start of `text` spell `form`. Each character may be plain or escaped.
fn length_of_match(form: &str, text: &str) -> Option<usize> {
    // A backslash or a percent sign may be itself or begin an escape, so there can be several ends.
    let mut ends = vec![0];
    for character in form.chars() {
        let longer = |end: &usize| {
            spellings(character, &text[*end..]).into_iter().map(|it| end + it).collect::<Vec<_>>()
        };
        ends = ends.iter().flat_map(longer).collect();
        ends.sort_unstable();
        ends.dedup();
        if ends.is_empty() {
            return None;
        }
    }
    ends.pop()
}

/// Returns the length of each spelling of `character`, plain or escaped, that `text` starts with.
fn spellings(character: char, text: &str) -> Vec<usize> {
    let mut lengths = Vec::new();
    if text.starts_with(character) {
        lengths.push(character.len_utf8());
    }
    if character.is_ascii_alphanumeric() || !text.starts_with(['\\', '%', '&', '+', '\'']) {
        return lengths;
    }
    // Text that was quoted more than once has more backslashes before each escape.
    let backslashes = text.bytes().take(LONGEST_ESCAPE).take_while(|byte| *byte == b'\\').count();
    for extra in 0..backslashes.max(1) {
        let begins_with = |escape: &String| {
            text[extra..].get(..escape.len()).is_some_and(|start| start.eq_ignore_ascii_case(escape))
        };
        lengths.extend(escapes(character).into_iter().filter(begins_with).map(|escape| extra + escape.len()));
    }
    lengths
}

/// Returns the ways in which Go, JSON, Python, Rust, URLs, XML and shells escape the character.
fn escapes(character: char) -> Vec<String> {
    let code = u32::from(character);
    let bytes = character.to_string().into_bytes();
    let mut escapes = vec![
        format!("\\{character}"),
        format!("\\U{code:08x}"),
        format!("&#{code};"),
        format!("&#x{code:x};"),
        character.escape_default().to_string(),
        character.escape_unicode().to_string(),
        character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect(),
        bytes.iter().map(|byte| format!("\\{byte:03o}")).collect(),
        bytes.iter().map(|byte| format!("%{byte:02x}")).collect(),
    ];
    let named: &[&str] = match character {
        ' ' => &["+"],
        '"' => &["&quot;"],
        '\'' => &["&apos;", r"'\''"],
        '&' => &["&amp;"],
        '<' => &["&lt;"],
        '>' => &["&gt;"],
        _ => &[],
    };
    escapes.extend(named.iter().map(ToString::to_string));
    escapes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_secret_is_hidden_however_it_is_written() {
        let cases = [
            ("hunter22", "hunter22"),
            (r#"x"y\horse"#, r#"x\"y\\horse"#),
            (r#"x"y\horse"#, r#"x\\\"y\\\\horse"#),
            ("a<b&c", r"a\u003cb\u0026c"),
            ("a<b&c", "a&lt;b&amp;c"),
            ("p@ss w%rd", "p%40ss+w%25rd"),
            ("p@ss w/rd", "p%40ss%20w%2Frd"),
            ("it's\tmine", r"it'\''s\tmine"),
            ("gr\u{fc}n\u{1f511}", r"gr\u00fcn\ud83d\udd11"),
            ("gr\u{fc}n", r"gr\303\274n"),
            ("hunter22", "aHVudGVyMjI"),
            ("hunter22", "68756e7465723232"),
            ("abcd", "97 98 99 100"),
        ];
        for (secret, written) in cases {
            assert_eq!(
                hide([&secret.to_owned()], &format!("no \"{written}\" here")),
                "no \"***\" here",
                "{written}"
            );
        }
    }

    #[test]
    fn a_secret_is_hidden_inside_a_longer_encoded_text() {
        for user in ["a", "ab", "abc"] {
            let encoded = STANDARD_NO_PAD.encode(format!("{user}:correct-horse!"));
            let shown = hide([&"correct-horse".to_owned()], &encoded);
            assert!(shown.contains(HIDDEN) && shown.len() <= encoded.len() - 13, "{shown}");
        }
    }

    #[test]
    fn other_text_stays() {
        let secrets = ["a".to_owned(), "first\nsecond".to_owned()];
        assert_eq!(hide(&secrets, r"a firs\t 100% first\nsecond"), r"a firs\t 100% ***\n***");
    }

    #[test]
    fn only_credentials_leave_a_mount_option() {
        let option = "user=me,password=hunter22,ro".to_owned();
        assert_eq!(without_credentials(&option), "user=me,password=***,ro");
        assert_eq!(in_mount_options(&[option]), ["hunter22"]);
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(200))]

        #[test]
        fn a_secret_is_hidden_in_each_common_encoding(secret in r#"[xy"'\\%&<+/é🔑]{4,8}"#) {
            let encodings = [
                secret.clone(),
                format!("{secret:?}"),
                format!("{:?}", serde_json::to_string(&secret).unwrap()),
                secret.escape_default().to_string(),
                form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
                quick_xml::escape::escape(&secret).into_owned(),
            ];
            for written in encodings {
                let shown = hide([&secret], &format!("no {written} here"));
                prop_assert!(shown.contains(HIDDEN), "{}", shown);
            }
        }
    }
}
