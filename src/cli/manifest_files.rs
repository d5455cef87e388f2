//! Finds and reads the files that `-f` names.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use serde_json::Value;

use super::args::Listing;
use crate::base::error::Invalid;
use crate::base::files::read_input;
use crate::base::text::clipped;
use crate::storage::objects::manifest::{self, Document};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

pub fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() }
}

/// Lists the files that a path stands for. As with kubectl, a directory stands for the manifests directly in it,
/// sorted by name.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut files =
        entries.map_err(|cause| anyhow!("cannot list {}: {cause}; check its mode", path.display()))?;
    // macOS and Emacs leave these beside a file, with the same extension.
    let is_side_file = |file: &Path| {
        let name = file.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"._") || name.starts_with(b".#")
    };
    let is_manifest = |file: &Path| {
        file.extension()
            .is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
    };
    files.retain(|file| is_manifest(file) && !is_side_file(file) && !file.is_dir());
    files.sort();
    Ok(files)
}

/// Reads one file, and subtracts its size from `room`.
pub fn read_within(path: &Path, room: &mut usize) -> Result<Vec<u8>, Invalid> {
    let too_much =
        || Invalid(format!("one command applies up to {} MiB; split it", manifest::MAX_BYTES >> 20));
    let bytes = read_input(path, manifest::MAX_BYTES as u64).map_err(|cause| match cause.kind() {
        io::ErrorKind::FileTooLarge => too_much(),
        _ => Invalid(format!("{cause}; check the path")),
    })?;
    *room = room.checked_sub(bytes.len()).ok_or_else(too_much)?;
    Ok(bytes)
}

/// Returns `None` for an object that nodeplug does not take.
pub fn kind_of(document: &Document) -> Option<Listing> {
    let kind = Listing::from_str(document.content["kind"].as_str()?, true).ok()?;
    (matches!(kind, Listing::Objects(_)) && document.foreign_kind().is_none()).then_some(kind)
}

/// Gives an object the namespace of `-n`. As with kubectl, one that names another is an error.
pub fn put_in_namespace(document: &mut Document, namespace: Option<&str>) -> Result<(), Invalid> {
    let Some(namespace) = namespace.filter(|_| kind_of(document).is_some_and(Listing::is_namespaced)) else {
        return Ok(());
    };
    let Some(metadata) = document.content["metadata"].as_object_mut() else { return Ok(()) };
    match metadata.insert("namespace".to_owned(), namespace.into()) {
        Some(Value::String(written)) if !written.is_empty() && written != namespace => Err(Invalid(format!(
            "{}: it is in the namespace {}, and not in {namespace}; leave out -n",
            document.place,
            clipped(&written)
        ))),
        _ => Ok(()),
    }
}
