//! The watcher thread. An inotify event only says which path to scan, and the scan finds out what has changed.
//!
//! The thread also scans the whole tree from time to time. That covers what inotify cannot report, such as a link's
//! target being replaced. When inotify is exhausted, the periodic scan is the only way to notice a change.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, at, select, unbounded};
use notify::event::{EventKind, ModifyKind};
use notify::{ErrorKind, RecursiveMode};

use super::tree::{Change, Directories, Survey, Tree};
use crate::base::layout;
use crate::base::threads::tell;
use crate::rpc::FileId;
use crate::telemetry::events::{Event, Events};

const MAX_QUEUED_HINTS: usize = 4096;
/// While inotify can report every likely change, a full scan finds only a rare one, such as a mount over a directory.
const PERIODS_PER_CALM_SCAN: u32 = 5;

/// Runs until `questions` closes. `W` is inotify, except in tests.
pub fn run<W: notify::Watcher>(
    root: PathBuf,
    period: Duration,
    events: &Events,
    questions: &Receiver<Sender<Survey>>,
    report: impl Fn(Vec<Change>),
) {
    // The sender keeps to the limit. A bounded channel would take the memory for all hints at once.
    let (hint, hints) = unbounded();
    let hinter = Hinter { root: root.clone(), hint, overflowed: Arc::default() };
    let overflowed = hinter.overflowed.clone();
    let mut watches =
        Watches::<W> { hinter, inotify: None, watched: HashMap::new(), renew: false, failure: None };
    let mut tree = Tree::new(root.clone());
    let mut root_failure = None;
    let mut problems = Vec::new();
    // It is unset during a full scan, whose result decides how soon the next one is needed.
    let mut next_full_scan: Option<Instant> = None;
    let mut path = root.clone();
    let mut is_after_event = false;
    loop {
        if path == root {
            watches.failure = None;
        }
        let changes = tree.scan(&path, &mut watches);
        if !changes.is_empty() {
            report(changes);
        }

        let polling = watches.failure.as_ref().map(|cause| polling_notice(tree.root(), period, cause));
        let current: Vec<_> =
            [root_failure.clone(), polling, tree.limit_reached()].into_iter().flatten().collect();
        for error in current.iter().filter(|error| !problems.contains(*error)) {
            events.emit(Event::DaemonDegraded { error: error.clone() });
        }
        problems = current;

        // A full scan follows soon after an event, which may have been the removal of the root.
        let is_calm = !is_after_event && problems.is_empty() && !tree.needs_polling();
        let latest = Instant::now() + period * if is_calm { PERIODS_PER_CALM_SCAN } else { 1 };
        let due = next_full_scan.map_or(latest, |planned| planned.min(latest));
        next_full_scan = Some(due);
        (path, is_after_event) = loop {
            select! {
                recv(hints) -> hint => match hint {
                    Ok(hint) if !overflowed.swap(false, Ordering::SeqCst) => break (hint, true),
                    _ => {
                        hints.try_iter().take(MAX_QUEUED_HINTS).for_each(drop);
                        break (root.clone(), true);
                    }
                },
                // Restore the root on a tick and not when it is removed, to avoid a race with an `rm -r` of its
                // parent.
                recv(at(due)) -> _ => {
                    next_full_scan = None;
                    root_failure = restore(&root).err().map(|error| error.to_string());
                    break (root.clone(), false);
                }
                recv(questions) -> reply => match reply {
                    Ok(reply) => tell(&reply, Survey { ignored: tree.ignored(), problems: problems.clone() }),
                    Err(_) => return,
                },
            }
        };
        watches.renew = is_after_event;
    }
}

/// Creates the registry directory if it is missing, because most plugins do not create it themselves.
pub fn restore(root: &Path) -> io::Result<()> {
    if root.is_dir() {
        return Ok(());
    }
    layout::create_plugin_dir(root).map_err(|cause| {
        io::Error::other(format!(
            "cannot create {}: {cause}; no plugin can register until it exists",
            root.display()
        ))
    })
}

fn polling_notice(root: &Path, period: Duration, cause: &str) -> String {
    format!(
        "polling {} every {}, because inotify failed: {cause}; \
         raise fs.inotify.max_user_watches or fs.inotify.max_user_instances",
        root.display(),
        humantime::format_duration(period)
    )
}

/// Runs on notify's thread, and forwards the paths that need a scan.
#[derive(Clone)]
struct Hinter {
    root: PathBuf,
    hint: Sender<PathBuf>,
    overflowed: Arc<AtomicBool>,
}

impl notify::EventHandler for Hinter {
    fn handle_event(&mut self, event: notify::Result<notify::Event>) {
        let paths = match event {
            Ok(event) if !event.need_rescan() => match event.kind {
                EventKind::Create(_) | EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) => {
                    event.paths
                }
                _ => return,
            },
            _ => vec![self.root.clone()],
        };
        for path in paths {
            if self.hint.len() < MAX_QUEUED_HINTS {
                let _ = self.hint.send(path);
            } else if !self.overflowed.swap(true, Ordering::SeqCst) {
                // Send one more hint, because the flag is read only after a hint and the queue may have emptied
                // by now.
                let _ = self.hint.send(self.root.clone());
            }
        }
    }
}

/// One watch for each directory. notify's recursive mode would follow links and enter hidden directories.
struct Watches<W> {
    hinter: Hinter,
    inotify: Option<W>,
    watched: HashMap<PathBuf, FileId>,
    /// Whether to add the watches again. After an event, a directory may be a new one that has the inode number
    /// of its predecessor.
    renew: bool,
    failure: Option<String>,
}

impl<W: notify::Watcher> Watches<W> {
    fn add(&mut self, dir: &Path) -> notify::Result<()> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            none => none.insert(W::new(self.hinter.clone(), notify::Config::default())?),
        };
        inotify.watch(dir, RecursiveMode::NonRecursive)
    }
}

impl<W: notify::Watcher> Directories for Watches<W> {
    fn enter(&mut self, dir: &Path, id: FileId) {
        match self.watched.get(dir) {
            Some(&known) if known != id => self.forget(dir),
            Some(_) if !self.renew => return,
            _ => {}
        }
        let Err(error) = self.add(dir) else {
            self.watched.insert(dir.to_owned(), id);
            return;
        };
        self.watched.remove(dir);
        match error.kind {
            ErrorKind::MaxFilesWatch => self.failure = Some("the limit on watches is reached".to_owned()),
            ErrorKind::Io(cause) if self.inotify.is_none() => self.failure = Some(cause.to_string()),
            // The directory is gone or we may not read it. The scan finds that out when it lists the directory.
            _ => {}
        }
    }

    fn forget(&mut self, dir: &Path) {
        let was_watched = self.watched.remove(dir).is_some();
        if was_watched && let Some(inotify) = &mut self.inotify {
            // This may fail, because notify drops the watch by itself when it sees the directory go.
            let _ = inotify.unwatch(dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::thread;

    use super::*;
    use crate::base::threads::ask;

    /// Fails as the kernel does when it has no instance, or no watch, left.
    struct Exhausted<const HAS_INSTANCE: bool>;

    impl<const HAS_INSTANCE: bool> notify::Watcher for Exhausted<HAS_INSTANCE> {
        fn new<F: notify::EventHandler>(_: F, _: notify::Config) -> notify::Result<Self> {
            if HAS_INSTANCE { Ok(Self) } else { Err(notify::Error::io(rustix::io::Errno::MFILE.into())) }
        }

        fn watch(&mut self, _: &Path, _: RecursiveMode) -> notify::Result<()> {
            Err(notify::Error::new(ErrorKind::MaxFilesWatch))
        }

        fn unwatch(&mut self, _: &Path) -> notify::Result<()> {
            Err(notify::Error::watch_not_found())
        }

        fn kind() -> notify::WatcherKind {
            notify::WatcherKind::Inotify
        }
    }

    fn polls_and_names<W: notify::Watcher>(cause: &str) {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().to_owned();
        let (ask_watcher, questions) = unbounded();
        let (report, reports) = unbounded();
        let period = Duration::from_millis(10);
        let watcher = thread::spawn(move || {
            run::<W>(root, period, &Events::default(), &questions, |found| tell(&report, found))
        });

        let problems = ask("watcher", &ask_watcher, |reply| reply).unwrap().problems;
        assert!(
            matches!(&problems[..], [only] if only.starts_with("polling") && only.contains(cause)),
            "{problems:?}"
        );

        let socket = dir.path().join("late.sock");
        let _listener = UnixListener::bind(&socket).unwrap();
        let changes = reports.recv_timeout(Duration::from_secs(20)).unwrap();
        assert!(matches!(&changes[..], [Change::Found(file, _)] if file.path() == socket));
        drop(ask_watcher);
        watcher.join().unwrap();
    }

    #[test]
    fn polls_and_says_so_when_inotify_is_exhausted() {
        polls_and_names::<Exhausted<false>>("Too many open files");
        polls_and_names::<Exhausted<true>>("limit on watches");
    }
}
