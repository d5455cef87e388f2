//! A binding's objects, and the events that each piece of news amounts to. No I/O is used here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::item::{Item, Key};
use crate::hooks::config::WatchEvent;

/// The map is copied only if it changes while a run still reads it.
pub type Snapshot = Arc<BTreeMap<Key, Arc<Item>>>;

pub struct Difference {
    pub event: WatchEvent,
    pub key: Key,
    pub item: Arc<Item>,
    /// Set for `Modified`.
    pub previous: Option<Arc<Item>>,
}

#[derive(Default)]
pub struct Objects {
    pub all: Snapshot,
    pub bytes: usize,
    /// The objects on which the filter has failed.
    unfiltered: BTreeSet<Key>,
}

impl Objects {
    pub fn put(&mut self, key: Key, item: Item) -> Vec<Difference> {
        let item = Arc::new(item);
        let earlier = self.remove(&key);
        self.bytes += item.bytes();
        if item.filter_error().is_some() {
            self.unfiltered.insert(key.clone());
        }
        Arc::make_mut(&mut self.all).insert(key.clone(), item.clone());
        let difference = |event, item, previous| Difference { event, key: key.clone(), item, previous };
        match earlier {
            None => vec![difference(WatchEvent::Added, item, None)],
            Some(namesake) if namesake.uid != item.uid => {
                vec![
                    difference(WatchEvent::Deleted, namesake, None),
                    difference(WatchEvent::Added, item, None),
                ]
            }
            Some(earlier) if item.differs_from(&earlier) => {
                vec![difference(WatchEvent::Modified, item, Some(earlier))]
            }
            Some(_) => Vec::new(),
        }
    }

    /// `last` is the object's final state, if that is known.
    pub fn delete(&mut self, key: Key, last: Option<Item>) -> Option<Difference> {
        let item = self.remove(&key).map(|known| last.map_or(known, Arc::new))?;
        Some(Difference { event: WatchEvent::Deleted, key, item, previous: None })
    }

    /// `items` are all that there are in the `scope`.
    pub fn replace(&mut self, scope: &Key, items: BTreeMap<Key, Item>) -> Vec<Difference> {
        let from = self.all.range(Key { name: "".into(), ..scope.clone() }..).map(|(key, _)| key);
        let within = from.take_while(|key| scope.namespace.is_empty() || key.namespace == scope.namespace);
        let gone: Vec<_> =
            within.filter(|key| scope.covers(key) && !items.contains_key(key)).cloned().collect();
        let mut differences: Vec<_> = gone.into_iter().filter_map(|key| self.delete(key, None)).collect();
        differences.extend(items.into_iter().flat_map(|(key, item)| self.put(key, item)));
        differences
    }

    /// The first object on which the filter fails, its error, and the number of objects on which the filter fails.
    pub fn filter_error(&self) -> Option<(&Key, &str, usize)> {
        let key = self.unfiltered.first()?;
        Some((key, self.all.get(key)?.filter_error()?, self.unfiltered.len()))
    }

    fn remove(&mut self, key: &Key) -> Option<Arc<Item>> {
        self.unfiltered.remove(key);
        let item = Arc::make_mut(&mut self.all).remove(key)?;
        self.bytes -= item.bytes();
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is written `namespace/name:uid:result`, where the result `!` is an error.
    fn listing(written: &str) -> BTreeMap<Key, Item> {
        let item = |text: &str| {
            let [namespace, name, uid, result] = Vec::from_iter(text.split(['/', ':']))[..] else { panic!() };
            let filtered = Some(if result == "!" { Err("failed".into()) } else { Ok(result.into()) });
            (key(namespace, name), Item { uid: uid.into(), filtered, ..Item::default() })
        };
        written.split_whitespace().map(item).collect()
    }

    fn key(namespace: &str, name: &str) -> Key {
        Key { namespace: namespace.into(), name: name.into() }
    }

    #[test]
    fn a_list_gives_the_events_that_were_missed_in_its_scope() {
        for ((namespace, name), listed, events) in [
            (("", ""), "a/x:1:1 a/y:1:! b/x:1:1", ""),
            (("", ""), "a/x:1:2 a/y:1:1 c/x:1:1", "Deleted b/x, Modified a/x, Modified a/y, Added c/x"),
            (("a", ""), "a/y:1:!", "Deleted a/x"),
            (("b", ""), "b/x:2:1", "Deleted b/x, Added b/x"),
            (("", "x"), "", "Deleted a/x, Deleted b/x"),
            (("a", "y"), "", "Deleted a/y"),
        ] {
            let mut objects = Objects::default();
            objects.replace(&Key::default(), listing("a/x:1:1 a/y:1:! b/x:1:1"));
            let before = objects.all.clone();
            let differences = objects.replace(&key(namespace, name), listing(listed));
            let seen = Vec::from_iter(differences.iter().map(|it| format!("{:?} {}", it.event, it.key)));
            assert_eq!((&*seen.join(", "), before.len()), (events, 3), "{listed}");
            assert_eq!(objects.bytes, objects.all.values().map(|item| item.bytes()).sum::<usize>());
            assert_eq!(objects.filter_error().is_some(), !events.contains("a/y"), "{listed}");
        }
    }
}
