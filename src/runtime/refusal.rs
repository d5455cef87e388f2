//! Says why a container does not start, where its engine looks for that.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Engines take an error with these words to be about the container's command, and then cut it short or give it
/// another exit code.
const MISREAD_WORDS: [(&str, &str); 5] = [
    ("No such file or directory", "it does not exist"),
    ("Permission denied", "access is not allowed"),
    ("Operation not permitted", "it is not allowed"),
    ("Not a directory", "a part of the path is a file"),
    ("Is a directory", "it is no file"),
];

/// Docker reads the runtime's log, and Podman its standard error.
pub fn report(log: Option<&Path>, reason: &str) {
    let reworded =
        MISREAD_WORDS.iter().fold(reason.to_owned(), |text, (words, others)| text.replace(words, others));
    // Podman puts the runtime's name before the error, and Docker does not.
    let message = format!("nodeplug: {reworded}");
    // If these writes fail, the exit code is all that is left.
    if let Some(Ok(mut log)) = log.map(|log| File::options().create(true).append(true).open(log)) {
        let _ = log
            .write_all(format!("{}\n", serde_json::json!({ "level": "error", "msg": message })).as_bytes());
    }
    let _ = io::stderr().write_all(format!("{reworded}\n").as_bytes());
}
