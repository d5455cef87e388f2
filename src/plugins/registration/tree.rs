//! What is under the registry directory, as of the latest scan of each part of it.
//!
//! Invariant: a socket is reported gone only when a scan finds it gone or replaced. A scan that fails, because
//! descriptors or permission are lacking, forgets nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, FileType};
use std::io;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Generation;
use crate::rpc::{FileId, SocketFile};

const MAX_SOCKETS: usize = 4096;
const MAX_DIRECTORIES: usize = 4096;
/// The most ignored entries that are listed. Further ones are still ignored.
const MAX_IGNORED: usize = 256;

pub enum Change {
    /// Replaces any earlier socket at its path.
    Found(SocketFile, Generation),
    Gone(PathBuf),
}

/// What the watcher reports to users.
#[derive(Default)]
pub struct Survey {
    /// Entries that cannot be plugins, with the reason.
    pub ignored: Vec<(PathBuf, String)>,
    pub problems: Vec<String>,
}

/// Is told which directories a scan enters, and which have gone.
pub trait Directories {
    /// Called before the directory is listed, so that nothing created in between is missed.
    fn enter(&mut self, dir: &Path, id: FileId);
    fn forget(&mut self, dir: &Path);
}

pub struct Tree {
    root: PathBuf,
    sockets: BTreeMap<PathBuf, SocketFile>,
    directories: BTreeMap<PathBuf, ()>,
    ignored: BTreeMap<PathBuf, String>,
    limit_reached: Option<String>,
    /// Whether the scans since the latest full one have met something that can change without an event.
    needs_polling: bool,
}

/// The findings of one scan.
#[derive(Default)]
struct Scan {
    present: BTreeSet<PathBuf>,
    unreadable: Vec<PathBuf>,
    new_sockets: Vec<(Option<SystemTime>, PathBuf)>,
    pending: Vec<(PathBuf, FileType)>,
}

impl Tree {
    pub fn new(root: PathBuf) -> Self {
        Self {
            root,
            sockets: BTreeMap::new(),
            directories: BTreeMap::new(),
            ignored: BTreeMap::new(),
            limit_reached: None,
            needs_polling: false,
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn ignored(&self) -> Vec<(PathBuf, String)> {
        self.ignored.clone().into_iter().collect()
    }

    pub fn limit_reached(&self) -> Option<String> {
        self.limit_reached.clone()
    }

    /// Whether the tree has a link, an entry that cannot be read or too many entries, or lacks its root.
    pub fn needs_polling(&self) -> bool {
        self.needs_polling || self.limit_reached.is_some() || !self.directories.contains_key(&self.root)
    }

    /// Scans `path` and everything below it. Returns the removals, followed by the new sockets from oldest to
    /// newest.
    pub fn scan(&mut self, path: &Path, watches: &mut impl Directories) -> Vec<Change> {
        let is_root = path == self.root;
        if is_root {
            self.limit_reached = None;
            self.needs_polling = false;
        } else if !path.parent().is_some_and(|parent| self.directories.contains_key(parent)) {
            return Vec::new();
        }
        for stale in paths_under(&self.ignored, path) {
            self.ignored.remove(&stale);
        }

        let mut scan = Scan::default();
        // Only the root may be a link to a directory.
        match if is_root { fs::metadata(path) } else { fs::symlink_metadata(path) } {
            Ok(metadata) => scan.pending.push((path.to_owned(), metadata.file_type())),
            Err(cause) => self.note_failure(path, &cause, &mut scan),
        }
        while let Some((path, file_type)) = scan.pending.pop() {
            if let Err(cause) = self.examine(&path, file_type, &mut scan, watches) {
                self.note_failure(&path, &cause, &mut scan);
            }
        }

        let is_gone = |known: &PathBuf| {
            !scan.present.contains(known) && !scan.unreadable.iter().any(|unread| known.starts_with(unread))
        };
        for dir in paths_under(&self.directories, path).into_iter().filter(is_gone) {
            self.directories.remove(&dir);
            watches.forget(&dir);
        }
        let mut changes = Vec::new();
        for socket in paths_under(&self.sockets, path).into_iter().filter(is_gone) {
            self.sockets.remove(&socket);
            changes.push(Change::Gone(socket));
        }
        // This order decides which instance of a driver is the newest after a restart.
        scan.new_sockets.sort();
        changes.extend(scan.new_sockets.into_iter().filter_map(|(_, path)| self.adopt(path)));
        changes
    }

    fn examine(
        &mut self,
        path: &Path,
        file_type: FileType,
        scan: &mut Scan,
        watches: &mut impl Directories,
    ) -> io::Result<()> {
        let hidden =
            path != self.root && path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
        if hidden {
            if !file_type.is_file() {
                self.ignore(path, "its name begins with a dot; rename it to have it registered");
            }
        } else if file_type.is_dir() {
            self.enter(path, scan, watches)?;
        } else if file_type.is_socket() || file_type.is_symlink() {
            self.needs_polling |= file_type.is_symlink();
            match fs::metadata(path) {
                Ok(target) if target.file_type().is_socket() => {
                    if self.sockets.get(path).is_some_and(|known| known.id() == FileId::from(&target)) {
                        scan.present.insert(path.to_owned());
                    } else {
                        scan.new_sockets.push((target.modified().ok(), path.to_owned()));
                    }
                }
                Err(cause) if file_type.is_socket() || !is_absence(&cause) => return Err(cause),
                _ => self.ignore(
                    path,
                    "it is a link that does not lead to a socket; point it at one or delete it",
                ),
            }
        } else {
            self.ignore(path, "it is not a socket; delete it, since a plugin cannot listen at a taken path");
        }
        Ok(())
    }

    fn enter(&mut self, dir: &Path, scan: &mut Scan, watches: &mut impl Directories) -> io::Result<()> {
        if self.directories.len() >= MAX_DIRECTORIES && !self.directories.contains_key(dir) {
            self.refuse_surplus(MAX_DIRECTORIES, "directories");
            return Ok(());
        }
        watches.enter(dir, FileId::from(&fs::metadata(dir)?));
        self.directories.insert(dir.to_owned(), ());
        scan.present.insert(dir.to_owned());
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            match entry.file_type() {
                Ok(file_type) => scan.pending.push((entry.path(), file_type)),
                Err(cause) => self.note_failure(&entry.path(), &cause, scan),
            }
        }
        Ok(())
    }

    fn adopt(&mut self, path: PathBuf) -> Option<Change> {
        if self.sockets.len() >= MAX_SOCKETS {
            self.refuse_surplus(MAX_SOCKETS, "sockets");
            return None;
        }
        match SocketFile::pin(&path) {
            Ok(file) => {
                self.sockets.insert(path, file.clone());
                Some(Change::Found(file, Generation::next()))
            }
            Err(error) => {
                if !is_absence(&error.cause) {
                    self.ignore_unreadable(&path, &error.cause);
                }
                None
            }
        }
    }

    fn note_failure(&mut self, path: &Path, cause: &io::Error, scan: &mut Scan) {
        if !is_absence(cause) {
            self.ignore_unreadable(path, cause);
            scan.unreadable.push(path.to_owned());
        }
    }

    fn ignore_unreadable(&mut self, path: &Path, cause: &io::Error) {
        self.needs_polling = true;
        self.ignore(path, &format!("it cannot be examined: {cause}; it is tried again on every pass"));
    }

    fn ignore(&mut self, path: &Path, reason: &str) {
        if self.ignored.len() < MAX_IGNORED {
            self.ignored.insert(path.to_owned(), reason.to_owned());
        }
    }

    fn refuse_surplus(&mut self, limit: usize, what: &str) {
        let root = self.root.display();
        self.limit_reached = Some(format!(
            "{root} holds more than {limit} {what}, and the rest are ignored; delete unused ones"
        ));
    }
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Paths sort by component, so a subtree is one range.
fn paths_under<T>(map: &BTreeMap<PathBuf, T>, top: &Path) -> Vec<PathBuf> {
    let from_top = map.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
    from_top.map(|(path, _)| path).take_while(|path| path.starts_with(top)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    struct Unwatched;

    impl Directories for Unwatched {
        fn enter(&mut self, _: &Path, _: FileId) {}
        fn forget(&mut self, _: &Path) {}
    }

    #[test]
    fn it_needs_polling_only_while_it_can_change_without_an_event() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("registry");
        let mut tree = Tree::new(root.clone());
        let mut needs_polling = || {
            tree.scan(&root, &mut Unwatched);
            tree.needs_polling()
        };
        assert!(needs_polling(), "the root is missing");
        fs::create_dir_all(root.join("vendor")).unwrap();
        assert!(!needs_polling());
        symlink("/nowhere", root.join("vendor/link.sock")).unwrap();
        assert!(needs_polling(), "the link's target may appear");
        fs::remove_file(root.join("vendor/link.sock")).unwrap();
        assert!(!needs_polling());
    }
}
