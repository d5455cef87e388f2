//! Which secrets a member's claim or snapshot may have a driver use.

use super::catalog::Catalog;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::OWNER;
use crate::storage::objects::{Claim, Key, Owned, SecretUse, Volume};

/// Checks that a member's claim may use the volume's secrets.
pub fn check_secrets(catalog: &Catalog, claim: &Claim, volume: &Volume) -> Result<(), Unmet> {
    let Some(member) = claim.member() else { return Ok(()) };
    // An administrator has chosen the secrets of a volume that they applied.
    let class = catalog.class_of(claim).filter(|_| volume.is_provisioned());
    for (purpose, _) in SecretUse::ALL {
        let Some(key) = volume.secret(purpose) else { continue };
        let has_chosen_it = class.is_some_and(|class| class.lets_member_choose_secret(purpose, claim));
        check_secret(catalog, &key, member, has_chosen_it)?;
    }
    Ok(())
}

/// A secret with an owner serves only that member. A secret without an owner serves every member, unless the member
/// has chosen it by the name, the namespace or an annotation of their object.
pub fn check_secret(catalog: &Catalog, key: &Key, member: u32, has_chosen_it: bool) -> Result<(), Unmet> {
    let owner = catalog.get(key).and_then(|secret| secret.metadata().owner());
    if owner.map_or(!has_chosen_it, |owner| owner == member) {
        return Ok(());
    }
    Err(Unmet(format!(
        "the {key} is missing, or is not user {member}'s; root can apply it with the annotation {OWNER}: \"{member}\""
    )))
}
