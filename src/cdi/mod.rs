//! The Container Device Interface: the spec files from which container runtimes learn of grants.

mod edits;
mod vendor;

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use serde_json::json;

use crate::files::{advice, unless_short};
use crate::layout::create_open_dir;
use crate::text::is_plain_name;

pub use edits::{DeviceNode, Edits, Hook, Mount};
pub use vendor::Catalog;

const KIND: &str = "nodeplug.local/grant";
const FILE_PREFIX: &str = "nodeplug.local-grant_";

/// What users give to a runtime's `--device`.
pub fn device_name(grant: &str) -> String {
    format!("{KIND}={grant}")
}

/// A name that runtimes refuse, since no spec defines it.
pub fn failed_device_name(grant: &str) -> String {
    format!("nodeplug.local/not-acquired={grant}")
}

/// The reverse of `device_name`.
pub fn grant_behind(device: &str) -> Option<&str> {
    device.strip_prefix(KIND)?.strip_prefix('=')
}

/// Whether runtimes would take it for `VENDOR/CLASS=NAME`.
pub fn is_device_name(text: &str) -> bool {
    let is_word =
        |word: &str| word.starts_with(|c: char| c.is_ascii_alphabetic()) && is_plain_name(word, usize::MAX);
    let parts = text.split_once('=').and_then(|(kind, name)| Some((kind.split_once('/')?, name)));
    parts.is_some_and(|((vendor, class), name)| {
        is_word(vendor) && is_word(class) && is_plain_name(&name.replace(':', "-"), usize::MAX)
    })
}

/// The directory of our specs, which other programs share.
pub struct SpecDir(pub PathBuf);

impl SpecDir {
    /// Replaces the grant's spec in one step. It is not synced: the daemon writes it again when it starts.
    pub fn write(&self, grant: &str, mut edits: Edits) -> Result<()> {
        edits.simplify();
        let device = json!({ "name": grant, "containerEdits": edits });
        let spec = json!({ "cdiVersion": edits.version(grant), "kind": KIND, "devices": [device] });
        let (text, file) = (format!("{spec:#}\n"), self.file(grant));
        if fs::read(&file).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        // Runtimes skip this extension.
        let draft = file.with_extension("draft");
        let write = || {
            let mut out = File::create(&draft)
                .or_else(|_| create_open_dir(&self.0).and_then(|()| File::create(&draft)))?;
            // Rootless runtimes must read it, whatever our umask.
            out.set_permissions(Permissions::from_mode(0o644))?;
            out.write_all(text.as_bytes())?;
            fs::rename(&draft, &file)
        };
        write().map_err(|cause: io::Error| {
            let _ = fs::remove_file(&draft);
            anyhow!(
                "cannot write {}: {cause}; {}",
                file.display(),
                advice(&cause, "check that the directory is writable")
            )
        })
    }

    pub fn remove(&self, grant: &str) -> Result<()> {
        remove(self.file(grant))
    }

    /// The grants that have a spec.
    pub fn grants(&self) -> io::Result<HashSet<String>> {
        Ok(self.our_files()?.filter_map(|name| Some(name.strip_suffix(".json")?.to_owned())).collect())
    }

    /// Removes our drafts, and the spec of each grant that is not `wanted`.
    pub fn clear(&self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let mut stale = self.our_files()?.filter(|name| !name.strip_suffix(".json").is_some_and(&wanted));
        stale.try_for_each(|name| remove(self.0.join(format!("{FILE_PREFIX}{name}"))))
    }

    fn file(&self, grant: &str) -> PathBuf {
        self.0.join(format!("{FILE_PREFIX}{grant}.json"))
    }

    /// Their names, less the prefix.
    fn our_files(&self) -> io::Result<impl Iterator<Item = String>> {
        let entries = unless_short(fs::read_dir(&self.0))?.into_iter().flatten().flatten();
        Ok(entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(FILE_PREFIX)?.to_owned())))
    }
}

fn remove(file: PathBuf) -> Result<()> {
    match fs::remove_file(&file) {
        Err(cause) if file.is_file() => {
            Err(anyhow!("cannot remove {}: {cause}; remove it yourself", file.display()))
        }
        _ => Ok(()),
    }
}
