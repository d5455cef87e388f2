//! Notices changes among the hooks' files.
//!
//! It uses inotify itself, since `notify` also subscribes to every open: each run of a hook would wake a thread.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use crate::base::threads::when_ready;

const BUFFER_BYTES: usize = 64 << 10;
const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF);

#[derive(Clone)]
pub struct Watch(Arc<OwnedFd>);

impl Watch {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)))
    }

    /// Returns false if changes at `path` will go unnoticed.
    pub fn add(&self, path: &Path) -> bool {
        matches!(inotify::add_watch(&self.0, path, CHANGES), Ok(_) | Err(Errno::NOENT))
    }

    /// Discards the pending changes. What has changed does not matter, since every scan looks at all the files.
    pub fn forget_changes(&self) {
        let mut buffer = vec![0; BUFFER_BYTES];
        while rustix::io::read(&self.0, &mut buffer).is_ok_and(|bytes| bytes > buffer.len() / 2) {}
    }

    /// Runs `callback` once, when there is a change that has not been forgotten.
    pub fn on_change(&self, callback: impl FnOnce() + Send + 'static) -> io::Result<()> {
        when_ready(self.0.clone(), EventFlags::IN, callback)
    }
}
