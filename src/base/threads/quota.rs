//! Bounds what several threads may hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// A bound on the bytes that peers may have us hold at one time.
#[derive(Clone)]
pub struct Quota(Arc<AtomicUsize>);

/// A part of a quota, which is returned when the share is dropped.
pub struct Share {
    quota: Quota,
    bytes: usize,
}

impl Quota {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    pub fn take(&self, bytes: usize) -> Option<Share> {
        let taken = self.0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(bytes));
        taken.ok().map(|_| Share { quota: self.clone(), bytes })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.quota.0.fetch_add(self.bytes, SeqCst);
    }
}
