//! The subcommands that ask the daemon and print its answer.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::args::{ListFormat, Output, Query};
use super::output::{Stdout, unless_reader_left, write_data};
use super::tables;
use crate::base::text::{printable, printable_json};
use crate::daemon::control::client::Client;
use crate::views::StatusView;

pub const UNREADABLE: &str =
    "cannot read the daemon's answer; use the daemon's version of nodeplug, or -o json";

pub fn status(check: bool, query: &Query) -> Result<()> {
    let status = Client::connect(&query.daemon.run_dir)?.status()?;
    let mut out = Stdout;
    match query.output {
        Output::Text => tables::status(&mut out, &parse(&status)?)?,
        output => write_data(&mut out, output, &parse(&status)?)?,
    }
    match check.then(|| parse::<StatusView>(&status)).transpose()?.map_or(0, |status| status.attention.len())
    {
        0 => Ok(()),
        1 => bail!("1 thing needs attention"),
        count => bail!("{count} things need attention"),
    }
}

pub fn events(follow: bool, query: &Query) -> Result<()> {
    let format = match query.output {
        Output::Text => ListFormat::Text,
        Output::Json => ListFormat::Json,
        Output::Yaml => ListFormat::Yaml,
    };
    print_events(&Client::connect(&query.daemon.run_dir)?, follow, format, |_| true)
}

/// Prints each event that `is_wanted` by itself, so that a reader can take them as they come.
pub fn print_events(
    client: &Client,
    follow: bool,
    format: ListFormat,
    is_wanted: impl Fn(&Value) -> bool,
) -> Result<()> {
    let mut out = io::stdout().lock();
    let mut page = client.events(0, false)?;
    loop {
        for json in &page.events {
            let event = parse(json)?;
            let written = match format {
                _ if !is_wanted(&event) => Ok(()),
                ListFormat::Json => writeln!(out, "{}", printable_json(json)),
                ListFormat::Yaml => {
                    writeln!(out, "---").and_then(|()| write_data(&mut out, Output::Yaml, &event))
                }
                ListFormat::Name => {
                    writeln!(out, "event/{}", printable(event["type"].as_str().unwrap_or_default()))
                }
                ListFormat::Text | ListFormat::Wide => writeln!(out, "{}", event_line(&event)),
            };
            // A reader such as `head` has all that it wanted, so there is no reason to follow any longer.
            if let Err(cause) = written {
                return Ok(unless_reader_left(cause)?);
            }
        }
        if !follow {
            return Ok(());
        }
        page = client.events(page.next, true)?;
    }
}

pub fn event_line(event: &Value) -> String {
    let [time, kind, message] =
        ["time", "type", "message"].map(|field| event[field].as_str().unwrap_or_default());
    printable(&format!("{time}  {kind:<19}  {message}"))
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).context(UNREADABLE)
}

pub fn parse_all<T: DeserializeOwned>(items: &[String]) -> Result<Vec<T>> {
    items.iter().map(|item| parse(item)).collect()
}
