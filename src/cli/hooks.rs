//! Checks hooks, and tries one in the foreground.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::pipe;
use tempfile::TempDir;

use super::args::Hook;
use super::output::Stdout;
use super::{Severity, complain, tables};
use crate::base::files::read_input;
use crate::base::text::{decoded, listed};
use crate::hooks::{Means, Runner, Stream, Trials};
use crate::views::HookState;

const MAX_CONTEXT_BYTES: u64 = 16 << 20;

pub fn validate(runner: Runner, means: Means) -> Result<()> {
    let (trials, _scratch) = prepare(Runner { keep_files: false, ..runner })?;
    for problem in trials.problems() {
        complain(Severity::Warning, &problem);
    }
    let hooks = trials.check_all(means)?;
    if !hooks.is_empty() {
        writeln!(Stdout)?;
        tables::checked_hooks(&mut Stdout, &hooks)?;
    }
    for (hook, error) in hooks.iter().filter_map(|hook| Some((hook, hook.error.as_ref()?))) {
        let severity = if hook.state == HookState::Broken { Severity::Error } else { Severity::Warning };
        complain(severity, &format!("hook {}: {error}", hook.name));
    }
    let broken = listed(hooks.iter().filter(|hook| hook.state == HookState::Broken).map(|hook| &hook.name));
    ensure!(broken.is_empty(), "the daemon would skip {broken}");
    Ok(())
}

pub fn run(flags: &Hook) -> Result<()> {
    let given = flags.context.as_deref().map(|file| read(file).map(|text| (file, text))).transpose()?;
    let (trials, _scratch) = prepare(flags.running.runner(&flags.daemon.run_dir, &flags.cluster))?;
    let trial = trials.load(&flags.name)?;
    let contexts = match given {
        Some((file, text)) => {
            trial.contexts_from(&text).with_context(|| format!("cannot use {}", file.display()))?
        }
        None => {
            let contexts = trial.made_up_contexts()?;
            complain(
                Severity::Notice,
                &format!("with no --context, it gets {}", contexts.to_string().trim_end()),
            );
            contexts
        }
    };

    let began = Instant::now();
    // Errors in writing are ignored, since the hook's result matters even when nobody reads its output.
    let tried = trial.run(contexts, &mut |stream, chunk| {
        let _ = match stream {
            Stream::Stdout => io::stdout().write_all(chunk).and_then(|()| io::stdout().flush()),
            Stream::Stderr => io::stderr().write_all(chunk),
        };
    });
    if let Some(usage) = tried.usage {
        let took = began.elapsed();
        let cpu = usage.user + usage.system;
        let mebibytes = usage.max_rss_bytes.div_ceil(1 << 20);
        complain(
            Severity::Notice,
            &format!("it took {took:.1?}, with {cpu:.1?} of CPU and at most {mebibytes} MiB"),
        );
    }
    if let Some(dir) = &tried.kept_files {
        complain(Severity::Notice, &format!("its files are kept in {}", dir.display()));
    }
    let (written, warning) = tried.result.map_err(|error| anyhow!("hook {}: {error}", trial.name()))?;
    if let Some(warning) = warning {
        complain(Severity::Warning, &warning);
    }
    for thing in &written {
        complain(Severity::Notice, &format!("it wrote {thing}"));
    }
    Ok(())
}

/// Prepares to run hooks in a scratch directory, so that the daemon's own directory for runs is left alone. It also
/// listens for signals to end the hooks, which are in process groups of their own.
fn prepare(runner: Runner) -> Result<(Trials, TempDir)> {
    let scratch = tempfile::Builder::new().prefix("nodeplug-").disable_cleanup(runner.keep_files).tempdir();
    let scratch = scratch.context("cannot make a temporary directory; set TMPDIR")?;
    let (stop, stopper) = io::pipe()?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        pipe::register(signal, stopper.try_clone()?).context("cannot listen for signals")?;
    }
    Ok((Trials::new(Runner { tmp_dir: scratch.path().to_owned(), ..runner }, stop), scratch))
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let text = read_input(file, MAX_CONTEXT_BYTES);
    let text = text.map_err(|cause| anyhow!("cannot read {}: {cause}; check --context", file.display()))?;
    let text = decoded(&text).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.into_owned().into_bytes())
}
