//! Applying manifests, and listing and deleting storage objects.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use super::Control;
use super::api_objects::{Sorted, api_kind_named};
use crate::base::error::Invalid;
use crate::base::linux::mount_table::MountTable;
use crate::base::linux::users::is_admin;
use crate::kube::Annotated;
use crate::rpc::protos::control::{
    ApplyRequest, ApplyResponse, DeleteRequest, DeleteResponse, Document, FileOutcome,
};
use crate::rpc::{Caller, Code, Status};
use crate::storage::binder::{Applied, Terms};
use crate::storage::objects::annotation::{TOTAL_BYTES, USED_BYTES};
use crate::storage::objects::{Actor, Key, Kind, Object, decode};

impl Control {
    pub(super) fn apply(
        &self,
        caller: &Caller,
        request: &ApplyRequest,
        is_dry_run: bool,
    ) -> Result<ApplyResponse, Status> {
        let actor = Actor::new(caller.peer.uid);
        let terms = Terms { actor, storage_limit: self.grants.storage_limit(actor.uid)?, is_dry_run };
        // The mount table is read only if there is a volume among the manifests.
        let mounts = LazyCell::new(|| MountTable::read().ok());
        let read_document = |document: &Document| {
            let mut manifest = decode(&document.place, &document.json)?;
            manifest.check_size_for(actor, document.json.len())?;
            if manifest.object.kind() == Kind::Volume
                && let Some(mounts) = &*mounts
            {
                manifest.note_disk(mounts);
            }
            Ok(manifest)
        };
        // A file is applied whole or not at all, so its part for the API is checked before the binder stores its own.
        let sorted: Vec<_> =
            request.files.iter().map(|file| self.sort_documents(actor.uid, &file.documents)).collect();
        let read = |file: &Result<Sorted, Invalid>| {
            file.as_ref().map_err(Clone::clone)?.for_binder.iter().copied().map(read_document).collect()
        };
        let applied = self.storage.binder.apply(terms, sorted.iter().map(read).collect())?;
        let finish = |file: Result<Sorted, Invalid>, applied: Result<Applied, Invalid>| {
            let Applied { mut results, mut warnings } = applied?;
            let file = file?;
            if is_dry_run {
                results.extend(file.expected);
            } else if let Ok(server) = self.server_for(actor.uid) {
                results.extend(server.apply_manifests(&file.for_api)?);
            }
            warnings.extend(file.warnings);
            Ok(FileOutcome { results, warnings, ..Default::default() })
        };
        let outcomes = sorted.into_iter().zip(applied).map(|(file, applied)| {
            finish(file, applied).unwrap_or_else(|Invalid(error)| FileOutcome { error, ..Default::default() })
        });
        Ok(ApplyResponse { outcomes: outcomes.collect(), ..Default::default() })
    }

    pub(super) fn delete(&self, caller: &Caller, request: &DeleteRequest) -> Result<DeleteResponse, Status> {
        if let Some(kind) = api_kind_named(&request.kind) {
            let notice = self.delete_api_object(caller.peer.uid, kind, &request.name)?;
            return Ok(DeleteResponse { notice: notice.unwrap_or_default(), ..Default::default() });
        }
        let unknown =
            || Invalid(format!("{:?} cannot be deleted; see `nodeplug delete --help`", request.kind));
        let key = Key::parse(Kind::from_short(&request.kind).ok_or_else(unknown)?, &request.name)?;
        if key.kind == Kind::Claim {
            self.grants.await_releases(key.clone());
        }
        let notice = self.storage.binder.delete(Actor::new(caller.peer.uid), key, request.force)?;
        Ok(DeleteResponse { notice: notice.unwrap_or_default(), ..Default::default() })
    }

    /// Lists the object of this name, or all objects of the kind if `name` is empty.
    pub(super) fn objects(&self, caller: &Caller, kind: Kind, name: &str) -> Result<Vec<Object>, Status> {
        let only = (!name.is_empty()).then(|| Key::parse(kind, name)).transpose()?;
        let mut objects = self.storage.binder.list(kind, only.clone())?;
        if let Some(cluster) = self.cluster.as_ref().filter(|_| self.storage.binder.is_in_cluster()) {
            let may_see = |namespace: &str| cluster.check_access(caller.peer.uid, namespace);
            if let Some(key) = only.as_ref().filter(|_| kind == Kind::Claim) {
                may_see(&key.namespace)?;
            }
            objects.retain(|object| match object {
                Object::Claim(claim) => may_see(&claim.key().namespace).is_ok(),
                Object::Volume(volume) => {
                    may_see(&volume.claim().map(|claim| claim.namespace).unwrap_or_default()).is_ok()
                }
                _ => true,
            });
        }
        if let Some(key) = only.filter(|_| objects.is_empty()) {
            return Err(Status::new(Code::NOT_FOUND, key.missing()));
        }
        if !is_admin(caller.peer.uid) {
            objects.iter_mut().for_each(Object::hide_credentials);
        }
        if kind == Kind::Claim {
            let usage = self.storage.volumes.usage(Duration::ZERO)?;
            for object in &mut objects {
                let Object::Claim(claim) = object else { continue };
                if let Some(usage) =
                    claim.volume_name().filter(|_| claim.is_bound()).and_then(|name| usage.get(name))
                {
                    let metadata = &mut Arc::make_mut(claim).0.metadata;
                    metadata.annotate(USED_BYTES, usage.used);
                    metadata.annotate(TOTAL_BYTES, usage.total);
                }
            }
        }
        Ok(objects)
    }
}
