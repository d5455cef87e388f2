//! The grants that hold each volume claim, and which grants may share a claim.

use std::collections::HashSet;
use std::sync::Arc;

use crate::kube::Annotated;
use crate::rpc::Failure;
use crate::storage::objects::annotation::USED_BY;
use crate::storage::objects::{AccessMode, Claim, Key};
use crate::storage::volumes::Consumer;

#[derive(Default)]
pub struct Holds {
    grants: crate::base::holds::Holds<Key, Consumer>,
    /// The claims that a grant was refused because another grant had them.
    contested: HashSet<Key>,
}

impl Holds {
    pub fn add(&mut self, consumer: &Consumer, claims: &[Key]) {
        self.grants.add(&consumer.uid, consumer, claims);
    }

    /// The names of the grants that hold the claim.
    pub fn of(&self, claim: &Key) -> impl Iterator<Item = &String> + use<'_> {
        self.grants.of(claim).map(|grant| &grant.name)
    }

    pub fn is_held(&self, claim: &Key) -> bool {
        self.of(claim).next().is_some()
    }

    /// Removes a grant. Returns its claims, and whether a grant that was refused one of them might get it.
    pub fn remove(&mut self, grant: &str, was_granted: bool) -> (Vec<Key>, bool) {
        let claims = self.grants.remove(grant);
        let mut was_contested = false;
        for claim in &claims {
            was_contested |= self.contested.remove(claim);
        }
        // Only a request that was granted counts. Otherwise two requests that keep failing would wake each other
        // without end.
        (claims, was_contested && was_granted)
    }

    pub fn check_sharing(&mut self, consumer: &Consumer, claim: &Claim) -> Result<(), Failure> {
        let key = claim.key();
        let is_exclusive = claim.modes().widest() == AccessMode::ReadWriteOncePod;
        let mut others = self.grants.of(&key).filter(|other| other.uid != consumer.uid);
        let conflict = others.find_map(|Consumer { name, group, .. }| {
            match group.filter(|group| consumer.group.is_some_and(|wanted| wanted != *group)) {
                _ if is_exclusive => {
                    Some(format!("is ReadWriteOncePod, and the grant {name} has it; release that first"))
                }
                // After a change of group, the other grant's containers would lose access to their files.
                Some(group) => Some(format!(
                    "belongs to group {group} for the grant {name}; use that --fs-group, or none"
                )),
                None => None,
            }
        });
        drop(others);
        let Some(conflict) = conflict else { return Ok(()) };
        self.contested.insert(key.clone());
        Err(Failure::postponed(format!("the {key} {conflict}")))
    }

    /// Adds the names of the claim's grants as an annotation, for clients to see.
    pub fn annotate(&self, claim: &mut Arc<Claim>) {
        let grants: Vec<_> = self.of(&claim.key()).map(String::as_str).collect();
        if !grants.is_empty() {
            Arc::make_mut(claim).0.metadata.annotate(USED_BY, grants.join(","));
        }
    }
}
