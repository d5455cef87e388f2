//! Applies an install's classes, ConfigMaps and Secrets through the built-in API, and takes them back.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan::{Object, ObjectId};
use super::record::Revision;
use super::session::News;
use crate::kube::json::text;
use crate::kube::server::{Kind, kubeconfig_path};
use crate::kube::{Api, ApiPath, connect_to_built_in, despite_conflicts, version_of};

/// An object that a revision creates or replaces.
#[derive(Serialize, Deserialize)]
pub struct Change {
    id: ObjectId,
    /// Unset if there was no such object.
    before: Option<Value>,
}

pub struct Objects<'a> {
    pub api: &'a Api,
    pub report: &'a dyn Fn(News),
}

impl Objects<'_> {
    /// Notes in `revision` which objects it is to change, and which it will then own. It changes none yet.
    pub fn prepare(&self, revision: &mut Revision, previous: Option<&Revision>) -> Result<()> {
        for object in &revision.plan.objects {
            let id = &object.id;
            let before = find(self.api, id)?;
            let owner = previous.filter(|previous| previous.owned.contains(id));
            // Deleting a namespace would delete whatever users have put there, so an install owns none.
            let is_namespace = id.kind == Kind::Namespace.name();
            if before.is_some() && owner.is_none() {
                if !is_namespace {
                    (self.report)(News::Notice(format!("the {id} exists already, and stays as it is")));
                }
                continue;
            }
            if !is_namespace {
                revision.owned.push(id.clone());
            }
            // What the user has changed in an object stays, until its manifest changes too.
            if before.is_none() || owner.is_some_and(|owner| !owner.plan.objects.contains(object)) {
                revision.changes.push(Change { id: id.clone(), before });
            }
        }
        Ok(())
    }

    pub fn apply(&self, revision: &Revision) -> Result<()> {
        let is_changed = |object: &&Object| revision.changes.iter().any(|change| change.id == object.id);
        for Object { id, content } in revision.plan.objects.iter().filter(is_changed) {
            put(self.api, id, content).with_context(|| format!("cannot apply the {id}"))?;
            (self.report)(News::Step(format!("Applied the {id}")));
        }
        Ok(())
    }

    pub fn undo(&self, revision: &Revision) -> Result<()> {
        for Change { id, before } in revision.changes.iter().rev() {
            match before {
                Some(content) => {
                    put(self.api, id, content).with_context(|| format!("cannot put the {id} back"))?
                }
                None if revision.owned.contains(id) => self.delete(id)?,
                None => {}
            }
        }
        Ok(())
    }

    /// Deletes what `old` owns and `new` does not. Classes go before the secrets that they name.
    pub fn delete_obsolete(&self, old: &Revision, new: Option<&Revision>) -> Result<()> {
        let is_obsolete = |id: &&ObjectId| new.is_none_or(|new| !new.owned.contains(id));
        old.owned.iter().rev().filter(is_obsolete).try_for_each(|id| self.delete(id))
    }

    /// An object that volumes or claims still need is kept, since the binder refuses to delete it.
    fn delete(&self, id: &ObjectId) -> Result<()> {
        let Some(object) = find(self.api, id)? else { return Ok(()) };
        match self.api.delete(&path_of(id)?, text(&object["metadata"]["uid"])) {
            Err(error) if !error.is_outage() => {
                (self.report)(News::Notice(format!("the {id} is kept: {error}")))
            }
            result => result.with_context(|| format!("cannot delete the {id}"))?,
        }
        Ok(())
    }
}

/// Returns what finds the daemon's ConfigMaps and Secrets. It finds none for a user who cannot read the kubeconfig.
pub fn stored_objects(run_dir: &Path) -> impl Fn(&ObjectId) -> Option<Value> + use<> {
    let api = connect_to_built_in(&kubeconfig_path(run_dir)).ok();
    move |id| find(api.as_ref()?, id).ok()?
}

pub fn find(api: &Api, id: &ObjectId) -> Result<Option<Value>> {
    api.get(&path_of(id)?).with_context(|| format!("cannot look for the {id}"))
}

/// Creates the object, or replaces it.
pub fn put(api: &Api, id: &ObjectId, content: &Value) -> Result<()> {
    let path = path_of(id)?;
    despite_conflicts(|| {
        let mut content = content.clone();
        if let Some(metadata) = content["metadata"].as_object_mut() {
            metadata.remove("uid");
            metadata.remove("resourceVersion");
        }
        let Some(stored) = api.get::<Value>(&path)? else { return api.create(&path, &content) };
        content["metadata"]["resourceVersion"] = version_of(&stored).into();
        api.replace(&path, &content)
    })?;
    Ok(())
}

fn path_of(id: &ObjectId) -> Result<ApiPath> {
    let kind = Kind::ALL.iter().find(|kind| kind.name() == id.kind);
    let kind = kind.with_context(|| format!("the API has no kind {}", id.kind))?;
    Ok(ApiPath::new(&kind.api_version("v1"), &kind.plural()).within(&id.namespace).named(&id.name))
}
