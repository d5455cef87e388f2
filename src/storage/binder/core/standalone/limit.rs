//! A user's limit on storage. A volume claim counts for its request, and a snapshot for the claim that it is of.

use std::collections::HashMap;

use super::Standalone;
use crate::base::error::Invalid;
use crate::kube::Size;
use crate::storage::objects::{Key, Kind, Object, Owned};

impl Standalone {
    /// `changed` are the objects of one file, as they would be stored. A user who is past the limit already may still
    /// apply what adds nothing.
    pub(super) fn check_storage_limit(
        &self,
        uid: u32,
        limit: Size,
        changed: &[Object],
    ) -> Result<(), Invalid> {
        let catalog = &self.shared.catalog;
        let in_file: HashMap<_, _> = changed.iter().map(|object| (object.key(), object)).collect();
        let find = |key: &Key| in_file.get(key).copied().or_else(|| catalog.get(key));
        let bytes = |object: &Object| -> i128 {
            let is_own = object.metadata().owner() == Some(uid);
            size_of(object, find).filter(|_| is_own).map_or(0, |size| size.bytes().into())
        };
        let replaced = in_file.keys().filter_map(|key| catalog.get(key));
        let added = changed.iter().map(bytes).sum::<i128>() - replaced.map(bytes).sum::<i128>();
        if added <= 0 {
            return Ok(());
        }
        let stored = [Kind::Claim, Kind::Snapshot].into_iter().flat_map(|kind| catalog.all(kind));
        let held: i128 = stored.map(|(_, object)| bytes(object)).sum();
        if held + added <= limit.bytes().into() {
            return Ok(());
        }
        let [held, added] =
            [held, added].map(|bytes| Size::from_bytes(bytes.try_into().unwrap_or(i64::MAX)).rounded());
        Err(Invalid(format!(
            "your limit of storage is {limit}, with {held} in your claims and snapshots and {added} more asked for; \
             ask for less, delete some, or have root raise the --limit"
        )))
    }
}

fn size_of<'a>(object: &Object, find: impl Fn(&Key) -> Option<&'a Object>) -> Option<Size> {
    match object {
        Object::Claim(claim) => Some(claim.request()),
        Object::Snapshot(snapshot) => {
            let as_taken = snapshot.status.restore_size.as_ref().and_then(|size| size.0.parse::<Size>().ok());
            as_taken.filter(|size| size.bytes() > 0).or_else(|| match find(&snapshot.claim()?)? {
                Object::Claim(claim) => Some(claim.request()),
                _ => None,
            })
        }
        _ => None,
    }
}
