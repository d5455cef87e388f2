//! Finds the snapshot or the volume that a claim is to be filled from, and checks that it will do.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::catalog::Catalog;
use crate::kube::Size;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::OWNER;
use crate::storage::objects::{Claim, Key, Kind, Owned, Volume};
use crate::storage::volumes::Origin;

/// What is known of a source that is ready.
struct Source {
    origin: Origin,
    driver: String,
    size: Size,
    /// It is unset if a volume of either mode may be filled from it.
    is_block: Option<bool>,
}

/// Returns `None` for a claim that is to get an empty volume.
pub fn origin_of(catalog: &Catalog, claim: &Claim, driver: &str) -> Result<Option<Origin>, Unmet> {
    let Some(key) = claim.source() else { return Ok(None) };
    let source =
        if key.kind == Kind::Snapshot { find_snapshot(catalog, &key) } else { find_volume(catalog, &key) }?;
    // A call that may have begun must be repeated as it was made, though the source may have grown since.
    if claim.is_provisioning() {
        return Ok(Some(source.origin));
    }
    check_reader(catalog, &claim.0.metadata, &key)?;
    let misfit = if source.driver != driver {
        format!("is of the driver {}; name a class of that driver", source.driver)
    } else if claim.request() < source.size {
        format!("needs {}; ask for that or more", source.size)
    } else if source.is_block.is_some_and(|is_block| is_block != claim.is_block()) {
        "has another volumeMode; make them equal".to_owned()
    } else {
        return Ok(Some(source.origin));
    };
    Err(Unmet(format!("its source, the {key}, {misfit}")))
}

/// Checks that the owner of a claim or a snapshot may have the data of its source.
pub fn check_reader(catalog: &Catalog, reader: &ObjectMeta, source: &Key) -> Result<(), Unmet> {
    if catalog.get(source).is_none_or(|source| reader.may_read(source.metadata())) {
        return Ok(());
    }
    Err(Unmet(format!(
        "its source, the {source}, is not its owner's; name another, or have root apply this with the annotation {OWNER}"
    )))
}

/// Returns the volume of a claim that is to be cloned, or of which a snapshot is to be taken. It is a CSI volume.
pub fn volume_to_copy(catalog: &Catalog, key: &Key) -> Result<Arc<Volume>, Unmet> {
    let claim = catalog.claim(key).ok_or_else(|| Unmet(key.missing()))?;
    let unbound = || Unmet(format!("its source, the {key}, has no volume yet; see `nodeplug get pvc`"));
    let volume = catalog.volume_of(&claim).ok_or_else(unbound)?;
    if volume.csi().is_none() {
        return Err(Unmet(format!("its source, the {key}, has no CSI volume; copy the files instead")));
    }
    Ok(volume)
}

fn find_volume(catalog: &Catalog, key: &Key) -> Result<Source, Unmet> {
    let volume = volume_to_copy(catalog, key)?;
    let csi = volume.csi().cloned().unwrap_or_default();
    Ok(Source {
        origin: Origin::Volume(csi.volume_handle),
        driver: csi.driver,
        // Kubernetes compares the requests too, since the driver rounds both up alike.
        size: catalog.claim(key).map(|claim| claim.request()).unwrap_or_default(),
        is_block: Some(volume.is_block()),
    })
}

fn find_snapshot(catalog: &Catalog, key: &Key) -> Result<Source, Unmet> {
    let snapshot = catalog.snapshot(key).ok_or_else(|| Unmet(key.missing()))?;
    let unready =
        || Unmet(format!("its source, the {key}, is not ready; see `nodeplug get volumesnapshots`"));
    let content =
        catalog.content_of(&snapshot).filter(|content| content.status.ready_to_use).ok_or_else(unready)?;
    let mode = content.spec.source_volume_mode.as_ref().filter(|_| !content.allows_mode_change());
    Ok(Source {
        origin: Origin::Snapshot(content.handle().ok_or_else(unready)?.to_owned()),
        driver: content.spec.driver.clone(),
        size: Size::from_bytes(content.status.restore_size.unwrap_or_default()),
        is_block: mode.map(|mode| mode == "Block"),
    })
}
