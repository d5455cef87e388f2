//! Shows the storage objects through the API, and passes changes to them on to the binder, which keeps them.
//!
//! The server has copies only of the kinds that a client has asked for.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_channel::bounded;
use serde_json::Value;

use super::core::Write;
use super::error::Refusal;
use super::object::{Key, Object, remove_fields};
use super::owner::Message;
use super::writes::Written;
use super::{Kind, Server};
use crate::base::threads::tell;

/// The metadata that the binder does not keep.
const DROPPED_METADATA: [&str; 2] = ["finalizers", "ownerReferences"];

/// Gets each object that is stored, with its JSON, and each that is deleted. It must not block.
pub type CopyListener = Box<dyn Fn(Vec<(Key, Option<Value>)>) + Send>;

/// The binder, as the built-in API server uses it.
pub trait Storage: Send + Sync {
    /// Passes all objects of the kind to `listener` before it returns, and from then on each change once it is
    /// durable. It does nothing if the kind has a listener.
    fn follow(&self, kind: Kind, listener: CopyListener) -> Result<(), Refusal>;

    /// Creates or replaces the object, or with `is_dry_run` only checks it. Returns warnings.
    fn apply(&self, object: &Value, is_dry_run: bool) -> Result<Vec<String>, Refusal>;

    fn delete(&self, key: &Key) -> Result<(), Refusal>;
}

impl Server {
    /// Returns once the copies of this kind have all that the binder has acknowledged so far.
    pub(super) fn catch_up_with_storage(&self, kind: Kind) -> Result<(), Refusal> {
        let bit = 1 << kind as u32;
        if let Some(storage) =
            self.shared.storage.as_ref().filter(|_| self.shared.followed_kinds.load(SeqCst) & bit == 0)
        {
            let owner = self.owner.clone();
            storage.follow(kind, Box::new(move |copies| tell(&owner, Message::Copies(copies))))?;
            self.shared.followed_kinds.fetch_or(bit, SeqCst);
        }
        self.flush();
        Ok(())
    }

    /// Returns `None` if the object has changed meanwhile. These writes run one at a time, so that of two clients
    /// that have read the same version, only one succeeds.
    pub(super) fn put_storage_object(
        &self,
        write: Write,
        is_dry_run: bool,
    ) -> Result<Option<Written>, Refusal> {
        let (reply, result) = bounded(1);
        let server = self.clone();
        let work = move || server.apply_unless_changed(write, is_dry_run);
        self.shared.storage_writer.run(work, move |written| tell(&reply, written));
        result.recv().map_err(Refusal::internal)?.map_err(Refusal::internal)?
    }

    fn apply_unless_changed(&self, write: Write, is_dry_run: bool) -> Result<Option<Written>, Refusal> {
        let Write { key, based_on, content } = write;
        self.flush();
        if self.find(&key)?.map(|object| object.version) != based_on {
            return Ok(None);
        }
        let mut content = content.unwrap_or_default();
        content["kind"] = key.kind.name().into();
        content["apiVersion"] = key.kind.api_version("v1").into();
        // The binder would take an object with a version for one that was exported from a cluster.
        remove_fields(&mut content["metadata"], &["resourceVersion"]);
        let mut warnings = self.storage()?.apply(&content, is_dry_run)?;

        self.flush();
        let object = match is_dry_run {
            true => Arc::new(Object::new(key.kind, content.clone(), based_on.unwrap_or_default())),
            false => self.require(&key)?,
        };
        let kept = object.content();
        let dropped =
            DROPPED_METADATA.iter().filter(|name| content["metadata"][name] != kept["metadata"][name]);
        warnings.extend(dropped.map(|name| format!("metadata.{name} of a storage object cannot be set")));
        Ok(Some(Written { object, is_new: false, warnings }))
    }

    fn storage(&self) -> Result<&dyn Storage, Refusal> {
        self.shared.storage.as_deref().ok_or_else(Refusal::not_served)
    }

    /// Returns whether the object is gone, and not only marked.
    pub(super) fn delete_storage_object(&self, key: &Key) -> Result<bool, Refusal> {
        self.storage()?.delete(key)?;
        self.flush();
        Ok(self.find(key)?.is_none())
    }
}
