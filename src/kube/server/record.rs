//! The objects of the built-in API server, as the store holds them. Every later release must read these records.
//!
//! A record is named `PLURAL/NAMESPACE/NAME` or `PLURAL/NAME`. It is the object's JSON, without its kind and version.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use super::Kind;
use super::object::{Key, Object};
use crate::kube::{IN_USE, node_behind};
use crate::store::{Change, Contents, Table};

pub struct Stored(pub(super) Vec<Object>);

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        let kinds: Vec<_> = Kind::ALL.iter().map(|kind| (kind.plural(), *kind)).collect();
        let parse = |name: &str, record: String| {
            let (plural, _) = name.split_once('/')?;
            let (_, kind) = kinds.iter().find(|(known, _)| known == plural)?;
            Object::from_record(*kind, record).filter(|object| row_name(&object.key) == name)
        };
        let read_row = |(name, record): (String, String)| {
            parse(&name, record).with_context(|| format!("the record {name:?} of the API is not valid"))
        };
        Ok(Self(contents.rows(Table::Api)?.into_iter().map(read_row).collect::<Result<_>>()?))
    }

    /// The names of the nodes that have marked a resource claim as in use.
    pub fn nodes_with_claims(&self) -> BTreeSet<String> {
        #[derive(Deserialize)]
        struct Claim {
            metadata: ObjectMeta,
        }
        let claims = self.0.iter().filter(|object| object.key.kind == Kind::ResourceClaim);
        let claims = claims.filter_map(|object| serde_json::from_str::<Claim>(&object.json).ok());
        let finalizers = claims.flat_map(|claim| claim.metadata.finalizers.unwrap_or_default());
        finalizers.filter_map(|finalizer| node_behind(&finalizer, IN_USE).map(str::to_owned)).collect()
    }
}

pub fn row_name(key: &Key) -> String {
    format!("{}/{}", key.kind.plural(), key.path)
}

/// Returns the change that gives a restored store the resource claims that are prepared on this machine. Their
/// drivers read them again whenever they prepare them.
pub fn keep_prepared_claims(mirror: &Contents) -> Result<Change> {
    let prepared = mirror.rows(Table::Claims)?.into_iter();
    let prepared = prepared.map(|(path, _)| row_name(&Key { kind: Kind::ResourceClaim, path: path.into() }));
    let prepared: HashSet<_> = prepared.collect();
    let rows = mirror.rows(Table::Api)?.into_iter().filter(|(name, _)| prepared.contains(name));
    Ok(Change::Write(Table::Api, rows.map(|(name, record)| (name, Some(record))).collect()))
}
