//! A set of volumes, sorted so that the smallest that suits a claim is found without looking at the rest.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::objects::{Claim, Modes, Size, Volume, text};

/// What a claim and its volume must have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Sort {
    class: String,
    attributes_class: String,
    is_block: bool,
}

/// By capacity, and then by name.
type Shelf = BTreeMap<(Size, Arc<str>), Arc<Volume>>;

/// Each volume is under `None`, and under each of its labels.
type Aisle = HashMap<Option<(String, String)>, BTreeMap<Modes, Shelf>>;

#[derive(Default)]
pub struct Shelves(HashMap<Sort, Aisle>);

impl Shelves {
    pub fn insert(&mut self, volume: &Arc<Volume>) {
        let (aisle, modes) = (self.0.entry(sort(volume)).or_default(), volume.modes());
        let place = (volume.capacity(), Arc::from(volume.name()));
        for label in labels(volume) {
            aisle.entry(label).or_default().entry(modes).or_default().insert(place.clone(), volume.clone());
        }
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, volume: &Volume) -> bool {
        let (sort, modes, place) =
            (sort(volume), volume.modes(), (volume.capacity(), Arc::from(volume.name())));
        let Some(aisle) = self.0.get_mut(&sort) else { return false };
        for label in labels(volume) {
            let Some(shelves) = aisle.get_mut(&label) else { return false };
            if shelves.get_mut(&modes).and_then(|shelf| shelf.remove(&place)).is_none() {
                return false;
            }
            shelves.retain(|_, shelf| !shelf.is_empty());
            if shelves.is_empty() {
                aisle.remove(&label);
            }
        }
        if aisle.is_empty() {
            self.0.remove(&sort);
        }
        true
    }

    /// Of two with one capacity, the one whose name sorts first.
    pub fn smallest_for(&self, claim: &Claim) -> Option<Arc<Volume>> {
        let least = (claim.request(), Arc::from(""));
        let firsts = self
            .to_search(claim)?
            .into_iter()
            .filter_map(|shelf| shelf.range(&least..).find(|(_, it)| claim.selects(it)));
        firsts.min_by_key(|(place, _)| *place).map(|(_, volume)| volume.clone())
    }

    /// It may be too small.
    pub fn largest_for(&self, claim: &Claim) -> Option<&Arc<Volume>> {
        let lasts = self
            .to_search(claim)?
            .into_iter()
            .filter_map(|shelf| shelf.iter().rfind(|(_, it)| claim.selects(it)));
        lasts.max_by_key(|(place, _)| *place).map(|(_, volume)| volume)
    }

    fn to_search(&self, claim: &Claim) -> Option<Vec<&Shelf>> {
        let aisle = self.0.get(&Sort {
            class: claim.class().unwrap_or_default().to_owned(),
            attributes_class: text(&claim.spec().volume_attributes_class_name).to_owned(),
            is_block: claim.is_block(),
        })?;
        let modes = claim.modes();
        let shelves = |labels: Vec<_>| -> Vec<&Shelf> {
            let labelled = labels.iter().filter_map(|label| aisle.get(label)).flatten();
            labelled.filter(|(offered, _)| offered.include(modes)).map(|(_, shelf)| shelf).collect()
        };
        narrowings(claim).map(shelves).min_by_key(|all| all.iter().map(|shelf| shelf.len()).sum::<usize>())
    }
}

fn sort(volume: &Volume) -> Sort {
    Sort {
        class: volume.class().to_owned(),
        attributes_class: text(&volume.spec().volume_attributes_class_name).to_owned(),
        is_block: volume.is_block(),
    }
}

fn labels(volume: &Volume) -> impl Iterator<Item = Option<(String, String)>> {
    let labels = volume.0.metadata.labels.iter().flatten();
    [None].into_iter().chain(labels.map(|(key, value)| Some((key.clone(), value.clone()))))
}

/// Lists of labels. Every volume that the claim selects is under one label of each list.
fn narrowings(claim: &Claim) -> impl Iterator<Item = Vec<Option<(String, String)>>> {
    let selector = claim.spec().selector.iter();
    let equal = selector.clone().flat_map(|it| it.match_labels.iter().flatten());
    let among =
        selector.flat_map(|it| it.match_expressions.iter().flatten()).filter(|it| it.operator == "In");
    let lists = equal.map(|(key, value)| (key, std::slice::from_ref(value)));
    let lists = lists.chain(among.map(|it| (&it.key, it.values.as_deref().unwrap_or_default())));
    let lists =
        lists.map(|(key, values)| values.iter().map(|value| Some((key.clone(), value.clone()))).collect());
    [vec![None]].into_iter().chain(lists)
}
