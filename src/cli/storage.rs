//! The subcommands that apply and delete storage objects.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::args::{Apply, Delete};
use super::client::{Client, Failure};
use super::{Severity, complain};
use crate::base::error::Invalid;
use crate::base::files::read_input;
use crate::base::text::{clipped, listed, printable};
use crate::rpc::protos::control::{ApplyRequest, DeleteRequest, Document, FileOutcome, ManifestFile};
use crate::storage::objects::{Kind, manifest};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// A file, with the warnings about it.
type Loaded = (ManifestFile, Vec<String>);

pub fn apply(flags: &Apply) -> Result<()> {
    let client = Client::connect(&flags.daemon.run_dir)?;
    let found = flags.filename.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?;
    let paths = found.concat();
    let mut room = manifest::MAX_BYTES;
    let mut loaded: Vec<_> = paths.iter().map(|path| load(path, &mut room)).collect();
    let files = loaded.iter_mut().flatten().map(|(file, _)| std::mem::take(file)).collect();
    let mut outcomes = client.apply(&ApplyRequest { files, ..Default::default() })?.outcomes.into_iter();

    // A file in a directory may hold only other kinds, as long as the directory has something to apply.
    let (mut errors, mut with_objects) = (Vec::new(), HashSet::new());
    for (path, loaded) in paths.iter().zip(loaded) {
        let (name, mut outcome) = (name_of(path), FileOutcome::new());
        match loaded {
            Ok((_, warnings)) => {
                outcome =
                    outcomes.next().context("the daemon has left a file out; use its version of nodeplug")?;
                outcome.warnings.extend(warnings);
            }
            Err(Invalid(error)) => outcome.error = error,
        }
        outcome
            .warnings
            .iter()
            .for_each(|warning| complain(Severity::Warning, &format!("{name}, {warning}")));
        // A reader that has left must not hide an error.
        let _ = outcome.results.iter().try_for_each(|result| writeln!(io::stdout(), "{}", printable(result)));
        with_objects.extend((!outcome.results.is_empty() || !outcome.error.is_empty()).then_some(path));
        errors.extend((!outcome.error.is_empty()).then(|| format!("cannot apply {name}: {}", outcome.error)));
    }
    let mut attempts = paths.len();
    for (given, files) in flags.filename.iter().zip(&found) {
        if !files.iter().any(|file| with_objects.contains(file)) {
            let kinds = listed(Kind::ALL.map(Kind::name));
            errors.push(format!(
                "there is nothing to apply in {}; give a manifest of one of {kinds}",
                name_of(given)
            ));
            attempts += usize::from(files.is_empty());
        }
    }
    report(&errors, attempts, "files could not be applied")
}

pub fn delete(flags: &Delete) -> Result<()> {
    let (client, kind) = (Client::connect(&flags.daemon.run_dir)?, Kind::from(flags.kind).short());
    let delete = |name: &String| -> Result<(), Failure> {
        let request = DeleteRequest {
            kind: kind.to_owned(),
            name: name.clone(),
            force: flags.force,
            ..Default::default()
        };
        let notice = client.delete(&request)?;
        let _ = writeln!(io::stdout(), "{kind} {} deleted", printable(name));
        if !notice.is_empty() {
            complain(Severity::Notice, &notice);
        }
        Ok(())
    };
    let errors: Vec<_> =
        flags.names.iter().filter_map(|name| Some(delete(name).err()?.to_string())).collect();
    report(&errors, flags.names.len(), "objects could not be deleted")
}

fn report(errors: &[String], attempts: usize, failure: &str) -> Result<()> {
    match errors {
        [] => Ok(()),
        [only] if attempts == 1 => bail!("{only}"),
        _ => {
            errors.iter().for_each(|error| complain(Severity::Error, error));
            bail!("{} of {attempts} {failure}", errors.len())
        }
    }
}

fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() }
}

/// As with kubectl, a directory stands for the manifests directly in it, by name.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)
        .and_then(|entries| entries.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>());
    let mut files =
        entries.map_err(|cause| anyhow!("cannot list {}: {cause}; check its mode", path.display()))?;
    // macOS and Emacs leave these beside a file, with the same extension.
    let is_litter = |file: &Path| {
        let name = file.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"._") || name.starts_with(b".#")
    };
    let is_manifest = |file: &Path| {
        file.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known)))
    };
    files.retain(|file| is_manifest(file) && !is_litter(file) && !file.is_dir());
    files.sort();
    Ok(files)
}

/// Takes the file's size from `room`.
fn load(path: &Path, room: &mut usize) -> Result<Loaded, Invalid> {
    let too_much =
        || Invalid(format!("one command applies up to {} MiB; split it", manifest::MAX_BYTES >> 20));
    let bytes = read_input(path, manifest::MAX_BYTES as u64).map_err(|cause| match cause.kind() {
        io::ErrorKind::FileTooLarge => too_much(),
        _ => Invalid(format!("{cause}; check the path")),
    })?;
    *room = room.checked_sub(bytes.len()).ok_or_else(too_much)?;
    let (mut file, mut warnings) = Loaded::default();
    for document in manifest::split(&bytes)? {
        let (place, json) = (document.place.clone(), document.content.to_string());
        warnings.extend(document.warning.iter().map(|warning| format!("{place}: {warning}")));
        match document.foreign_kind().map(clipped) {
            Some(kind) => warnings.push(format!("{place}: a {kind} is left out, since nodeplug has none")),
            None => file.documents.push(Document { place, json, ..Default::default() }),
        }
    }
    Ok((file, warnings))
}
