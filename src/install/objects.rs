//! Applies an install's classes, ConfigMaps and Secrets through the built-in API, and takes them back.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan::{Object, ObjectId};
use super::record::{Install, Revision};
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

/// Names the install that has applied an object. An install changes and deletes no object that lacks it.
const OWNER: &str = "nodeplug.local/install";

pub struct Objects<'a> {
    pub api: &'a Api,
    pub install: &'a Install,
    pub report: &'a dyn Fn(News),
}

impl Objects<'_> {
    /// Notes in `revision` which objects it is to change. It changes none yet.
    pub fn prepare(&self, revision: &mut Revision, previous: Option<&Revision>) -> Result<()> {
        let others = self.install.others();
        for object in &revision.plan.objects {
            let id = &object.id;
            let before = find(self.api, id)?;
            let has_it = |name: &str| {
                others.iter().any(|(other, revision)| other == name && revision.plan.has_object(id))
            };
            let stays =
                |whose: &str| (self.report)(News::Notice(format!("the {id} {whose}, and stays as it is")));
            match before.as_ref().map(owner_of) {
                Some(None) if is_namespace(id) => {}
                Some(None) => stays("exists already"),
                Some(Some(owner)) if has_it(owner) => stays(&format!("belongs to the install {owner}")),
                // What the user has changed in an object stays, until its manifest changes too.
                Some(Some(owner))
                    if owner == self.install.name
                        && previous.is_some_and(|it| it.plan.objects.contains(object)) => {}
                _ => revision.changes.push(Change { id: id.clone(), before }),
            }
        }
        Ok(())
    }

    pub fn apply(&self, revision: &Revision) -> Result<()> {
        let is_changed = |object: &&Object| revision.changes.iter().any(|change| change.id == object.id);
        for Object { id, content } in revision.plan.objects.iter().filter(is_changed) {
            put(self.api, id, &self.marked(id, content)?)
                .with_context(|| format!("cannot apply the {id}"))?;
            (self.report)(News::Step(format!("Applied the {id}")));
        }
        Ok(())
    }

    /// Deleting a namespace would delete whatever users have put there, so an install owns none.
    fn marked(&self, id: &ObjectId, content: &Value) -> Result<Value> {
        let mut content = content.clone();
        if !is_namespace(id) {
            let annotations = &mut content["metadata"]["annotations"];
            ensure!(
                annotations.is_null() || annotations.is_object(),
                "the annotations of the {id} are not a map; correct them"
            );
            annotations[OWNER] = self.install.name.as_str().into();
        }
        Ok(content)
    }

    pub fn undo(&self, revision: &Revision) -> Result<()> {
        for Change { id, before } in revision.changes.iter().rev() {
            match before {
                Some(content) => {
                    put(self.api, id, content).with_context(|| format!("cannot put the {id} back"))?
                }
                None => self.delete(id)?,
            }
        }
        Ok(())
    }

    /// Deletes what `old` has, and neither `new` nor another install. Classes go before the secrets that they name.
    pub fn delete_obsolete(&self, old: &Revision, new: Option<&Revision>) -> Result<()> {
        let others = self.install.others();
        let is_wanted =
            |id| others.iter().map(|(_, revision)| revision).chain(new).any(|it| it.plan.has_object(id));
        let ids = old.plan.objects.iter().rev().map(|object| &object.id);
        ids.filter(|id| !is_wanted(id)).try_for_each(|id| self.delete(id))
    }

    /// An object that volumes or claims still need is kept, since the binder refuses to delete it.
    fn delete(&self, id: &ObjectId) -> Result<()> {
        let Some(object) = find(self.api, id)?.filter(|object| owner_of(object).is_some()) else {
            return Ok(());
        };
        match self.api.delete(&path_of(id)?, text(&object["metadata"]["uid"])) {
            Err(error) if !error.is_outage() => {
                (self.report)(News::Notice(format!("the {id} is kept: {error}")))
            }
            result => result.with_context(|| format!("cannot delete the {id}"))?,
        }
        Ok(())
    }
}

fn owner_of(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][OWNER].as_str()
}

fn is_namespace(id: &ObjectId) -> bool {
    id.kind == Kind::Namespace.name()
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
