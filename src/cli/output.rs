//! Standard output, for the subcommands whose exit code must not depend on whether anybody reads it.

use std::io::{self, Write};

use serde_json::Value;

use super::args::Output;
use crate::base::text::printable_json;
use crate::base::yaml;

/// Drops what is written once its reader, such as `head`, has gone. Other errors, such as a full disk, stay errors.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write(bytes).or_else(|cause| unless_reader_left(cause).map(|()| bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().or_else(unless_reader_left)
    }
}

pub fn unless_reader_left(cause: io::Error) -> io::Result<()> {
    if cause.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(cause) }
}

pub fn write_json(out: &mut impl Write, value: &Value) -> io::Result<()> {
    writeln!(out, "{}", printable_json(&format!("{value:#}")))
}

/// Writes YAML if `output` asks for it, and otherwise JSON.
pub fn write_data(out: &mut impl Write, output: Output, value: &Value) -> io::Result<()> {
    if output != Output::Yaml {
        return write_json(out, value);
    }
    out.write_all(yaml::text_of(value).map_err(io::Error::other)?.as_bytes())
}
