//! The subcommands that install plugins from their manifests, and that remove the installs.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use log::LevelFilter;
use serde_json::json;

use super::args::{self, ManifestFlags, Output};
use super::manifest_files::{files_at, name_of, read_within};
use super::output::{Stdout, unless_reader_left, write_data};
use super::signals::{OnHangUp, listen};
use super::tables::installs as tables;
use super::{Severity, complain};
use crate::base::text::printable;
use crate::base::threads::{Cancel, tell};
use crate::install::{
    self, Install, Installer, Log, Machine, Manifests, News, Plan, Session, check_install_name, require_root,
};
use crate::kube::{Node, valid_node_name};
use crate::storage::objects::manifest;
use crate::telemetry::logging;

/// After a signal, these commands still have containers to stop. Each of those steps has its own limit.
const TIME_TO_UNDO: Duration = Duration::from_secs(3600);

pub fn install(flags: &args::Install) -> Result<()> {
    let run = if flags.dry_run { show_plan } else { carry_out };
    run(flags).with_context(|| format!("cannot install {}", flags.name))
}

fn show_plan(flags: &args::Install) -> Result<()> {
    let stored = install::stored_objects(&flags.query.daemon.run_dir);
    let mut node = flags.node.with_platform();
    node.name = valid_node_name(&node.name);
    let has_api = flags.server.built_in_address().is_some();
    let machine = this_machine(&flags.root.root_dir, node, has_api, &stored);
    let plan = plan(&flags.filename, &flags.manifests, &machine)?;
    let mut out = BufWriter::new(Stdout);
    let view = install::PlanView::of(&plan, &machine.node.name);
    match flags.query.output {
        Output::Text => tables::plan(&mut out, &view)?,
        output => write_data(&mut out, output, &json!(view))?,
    }
    out.flush()?;
    if let Err(lack) = plan.require_complete() {
        complain(Severity::Warning, &lack.0);
    }
    Ok(())
}

fn carry_out(flags: &args::Install) -> Result<()> {
    require_root("install plugins")?;
    let run_dir = &flags.query.daemon.run_dir;
    let session = Session::open(&flags.name, run_dir, &report)?;
    let mut node = flags.node.with_platform();
    node.name = session.status.node_name().map_or(node.name, str::to_owned);
    let stored = install::stored_objects(run_dir);
    let machine = this_machine(session.status.root_dir.as_ref(), node, session.status.api.is_some(), &stored);
    let plan = plan(&flags.filename, &flags.manifests, &machine)?;
    let _ = tables::left_out(&mut io::stderr(), &plan.left_out);

    let installer = Installer {
        session: &session,
        node_name: &machine.node.name,
        vendor_cdi_dirs: &flags.vendors.vendor_cdi_dir,
        timeout: flags.timeout,
        cancel: &stop_signal()?,
    };
    let installed = installer.install(plan)?;
    let out = &mut Stdout;
    match flags.query.output {
        Output::Text => tables::installed(out, &installed)?,
        output => write_data(out, output, &json!(installed))?,
    }
    Ok(())
}

pub fn uninstall(flags: &args::Uninstall) -> Result<()> {
    let name = &flags.name;
    require_root("uninstall plugins")?;
    // Ctrl-C would leave the plugin stopped but installed, so the command goes on to its end.
    let _ignored = stop_signal()?;
    let uninstalled =
        Session::open(name, &flags.daemon.run_dir, &report).and_then(|session| install::uninstall(&session));
    uninstalled.with_context(|| format!("cannot uninstall {name}"))?;
    Ok(writeln!(
        Stdout,
        "{name} is uninstalled. Its volumes, its files on this machine and its images are kept."
    )?)
}

/// An install that has failed or has been removed still has its log.
pub fn has_log(name: &str) -> bool {
    rustix::process::geteuid().is_root()
        && check_install_name(name).is_ok()
        && Log::of(name).is_ok_and(|log| !log.is_unknown())
}

pub fn logs(flags: &args::Logs) -> Result<()> {
    let log = Log::of(&flags.name)?;
    let mut out = io::stdout().lock();
    let copied = log.read(flags.tail, flags.follow, |line| writeln!(out, "{}", log_line(line)))?;
    Ok(copied.or_else(unless_reader_left)?)
}

/// Tabs are common in logs, and harmless as spaces.
fn log_line(line: &str) -> String {
    printable(&line.replace('\t', " "))
}

pub fn pod(flags: &args::Pod) -> Result<()> {
    logging::configure(logging::Settings { level: LevelFilter::Warn, as_json: false });
    let install = Install {
        name: flags.install.clone(),
        state_dir: flags.store.state_dir.clone(),
        run_dir: flags.daemon.run_dir.clone(),
    };
    install::pod::take(
        flags.step,
        &install,
        flags.pod.as_deref(),
        flags.container.as_deref(),
        &stop_signal()?,
    )
}

/// Fires at a signal to stop, such as Ctrl-C, and leaves the command time to clean up.
pub fn stop_signal() -> Result<Cancel> {
    let signals = listen(OnHangUp::Stop)?;
    tell(&signals.extensions, TIME_TO_UNDO);
    Ok(signals.stop)
}

pub fn this_machine<'a>(
    root_dir: &Path,
    node: Node,
    has_api: bool,
    stored: &'a install::StoredObjects<'a>,
) -> Machine<'a> {
    let system = rustix::system::sysinfo();
    let memory_bytes =
        i64::try_from(system.totalram).unwrap_or_default().saturating_mul(system.mem_unit.into());
    let cores = std::thread::available_parallelism().map_or(1, |count| count.get() as i64);
    Machine { root_dir: root_dir.to_owned(), node, cores, memory_bytes, has_api, stored }
}

pub fn plan(paths: &[PathBuf], flags: &ManifestFlags, machine: &Machine) -> Result<Plan> {
    let mut manifests = Manifests::new(&flags.namespace);
    let mut room = manifest::MAX_BYTES;
    for path in paths {
        let files = files_at(path)?;
        ensure!(
            !files.is_empty(),
            "{} has no YAML or JSON file; give the directory of the manifests",
            path.display()
        );
        for file in files {
            let name = name_of(&file);
            let warnings = read_within(&file, &mut room).and_then(|bytes| manifests.add(&bytes));
            for warning in warnings.map_err(|error| anyhow!("{name}: {error}"))? {
                complain(Severity::Warning, &format!("{name}, {warning}"));
            }
        }
    }
    Ok(install::plan(&manifests, machine, &flags.choices())?)
}

/// Progress goes to standard error, so that standard output has only the result.
pub fn report(news: News) {
    let mut out = io::stderr();
    match news {
        News::Step(step) => drop(writeln!(out, "{}", printable(&step))),
        News::Notice(notice) => complain(Severity::Notice, &notice),
        News::Warning(warning) => complain(Severity::Warning, &warning),
        News::Log(source, lines) => {
            let lines: String = lines.iter().map(|line| format!("  {}\n", log_line(line))).collect();
            let _ = write!(out, "The last lines from {source}:\n{lines}");
        }
    }
}
