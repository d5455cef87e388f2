//! The log on standard error, whose level and format can change while the process runs.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use log::{Level, LevelFilter, Log, Metadata, Record};
use serde_json::{Map, Value, json};

use crate::base::text::{printable, printable_json};
use crate::base::timestamp::Timestamp;

/// One logger for each level, because an `env_logger`'s filter is fixed once it is built.
static LOGGERS: LazyLock<Vec<env_logger::Logger>> =
    LazyLock::new(|| LevelFilter::iter().map(build).collect());
static LEVEL: AtomicUsize = AtomicUsize::new(0);
static AS_JSON: AtomicBool = AtomicBool::new(false);

/// The log target of a record whose message is already a formatted line.
const FINISHED: &str = concat!(env!("CARGO_CRATE_NAME"), "::hooks::output");

/// Whether standard error goes to journald. Child processes inherit `JOURNAL_STREAM`, so the variable counts
/// only if it names our own standard error.
static TO_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let stream = rustix::fs::fstat(io::stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    std::env::var("JOURNAL_STREAM").is_ok_and(|named| stream == Ok(named))
});

#[derive(Clone, Copy)]
pub struct Settings {
    pub level: LevelFilter,
    pub as_json: bool,
}

/// Starts the log, or changes it.
pub fn configure(settings: Settings) {
    let Settings { level, as_json } = settings;
    LEVEL.store(level as usize, Relaxed);
    AS_JSON.store(as_json, Relaxed);
    // Every call after the first fails harmlessly, because the logger is already set.
    let _ = log::set_logger(&Current);
    log::set_max_level(current().filter());
}

/// Returns the prefix that tells journald a line's priority. It is empty unless standard error goes to journald.
pub fn priority_prefix(level: Level) -> &'static str {
    match level {
        _ if !*TO_JOURNAL => "",
        Level::Error => "<3>",
        Level::Warn => "<4>",
        Level::Info => "<6>",
        Level::Debug | Level::Trace => "<7>",
    }
}

fn build(level: LevelFilter) -> env_logger::Logger {
    let mut builder = env_logger::Builder::new();
    builder.filter_module(env!("CARGO_CRATE_NAME"), level).parse_default_env().format(write_line).build()
}

/// Logs a message with fields. In JSON they are keys beside the message, and in text they follow it.
pub fn log_with_fields(level: Level, message: &str, fields: &Map<String, Value>) {
    log::log!(target: FINISHED, level, "{}", line(level, message, fields));
}

/// Writes a line of `--trace`, whatever the log's level.
pub fn trace(message: &str, fields: &Map<String, Value>) {
    // With standard error closed there is nobody left to tell.
    let _ = io::stderr().write_all((line(Level::Trace, message, fields) + "\n").as_bytes());
}

fn write_line(out: &mut env_logger::fmt::Formatter, record: &Record) -> io::Result<()> {
    match record.target() {
        FINISHED => writeln!(out, "{}", record.args()),
        _ => writeln!(out, "{}", line(record.level(), &record.args().to_string(), &Map::new())),
    }
}

fn line(level: Level, message: &str, fields: &Map<String, Value>) -> String {
    let time = Timestamp::now();
    let message = printable(message);
    let prefix = priority_prefix(level);
    if AS_JSON.load(Relaxed) {
        let mut line = json!({ "time": time, "level": level.as_str().to_lowercase(), "message": message });
        for (key, value) in fields {
            line[key] = value.clone();
        }
        return format!("{prefix}{}", printable_json(&line.to_string()));
    }
    let pairs = fields.iter().map(|(key, value)| match value.as_str() {
        Some(word) if !word.is_empty() && !word.contains([' ', '"', '=']) => format!(" {key}={word}"),
        _ => format!(" {key}={value}"),
    });
    let text = message + &printable(&pairs.collect::<String>());
    if *TO_JOURNAL { format!("{prefix}{text}") } else { format!("{time} {level:<5} {text}") }
}

fn current() -> &'static env_logger::Logger {
    &LOGGERS[LEVEL.load(Relaxed)]
}

struct Current;

impl Log for Current {
    fn enabled(&self, metadata: &Metadata) -> bool {
        current().enabled(metadata)
    }

    fn log(&self, record: &Record) {
        // Never log ureq's records, whatever RUST_LOG says. Its trace has the bytes of each request, including
        // tokens and secrets.
        if !record.target().starts_with("ureq") {
            current().log(record);
        }
    }

    fn flush(&self) {}
}
