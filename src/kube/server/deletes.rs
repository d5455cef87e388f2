//! Deletes objects, on the thread of the request.
//!
//! An object with finalizers is only marked, and goes with its last finalizer. A namespace is marked, then emptied,
//! and goes with its last object.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::body;
use super::core::Write;
use super::error::{Refusal, details_of};
use super::node::FIXED_NAMESPACES;
use super::object::{Key, Object, TYPE_FIELDS, remove_fields};
use super::reads::{list_of, selection_of};
use super::request::{Reply, Request, Target};
use super::schema::{canonical, messages};
use super::selection::Selection;
use super::writes::in_rounds;
use super::{Kind, Server};
use crate::kube::{items, now};

/// Past this number, the Events that were written longest ago are deleted.
const MAX_EVENTS: usize = 1000;
/// `kubectl delete -f` deletes a file's namespace first, and fails if the objects that follow are gone already.
const NAMESPACE_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Options {
    /// The `uid` and the `resourceVersion` that the object must have.
    preconditions: Value,
    is_dry_run: bool,
    /// Whether a namespace is emptied only after [`NAMESPACE_GRACE`].
    delays_emptying: bool,
}

pub struct Deleted {
    object: Arc<Object>,
    /// Whether it is gone, and not only marked.
    pub is_gone: bool,
}

impl Options {
    fn read(request: &Request) -> Result<Self, Refusal> {
        let mut given = if request.body.is_empty() {
            json!({})
        } else {
            body::parse(request, &messages::DELETE_OPTIONS)?
        };
        remove_fields(&mut given, &TYPE_FIELDS);
        let mut options = canonical(given, &messages::DELETE_OPTIONS)?.object;
        let is_dry_run = request.is_dry_run()? || !items(&options["dryRun"]).is_empty();
        Ok(Self { preconditions: options["preconditions"].take(), is_dry_run, delays_emptying: false })
    }
}

impl Server {
    pub(super) fn delete(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let options = Options { delays_emptying: true, ..Options::read(request)? };
        let Deleted { object, is_gone } = self.delete_object(&target.key(), &options)?;
        if !is_gone || target.kind.returns_deleted_object() {
            return Ok(Reply::json(200, object.typed_json(&target.api_version)));
        }
        let mut details = details_of(&object.key);
        details["uid"] = object.content()["metadata"]["uid"].take();
        Ok(Reply::of(
            &json!({ "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details }),
        ))
    }

    pub(super) fn delete_collection(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let options = Options::read(request)?;
        let page = self.page(selection_of(request, target)?, None, 0)?;
        self.delete_each(&page.objects, &options)?;
        Ok(list_of(
            target,
            &json!({ "resourceVersion": page.version.to_string() }).to_string(),
            &page.objects,
        ))
    }

    pub(super) fn delete_object(&self, key: &Key, options: &Options) -> Result<Deleted, Refusal> {
        if key.kind == Kind::Namespace && FIXED_NAMESPACES.contains(&key.name()) {
            return Err(Refusal::forbidden(key, "this namespace may not be deleted"));
        }
        let deleted = in_rounds(key, || self.try_to_delete(self.require(key)?, options))?;
        if key.kind == Kind::Namespace && !options.is_dry_run {
            if options.delays_emptying {
                self.remove_namespace_if_done(key.name())?;
                self.empty_namespace_later(key.name().to_owned());
            } else {
                self.empty_namespace(key.name())?;
            }
        }
        Ok(deleted)
    }

    /// Returns `None` if the object has changed meanwhile.
    fn try_to_delete(&self, stored: Arc<Object>, options: &Options) -> Result<Option<Deleted>, Refusal> {
        let key = &stored.key;
        let mut content = stored.content();
        for (field, required) in options.preconditions.as_object().into_iter().flatten() {
            if content["metadata"][field] != *required {
                return Err(Refusal::conflict(key, &format!("its {field} is not that of the precondition")));
            }
        }
        if key.kind.is_storage() {
            let is_gone = options.is_dry_run || self.delete_storage_object(key)?;
            return Ok(Some(Deleted { object: stored, is_gone }));
        }
        if key.kind != Kind::Namespace && self.may_go(key, &content)? {
            let is_gone = options.is_dry_run || self.remove(&stored)?;
            return Ok(is_gone.then_some(Deleted { object: stored, is_gone }));
        }
        if stored.is_being_deleted {
            return Ok(Some(Deleted { object: stored, is_gone: false }));
        }

        mark_as_deleted(key.kind, &mut content);
        let marked = match options.is_dry_run {
            true => Some(Object::new(key.kind, content, stored.version).into()),
            false => self.commit(Write {
                key: key.clone(),
                based_on: Some(stored.version),
                content: Some(content),
            })?,
        };
        Ok(marked.map(|object| Deleted { object, is_gone: false }))
    }

    /// An object that is gone already is passed over.
    fn delete_each(&self, objects: &[Arc<Object>], options: &Options) -> Result<(), Refusal> {
        for object in objects {
            match self.delete_object(&object.key, options) {
                Err(refusal) if refusal.code != 404 => return Err(refusal),
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether nothing holds up the object's deletion.
    pub(super) fn may_go(&self, key: &Key, content: &Value) -> Result<bool, Refusal> {
        if key.kind.is_storage() || !items(&content["metadata"]["finalizers"]).is_empty() {
            return Ok(false);
        }
        Ok(key.kind != Kind::Namespace || self.contents_of(key.name(), 1)?.is_empty())
    }

    /// Returns false if the object has changed meanwhile.
    pub(super) fn remove(&self, stored: &Object) -> Result<bool, Refusal> {
        let key = &stored.key;
        let is_removed =
            self.commit(Write { key: key.clone(), based_on: Some(stored.version), content: None })?.is_some();
        if is_removed && key.kind.is_namespaced() {
            self.remove_namespace_if_done(key.namespace())?;
        }
        Ok(is_removed)
    }

    /// If this fails, deleting the namespace again finishes the work.
    pub(super) fn empty_namespace_later(&self, name: String) {
        let server = self.clone();
        let due = Instant::now() + NAMESPACE_GRACE;
        let empty = move || {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            server.empty_namespace(&name)
        };
        self.shared.namespace_emptier.run(empty, drop);
    }

    /// Finishes the deletion of a namespace that is marked, as far as finalizers allow.
    fn empty_namespace(&self, name: &str) -> Result<(), Refusal> {
        let contents = self.contents_of(name, 0)?;
        // It may have gone, and have been made anew.
        if self.find(&Key::of_namespace(name))?.is_none_or(|namespace| !namespace.is_being_deleted) {
            return Ok(());
        }
        self.delete_each(&contents, &Options::default())?;
        self.remove_namespace_if_done(name)
    }

    fn remove_namespace_if_done(&self, name: &str) -> Result<(), Refusal> {
        let key = Key::of_namespace(name);
        in_rounds(&key, || match self.find(&key)? {
            Some(namespace) if namespace.is_being_deleted && self.may_go(&key, &namespace.content())? => {
                Ok(self.remove(&namespace)?.then_some(()))
            }
            _ => Ok(Some(())),
        })
    }

    /// Up to `limit` objects of each kind, or all if that is 0. Volume claims and secrets need no namespace, and do
    /// not go with one, so that no data is lost by it.
    fn contents_of(&self, namespace: &str, limit: usize) -> Result<Vec<Arc<Object>>, Refusal> {
        let mut objects = Vec::new();
        for kind in Kind::ALL.iter().filter(|kind| kind.is_namespaced() && !kind.is_storage()) {
            objects.extend(self.page(Selection::all(*kind, namespace), None, limit)?.objects);
        }
        Ok(objects)
    }

    pub(super) fn forget_old_events(&self) -> Result<(), Refusal> {
        let mut events = self.page(Selection::all(Kind::Event, ""), None, 0)?.objects;
        events.sort_unstable_by_key(|event| event.version);
        for event in &events[..events.len().saturating_sub(MAX_EVENTS)] {
            self.remove(event)?;
        }
        Ok(())
    }
}

fn mark_as_deleted(kind: Kind, content: &mut Value) {
    let metadata = &mut content["metadata"];
    metadata["deletionTimestamp"] = json!(now());
    if let Some(generation) = metadata["generation"].as_i64() {
        metadata["generation"] = generation.saturating_add(1).into();
    }
    if kind == Kind::Namespace {
        content["status"]["phase"] = "Terminating".into();
    } else {
        metadata["deletionGracePeriodSeconds"] = 0.into();
    }
}
