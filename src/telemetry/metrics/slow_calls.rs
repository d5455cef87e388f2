//! The calls to plugins that are still waiting for their answer, long after they began.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::{INBOX, Message};
use crate::base::threads::tell;

pub struct SlowCall {
    pub method: &'static str,
    pub socket: PathBuf,
    pub began: Instant,
}

impl SlowCall {
    /// Lists a call as slow, for as long as the returned value is kept.
    pub fn list(method: &'static str, socket: &Path, began: Instant) -> Arc<Self> {
        let call = Arc::new(Self { method, socket: socket.to_owned(), began });
        if let Some(inbox) = INBOX.get() {
            tell(&inbox.messages, Message::Slow(Arc::downgrade(&call)));
        }
        call
    }
}

#[derive(Default)]
pub struct SlowCalls(Vec<Weak<SlowCall>>);

impl SlowCalls {
    pub fn add(&mut self, call: Weak<SlowCall>) {
        self.0.retain(|call| call.strong_count() > 0);
        self.0.push(call);
    }

    /// The oldest comes first.
    pub fn waiting(&self) -> Vec<Arc<SlowCall>> {
        self.0.iter().filter_map(Weak::upgrade).collect()
    }
}
