//! Which secrets a member's claim may have a driver use.

use super::catalog::Catalog;
use crate::kube::Annotated;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::OWNER;
use crate::storage::objects::{Claim, SecretUse, Volume};

/// Checks that a member's claim may use the volume's secrets. A secret with an owner serves only that member's
/// claims. A secret without an owner serves all claims, unless the claim itself has chosen the secret by its name,
/// its namespace or an annotation.
pub fn check_secrets(catalog: &Catalog, claim: &Claim, volume: &Volume) -> Result<(), Unmet> {
    let Some(member) = claim.member() else { return Ok(()) };
    // An administrator has chosen the secrets of a volume that they applied.
    let class = catalog.class_of(claim).filter(|_| volume.is_provisioned());
    for (purpose, _) in SecretUse::ALL {
        let Some(key) = volume.secret(purpose) else { continue };
        let owner =
            catalog.get(&key).and_then(|secret| secret.metadata().annotation(OWNER)?.parse::<u32>().ok());
        let is_allowed = match owner {
            Some(owner) => owner == member,
            None => !class.is_some_and(|class| class.lets_member_choose_secret(purpose, claim)),
        };
        if !is_allowed {
            return Err(Unmet(format!(
                "the {key} is missing, or is not user {member}'s; root can apply it with the annotation {OWNER}: \"{member}\""
            )));
        }
    }
    Ok(())
}
