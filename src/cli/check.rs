//! The subcommand `check`.

use anyhow::{Result, bail};
use log::LevelFilter;

use super::args::{Check, ReportFormat};
use super::output::Stdout;
use super::signals::{OnHangUp, listen};
use crate::check::{self, Root};
use crate::rpc::trace;
use crate::telemetry::logging;

pub fn run(flags: &Check) -> Result<()> {
    let config = flags.config();
    let root = Root::prepare(&config)?;
    // Only errors are logged, since the report has all that the host's warnings would say.
    logging::configure(logging::Settings { level: LevelFilter::Error, as_json: false });
    trace::switch(flags.tracing.trace);
    let report = check::run(&config, &root, &listen(OnHangUp::Stop)?.stop);
    trace::flush();
    let report = report?;
    let out = &mut Stdout;
    let written = match flags.output {
        ReportFormat::Text => report.write_text(out),
        ReportFormat::Json => report.write_json(out),
        ReportFormat::Junit => report.write_junit(out),
    };
    match report.failures() {
        0 => Ok(written?),
        1 => bail!("1 rule has failed; the report has its fix"),
        count => bail!("{count} rules have failed; the report has their fixes"),
    }
}
