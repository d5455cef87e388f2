//! The objects of one kind, and their latest changes. Watches resume from those changes, and the later pages of a list
//! undo them, so that all pages show the same moment.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use crate::kube::server::error::Refusal;
use crate::kube::server::object::Object;
use crate::kube::server::selection::Selection;

const MAX_CHANGES: usize = 1000;
/// Past this size of replaced objects, changes are forgotten until `MIN_CHANGES` are left.
const MAX_REPLACED_BYTES: usize = 512 << 10;
const MIN_CHANGES: usize = 16;

/// At least one of `old` and `new` is set.
#[derive(Clone)]
pub struct Change {
    pub version: u64,
    pub old: Option<Arc<Object>>,
    pub new: Option<Arc<Object>>,
}

/// Where the next page of a list begins.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Position {
    pub version: u64,
    /// The path of the last object of the previous page. It is empty for the first page.
    pub after: String,
    /// How many objects follow. It is unset for the first page, and for a list with selectors.
    pub remaining: Option<usize>,
}

pub struct Page {
    pub objects: Vec<Arc<Object>>,
    pub version: u64,
    pub next: Option<Position>,
}

pub struct Collection {
    objects: BTreeMap<Arc<str>, Arc<Object>>,
    changes: VecDeque<Change>,
    replaced_bytes: usize,
    /// `changes` has every change after this version.
    known_since: u64,
}

impl Change {
    fn replaced_bytes(&self) -> usize {
        self.old.as_ref().map_or(0, |old| old.json.len())
    }

    pub fn object(&self) -> &Arc<Object> {
        self.new.as_ref().or(self.old.as_ref()).expect("a change has an object")
    }
}

impl Collection {
    pub fn new(version: u64) -> Self {
        Self { objects: BTreeMap::new(), changes: VecDeque::new(), replaced_bytes: 0, known_since: version }
    }

    /// Adds an object that was there before the server started.
    pub fn load(&mut self, object: Object) {
        self.objects.insert(object.key.path.clone(), Arc::new(object));
    }

    pub fn get(&self, path: &str) -> Option<&Arc<Object>> {
        self.objects.get(path)
    }

    pub fn apply(&mut self, change: Change) {
        let path = &change.object().key.path;
        match &change.new {
            Some(new) => self.objects.insert(path.clone(), new.clone()),
            None => self.objects.remove(path),
        };
        self.replaced_bytes += change.replaced_bytes();
        self.changes.push_back(change);
        while self.changes.len() > MAX_CHANGES
            || (self.replaced_bytes > MAX_REPLACED_BYTES && self.changes.len() > MIN_CHANGES)
        {
            if let Some(oldest) = self.changes.pop_front() {
                self.replaced_bytes -= oldest.replaced_bytes();
                self.known_since = oldest.version;
            }
        }
    }

    pub fn changes_after(&self, version: u64) -> Result<impl Iterator<Item = &Change>, Refusal> {
        if version < self.known_since {
            return Err(Refusal::expired(version));
        }
        Ok(self.changes.range(self.changes.partition_point(|change| change.version <= version)..))
    }

    /// Lists the objects as they were at the position's version. A `limit` of 0 stands for all.
    pub fn page(&self, selection: &Selection, from: &Position, limit: usize) -> Result<Page, Refusal> {
        let mut selected = self.objects_at(from, selection.prefix())?.filter(|it| selection.includes(it));
        let limit = if limit == 0 { usize::MAX } else { limit };
        let objects: Vec<_> = selected.by_ref().take(limit).cloned().collect();
        let next = objects.last().filter(|_| selected.next().is_some()).map(|last| {
            let is_whole_collection = selection.namespace.is_empty() && from.after.is_empty();
            let is_current = self.changes.back().is_none_or(|latest| latest.version <= from.version);
            // Counting for each page would make a long list quadratic.
            let remaining = match from.remaining {
                _ if selection.has_selectors() => None,
                Some(before) => Some(before.saturating_sub(objects.len())),
                None if is_whole_collection && is_current => Some(self.objects.len() - objects.len()),
                None => Some(1 + selected.count()),
            };
            Position { version: from.version, after: last.key.path.to_string(), remaining }
        });
        Ok(Page { objects, version: from.version, next })
    }

    /// The objects after the position whose paths begin with `prefix`, in order, as they were at its version.
    fn objects_at(
        &self,
        from: &Position,
        prefix: String,
    ) -> Result<impl Iterator<Item = &Arc<Object>>, Refusal> {
        let mut earlier = BTreeMap::new();
        for change in self.changes_after(from.version)? {
            earlier.entry(&*change.object().key.path).or_insert(change.old.as_ref());
        }
        let range = (Bound::Excluded(from.after.as_str().max(&prefix)), Bound::Unbounded);
        let mut restored: VecDeque<_> = earlier
            .range::<&str, _>((range.0.as_ref(), Bound::Unbounded))
            .filter_map(|(_, old)| *old)
            .collect();
        let current = self.objects.range::<str, _>(range).map(|(_, object)| object);
        let mut unchanged = current.filter(move |object| !earlier.contains_key(&*object.key.path)).peekable();
        let merged = std::iter::from_fn(move || match (unchanged.peek(), restored.front()) {
            (Some(next), Some(other)) if other.key < next.key => restored.pop_front(),
            (Some(_), _) => unchanged.next(),
            (None, _) => restored.pop_front(),
        });
        Ok(merged.take_while(move |object| object.key.path.starts_with(&prefix)))
    }
}
