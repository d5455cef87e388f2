//! What `nodeplug apply` and `nodeplug delete` do with the DRA kinds and with namespaces.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crossbeam_channel::bounded;
use serde_json::{Value, json};

use super::core::{Outcome, Write};
use super::deletes::Options;
use super::error::Refusal;
use super::object::{Key, Object, copy_field, remove_fields};
use super::owner::Message;
use super::request::{JSON, Request, Target};
use super::rules;
use super::writes::{in_place, in_rounds};
use super::{DRA_GROUP, Kind, Server, body, v1beta1};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::threads::tell;
use crate::kube::DEFAULT_NAMESPACE;
use crate::kube::json::text;

/// An object keeps these, whatever its manifest says. Grants depend on the finalizers.
const KEPT_METADATA: [&str; 4] = ["uid", "resourceVersion", "finalizers", "ownerReferences"];

pub struct Manifest {
    /// How errors refer to it.
    pub title: String,
    key: Key,
    content: Value,
}

/// The namespaces that a file defines, as they will be.
type Namespaces = HashMap<String, Arc<Object>>;

impl Kind {
    /// The kinds besides the storage kinds that `nodeplug apply`, `get` and `delete` know.
    pub fn for_commands() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.iter().copied().filter(|kind| kind.group() == DRA_GROUP || *kind == Self::Namespace)
    }
}

impl Manifest {
    /// `place` says where the document is in its file.
    pub fn read(place: &str, kind: Kind, content: Value) -> Result<Self, Invalid> {
        let name = clipped(content["metadata"]["name"].as_str().unwrap_or("without a name"));
        let title = format!("{} ({} {name})", clipped(place), kind.name());
        let content = checked(kind, content).map_err(|error| Invalid(format!("{title}: {error}")))?;
        Ok(Self { title, key: Key::of(kind, &content), content })
    }

    fn of_namespace(name: &str) -> Self {
        let content = json!({ "metadata": { "name": name } });
        Self { title: format!("the namespace {}", clipped(name)), key: Key::of_namespace(name), content }
    }

    fn result(&self, word: &str) -> String {
        format!("{} {} {word}", self.key.kind.singular(), self.key.label())
    }

    fn refused(&self, refusal: &Refusal) -> Invalid {
        Invalid(format!("{}: {}", self.title, refusal.faults()))
    }
}

fn checked(kind: Kind, mut content: Value) -> Result<Value, Refusal> {
    v1beta1::upgrade(kind, &mut content);
    let api_version = text(&content["apiVersion"]).to_owned();
    if !kind.versions().iter().any(|version| kind.api_version(version) == api_version) {
        let advice = format!(
            "apiVersion: a {} needs {}; write it in that version",
            kind.name(),
            kind.api_version("v1")
        );
        return Err(Refusal::bad_request(advice));
    }
    let namespace = Some(text(&content["metadata"]["namespace"])).filter(|it| !it.is_empty());
    let namespace = namespace.unwrap_or(DEFAULT_NAMESPACE).to_owned();
    let target = Target { kind, api_version, namespace, name: String::new(), is_status: false };
    let strictly = Request::new("PUT", "?fieldValidation=Strict", JSON, &[]);
    let mut content = in_place(body::check(content, &strictly, &target)?, &target)?.content;
    if content["metadata"]["name"].is_null() {
        return Err(Refusal::bad_request("metadata.name: it is missing; set it"));
    }
    remove_fields(&mut content["metadata"], &KEPT_METADATA);
    Ok(content)
}

impl Server {
    /// Finds what would keep a file from being applied, or else returns the lines that applying it would. It changes
    /// nothing.
    pub fn check_manifests(&self, file: &[Manifest]) -> Result<Vec<String>, Invalid> {
        let mut namespaces = Namespaces::new();
        let missing = self.missing_namespaces(file)?;
        let (first, second) = in_order(file, &missing);
        let mut results = Vec::new();
        for manifest in first.into_iter().chain(second) {
            let write = self.plan(manifest, &namespaces).map_err(|refusal| manifest.refused(&refusal))?;
            results.push(manifest.result(outcome_word(write.as_ref())));
            if let Some(Write { key: Key { kind: Kind::Namespace, path }, content: Some(content), .. }) =
                write
            {
                namespaces.insert(path.to_string(), Object::new(Kind::Namespace, content, 0).into());
            }
        }
        Ok(results)
    }

    /// Creates or replaces the objects, and any namespace that they lack. Returns a line on each.
    pub fn apply_manifests(&self, file: &[Manifest]) -> Result<Vec<String>, Invalid> {
        let missing = self.missing_namespaces(file)?;
        let (namespaces, others) = in_order(file, &missing);
        Ok([self.apply_together(&namespaces)?, self.apply_together(&others)?].concat())
    }

    /// Returns whether the object is gone, and not only marked.
    pub fn delete_by_key(&self, key: &Key) -> Result<bool, Refusal> {
        self.delete_object(key, &Options::default())?;
        Ok(self.find(key)?.is_none())
    }

    fn missing_namespaces(&self, file: &[Manifest]) -> Result<Vec<Manifest>, Invalid> {
        let used = file.iter().filter(|manifest| manifest.key.kind.is_namespaced());
        let used: BTreeMap<_, _> = used.map(|manifest| (manifest.key.namespace(), manifest)).collect();
        let mut missing = Vec::new();
        for (name, user) in used {
            if self.find(&Key::of_namespace(name)).map_err(|refusal| user.refused(&refusal))?.is_none() {
                missing.push(Manifest::of_namespace(name));
            }
        }
        Ok(missing)
    }

    /// Sends all writes before it waits for any, so that they share their commits.
    fn apply_together(&self, manifests: &[&Manifest]) -> Result<Vec<String>, Invalid> {
        let mut sent = Vec::new();
        for manifest in manifests {
            let write =
                self.plan(manifest, &Namespaces::new()).map_err(|refusal| manifest.refused(&refusal))?;
            let word = outcome_word(write.as_ref());
            let (reply, outcome) = bounded(1);
            if let Some(write) = write {
                tell(&self.owner, Message::Write(write, self.storing, reply));
            }
            sent.push((manifest, word, outcome));
        }
        let mut results = Vec::new();
        for (manifest, word, outcome) in sent {
            let word = match outcome.recv() {
                Ok(Outcome::Outdated) => self.apply_alone(manifest),
                Ok(Outcome::Refused(refusal)) => Err(refusal),
                Ok(Outcome::Done(_)) | Err(_) => Ok(word),
            };
            let word = word.map_err(|refusal| manifest.refused(&refusal))?;
            results.push(manifest.result(word));
        }
        Ok(results)
    }

    fn apply_alone(&self, manifest: &Manifest) -> Result<&'static str, Refusal> {
        in_rounds(&manifest.key, || {
            let write = self.plan(manifest, &Namespaces::new())?;
            let word = outcome_word(write.as_ref());
            let Some(write) = write else { return Ok(Some(word)) };
            Ok(self.commit(write)?.map(|_| word))
        })
    }

    /// Returns `None` if the object is as the manifest says.
    fn plan(&self, manifest: &Manifest, planned: &Namespaces) -> Result<Option<Write>, Refusal> {
        let key = manifest.key.clone();
        let namespace = match planned.get(key.namespace()) {
            Some(planned) => Some(planned.clone()),
            None => self.open_namespace_of(&key)?,
        };
        let namespace = || namespace.clone();
        let context = self.context(&namespace);
        let mut new = manifest.content.clone();
        let Some(stored) = self.find(&key)? else {
            rules::prepare_new(key.kind, &mut new, &context)?;
            return Ok(Some(Write { key, based_on: None, content: Some(new) }));
        };
        if stored.is_being_deleted {
            return Err(Refusal::bad_request("it is being deleted; apply it again once it is gone"));
        }
        let old = stored.content();
        for field in KEPT_METADATA {
            copy_field(&old["metadata"], &mut new["metadata"], field);
        }
        rules::prepare_change(&key, &old, &mut new, false, &context)?;
        Ok((new != old).then_some(Write { key, based_on: Some(stored.version), content: Some(new) }))
    }
}

/// Returns the namespaces, and then the rest. Of several manifests for one object, the last counts, as with kubectl.
fn in_order<'a>(file: &'a [Manifest], missing: &'a [Manifest]) -> (Vec<&'a Manifest>, Vec<&'a Manifest>) {
    let all = || missing.iter().chain(file);
    let last: BTreeMap<_, _> = all().map(|manifest| (&manifest.key, manifest)).collect();
    let counting = all().filter(|manifest| std::ptr::eq(last[&manifest.key], *manifest));
    counting.partition(|manifest| manifest.key.kind == Kind::Namespace)
}

fn outcome_word(write: Option<&Write>) -> &'static str {
    match write {
        None => "unchanged",
        Some(Write { based_on: None, .. }) => "created",
        Some(_) => "configured",
    }
}
