//! The Container Device Interface: the spec files from which container runtimes learn of grants.

mod edits;
mod host;
mod spelling;
mod vendor;

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::files::{advice, unless_short, write_privately};
use crate::base::layout::create_open_dir;
use crate::base::linux::acl::{self, Guest};
use crate::base::text::is_plain_name;

pub use edits::{DeviceNode, Edits, Hook, Mount, allow_writing, is_bind_flag};
pub use host::fit_devices;
pub use vendor::Catalog;

const KIND: &str = "nodeplug.local/grant";
const PLUGIN_KIND: &str = "nodeplug.local/plugin";
const FILE_PREFIX: &str = "nodeplug.local-grant_";
const PRIVATE: u16 = 0o600;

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

/// Whether runtimes would read the text as a CDI device name, `VENDOR/CLASS=NAME`.
pub fn is_device_name(text: &str) -> bool {
    let is_word =
        |word: &str| word.starts_with(|c: char| c.is_ascii_alphabetic()) && is_plain_name(word, usize::MAX);
    let Some((kind, name)) = text.split_once('=') else { return false };
    let Some((vendor, class)) = kind.split_once('/') else { return false };
    is_word(vendor) && is_word(class) && is_plain_name(&name.replace(':', "-"), usize::MAX)
}

/// The spec that an installed plugin's container gets. Podman reads specs only from fixed directories.
pub fn plugin_spec_file(container: &str) -> PathBuf {
    PathBuf::from(format!("/var/run/cdi/nodeplug.local-plugin_{container}.json"))
}

/// Returns the name for a runtime's `--device`.
pub fn write_plugin_spec(container: &str, edits: &Edits) -> Result<String> {
    let file = plugin_spec_file(container);
    let dir = file.parent().unwrap_or(&file);
    let written =
        create_open_dir(dir).and_then(|()| write_privately(&file, &spec_text(PLUGIN_KIND, container, edits)));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    Ok(format!("{PLUGIN_KIND}={container}"))
}

fn spec_text(kind: &str, name: &str, edits: &Edits) -> String {
    let device = json!({ "name": name, "containerEdits": edits });
    format!("{:#}\n", json!({ "cdiVersion": edits.version(name), "kind": kind, "devices": [device] }))
}

/// The directory of our specs, which other programs share.
pub struct SpecDir(pub PathBuf);

impl SpecDir {
    /// Replaces the grant's spec in one step. It is not synced: the daemon writes it again when it starts.
    ///
    /// The spec holds the plugins' environment variables, so only root, the daemon's user and `reader` can read it.
    pub fn write(&self, grant: &str, edits: &Edits, reader: Option<Guest>) -> Result<()> {
        let text = spec_text(KIND, grant, edits);
        let file = self.file(grant);
        // Runtimes skip this extension.
        let draft = file.with_extension("draft");
        let write = || {
            if fs::read(&file).is_ok_and(|old| old == text.as_bytes()) {
                return open_to(&file, reader);
            }
            let create =
                || File::options().write(true).create(true).truncate(true).mode(PRIVATE.into()).open(&draft);
            let mut out = create().or_else(|_| create_open_dir(&self.0).and_then(|()| create()))?;
            out.write_all(text.as_bytes())?;
            open_to(&draft, reader)?;
            fs::rename(&draft, &file)
        };
        write().map_err(|cause: io::Error| {
            let _ = fs::remove_file(&draft);
            anyhow!(
                "cannot write {}: {cause}; {}",
                file.display(),
                advice(&cause, "check that the directory is writable, and on a file system with ACLs")
            )
        })
    }

    pub fn read(&self, grant: &str) -> Result<Edits> {
        let file = self.file(grant);
        let read = || -> Result<Edits> {
            let spec: Value = serde_json::from_slice(&fs::read(&file)?)?;
            Ok(Edits::deserialize(&spec["devices"][0]["containerEdits"])?)
        };
        read().with_context(|| format!("cannot read {}", file.display()))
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

    /// Returns the names of our files, without [`FILE_PREFIX`].
    fn our_files(&self) -> io::Result<impl Iterator<Item = String>> {
        let entries = unless_short(fs::read_dir(&self.0))?.into_iter().flatten().flatten();
        Ok(entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(FILE_PREFIX)?.to_owned())))
    }
}

/// Lets `reader` read the spec through an ACL. The reader must not own the spec, because a runtime that runs as
/// root would do whatever the reader wrote in it.
fn open_to(file: &Path, reader: Option<Guest>) -> io::Result<()> {
    match reader {
        Some(reader) => acl::admit(file, PRIVATE, reader, acl::READ),
        // This also takes away what an ACL has given.
        None => fs::set_permissions(file, Permissions::from_mode(PRIVATE.into())),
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
