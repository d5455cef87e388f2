//! Decides which content a snapshot gets, and what its driver is asked for. It changes no object.

use std::sync::Arc;

use super::access::check_secret;
use super::catalog::Catalog;
use super::sources::{check_reader, volume_to_copy};
use crate::plugins::csi::no_driver;
use crate::rpc::protos::csi;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::{
    ContentSource, ContentSpec, ContentState, DEFAULT_SNAPSHOT_CLASS, Key, Kind, Naming, Owned, Snapshot,
    SnapshotClass, SnapshotContent,
};
use crate::storage::volumes::SnapshotOrder;

/// Returns the content for a snapshot that has none yet. An error says what the snapshot waits for.
pub fn content_for(catalog: &Catalog, snapshot: &Snapshot) -> Result<SnapshotContent, Unmet> {
    match (snapshot.content(), snapshot.claim()) {
        (Some(content), _) => named_content(catalog, snapshot, &content),
        (None, Some(claim)) => new_content(catalog, snapshot, &claim),
        (None, None) => Err(Unmet("it has no source; apply one of another name".to_owned())),
    }
}

fn named_content(catalog: &Catalog, snapshot: &Snapshot, key: &Key) -> Result<SnapshotContent, Unmet> {
    let content = catalog.content(key).ok_or_else(|| Unmet(key.missing()))?;
    // Otherwise the content would go to whichever member first took the name.
    check_reader(catalog, &snapshot.metadata, key)?;
    let misfit = if content.is_being_deleted() {
        "is being deleted; name another".to_owned()
    } else if content.snapshot() != snapshot.key() {
        format!("is for the {}; change its spec.volumeSnapshotRef", content.snapshot())
    } else if !["", snapshot.uid()].contains(&content.snapshot_uid()) {
        "belonged to an earlier snapshot of this name; apply it without spec.volumeSnapshotRef.uid".to_owned()
    } else {
        return Ok(Arc::unwrap_or_clone(content).bound_to(snapshot));
    };
    Err(Unmet(format!("the {key} {misfit}")))
}

fn new_content(catalog: &Catalog, snapshot: &Snapshot, claim: &Key) -> Result<SnapshotContent, Unmet> {
    check_reader(catalog, &snapshot.metadata, claim)?;
    let volume = volume_to_copy(catalog, claim)?;
    let csi = volume.csi().cloned().unwrap_or_default();
    let class = choose_class(catalog, snapshot, &csi.driver)?;
    let secret = class.map(|class| secret_of(catalog, class, snapshot)).transpose()?.flatten();
    if !catalog.is_running(&csi.driver) {
        return Err(Unmet(no_driver(&csi.driver)));
    }
    let spec = ContentSpec {
        deletion_policy: class.map_or("Delete", |class| &class.deletion_policy).to_owned(),
        driver: csi.driver,
        source: ContentSource { volume_handle: Some(csi.volume_handle), snapshot_handle: None },
        source_volume_mode: volume.spec().volume_mode.clone(),
        volume_snapshot_class_name: class.map(|class| class.name().to_owned()),
        ..Default::default()
    };
    let parameters = class.map(|class| class.driver_parameters()).unwrap_or_default();
    let content = SnapshotContent::to_take(snapshot, spec, &parameters, secret);
    if catalog.get(&content.key()).is_some() {
        return Err(Unmet(format!("the {} has the name that its content needs; delete that", content.key())));
    }
    Ok(content)
}

/// Returns `None` if the snapshot names no class and the driver has none. The driver then gets no parameters.
fn choose_class<'a>(
    catalog: &'a Catalog,
    snapshot: &Snapshot,
    driver: &str,
) -> Result<Option<&'a Arc<SnapshotClass>>, Unmet> {
    if let Some(name) = &snapshot.spec.volume_snapshot_class_name {
        let key = Key::new(Kind::SnapshotClass, "", name);
        let class = catalog.snapshot_classes().find(|class| class.name() == name);
        let class = class.ok_or_else(|| Unmet(key.missing()))?;
        if class.driver != driver {
            return Err(Unmet(format!("the {key} is not of its volume's driver, {driver}; name another")));
        }
        return Ok(Some(class));
    }
    let mut candidates: Vec<_> = catalog.snapshot_classes().filter(|class| class.driver == driver).collect();
    if candidates.iter().any(|class| class.is_default()) {
        candidates.retain(|class| class.is_default());
    }
    if candidates.len() > 1 {
        return Err(Unmet(format!(
            "the driver {driver} has several snapshot classes; name one, or give only one the annotation \
             {DEFAULT_SNAPSHOT_CLASS}: \"true\""
        )));
    }
    Ok(candidates.pop())
}

fn secret_of(catalog: &Catalog, class: &SnapshotClass, snapshot: &Snapshot) -> Result<Option<Key>, Unmet> {
    let secret = class.check_parameters().and_then(|()| class.secret(Naming::Snapshot(snapshot)));
    let in_class =
        |error| Unmet(format!("in the parameters of the volumesnapshotclass {}, {error}", class.name()));
    let Some(key) = secret.map_err(in_class)? else { return Ok(None) };
    if let Some(member) = snapshot.metadata.member() {
        let has_chosen_it = snapshot.metadata.is_named_by_member() && class.lets_snapshot_choose_secret();
        check_secret(catalog, &key, member, has_chosen_it)?;
    }
    if catalog.get(&key).is_none() {
        return Err(Unmet(key.missing()));
    }
    Ok(Some(key))
}

pub fn order_for(content: &SnapshotContent) -> SnapshotOrder {
    let snapshot = content.snapshot();
    let names = [
        ("volumesnapshot/name", snapshot.name),
        ("volumesnapshot/namespace", snapshot.namespace),
        ("volumesnapshotcontent/name", content.name().to_owned()),
    ];
    let names = names.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value));
    SnapshotOrder {
        name: format!("snapshot-{}", content.snapshot_uid()),
        parameters: content.parameters().into_iter().chain(names).collect(),
        secret: content.secret(),
    }
}

pub fn status_of(taken: csi::Snapshot) -> ContentState {
    let in_nanoseconds =
        |time: &csi::Timestamp| time.seconds.checked_mul(1_000_000_000)?.checked_add(time.nanos.into());
    ContentState {
        creation_time: taken.creation_time.as_ref().and_then(in_nanoseconds),
        ready_to_use: taken.ready_to_use,
        restore_size: Some(taken.size_bytes).filter(|bytes| *bytes > 0),
        snapshot_handle: Some(taken.snapshot_id),
        error: None,
    }
}
