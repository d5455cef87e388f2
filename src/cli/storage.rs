//! The subcommands that apply and delete storage objects.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};

use super::args::{Apply, Delete};
use super::{Severity, complain};
use crate::control::Client;
use crate::objects::{Kind, manifest};
use crate::rpc::protos::control::{ApplyRequest, DeleteRequest, Document};
use crate::text::{clipped, listed, printable};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

pub fn apply(flags: &Apply) -> Result<()> {
    let client = Client::connect(&flags.daemon.run_dir)?;
    let files = flags.filename.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?.concat();
    let mut applied = 0;
    each(&files, "files could not be applied", |file| {
        let name = if file == Path::new("-") { "standard input".into() } else { file.display().to_string() };
        let results =
            apply_file(&client, file, &name).map_err(|error| anyhow!("cannot apply {name}: {error}"))?;
        applied += results.len();
        // A reader that has left must not keep the other files from being applied.
        let _ = results.iter().try_for_each(|result| writeln!(io::stdout(), "{}", printable(result)));
        Ok(())
    })?;
    ensure!(
        applied > 0,
        "there is nothing to apply; give a manifest of one of {}",
        listed(Kind::ALL.map(Kind::name))
    );
    Ok(())
}

pub fn delete(flags: &Delete) -> Result<()> {
    let (client, kind) = (Client::connect(&flags.daemon.run_dir)?, Kind::from(flags.kind).short());
    each(&flags.names, "objects could not be deleted", |name| {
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
    })
}

/// One that fails does not stop the rest.
fn each<T>(items: &[T], failure: &str, mut act: impl FnMut(&T) -> Result<()>) -> Result<()> {
    if let [only] = items {
        return act(only);
    }
    let errors = items.iter().filter_map(|item| act(item).err());
    match errors.inspect(|error| complain(Severity::Error, &error.to_string())).count() {
        0 => Ok(()),
        failed => bail!("{failed} of {} {failure}", items.len()),
    }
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
    // Editors and macOS leave hidden files with the same extension.
    let is_hidden =
        |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_manifest = |file: &Path| {
        file.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known)))
    };
    files.retain(|file| is_manifest(file) && !is_hidden(file) && !file.is_dir());
    files.sort();
    Ok(files)
}

fn apply_file(client: &Client, file: &Path, name: &str) -> Result<Vec<String>> {
    let bytes = read(file).map_err(|cause| anyhow!("{cause}; check the path"))?;
    let (mut request, mut warnings) = (ApplyRequest::new(), Vec::new());
    for document in manifest::split(&bytes).map_err(|error| anyhow!(error))? {
        match document.foreign_kind() {
            Some(kind) => warnings.push(format!(
                "{}: a {} is left out, since nodeplug has none",
                document.place,
                clipped(kind)
            )),
            None => request.documents.push(Document {
                json: document.content.to_string(),
                place: document.place,
                ..Default::default()
            }),
        }
    }
    let applied = client.apply(&request)?;
    warnings
        .iter()
        .chain(&applied.warnings)
        .for_each(|it| complain(Severity::Warning, &format!("{name}, {it}")));
    Ok(applied.results)
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    input.take(manifest::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
