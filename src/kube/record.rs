//! Who this daemon is in its cluster, as the store holds it. Every later release must read this record.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::new_uid;
use crate::store::{Contents, Store, Table};

#[derive(Clone, Serialize, Deserialize)]
struct Member {
    node: String,
    /// The name under which this daemon holds its Lease.
    holder: String,
}

pub struct Stored {
    member: Option<Member>,
    pub has_marks: bool,
}

impl Stored {
    /// `has_marks` says that a stored grant holds claims of the cluster.
    pub fn read(contents: &Contents, has_marks: bool) -> Result<Self> {
        Ok(Self {
            member: contents.records(Table::Cluster, |record| serde_json::from_str(record))?.pop(),
            has_marks,
        })
    }

    pub(super) fn holder(&self, node: &str, store: &Store) -> Result<String> {
        let holder = match self.member.clone() {
            Some(member) if member.node == node => return Ok(member.holder),
            // The marks on the held claims bear the old name, so they would count as another node's forever.
            Some(Member { node: old, .. }) if self.has_marks => bail!(
                "grants hold claims as the node {old}, and the name is now {node}; start with --node-name={old}, \
                 and release them before you change it"
            ),
            Some(member) => member.holder,
            None => format!("nodeplug-{}", new_uid()),
        };
        let member = Member { node: node.to_owned(), holder };
        store.write(Table::Cluster, vec![("member".to_owned(), Some(serde_json::to_string(&member)?))])?;
        Ok(member.holder)
    }
}
