//! Finds the hooks.

use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::run::first_line;
use super::trust;
use crate::base::error::Denied;
use crate::base::files::advice;

const MAX_HOOKS: usize = 1024;
const MAX_ENTRIES: usize = 16_384;
const MAX_DEPTH: usize = 16;
const EXECUTABLE_BY_ANYONE: u32 = 0o111;
const LIBRARY: &str = "lib";
const DATA: [&str; 5] = [".yaml", ".yml", ".json", ".md", ".txt"];
/// The endings of the copies that editors and package managers leave beside a hook. A copy has the hook's mode, and
/// running it would run the hook twice.
const COPIES: [&str; 11] = [
    "~",
    ".bak",
    ".orig",
    ".disabled",
    ".dpkg-old",
    ".dpkg-new",
    ".dpkg-dist",
    ".dpkg-tmp",
    ".rpmnew",
    ".rpmsave",
    ".rpmorig",
];
/// The endings of the files from which a hook may make its configuration.
const SOURCES: [&str; 6] = [".yaml", ".yml", ".json", ".sh", ".bash", ".py"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HookFile {
    pub name: String,
    pub path: PathBuf,
    /// Changes with the file.
    pub stamp: u64,
    /// Why it must not be run.
    pub refusal: Option<Denied>,
}

impl HookFile {
    pub fn is_current(&self) -> bool {
        self.stamp == stamp(&self.path, fs::metadata(&self.path).ok().as_ref())
    }
}

#[derive(Debug, Default)]
pub struct Found {
    /// Sorted by name.
    pub hooks: Vec<HookFile>,
    /// Changes with the other files that hooks may read for `--config`.
    pub sources: u64,
    pub coverage: Coverage,
    /// There is nothing at all, not even a hidden file.
    pub is_empty: bool,
    /// The directory's device and inode. They change when the same path leads to another directory, as after an
    /// unmount.
    pub identity: Option<(u64, u64)>,
    warnings: Vec<String>,
}

impl Found {
    /// What an operator should look at, apart from the errors of single hooks.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let gap = if let Coverage::Partial(reason) = &self.coverage { Some(reason) } else { None };
        gap.map(|reason| format!("some hooks may not be found: {reason}"))
            .into_iter()
            .chain(self.warnings.clone())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Coverage {
    #[default]
    Whole,
    /// With the reason why hooks may have been missed.
    Partial(String),
    NoDirectory,
}

/// The executables under a directory.
pub struct Directory(pub PathBuf);

impl Directory {
    /// Calls `watch` with each path at which a change would alter the result, before it looks at that path.
    pub fn find(&self, watch: &mut dyn FnMut(&Path)) -> Found {
        // The nearest directory above is watched too, to notice when this one is made, replaced or moved.
        if let Some(above) = self.0.ancestors().skip(1).find(|above| above.exists()) {
            watch(above);
        }
        let mut found = Found::default();
        let mut entries = WalkDir::new(&self.0).into_iter().filter_entry(is_worth_a_look);
        for entry in entries.by_ref().take(MAX_ENTRIES) {
            match entry {
                Ok(entry) if entry.depth() > MAX_DEPTH => {
                    found.coverage = self.too_large(&format!("{MAX_DEPTH} levels of directories"));
                }
                Ok(entry) if entry.depth() == 0 || entry.file_type().is_dir() => watch(entry.path()),
                Ok(entry) => {
                    if entry.path_is_symlink() {
                        watch(entry.path());
                    }
                    if let Err(cause) = self.consider(&entry, &mut found) {
                        let path = entry.path().display();
                        let advice = advice(&cause, "try again");
                        found.coverage = Coverage::Partial(format!("cannot read {path}: {cause}; {advice}"));
                    }
                }
                Err(error) if error.io_error().is_some_and(|cause| cause.kind() == ErrorKind::NotFound) => {
                    if error.depth() == 0 {
                        found.coverage = Coverage::NoDirectory;
                    }
                }
                Err(error) => {
                    const USUALLY: &str = "check its owner and mode";
                    let advice = error.io_error().map_or(USUALLY, |cause| advice(cause, USUALLY));
                    found.coverage = Coverage::Partial(format!("{error}; {advice}"));
                }
            }
        }
        if entries.next().is_some() {
            found.coverage = self.too_large(&format!("{MAX_ENTRIES} files"));
        }
        found.is_empty = !fs::read_dir(&self.0).is_ok_and(|mut entries| entries.next().is_some());
        found.identity = fs::metadata(&self.0).ok().map(|dir| (dir.dev(), dir.ino()));
        found.hooks.sort_by(|a, b| a.name.cmp(&b.name));
        if found.hooks.len() > MAX_HOOKS {
            found.hooks.truncate(MAX_HOOKS);
            found.coverage = self.too_large(&format!("{MAX_HOOKS} hooks"));
        }
        found
    }

    fn too_large(&self, limit: &str) -> Coverage {
        let dir = self.0.display();
        Coverage::Partial(format!(
            "{dir} has more than {limit}, and the rest are not looked at; move what is no hook to {LIBRARY}/"
        ))
    }

    fn consider(&self, entry: &DirEntry, found: &mut Found) -> io::Result<()> {
        let path = entry.path();
        let target = fs::metadata(path);
        let name = path.strip_prefix(&self.0).unwrap_or(path);
        let ends_with = |endings: &[&str]| endings.iter().any(|it| name.to_string_lossy().ends_with(it));
        let is_library = is_in_library(entry) || (entry.file_name() == LIBRARY && path.is_dir());
        let is_executable =
            target.as_ref().is_ok_and(|file| file.is_file() && file.mode() & EXECUTABLE_BY_ANYONE != 0);
        let is_meant_to_run = || match &target {
            Ok(file) if file.is_file() => {
                first_line(path).map(|line| is_executable || line.starts_with(b"#!"))
            }
            _ => Ok(entry.path_is_symlink()),
        };
        if ends_with(&COPIES) {
            return Ok(());
        }
        if is_library || ends_with(&DATA) || !is_meant_to_run()? {
            if is_library && is_executable && entry.depth() == 2 {
                found
                    .warnings
                    .push(format!("{} is in {LIBRARY}/, so it is not run as a hook", path.display()));
            }
            if ends_with(&SOURCES) {
                found.sources ^= stamp(path, target.as_ref().ok());
                if let Err(error) = trust::check(path, &self.0) {
                    found.warnings.push(format!("hooks may read {}, and {error}", name.display()));
                }
            }
            return Ok(());
        }
        let has_crlf = is_executable && has_dos_line_ends(&first_line(path)?);
        let refusal = trust::check(path, &self.0).err().or_else(|| {
            let reason = match &target {
                _ if name.to_str().is_none() => "its name is not UTF-8; rename it",
                Ok(file) if !file.is_file() => {
                    "it is a link to something other than a file; link to each hook"
                }
                _ if !is_executable => {
                    "it is not executable; run chmod +x on it, or move it to lib/ if it is no hook"
                }
                // The kernel would look for an interpreter whose name ends in a carriage return.
                _ if has_crlf => "its lines end in CRLF; save it with LF",
                _ => return None,
            };
            Some(Denied(reason.to_owned()))
        });
        let stamp = stamp(path, target.as_ref().ok());
        found.hooks.push(HookFile { name: name.to_string_lossy().into(), path: path.into(), stamp, refusal });
        Ok(())
    }
}

/// A library may hold a whole virtual environment, so only its own files are looked at.
fn is_worth_a_look(entry: &DirEntry) -> bool {
    let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
    let is_too_deep = is_in_library(entry) && entry.file_type().is_dir();
    entry.depth() == 0 || !(is_hidden || is_too_deep)
}

fn is_in_library(entry: &DirEntry) -> bool {
    entry.depth() > 1 && entry.path().parent().is_some_and(|parent| parent.ends_with(LIBRARY))
}

fn has_dos_line_ends(first_line: &[u8]) -> bool {
    first_line.starts_with(b"#!") && first_line.ends_with(b"\r\n")
}

fn stamp(path: &Path, file: Option<&Metadata>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (path, file.map(|it| (it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec()))).hash(&mut hasher);
    hasher.finish()
}
