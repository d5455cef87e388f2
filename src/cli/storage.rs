//! The subcommand that applies Kubernetes' objects.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::args::{Apply, DryRun};
use super::manifest_files::{files_at, name_of, put_in_namespace, read_within};
use super::{Severity, complain};
use crate::base::error::Invalid;
use crate::base::text::{clipped, printable};
use crate::daemon::control::client::Client;
use crate::kube::server::Kind;
use crate::rpc::protos::control::{ApplyRequest, Document, FileOutcome, ManifestFile};
use crate::storage::objects::manifest;

/// A file, with the warnings about it.
type Loaded = (ManifestFile, Vec<String>);

pub fn apply(flags: &Apply) -> Result<()> {
    let client = Client::connect(&flags.daemon.run_dir)?;
    let found = flags.filename.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?;
    let paths = found.concat();
    let mut room = manifest::MAX_BYTES;
    let mut loaded: Vec<_> =
        paths.iter().map(|path| load(path, flags.namespace.as_deref(), &mut room)).collect();
    let files = loaded.iter_mut().flatten().map(|(file, _)| std::mem::take(file)).collect();
    let request = ApplyRequest { files, ..Default::default() };
    let (response, suffix) = match flags.dry_run {
        DryRun::None => (client.apply(&request)?, ""),
        DryRun::Server => (client.dry_run(&request)?, " (dry run)"),
    };
    let mut outcomes = response.outcomes.into_iter();

    // A file in a directory may hold only other kinds, as long as the directory has something to apply.
    let mut errors = Vec::new();
    let mut with_objects = HashSet::new();
    for (path, loaded) in paths.iter().zip(loaded) {
        let name = name_of(path);
        let mut outcome = FileOutcome::new();
        match loaded {
            Ok((_, warnings)) => {
                outcome =
                    outcomes.next().context("the daemon has left a file out; use its version of nodeplug")?;
                outcome.warnings.extend(warnings);
            }
            Err(Invalid(error)) => outcome.error = error,
        }
        for warning in &outcome.warnings {
            complain(Severity::Warning, &format!("{name}, {warning}"));
        }
        // A failed write is ignored, so that a reader that has left does not hide an error.
        let _ = outcome
            .results
            .iter()
            .try_for_each(|result| writeln!(io::stdout(), "{}{suffix}", printable(result)));
        if !outcome.results.is_empty() || !outcome.error.is_empty() {
            with_objects.insert(path);
        }
        if !outcome.error.is_empty() {
            errors.push(format!("cannot apply {name}: {}", outcome.error));
        }
    }
    let mut attempts = paths.len();
    for (given, files) in flags.filename.iter().zip(&found) {
        if !files.iter().any(|file| with_objects.contains(file)) {
            let kinds = manifest::applied_kinds().join(", ");
            errors.push(format!(
                "there is nothing to apply in {}; give a manifest of one of {kinds}",
                name_of(given)
            ));
            attempts += usize::from(files.is_empty());
        }
    }
    report(&errors, attempts, "files could not be applied")
}

pub fn report(errors: &[String], attempts: usize, failure: &str) -> Result<()> {
    match errors {
        [] => Ok(()),
        [only] if attempts == 1 => bail!("{only}"),
        _ => {
            for error in errors {
                complain(Severity::Error, error);
            }
            bail!("{} of {attempts} {failure}", errors.len())
        }
    }
}

/// Reads one file, and subtracts its size from `room`.
fn load(path: &Path, namespace: Option<&str>, room: &mut usize) -> Result<Loaded, Invalid> {
    let bytes = read_within(path, room)?;
    let mut file = ManifestFile::new();
    let mut warnings = Vec::new();
    for mut document in manifest::split(&bytes)? {
        put_in_namespace(&mut document, namespace)?;
        let place = document.place.clone();
        let json = document.content.to_string();
        warnings.extend(document.warning.iter().map(|warning| format!("{place}: {warning}")));
        match document.foreign_kind().map(clipped) {
            Some(kind) if kind == "DaemonSet" => warnings.push(format!(
                "{place}: the DaemonSet is left out, since `apply` starts nothing; to run a plugin, use `nodeplug install`"
            )),
            Some(kind) if can_be_created_with_kubectl(&kind) => warnings.push(format!(
                "{place}: the {kind} is left out, since `apply` does not take that kind; use kubectl with the daemon's kubeconfig"
            )),
            Some(kind) => warnings.push(format!("{place}: the {kind} is left out, since nodeplug has none")),
            None => file.documents.push(Document { place, json, ..Default::default() }),
        }
    }
    Ok((file, warnings))
}

fn can_be_created_with_kubectl(kind: &str) -> bool {
    Kind::ALL.iter().any(|served| served.name() == kind && served.verbs().contains(&"create"))
}
