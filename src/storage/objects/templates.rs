//! Fills in the templates by which a class names a secret, such as `${pvc.name}-key`.

use super::{Claim, Key, Kind, Snapshot};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::Annotated;

/// No object has a longer name, so filling in a template stops there.
const MAX_NAME_BYTES: usize = 253;

/// What the templates in a secret's name are filled from.
#[derive(Clone, Copy)]
pub enum Naming<'a> {
    Claim(&'a Claim),
    /// For checking a class, before it has a claim.
    AnyClaim,
    Snapshot(&'a Snapshot),
    AnySnapshot,
}

pub fn secret_key(name: &str, namespace: &str, naming: Naming) -> Result<Key, Invalid> {
    let tokens: &[&str] = match naming {
        Naming::Claim(_) | Naming::AnyClaim => {
            &["pv.name", "pvc.namespace", "pvc.name", "pvc.annotations['KEY']"]
        }
        Naming::Snapshot(_) | Naming::AnySnapshot => {
            &["volumesnapshotcontent.name", "volumesnapshot.namespace", "volumesnapshot.name"]
        }
    };
    // An object's author chooses its name and annotations, so only the first two tokens may choose the namespace.
    let namespace = fill(namespace, naming, &tokens[..2])?;
    let name = fill(name, naming, tokens)?;
    let key = Key::new(Kind::Secret, &namespace, &name);
    key.check().map(|()| key)
}

fn fill(template: &str, naming: Naming, allowed: &[&str]) -> Result<String, Invalid> {
    let mut pieces = template.split("${");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (token, rest) = piece.split_once('}').unwrap_or_default();
        let annotation = token.strip_prefix("pvc.annotations['").and_then(|rest| rest.strip_suffix("']"));
        if !allowed.contains(&if annotation.is_some() { "pvc.annotations['KEY']" } else { token }) {
            let allowed = allowed.iter().map(|token| format!("${{{token}}}")).collect::<Vec<_>>().join(", ");
            return Err(Invalid(format!("{:?} cannot be filled in; use only {allowed}", clipped(template))));
        }
        filled += &match (naming, token, annotation) {
            (Naming::AnyClaim | Naming::AnySnapshot, ..) => "any".to_owned(),
            (Naming::Claim(claim), _, Some(name)) => {
                let missing = || Invalid(format!("it needs the claim's annotation {name}; add that"));
                claim.0.metadata.annotation(name).ok_or_else(missing)?.to_owned()
            }
            (Naming::Claim(claim), "pv.name", _) => claim.provisioned_name(),
            (Naming::Claim(claim), "pvc.name", _) => claim.key().name,
            (Naming::Claim(claim), ..) => claim.key().namespace,
            (Naming::Snapshot(snapshot), "volumesnapshotcontent.name", _) => snapshot.new_content_name(),
            (Naming::Snapshot(snapshot), "volumesnapshot.name", _) => snapshot.key().name,
            (Naming::Snapshot(snapshot), ..) => snapshot.key().namespace,
        };
        filled += rest;
        if filled.len() > MAX_NAME_BYTES {
            break;
        }
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn each_token_is_filled_in_once(pieces in prop::collection::vec(("[a$}-]{0,2}", 0..3usize), 0..4)) {
            const TOKENS: [&str; 3] = ["pvc.name", "pvc.namespace", "pvc.annotations['k']"];
            const VALUES: [&str; 3] = ["data", "team", "${pvc.name}"];
            let claim = serde_json::json!({"metadata": {"name": "data", "namespace": "team", "annotations": {"k": VALUES[2]}}});
            let template = String::from_iter(pieces.iter().map(|(text, token)| format!("{text}${{{}}}", TOKENS[*token])));
            let allowed = ["pvc.name", "pvc.namespace", "pvc.annotations['KEY']"];
            let filled = fill(&template, Naming::Claim(&Claim(serde_json::from_value(claim)?)), &allowed);
            prop_assert_eq!(filled, Ok(pieces.iter().flat_map(|(text, token)| [text, VALUES[*token]]).collect()));
        }
    }
}
