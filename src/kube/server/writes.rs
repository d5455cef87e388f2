//! Creates, updates and patches, on the thread of the request.
//!
//! A write reads the object, works out the new one, and has the owner store that unless the object has changed
//! meanwhile. If it has, the write starts over. So the work on a large object holds up no other client.

use std::sync::Arc;

use crossbeam_channel::bounded;
use serde_json::Value;

use super::body::{self, Submitted};
use super::core::{Outcome, Write};
use super::error::Refusal;
use super::object::{Key, Object, remove_fields};
use super::owner::Message;
use super::patch::Patch;
use super::request::{JSON, Reply, Request, Target};
use super::rules::{self, Context};
use super::{Kind, Server};
use crate::base::threads::tell;
use crate::kube::json::text;

/// How often a write starts over before its client is told of the conflict.
const MAX_ROUNDS: usize = 64;
/// A generated name has this much room for its prefix, and then five random characters.
const MAX_PREFIX_BYTES: usize = 58;
/// These spell no words.
const NAME_CHARACTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

/// The result of a write, as its client sees it.
pub struct Written {
    pub object: Arc<Object>,
    pub is_new: bool,
    pub warnings: Vec<String>,
}

impl Server {
    pub(super) fn create(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let is_dry_run = request.is_dry_run()?;
        let submitted = in_place(body::read_object(request, target)?, target)?;
        Ok(self.create_object(target.kind, submitted, is_dry_run)?.into_reply(target))
    }

    pub(super) fn update(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let is_dry_run = request.is_dry_run()?;
        let Submitted { content, warnings } = in_place(body::read_object(request, target)?, target)?;
        let submitted = || Submitted { content: content.clone(), warnings: warnings.clone() };
        let written = if target.kind.is_created_by_update() && self.find(&target.key())?.is_none() {
            let mut new = submitted();
            new.content["metadata"]["resourceVersion"].take();
            self.create_object(target.kind, new, is_dry_run)?
        } else {
            self.change_object(target, is_dry_run, |_| Ok(submitted()))?
        };
        Ok(written.into_reply(target))
    }

    pub(super) fn patch(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let is_dry_run = request.is_dry_run()?;
        let patch = Patch::read(request)?;
        let written = self.change_object(target, is_dry_run, |old| {
            let mut content = old.clone();
            content["kind"] = target.kind.name().into();
            content["apiVersion"] = target.api_version.as_str().into();
            patch.apply(&mut content, target.kind.schema())?;
            let patched = body::check(content, request, target).map_err(Refusal::unprocessable)?;
            in_place(patched, target)
        })?;
        Ok(written.into_reply(target))
    }

    pub(super) fn create_object(
        &self,
        kind: Kind,
        submitted: Submitted,
        is_dry_run: bool,
    ) -> Result<Written, Refusal> {
        let Submitted { content, warnings } = submitted;
        let needs_name = text(&content["metadata"]["name"]).is_empty();
        // A commit is refused if the name is taken. So the first round need not look, unless it commits nothing.
        let mut may_be_taken = is_dry_run || kind.is_storage();
        let written = in_rounds(&Key::of(kind, &content), || {
            let mut content = content.clone();
            let prefix = text(&content["metadata"]["generateName"]);
            if needs_name && !prefix.is_empty() {
                content["metadata"]["name"] = generated_name(prefix).into();
            }
            let key = Key::of(kind, &content);
            let namespace = self.open_namespace_of(&key)?;
            rules::prepare_new(kind, &mut content, &self.context(&|| namespace.clone()))?;
            if !text(&content["metadata"]["resourceVersion"]).is_empty() {
                return Err(Refusal::internal("resourceVersion should not be set on objects to be created"));
            }
            if may_be_taken && self.find(&key)?.is_some() {
                return if needs_name { Ok(None) } else { Err(Refusal::already_exists(&key)) };
            }
            may_be_taken = true;
            self.put(Write { key, based_on: None, content: Some(content) }, is_dry_run)
        })?;
        if kind == Kind::Event && !is_dry_run {
            self.forget_old_events()?;
        }
        Ok(Written { is_new: true, warnings: [warnings, written.warnings].concat(), ..written })
    }

    /// `change` gets the object as it is, and returns it as the client wants it.
    pub(super) fn change_object(
        &self,
        target: &Target,
        is_dry_run: bool,
        change: impl Fn(&Value) -> Result<Submitted, Refusal>,
    ) -> Result<Written, Refusal> {
        let key = target.key();
        in_rounds(&key, || self.change_stored(self.require(&key)?, target, is_dry_run, &change))
    }

    /// Returns `None` if the object is no longer as `stored`.
    fn change_stored(
        &self,
        stored: Arc<Object>,
        target: &Target,
        is_dry_run: bool,
        change: impl Fn(&Value) -> Result<Submitted, Refusal>,
    ) -> Result<Option<Written>, Refusal> {
        let key = target.key();
        let old = stored.content();
        let Submitted { content: mut new, warnings } = change(&old)?;
        let namespace = || self.find(&Key::of_namespace(key.namespace())).ok().flatten();
        rules::prepare_change(&key, &old, &mut new, target.is_status, &self.context(&namespace))?;
        if new == old {
            return Ok(Some(Written { object: stored, is_new: false, warnings }));
        }
        let written = if stored.is_being_deleted && self.may_go(&key, &new)? {
            let last = Arc::new(Object::new(key.kind, new, stored.version));
            let is_removed = is_dry_run || self.remove(&stored)?;
            is_removed.then(|| Written { object: last, is_new: false, warnings: Vec::new() })
        } else {
            self.put(Write { key, based_on: Some(stored.version), content: Some(new) }, is_dry_run)?
        };
        Ok(written.map(|written| Written { warnings: [warnings, written.warnings].concat(), ..written }))
    }

    /// Returns `None` if the object has changed meanwhile.
    fn put(&self, write: Write, is_dry_run: bool) -> Result<Option<Written>, Refusal> {
        let kind = write.key.kind;
        let written = |object| Written { object, is_new: false, warnings: Vec::new() };
        match write {
            _ if kind.is_storage() => self.put_storage_object(write, is_dry_run),
            Write { based_on, content: Some(content), .. } if is_dry_run => {
                Ok(Some(written(Object::new(kind, content, based_on.unwrap_or_default()).into())))
            }
            _ => Ok(self.commit(write)?.map(written)),
        }
    }

    /// Returns once the write is durable, or `None` if the object has changed meanwhile. It waits with no deadline,
    /// since giving up would leave it unknown whether the write was made.
    pub(super) fn commit(&self, write: Write) -> Result<Option<Arc<Object>>, Refusal> {
        let (reply, outcome) = bounded(1);
        tell(&self.owner, Message::Write(write, self.storing, reply));
        match outcome.recv().map_err(Refusal::internal)? {
            Outcome::Done(object) => Ok(Some(object)),
            Outcome::Outdated => Ok(None),
            Outcome::Refused(refusal) => Err(refusal),
        }
    }

    /// Returns the namespace of a new object, or `None` for a kind without namespaces.
    pub(super) fn open_namespace_of(&self, key: &Key) -> Result<Option<Arc<Object>>, Refusal> {
        if !key.kind.is_namespaced() {
            return Ok(None);
        }
        let namespace = self.require(&Key::of_namespace(key.namespace()))?;
        if namespace.is_being_deleted {
            let why = format!("the namespace {} is being deleted; wait until it is gone", key.namespace());
            return Err(Refusal::forbidden(key, &why));
        }
        Ok(Some(namespace))
    }

    pub(super) fn context<'a>(&self, namespace: &'a dyn Fn() -> Option<Arc<Object>>) -> Context<'a> {
        Context { namespace, check_selector: self.shared.check_selector }
    }
}

impl Written {
    fn into_reply(self, target: &Target) -> Reply {
        Reply::Whole {
            code: if self.is_new { 201 } else { 200 },
            content_type: JSON,
            body: self.object.typed_json(&target.api_version),
            warnings: self.warnings,
        }
    }
}

/// Repeats `attempt` for as long as it returns `None`, which means that others were quicker.
pub fn in_rounds<T>(
    key: &Key,
    mut attempt: impl FnMut() -> Result<Option<T>, Refusal>,
) -> Result<T, Refusal> {
    for _ in 0..MAX_ROUNDS {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
    }
    Err(Refusal::modified(key))
}

/// Checks that the object is the one that the path names, and gives it the path's namespace.
pub fn in_place(mut submitted: Submitted, target: &Target) -> Result<Submitted, Refusal> {
    let metadata = &mut submitted.content["metadata"];
    let differs = |what| {
        Refusal::bad_request(format!("the object's {what} is not the one in the path; correct either"))
    };
    if !target.name.is_empty() && text(&metadata["name"]) != target.name {
        return Err(differs("name"));
    }
    if !target.kind.is_namespaced() {
        remove_fields(metadata, &["namespace"]);
    } else if ["", &target.namespace].contains(&text(&metadata["namespace"])) {
        metadata["namespace"] = target.namespace.as_str().into();
    } else {
        return Err(differs("namespace"));
    }
    Ok(submitted)
}

fn generated_name(prefix: &str) -> String {
    let suffix = (0..5).filter_map(|_| fastrand::choice(NAME_CHARACTERS)).map(|byte| char::from(*byte));
    prefix.chars().take(MAX_PREFIX_BYTES).chain(suffix).collect()
}
