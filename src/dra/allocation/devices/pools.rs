//! Keeps the slices of the whole cluster by pool, and says which of them count for this node.

use std::collections::{BTreeSet, HashMap};

use super::slice::Slice;
use crate::base::error::Invalid;
use crate::kube::Node;

/// The names of a driver and of its pool.
pub type PoolId = (String, String);

#[derive(Default)]
pub struct Pools {
    /// The slices of each pool, sorted by name.
    slices: HashMap<PoolId, Vec<Slice>>,
    /// By the name of the slice.
    pool_of: HashMap<String, PoolId>,
    /// The pools that have a slice for this node.
    nearby: BTreeSet<PoolId>,
    /// The names of the slices whose driver or pool cannot be read.
    malformed: BTreeSet<String>,
}

impl Pools {
    /// Returns whether this node is affected.
    pub fn put(&mut self, mut slice: Slice, node: &Node) -> bool {
        let was_nearby = self.remove(slice.name(), node);
        let name = slice.name().to_owned();
        let Some(pool) = &slice.pool else {
            self.malformed.insert(name);
            return true;
        };
        let id = (slice.driver.clone(), pool.name.clone());
        if slice.reaches(node) {
            self.nearby.insert(id.clone());
        }
        let is_nearby = self.nearby.contains(&id);
        slice.drop_foreign_devices(node);
        let slices = self.slices.entry(id.clone()).or_insert_with(|| Vec::with_capacity(1));
        slices.insert(slices.partition_point(|other| other.name() < &*name), slice);
        self.pool_of.insert(name, id);
        was_nearby || is_nearby
    }

    /// Returns whether this node is affected.
    pub fn remove(&mut self, name: &str, node: &Node) -> bool {
        let Some(id) = self.pool_of.remove(name) else { return self.malformed.remove(name) };
        let was_nearby = self.nearby.contains(&id);
        let slices = self.slices.entry(id.clone()).or_default();
        slices.retain(|slice| slice.name() != name);
        if was_nearby && !slices.iter().any(|slice| slice.reaches(node)) {
            self.nearby.remove(&id);
        }
        if slices.is_empty() {
            self.slices.remove(&id);
        }
        was_nearby
    }

    pub fn set_node(&mut self, node: &Node) {
        let nearby = self.slices.iter().filter(|(_, slices)| slices.iter().any(|slice| slice.reaches(node)));
        self.nearby = nearby.map(|(id, _)| id.clone()).collect();
    }

    pub fn malformed(&self) -> impl Iterator<Item = &str> {
        self.malformed.iter().map(|name| if name.is_empty() { "(unnamed)" } else { name })
    }

    /// Returns, in order, each pool that has a slice for this node, with its current slices or why it has none.
    pub fn nearby(&self, node: &Node) -> impl Iterator<Item = (&PoolId, Result<Vec<&Slice>, Invalid>)> {
        self.nearby.iter().map(move |id| (id, current_slices(&self.slices[id], node)))
    }
}

/// Returns the slices of the newest generation, if they are all there.
fn current_slices<'a>(all: &'a [Slice], node: &Node) -> Result<Vec<&'a Slice>, Invalid> {
    let generation = |slice: &Slice| slice.pool.as_ref().map(|pool| pool.generation);
    let newest = all.iter().map(generation).max();
    let current: Vec<_> = all.iter().filter(|slice| Some(generation(slice)) == newest).collect();
    let Some(expected) = contradicted_count(&current) else { return Ok(current) };

    // A driver may give each node's pool the same name. The scheduler accepts that too.
    let own: Vec<_> = current.iter().copied().filter(|slice| slice.reaches(node)).collect();
    if !own.is_empty() && contradicted_count(&own).is_none() {
        return Ok(own);
    }
    Err(Invalid(format!("is incomplete, with {} of {expected} slices", current.len())))
}

/// Returns the number of slices that one of them announces, if that is not how many there are.
fn contradicted_count(slices: &[&Slice]) -> Option<i64> {
    let mut counts = slices.iter().filter_map(|slice| Some(slice.pool.as_ref()?.resource_slice_count));
    counts.find(|count| usize::try_from(*count) != Ok(slices.len()))
}
