//! The subcommand `check`.

use anyhow::{Result, bail};
use log::LevelFilter;

use super::args::{Check, ReportFormat};
use super::install::{plan, report, stop_signal, this_machine};
use super::output::Stdout;
use super::signals::{OnHangUp, listen};
use super::tables::installs::left_out;
use crate::base::layout::KUBELET_ROOT;
use crate::check::{self, Root};
use crate::install::{Trial, require_root};
use crate::rpc::trace;
use crate::telemetry::logging;

pub fn run(flags: &Check) -> Result<()> {
    let config = flags.config();
    let trial = (!flags.filename.is_empty()).then(|| plan_trial(flags, &config)).transpose()?;
    let root = Root::prepare(&config)?;
    // Only errors are logged, since the report has all that the host's warnings would say.
    logging::configure(logging::Settings { level: LevelFilter::Error, as_json: false });
    trace::switch(flags.tracing.trace);
    let report = match &trial {
        None => check::run(&config, &root, &listen(OnHangUp::Stop)?.stop, |_| Ok(config.command.clone())),
        Some(trial) => {
            let mut prepared = None;
            check::run(&config, &root, &stop_signal()?, |api| {
                Ok(prepared.insert(trial.prepare(api.dir.path(), &api.client)?).command.clone())
            })
        }
    };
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

/// The plugin finds the check's host at kubelet's path, so no path in its manifests changes.
fn plan_trial(flags: &Check, config: &check::Config) -> Result<Trial> {
    require_root("check a plugin from its manifests")?;
    let machine = this_machine(KUBELET_ROOT.as_ref(), flags.node.with_platform(), true, &|_| None);
    let plan = plan(&flags.filename, &flags.manifests, &machine)?;
    let _ = left_out(&mut std::io::stderr(), &plan.left_out);
    Trial::new(plan, &config.node_name, &config.vendor_cdi_dirs, &report)
}
