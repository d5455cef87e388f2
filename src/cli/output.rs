//! Standard output, for the subcommands whose exit code must not depend on whether anybody reads it.

use std::io::{self, Write};

use serde_json::Value;

use crate::base::text::printable_json;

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
