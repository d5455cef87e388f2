//! Applying, listing and deleting the DRA kinds and namespaces.

use serde_json::Value;

use super::Control;
use crate::base::error::{Denied, Invalid};
use crate::base::linux::users::is_admin;
use crate::dra::NO_CLUSTER;
use crate::kube::server::{Key, Kind, Manifest, Server};
use crate::kube::{ApiError, ApiPath, Cluster, NOT_FOUND};
use crate::rpc::protos::control::Document;
use crate::rpc::{Code, Status};

/// The documents of one file, by who keeps their objects.
#[derive(Default)]
pub struct Sorted<'a> {
    pub for_binder: Vec<&'a Document>,
    pub for_api: Vec<Manifest>,
    /// The lines that applying `for_api` would give.
    pub expected: Vec<String>,
    pub warnings: Vec<String>,
}

impl Control {
    /// Returns the built-in API server, if this user may change its objects.
    pub(super) fn server_for(&self, uid: u32) -> Result<&Server, Denied> {
        let cluster = self.cluster.as_ref().ok_or_else(|| Denied(NO_CLUSTER.to_owned()))?;
        let in_cluster =
            || Denied("with --kubeconfig these objects are the cluster's; use kubectl for this".to_owned());
        let server = cluster.built_in().ok_or_else(in_cluster)?;
        if !is_admin(uid) {
            return Err(Denied(
                "only root and the daemon's user may define or delete it; run this with sudo".to_owned(),
            ));
        }
        Ok(server)
    }

    /// Reads and checks the documents that are for the API. If the user cannot apply those, they are left out, so that
    /// the storage objects beside them can still be applied.
    pub(super) fn sort_documents<'a>(
        &self,
        uid: u32,
        documents: &'a [Document],
    ) -> Result<Sorted<'a>, Invalid> {
        let server = self.server_for(uid);
        let mut sorted = Sorted::default();
        for document in documents {
            let place = &document.place;
            match (api_kind_of(document), &server) {
                (None, _) => sorted.for_binder.push(document),
                (Some(kind), Ok(_)) => {
                    let content = serde_json::from_str(&document.json);
                    let content = content.map_err(|cause| Invalid(format!("{place}: {cause}")))?;
                    sorted.for_api.push(Manifest::read(place, kind, content)?);
                }
                (Some(kind), Err(why)) => {
                    sorted.warnings.push(format!("{place}: a {} is left out: {why}", kind.name()))
                }
            }
        }
        match server {
            Ok(server) => {
                server.check_manifests(&sorted.for_api).map(|expected| Sorted { expected, ..sorted })
            }
            Err(why) if sorted.for_binder.is_empty() && !documents.is_empty() => Err(Invalid(why.0)),
            Err(_) => Ok(sorted),
        }
    }

    /// Returns a notice if the object is not gone yet.
    pub(super) fn delete_api_object(
        &self,
        uid: u32,
        kind: Kind,
        label: &str,
    ) -> Result<Option<String>, Status> {
        let key = Key::parse(kind, label)?;
        match self.server_for(uid)?.delete_by_key(&key) {
            Ok(true) => Ok(None),
            Ok(false) => Ok(Some(format!(
                "the {} {} is still in use; it goes once its grants are released and its finalizers are removed",
                kind.singular(),
                key.label()
            ))),
            Err(refusal) if refusal.code == NOT_FOUND => Err(missing(&key)),
            Err(refusal) => Err(Status::new(Code::FAILED_PRECONDITION, refusal)),
        }
    }

    /// Lists the object of this label, or all objects of the kind that the user may see if `label` is empty.
    pub(super) fn api_objects(&self, uid: u32, kind: Kind, label: &str) -> Result<Vec<String>, Status> {
        let cluster =
            self.cluster.as_ref().ok_or_else(|| Status::new(Code::FAILED_PRECONDITION, NO_CLUSTER))?;
        let only = (!label.is_empty()).then(|| Key::parse(kind, label)).transpose()?;
        if let Some(key) = only.as_ref().filter(|_| kind.is_namespaced()) {
            cluster.check_access(uid, key.namespace())?;
        }
        // A server may have the kind only in an older version, or not at all.
        let mut attempts =
            kind.versions().iter().map(|version| list_visible(cluster, uid, kind, version, only.as_ref()));
        let listed = attempts.find(|result| !result.as_ref().is_err_and(|error| error.is(NOT_FOUND)));
        let objects = listed.transpose().map_err(|error| Status::new(Code::FAILED_PRECONDITION, error))?;
        match (objects.unwrap_or_default(), only) {
            (objects, Some(key)) if objects.is_empty() => Err(missing(&key)),
            (objects, _) => Ok(objects),
        }
    }
}

fn list_visible(
    cluster: &Cluster,
    uid: u32,
    kind: Kind,
    version: &str,
    only: Option<&Key>,
) -> Result<Vec<String>, ApiError> {
    let api_version = kind.api_version(version);
    let mut path = ApiPath::new(&api_version, &kind.plural());
    if let Some(key) = only {
        path = path.within(key.namespace()).with_field("metadata.name", key.name());
    }
    let read = |json: &str| {
        let mut object = serde_json::Map::new();
        object.insert("apiVersion".to_owned(), api_version.as_str().into());
        object.insert("kind".to_owned(), kind.name().into());
        object.append(&mut serde_json::from_str(json)?);
        let object = Value::from(object);
        let is_visible =
            !kind.is_namespaced() || cluster.check_access(uid, Key::of(kind, &object).namespace()).is_ok();
        Ok(is_visible.then(|| object.to_string()))
    };
    Ok(cluster.api.list(&path, read)?.items.into_iter().flatten().collect())
}

/// Finds a kind by the name that clients send, which is its plural.
pub fn api_kind_named(plural: &str) -> Option<Kind> {
    Kind::for_commands().find(|kind| kind.plural() == plural)
}

fn api_kind_of(document: &Document) -> Option<Kind> {
    #[derive(serde::Deserialize)]
    struct Head {
        kind: String,
    }
    let Head { kind: name } = serde_json::from_str(&document.json).ok()?;
    Kind::for_commands().find(|kind| kind.name() == name)
}

fn missing(key: &Key) -> Status {
    let message = format!(
        "there is no {} {}; `nodeplug get {}` lists those there are",
        key.kind.singular(),
        key.label(),
        key.kind.plural()
    );
    Status::new(Code::NOT_FOUND, message)
}
