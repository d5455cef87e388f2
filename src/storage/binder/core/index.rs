//! A set of volumes, indexed so that the smallest that suits a claim is found without testing each.
//!
//! Each volume has a number. A selector is worked out on bitmaps of those numbers, so its cost hardly depends on
//! how many volumes there are.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use roaring::RoaringBitmap;

use crate::kube::{Size, text};
use crate::storage::objects::{Claim, Modes, Volume};

/// With no more candidates than this, it is quicker to look at each than to go through the volumes in order.
const FEW: u64 = 64;

/// What a claim and its volume must have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Category {
    class: String,
    attributes_class: String,
    is_block: bool,
}

/// Volumes are in the order of their capacity, and then of their name.
pub type Rank = (Size, Arc<str>);

/// The volumes of one category.
#[derive(Default)]
struct CategoryIndex {
    in_order: BTreeMap<Rank, u32>,
    by_number: HashMap<u32, (Rank, Arc<Volume>)>,
    /// The numbers of volumes that were removed. Using them again keeps the bitmaps small.
    spare_numbers: Vec<u32>,
    by_modes: BTreeMap<Modes, RoaringBitmap>,
    by_key: HashMap<String, RoaringBitmap>,
    by_label: HashMap<(String, String), RoaringBitmap>,
}

#[derive(Default)]
pub struct VolumeIndex(HashMap<Category, CategoryIndex>);

impl VolumeIndex {
    pub fn insert(&mut self, volume: &Arc<Volume>) {
        self.remove(volume);
        self.0.entry(Category::of_volume(volume)).or_default().insert(volume);
    }

    /// Removes the volume, and returns whether it was there.
    pub fn remove(&mut self, volume: &Volume) -> bool {
        let category = Category::of_volume(volume);
        let Some(index) = self.0.get_mut(&category) else { return false };
        let was_there = index.remove(&rank(volume)).is_some();
        if index.in_order.is_empty() {
            self.0.remove(&category);
        }
        was_there
    }

    /// Finds the smallest volume that suits the claim. Of two with the same capacity, the one whose name sorts
    /// first wins.
    pub fn smallest_for(&self, claim: &Claim) -> Option<Arc<Volume>> {
        self.first_from(claim, &lowest_rank(claim))
    }

    /// Finds the first volume that suits the claim, among those of the rank `least` or a higher one.
    pub fn first_from(&self, claim: &Claim, least: &Rank) -> Option<Arc<Volume>> {
        let index = self.0.get(&Category::of_claim(claim))?;
        let candidates = index.candidates(claim);
        let found = if candidates.len() <= FEW {
            index.entries(&candidates).filter(|(rank, _)| rank >= least).min_by_key(|(rank, _)| rank)
        } else {
            let mut numbers = index.in_order.range(least..).map(|(_, number)| number);
            numbers.find(|number| candidates.contains(**number)).map(|number| &index.by_number[number])
        };
        found.map(|(_, volume)| volume.clone())
    }

    /// Finds the largest volume that suits the claim in all but its size, so the volume may be too small.
    pub fn largest_for(&self, claim: &Claim) -> Option<&Arc<Volume>> {
        let index = self.0.get(&Category::of_claim(claim))?;
        let candidates = index.candidates(claim);
        let found = if candidates.len() <= FEW {
            index.entries(&candidates).max_by_key(|(rank, _)| rank)
        } else {
            index
                .in_order
                .values()
                .rfind(|number| candidates.contains(**number))
                .map(|number| &index.by_number[number])
        };
        found.map(|(_, volume)| volume)
    }
}

pub fn rank(volume: &Volume) -> Rank {
    (volume.capacity(), Arc::from(volume.name()))
}

/// The lowest rank at which a volume is large enough for the claim.
pub fn lowest_rank(claim: &Claim) -> Rank {
    (claim.request(), Arc::from(""))
}

impl Category {
    fn of_volume(volume: &Volume) -> Self {
        Self {
            class: volume.class().to_owned(),
            attributes_class: text(&volume.spec().volume_attributes_class_name).to_owned(),
            is_block: volume.is_block(),
        }
    }

    fn of_claim(claim: &Claim) -> Self {
        Self {
            class: claim.class().unwrap_or_default().to_owned(),
            attributes_class: text(&claim.spec().volume_attributes_class_name).to_owned(),
            is_block: claim.is_block(),
        }
    }
}

impl CategoryIndex {
    fn insert(&mut self, volume: &Arc<Volume>) {
        let number = self.spare_numbers.pop().unwrap_or(self.by_number.len() as u32);
        let rank = rank(volume);
        self.in_order.insert(rank.clone(), number);
        self.by_number.insert(number, (rank, volume.clone()));
        self.by_modes.entry(volume.modes()).or_default().insert(number);
        for (key, value) in volume.0.metadata.labels.iter().flatten() {
            self.by_key.entry(key.clone()).or_default().insert(number);
            self.by_label.entry((key.clone(), value.clone())).or_default().insert(number);
        }
    }

    fn remove(&mut self, rank: &Rank) -> Option<()> {
        let number = self.in_order.remove(rank)?;
        let (_, volume) = self.by_number.remove(&number)?;
        self.spare_numbers.push(number);
        self.by_modes.get_mut(&volume.modes())?.remove(number);
        for (key, value) in volume.0.metadata.labels.iter().flatten() {
            take_out(&mut self.by_key, key, number);
            take_out(&mut self.by_label, &(key.clone(), value.clone()), number);
        }
        Some(())
    }

    fn entries(&self, numbers: &RoaringBitmap) -> impl Iterator<Item = &(Rank, Arc<Volume>)> {
        numbers.iter().map(|number| &self.by_number[&number])
    }

    /// The volumes that suit the claim in all but their size.
    fn candidates(&self, claim: &Claim) -> RoaringBitmap {
        let wanted = claim.modes();
        let with_modes = self.by_modes.iter().filter(|(offered, _)| offered.include(wanted));
        let mut candidates = with_modes.fold(RoaringBitmap::new(), |all, (_, numbers)| all | numbers);
        if let Some(selector) = &claim.spec().selector {
            self.select(&mut candidates, selector);
        }
        candidates
    }

    fn select(&self, candidates: &mut RoaringBitmap, selector: &LabelSelector) {
        let with_any_of = |key: &String, values: &[String]| {
            let labelled = values.iter().filter_map(|value| self.by_label.get(&(key.clone(), value.clone())));
            labelled.fold(RoaringBitmap::new(), |all, numbers| all | numbers)
        };
        for (key, value) in selector.match_labels.iter().flatten() {
            *candidates &= with_any_of(key, std::slice::from_ref(value));
        }
        let nothing = RoaringBitmap::new();
        for expression in selector.match_expressions.iter().flatten() {
            let key = &expression.key;
            let values = expression.values.as_deref().unwrap_or_default();
            let with_key = self.by_key.get(key).unwrap_or(&nothing);
            match expression.operator.as_str() {
                "In" => *candidates &= with_any_of(key, values),
                "NotIn" => *candidates -= with_any_of(key, values),
                "Exists" => *candidates &= with_key,
                "DoesNotExist" => *candidates -= with_key,
                _ => candidates.clear(),
            }
        }
    }
}

fn take_out<Key: Eq + Hash>(index: &mut HashMap<Key, RoaringBitmap>, key: &Key, number: u32) {
    if index.get_mut(key).is_some_and(|numbers| numbers.remove(number) && numbers.is_empty()) {
        index.remove(key);
    }
}
