//! The object that this thread has last read or written. It may be out of date, and saves a question to the owner.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::object::{Key, Object};

thread_local! {
    static LAST_SEEN: RefCell<Weak<Object>> = const { RefCell::new(Weak::new()) };
}

pub fn note_seen(object: &Arc<Object>) {
    LAST_SEEN.set(Arc::downgrade(object));
}

pub fn last_seen(key: &Key) -> Option<Arc<Object>> {
    LAST_SEEN.with_borrow(Weak::upgrade).filter(|object| object.key == *key)
}
