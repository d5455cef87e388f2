//! A map of bounded size, which drops the entry that has gone unused for longest.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;

/// It has to exceed the number of selectors that one request and its class can have, which is 64.
const MAX_ENTRIES: usize = 128;

pub struct Cache<Key, Value> {
    /// Each value has the number of the call that used it last.
    entries: HashMap<Key, (u64, Value)>,
    calls: u64,
}

impl<Key, Value> Default for Cache<Key, Value> {
    fn default() -> Self {
        Self { entries: HashMap::new(), calls: 0 }
    }
}

impl<Key: Hash + Eq, Value> Cache<Key, Value> {
    pub fn get_or_make<Borrowed>(&mut self, key: &Borrowed, make: impl FnOnce() -> Value) -> &mut Value
    where
        Key: Borrow<Borrowed>,
        Borrowed: Hash + Eq + ToOwned<Owned = Key> + ?Sized,
    {
        self.calls += 1;
        if !self.entries.contains_key(key) {
            if self.entries.len() >= MAX_ENTRIES {
                let oldest = self.entries.values().map(|(used, _)| *used).min();
                self.entries.retain(|_, (used, _)| Some(*used) != oldest);
            }
            self.entries.insert(key.to_owned(), (self.calls, make()));
        }
        let (used, value) = self.entries.get_mut(key).expect("a missing entry has just been made");
        *used = self.calls;
        value
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.entries.values_mut().map(|(_, value)| value)
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_bounded_and_keeps_what_is_in_use() {
        let mut cache = Cache::<usize, usize>::default();
        for key in 0..1000 {
            assert_eq!(*cache.get_or_make(&key, || key), key);
            assert_eq!(*cache.get_or_make(&0, || key), 0);
        }
        assert_eq!(cache.values_mut().count(), MAX_ENTRIES);
    }
}
