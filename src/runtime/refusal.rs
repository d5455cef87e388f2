//! Says why a container does not start, where its engine looks for that.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Engines take an error with these words to be about the container's command, and then cut it short or give it
/// another exit code.
const MISREAD_WORDS: [(&str, &str); 6] = [
    ("No such file or directory", "it does not exist"),
    ("Executable file not found", "no such program"),
    ("Permission denied", "access is not allowed"),
    ("Operation not permitted", "it is not allowed"),
    ("Not a directory", "a part of the path is a file"),
    ("Is a directory", "it is no file"),
];

/// Docker reads the runtime's log, and Podman its standard error.
pub fn report(log: Option<&Path>, reason: &str) {
    let mut reworded = reason.to_owned();
    for (words, others) in MISREAD_WORDS {
        // Engines ignore the case, and plugins that are written in Go have these words in lower case.
        reworded = reworded.replace(words, others).replace(&words.to_lowercase(), others);
    }
    // Podman puts the runtime's name before the error, and Docker does not.
    let message = format!("nodeplug: {reworded}");
    // If these writes fail, the exit code is all that is left.
    if let Some(Ok(mut log)) = log.map(|log| File::options().create(true).append(true).open(log)) {
        let _ = log
            .write_all(format!("{}\n", serde_json::json!({ "level": "error", "msg": message })).as_bytes());
    }
    let _ = io::stderr().write_all(format!("{reworded}\n").as_bytes());
}
