//! Applying, listing and deleting storage objects.

use std::sync::Arc;
use std::time::Duration;

use super::Control;
use crate::objects::annotation::{TOTAL_BYTES, USED_BYTES};
use crate::objects::{Actor, Annotated, Key, Kind, Object, decode};
use crate::rpc::protos::control::{ApplyRequest, ApplyResponse, DeleteRequest, DeleteResponse};
use crate::rpc::{Caller, Code, Status};

impl Control {
    pub(super) fn apply(&self, caller: &Caller, request: &ApplyRequest) -> Result<ApplyResponse, Status> {
        let manifests = request.documents.iter().map(|document| decode(&document.place, &document.json));
        let manifests: Vec<_> = manifests.collect::<Result<_, _>>().map_err(invalid)?;
        let warnings = manifests.iter().flat_map(|manifest| manifest.warnings.clone()).collect();
        let results = self.storage.binder.apply(Actor::new(caller.peer.uid), manifests)?;
        Ok(ApplyResponse { results, warnings, ..Default::default() })
    }

    pub(super) fn delete(&self, caller: &Caller, request: &DeleteRequest) -> Result<DeleteResponse, Status> {
        let unknown =
            || invalid(format!("{:?} cannot be deleted; use pvc, pv, sc, csidriver or secret", request.kind));
        let key = Key::parse(Kind::from_short(&request.kind).ok_or_else(unknown)?, &request.name)
            .map_err(invalid)?;
        if key.kind == Kind::Claim {
            self.grants.await_releases(key.clone());
        }
        let notice = self.storage.binder.delete(Actor::new(caller.peer.uid), key, request.force)?;
        Ok(DeleteResponse { notice: notice.unwrap_or_default(), ..Default::default() })
    }

    /// All of the kind, if `name` is empty.
    pub(super) fn objects(&self, kind: Kind, name: &str) -> Result<Vec<Object>, Status> {
        let only = (!name.is_empty()).then(|| Key::parse(kind, name)).transpose().map_err(invalid)?;
        let mut objects = self.storage.binder.list(kind, only.clone())?;
        if let Some(key) = only.filter(|_| objects.is_empty()) {
            return Err(Status::new(Code::NOT_FOUND, key.missing()));
        }
        if kind == Kind::Claim {
            let usage = self.storage.volumes.usage(Duration::ZERO)?;
            for object in &mut objects {
                let Object::Claim(claim) = object else { continue };
                if let Some(usage) =
                    claim.volume_name().filter(|_| claim.is_bound()).and_then(|it| usage.get(it))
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

fn invalid(error: String) -> Status {
    Status::new(Code::INVALID_ARGUMENT, error)
}
