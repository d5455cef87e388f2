//! Which grants hold each claim, which may be a volume claim or a resource claim.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

/// Grants are keyed by UID, so that a later grant with the same name does not inherit a hold.
pub struct Holds<Claim, Grant> {
    grants: HashMap<Claim, BTreeMap<String, Grant>>,
    claims: HashMap<String, Vec<Claim>>,
}

impl<Claim, Grant> Default for Holds<Claim, Grant> {
    fn default() -> Self {
        Self { grants: HashMap::new(), claims: HashMap::new() }
    }
}

impl<Claim: Clone + Eq + Hash, Grant: Clone> Holds<Claim, Grant> {
    pub fn add(&mut self, uid: &str, grant: &Grant, claims: &[Claim]) {
        for claim in claims {
            self.grants.entry(claim.clone()).or_default().insert(uid.to_owned(), grant.clone());
        }
        self.claims.insert(uid.to_owned(), claims.to_vec());
    }

    pub fn of(&self, claim: &Claim) -> impl Iterator<Item = &Grant> + use<'_, Claim, Grant> {
        self.grants.get(claim).into_iter().flat_map(BTreeMap::values)
    }

    /// Removes the grant, and returns the claims that it held.
    pub fn remove(&mut self, uid: &str) -> Vec<Claim> {
        let claims = self.claims.remove(uid).unwrap_or_default();
        for claim in &claims {
            let Some(grants) = self.grants.get_mut(claim) else { continue };
            grants.remove(uid);
            if grants.is_empty() {
                self.grants.remove(claim);
            }
        }
        claims
    }
}
