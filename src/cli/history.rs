//! `nodeplug history` and `nodeplug usage`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::args::{History, Output, Period, ReportOutput, Usage};
use super::output::{Stdout, write_data};
use super::queries::parse_all;
use super::tables::{Width, table};
use super::{Severity, complain};
use crate::base::text::printable;
use crate::base::timestamp::{Timestamp, in_two_units};
use crate::daemon::control::client::Client;
use crate::rpc::protos::control::HistoryRequest;
use crate::views::{Ending, HoldView, UsageView};

const LOCAL_TIME: &str = "%Y-%m-%d %H:%M";
const USUAL_PERIOD: Duration = Duration::from_secs(30 * 24 * 3600);

pub fn history(flags: &History) -> Result<()> {
    let request = HistoryRequest {
        name: flags.name.clone(),
        device: flags.id.clone(),
        before: flags.before,
        count: flags.last,
        ..request_for(&flags.period)?
    };
    let page = Client::connect(&flags.period.daemon.run_dir)?.history(request)?;
    let mut out = BufWriter::new(Stdout);
    let data = || anyhow::Ok(json!({ "items": parse_all::<Value>(&page.items)?, "next": page.next }));
    match flags.period.output {
        ReportOutput::Json => write_data(&mut out, Output::Json, &data()?)?,
        ReportOutput::Yaml => write_data(&mut out, Output::Yaml, &data()?)?,
        ReportOutput::Csv => {
            let heading = [
                "name",
                "user",
                "uid",
                "devices",
                "volume_claims",
                "waited_seconds",
                "since",
                "until",
                "ending",
            ];
            write_csv(&mut out, heading, parse_all(&page.items)?.iter().map(hold_record))?;
        }
        ReportOutput::Text if page.items.is_empty() => {
            drop(writeln!(io::stderr(), "The history has no such grant{}.", filters_of(&flags.period)))
        }
        ReportOutput::Text => {
            let heading =
                ["NAME", "USER", "SINCE", "UNTIL", "HELD", "WAITED", "ENDING", "DEVICES"].map(String::from);
            table(&mut out, [heading].into_iter().chain(parse_all(&page.items)?.iter().map(hold_row)))?;
        }
    }
    out.flush()?;
    if let Some(next) =
        page.next.filter(|_| matches!(flags.period.output, ReportOutput::Text | ReportOutput::Csv))
    {
        complain(
            Severity::Notice,
            &format!("there are more; add --before={next} for the next page, or raise --last"),
        );
    }
    Ok(())
}

pub fn usage(Usage { period }: &Usage) -> Result<()> {
    let until = period.until.unwrap_or_else(Timestamp::now);
    let usual_since = Timestamp::from_unix_millis(until.unix_millis() - USUAL_PERIOD.as_millis() as i64);
    let since = period.since.unwrap_or(usual_since);
    let request = HistoryRequest { since_millis: Some(since.unix_millis()), ..request_for(period)? };
    let items = Client::connect(&period.daemon.run_dir)?.usage(&request)?;
    let mut out = BufWriter::new(Stdout);
    let data = || anyhow::Ok(json!({ "since": since, "until": until, "items": parse_all::<Value>(&items)? }));
    match period.output {
        ReportOutput::Json => write_data(&mut out, Output::Json, &data()?)?,
        ReportOutput::Yaml => write_data(&mut out, Output::Yaml, &data()?)?,
        ReportOutput::Csv => {
            let record = |UsageView { user, uid, resource, device_hours, grants }| {
                [user, uid.to_string(), resource, format!("{device_hours:.6}"), grants.to_string()]
            };
            let heading = ["user", "uid", "resource", "device_hours", "grants"];
            write_csv(&mut out, heading, parse_all(&items)?.into_iter().map(record))?;
        }
        ReportOutput::Text => {
            let window = format!("from {} to {}", since.local(LOCAL_TIME), until.local(LOCAL_TIME));
            if items.is_empty() {
                let _ = writeln!(io::stderr(), "No device was held {window}{}.", filters_of(period));
            } else {
                usage_table(&mut out, &parse_all(&items)?)?;
                writeln!(out, "\nThat is {window}.")?;
            }
        }
    }
    Ok(out.flush()?)
}

fn request_for(Period { user, resource, since, until, .. }: &Period) -> Result<HistoryRequest> {
    let end = until.unwrap_or_else(Timestamp::now);
    if let Some(since) = since.filter(|since| *since > end) {
        let [since, end] = [since, end].map(|time| time.local(LOCAL_TIME));
        bail!(
            "--since is {since}, which is after {} {end}; give an earlier --since",
            until.map_or("now,", |_| "--until")
        );
    }
    Ok(HistoryRequest {
        user: user.clone(),
        resource: resource.clone(),
        since_millis: since.map(Timestamp::unix_millis),
        until_millis: until.map(Timestamp::unix_millis),
        ..Default::default()
    })
}

/// For an answer that is empty, perhaps because a filter is mistyped.
fn filters_of(Period { user, resource, .. }: &Period) -> String {
    let user = user.iter().map(|user| format!(", by the user {user:?}"));
    let resource = resource
        .iter()
        .map(|name| format!(", of the resource {name:?} (`nodeplug get devices` has the names)"));
    user.chain(resource).collect()
}

fn usage_table(out: &mut impl Write, sums: &[UsageView]) -> io::Result<()> {
    let row = |sum: &UsageView| {
        let of_all: f64 =
            sums.iter().filter(|it| it.resource == sum.resource).map(|it| it.device_hours).sum();
        let share =
            if of_all > 0.0 { format!("{:.0}%", 100.0 * sum.device_hours / of_all) } else { String::new() };
        [
            sum.user.clone(),
            sum.resource.clone(),
            format!("{:.2}", sum.device_hours),
            share,
            sum.grants.to_string(),
        ]
    };
    let heading = ["USER", "RESOURCE", "DEVICE-HOURS", "SHARE", "GRANTS"].map(String::from);
    table(out, [heading].into_iter().chain(sums.iter().map(row)))
}

fn hold_row(hold: &HoldView) -> [String; 8] {
    let of_resources = hold.counts.keys().map(|resource| {
        let ids = hold.devices.iter().filter(|it| it.resource == *resource).map(|it| it.id.clone());
        format!("{resource}: {}", Width::Usual.list(ids))
    });
    let of_volumes = hold.volume_claims.iter().map(|claim| format!("pvc {claim}"));
    let ending = match hold.ending {
        None => "still held",
        Some(Ending::Finished) => "finished",
        Some(Ending::Released) => "released",
        Some(Ending::Killed) => "killed",
        Some(Ending::TimeLimit) => "time limit",
        Some(Ending::Reboot) => "reboot",
    };
    [
        hold.name.clone(),
        hold.user.clone(),
        hold.since.local(LOCAL_TIME),
        hold.until.map(|until| until.local(LOCAL_TIME)).unwrap_or_default(),
        in_two_units(hold.until.unwrap_or_else(Timestamp::now).since(hold.since)),
        in_two_units(Duration::try_from_secs_f64(hold.waited_seconds).unwrap_or_default()),
        ending.to_owned(),
        Vec::from_iter(of_resources.chain(of_volumes)).join("; "),
    ]
}

fn hold_record(hold: &HoldView) -> [String; 9] {
    let devices = hold.devices.iter().map(|device| format!("{}={}", device.resource, device.id));
    [
        hold.name.clone(),
        hold.user.clone(),
        hold.uid.to_string(),
        Vec::from_iter(devices).join(" "),
        hold.volume_claims.join(" "),
        hold.waited_seconds.to_string(),
        hold.since.to_string(),
        hold.until.map(String::from).unwrap_or_default(),
        hold.ending.map(|ending| format!("{ending:?}")).unwrap_or_default(),
    ]
}

fn write_csv<const N: usize>(
    out: impl Write,
    heading: [&str; N],
    records: impl Iterator<Item = [String; N]>,
) -> Result<()> {
    let mut csv = csv::Writer::from_writer(out);
    csv.write_record(heading)?;
    for record in records {
        csv.write_record(record.iter().map(|cell| as_text(cell)))?;
    }
    Ok(csv.flush()?)
}

/// A spreadsheet would take a cell that begins with one of these characters for a formula.
fn as_text(cell: &str) -> String {
    let guard = if cell.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", printable(cell))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_text() {
        let mut out = Vec::new();
        let record = ["=1+1", "a,\"b\"", "\x1b[2J\n"].map(String::from);
        write_csv(&mut out, ["x", "y", "z"], [record].into_iter()).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "x,y,z\n'=1+1,\"a,\"\"b\"\"\",\\u{1b}[2J\\n\n");
    }
}
