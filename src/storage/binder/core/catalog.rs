//! The objects, with the changes that are assumed but not yet durable, and the indexes on them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use k8s_openapi::api::storage::v1::CSIDriver;

use super::index::VolumeIndex;
use crate::kube::{Labels, Node, Size};
use crate::storage::binder::{Bound, Change};
use crate::storage::objects::{
    Claim, Class, Key, Kind, Object, Snapshot, SnapshotClass, SnapshotContent, Volume, VolumePhase,
};
use crate::storage::volumes::{Sizes, Source};

pub struct Catalog {
    objects: BTreeMap<Key, Object>,
    /// What the backing holds for each object that has an assumed change.
    stored: BTreeMap<Key, Option<Object>>,
    /// The volumes that any claim may have.
    pub free: VolumeIndex,
    /// The volumes that would be free on another node.
    pub elsewhere: VolumeIndex,
    /// By claim, the volumes whose `claimRef` names it.
    promised: HashMap<Key, BTreeSet<Key>>,
    /// By source, the claims and snapshots that wait to be filled from it or bound to it.
    readers: HashMap<Key, BTreeSet<Key>>,
    /// The volumes and snapshots' contents that have a driver's handle, sorted by that.
    by_handle: BTreeSet<(String, Key)>,
    /// Volumes that a grant has chosen, while its other claims are being provisioned.
    reserved: HashSet<Key>,
    /// The topology of each driver that is running.
    drivers: BTreeMap<String, Labels>,
    configured: Node,
    node: Node,
}

impl Catalog {
    pub fn new(node: Node, all: Vec<Object>) -> Self {
        let mut catalog = Self {
            objects: BTreeMap::new(),
            stored: BTreeMap::new(),
            free: VolumeIndex::default(),
            elsewhere: VolumeIndex::default(),
            promised: HashMap::new(),
            readers: HashMap::new(),
            by_handle: BTreeSet::new(),
            reserved: HashSet::new(),
            drivers: BTreeMap::new(),
            configured: node.clone(),
            node,
        };
        for object in all {
            catalog.set(object.key(), Some(object));
        }
        catalog
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn is_running(&self, driver: &str) -> bool {
        self.drivers.contains_key(driver)
    }

    /// Adds or removes a driver, along with its labels. The labels from the flags win over a driver's.
    pub fn set_driver(&mut self, name: String, topology: Option<Labels>) {
        match topology {
            Some(topology) => self.drivers.insert(name, topology),
            None => self.drivers.remove(&name),
        };
        self.relabel();
    }

    /// Replaces the labels that do not come from drivers. Of two with one key, the later wins.
    pub fn set_labels<'a>(&mut self, labels: impl Iterator<Item = (&'a String, &'a String)>) {
        self.configured.labels = labels.map(|(key, value)| (key.clone(), value.clone())).collect();
        self.relabel();
    }

    fn relabel(&mut self) {
        let labels = self.drivers.values().flatten().chain(&self.configured.labels);
        let labels = labels.map(|(key, value)| (key.clone(), value.clone())).collect();
        if self.node.labels != labels {
            let bound_to_nodes: Vec<_> =
                self.volumes().filter(|volume| volume.spec().node_affinity.is_some()).cloned().collect();
            for volume in &bound_to_nodes {
                self.remove_from_index(volume);
            }
            self.node.labels = labels;
            for volume in &bound_to_nodes {
                self.add_to_index(volume);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.get(key)
    }

    pub fn claim(&self, key: &Key) -> Option<Arc<Claim>> {
        let Object::Claim(claim) = self.get(key)? else { return None };
        Some(claim.clone())
    }

    pub fn volume(&self, name: &str) -> Option<Arc<Volume>> {
        let Object::Volume(volume) = self.get(&Key::new(Kind::Volume, "", name))? else { return None };
        Some(volume.clone())
    }

    pub fn class(&self, name: &str) -> Option<&Arc<Class>> {
        let Object::Class(class) = self.get(&Key::new(Kind::Class, "", name))? else { return None };
        Some(class)
    }

    pub fn driver(&self, name: &str) -> Option<&CSIDriver> {
        let Object::Driver(driver) = self.get(&Key::new(Kind::Driver, "", name))? else { return None };
        Some(driver)
    }

    pub fn snapshot(&self, key: &Key) -> Option<Arc<Snapshot>> {
        let Object::Snapshot(snapshot) = self.get(key)? else { return None };
        Some(snapshot.clone())
    }

    pub fn content(&self, key: &Key) -> Option<Arc<SnapshotContent>> {
        let Object::SnapshotContent(content) = self.get(key)? else { return None };
        Some(content.clone())
    }

    /// The content that is bound to the snapshot.
    pub fn content_of(&self, snapshot: &Snapshot) -> Option<Arc<SnapshotContent>> {
        self.content(&snapshot.content()?).filter(|content| content.is_bound_to(snapshot))
    }

    /// The snapshot that is bound to the content.
    pub fn snapshot_of(&self, content: &SnapshotContent) -> Option<Arc<Snapshot>> {
        self.snapshot(&content.snapshot()).filter(|snapshot| content.is_bound_to(snapshot))
    }

    pub fn contents(&self) -> impl Iterator<Item = &Arc<SnapshotContent>> {
        self.all(Kind::SnapshotContent).filter_map(|(_, object)| match object {
            Object::SnapshotContent(content) => Some(content),
            _ => None,
        })
    }

    pub fn snapshot_classes(&self) -> impl Iterator<Item = &Arc<SnapshotClass>> {
        self.all(Kind::SnapshotClass).filter_map(|(_, object)| match object {
            Object::SnapshotClass(class) => Some(class),
            _ => None,
        })
    }

    /// The claims and snapshots that wait to be filled from this object, or to be bound to it.
    pub fn readers_of(&self, source: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        self.readers.get(source).into_iter().flatten()
    }

    /// The other volumes that stand for the same storage as this one.
    pub fn twins_of_volume(&self, volume: &Volume) -> impl Iterator<Item = Arc<Volume>> {
        let keys = self.with_handle(Kind::Volume, volume.csi().map(|csi| csi.volume_handle.as_str()));
        let volumes = keys.filter_map(|key| self.volume(&key.name));
        volumes.filter(|other| other.name() != volume.name() && other.shares_storage_with(volume))
    }

    /// The other contents that stand for the same snapshot as this one.
    pub fn twins_of_content(&self, content: &SnapshotContent) -> impl Iterator<Item = Arc<SnapshotContent>> {
        let contents =
            self.with_handle(Kind::SnapshotContent, content.handle()).filter_map(|key| self.content(key));
        contents.filter(|other| other.name() != content.name() && other.shares_storage_with(content))
    }

    fn with_handle(&self, kind: Kind, handle: Option<&str>) -> impl Iterator<Item = &Key> {
        let first = Key { kind, namespace: String::new(), name: String::new() };
        let entries = self.by_handle.range((handle.unwrap_or_default().to_owned(), first)..);
        let is_wanted =
            move |(other, key): &&(String, Key)| Some(other.as_str()) == handle && key.kind == kind;
        entries.take_while(is_wanted).map(|(_, key)| key)
    }

    /// The claim whose provisioned volume has this one's name, or would have it.
    pub fn claim_that_needs_name_of(&self, volume: &Volume) -> Option<Key> {
        let uid = volume.name().strip_prefix(Claim::VOLUME_PREFIX)?;
        if uid == volume.claim_uid() {
            return volume.claim();
        }
        self.claims().find(|claim| claim.uid() == uid).map(|claim| claim.key())
    }

    /// The snapshot whose own content has this one's name, or would have it.
    pub fn snapshot_that_needs_name_of(&self, content: &SnapshotContent) -> Option<Key> {
        let uid = content.name().strip_prefix(Snapshot::CONTENT_PREFIX)?;
        if uid == content.snapshot_uid() {
            return Some(content.snapshot());
        }
        let mut snapshots = self.all(Kind::Snapshot);
        snapshots.find(|(_, it)| it.metadata().uid.as_deref() == Some(uid)).map(|(key, _)| key.clone())
    }

    pub fn class_of(&self, claim: &Claim) -> Option<&Arc<Class>> {
        self.class(claim.class()?)
    }

    pub fn volume_of(&self, claim: &Claim) -> Option<Arc<Volume>> {
        self.volume(claim.volume_name().filter(|_| claim.is_bound())?)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Object)> {
        let first = Key { kind, namespace: String::new(), name: String::new() };
        self.objects.range(first..).take_while(move |(key, _)| key.kind == kind)
    }

    pub fn claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.all(Kind::Claim)
            .filter_map(|(_, object)| if let Object::Claim(claim) = object { Some(claim) } else { None })
    }

    pub fn volumes(&self) -> impl Iterator<Item = &Arc<Volume>> {
        self.all(Kind::Volume)
            .filter_map(|(_, object)| if let Object::Volume(volume) = object { Some(volume) } else { None })
    }

    /// Finds the default class. Of several, the newest wins, and then the one whose name sorts first.
    pub fn default_class(&self) -> Option<&Arc<Class>> {
        let classes = self.all(Kind::Class).filter_map(|(key, _)| self.class(&key.name));
        classes
            .filter(|class| class.is_default())
            .min_by_key(|class| std::cmp::Reverse(&class.0.metadata.creation_timestamp))
    }

    pub fn promised_to(&self, claim: &Claim) -> impl Iterator<Item = Arc<Volume>> {
        let named = self.promised.get(&claim.key()).into_iter().flatten();
        named.filter_map(|key| self.volume(&key.name)).filter(|volume| volume.is_promised_to(claim))
    }

    /// Returns the object as it is without the assumed changes.
    pub fn stored(&self, key: &Key) -> Option<&Object> {
        self.stored.get(key).map_or_else(|| self.get(key), Option::as_ref)
    }

    pub fn all_stored(&self, kind: Kind) -> Vec<Object> {
        let changed = self.stored.keys().filter(|key| key.kind == kind);
        let keys: BTreeSet<_> = self.all(kind).map(|(key, _)| key).chain(changed).collect();
        keys.into_iter().filter_map(|key| self.stored(key).cloned()).collect()
    }

    /// How many claims and volumes there are in each phase, without the assumed changes.
    pub fn count_phases(&self) -> BTreeMap<(Kind, &'static str), usize> {
        let mut phases = BTreeMap::from(["Pending", "Bound"].map(|phase| ((Kind::Claim, phase), 0)));
        phases.extend(VolumePhase::ALL.map(|(_, phase)| ((Kind::Volume, phase), 0)));
        for object in [Kind::Claim, Kind::Volume].map(|kind| self.all_stored(kind)).concat() {
            let phase = match &object {
                Object::Volume(volume) => volume.phase().name(),
                Object::Claim(claim) if claim.is_bound() => "Bound",
                _ => "Pending",
            };
            *phases.entry((object.kind(), phase)).or_default() += 1;
        }
        phases
    }

    /// Returns the `only` object if that is given, and otherwise all objects of the kind, without the assumed
    /// changes.
    pub fn chosen(&self, kind: Kind, only: Option<&Key>) -> Vec<Object> {
        only.map_or_else(|| self.all_stored(kind), |key| self.stored(key).cloned().into_iter().collect())
    }

    pub fn bound(&self, key: &Key) -> Option<Bound> {
        let claim = self.claim(key)?;
        let volume = self.volume_of(&claim)?;
        let sizes =
            Sizes { volume: volume.capacity().bytes(), file_system: Size::of(claim.capacity()).bytes() };
        Some(Bound {
            claim: key.clone(),
            source: self.source(&claim, &volume),
            sizes,
            objects: (claim, volume),
        })
    }

    pub fn source(&self, claim: &Claim, volume: &Volume) -> Source {
        Source::new(volume, claim, volume.csi().and_then(|csi| self.driver(&csi.driver)))
    }

    pub fn put(&mut self, object: impl Into<Object>) {
        let object = object.into();
        self.assume(object.key(), Some(object));
    }

    pub fn remove(&mut self, key: &Key) {
        self.assume(key.clone(), None);
    }

    pub fn bind(&mut self, claim: &Claim, volume: &Volume) {
        self.put(volume.promised_to(claim, VolumePhase::Bound));
        self.put(claim.bound_to(volume));
    }

    pub fn set_reserved(&mut self, name: &str, is_reserved: bool) {
        let key = Key::new(Kind::Volume, "", name);
        let volume = self.volume(name);
        if let Some(volume) = &volume {
            self.remove_from_index(volume);
        }
        if is_reserved {
            self.reserved.insert(key);
        } else {
            self.reserved.remove(&key);
        }
        if let Some(volume) = &volume {
            self.add_to_index(volume);
        }
    }

    pub fn assumed_changes(&self) -> Vec<Change> {
        self.stored.keys().map(|key| (key.clone(), self.get(key).cloned())).collect()
    }

    /// Notes that the assumed changes have become durable.
    pub fn confirm(&mut self) {
        self.stored.clear();
    }

    /// Takes the assumed changes back, and returns the keys of their objects.
    pub fn restore(&mut self) -> Vec<Key> {
        let keys = self.stored.keys().cloned().collect();
        for (key, object) in std::mem::take(&mut self.stored) {
            self.set(key, object);
        }
        keys
    }

    fn assume(&mut self, key: Key, object: Option<Object>) {
        let old = self.set(key.clone(), object);
        self.stored.entry(key).or_insert(old);
    }

    /// Makes a change that is durable already, and returns the object that was there.
    pub fn set(&mut self, key: Key, object: Option<Object>) -> Option<Object> {
        let old = self.objects.remove(&key);
        if let Some(Object::Volume(volume)) = &old {
            self.remove_from_index(volume);
            remove_entry(&mut self.promised, volume.claim(), &key);
        }
        if let Some(handle) = old.as_ref().and_then(handle_of) {
            self.by_handle.remove(&(handle.to_owned(), key.clone()));
        }
        if let Some(handle) = object.as_ref().and_then(handle_of) {
            self.by_handle.insert((handle.to_owned(), key.clone()));
        }
        remove_entry(&mut self.readers, old.as_ref().and_then(Object::awaited_source), &key);
        if let Some(source) = object.as_ref().and_then(Object::awaited_source) {
            self.readers.entry(source).or_default().insert(key.clone());
        }
        if let Some(Object::Volume(volume)) = &object {
            self.add_to_index(volume);
            if let Some(claim) = volume.claim() {
                self.promised.entry(claim).or_default().insert(key.clone());
            }
        }
        if let Some(object) = object {
            self.objects.insert(key, object);
        }
        old
    }

    fn add_to_index(&mut self, volume: &Arc<Volume>) {
        if let Some(index) = self.index_for(volume) {
            index.insert(volume);
        }
    }

    fn remove_from_index(&mut self, volume: &Volume) {
        if let Some(index) = self.index_for(volume) {
            index.remove(volume);
        }
    }

    fn index_for(&mut self, volume: &Volume) -> Option<&mut VolumeIndex> {
        let is_unclaimed = volume.phase() == VolumePhase::Available && volume.spec().claim_ref.is_none();
        if !is_unclaimed
            || !volume.is_mountable()
            || volume.is_being_deleted()
            || self.reserved.contains(&volume.key())
        {
            return None;
        }
        Some(if self.node.meets(&volume.spec().node_affinity) { &mut self.free } else { &mut self.elsewhere })
    }
}

fn handle_of(object: &Object) -> Option<&str> {
    match object {
        Object::Volume(volume) => Some(&volume.csi()?.volume_handle),
        Object::SnapshotContent(content) => content.handle(),
        _ => None,
    }
}

/// Takes `member` out of the set that the index has under `name`, and drops the set if that leaves it empty.
fn remove_entry(index: &mut HashMap<Key, BTreeSet<Key>>, name: Option<Key>, member: &Key) {
    if let Some((name, mut members)) = name.and_then(|name| index.remove_entry(&name)) {
        members.remove(member);
        if !members.is_empty() {
            index.insert(name, members);
        }
    }
}
