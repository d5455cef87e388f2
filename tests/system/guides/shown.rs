//! Compares what a command prints with what a guide shows.

use regex::Regex;

/// A command whose shown output tells of a failure must fail, and any other must succeed.
pub fn is_failure(shown: &str) -> bool {
    shown.split_whitespace().any(|word| ["error:", "Error", "FAIL"].contains(&word))
}

/// In what is shown, `...` stands for any text. Spacing, durations and times of day may differ.
pub fn matches(shown: &str, printed: &str) -> bool {
    let parts = Vec::from_iter(steady(shown).split("...").map(|part| regex::escape(part.trim())));
    Regex::new(&format!("^{}$", parts.join("[^\n]*"))).unwrap().is_match(&steady(printed))
}

/// Puts the text on one line, with one placeholder for whatever depends on the clock.
fn steady(text: &str) -> String {
    const DURATION: &str = "([0-9]+[hms])+";
    // A time that is not today has its date.
    const TIME_OF_DAY: &str = "([A-Z][a-z]{2} [0-9]+ )?[0-9]{2}:[0-9]{2}";
    // Compose prints this even into a pipe, and a terminal does not show it.
    let text = text.replace("\x1b[2K", "");
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    let of_clock = Regex::new(&format!(r"(?-u:\b)({DURATION}|{TIME_OF_DAY})(?-u:\b)")).unwrap();
    of_clock.replace_all(&line, "TIME").into_owned()
}

#[test]
fn only_spacing_the_clock_and_what_is_left_out_may_differ() {
    assert!(matches("NAME  AGE\na     3s\n", "NAME AGE\na 12s\n"));
    assert!(matches("...\nid GPU-...\n", "one\ntwo\nid GPU-1\n"));
    assert!(matches("by 18:40\n", "by Jan 2 02:40\n"));
    assert!(!matches("a\n", "a\nb\n"));
    assert!(!matches("a\n", "b\na\n"));
    assert!(!matches("free 4 ...\n", "free 3 of 4\n"));
}
