//! Reads the name and the options of a volume that an engine is to create.

use std::collections::BTreeMap;

use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};
use crate::kube::Size;
use crate::storage::objects::{Key, Kind};

const OPTIONS: [&str; 5] = ["class", "size", "claim", "snapshot", "clone"];
const MAX_NAME_BYTES: usize = 253;

#[derive(Debug, PartialEq)]
pub enum Order {
    /// The volume is to be another name for this claim.
    Alias(Key),
    New(NewClaim),
}

#[derive(Debug, PartialEq)]
pub struct NewClaim {
    pub class: Option<String>,
    pub size: Option<Size>,
    /// The snapshot or the claim that it is to be filled from.
    pub source: Option<Key>,
}

/// `claim_of` gives the claim of a volume.
pub fn read(
    name: &str,
    mut options: BTreeMap<String, String>,
    claim_of: impl Fn(&str) -> Key,
) -> Result<Order, Invalid> {
    check_name(name)?;
    if let Some(unknown) = options.keys().find(|key| !OPTIONS.contains(&key.as_str())) {
        let advice = nearest(&clipped(unknown), OPTIONS)
            .map_or(format!("use {}", OPTIONS.join(", ")), |it| format!("did you mean {it}?"));
        return Err(Invalid(format!("the option {:?} is not known; {advice}", clipped(unknown))));
    }
    // A variable that is unset leaves an empty value in a Compose file. Going on without it could give an empty volume.
    if let Some((key, _)) = options.iter().find(|(_, value)| value.trim().is_empty()) {
        return Err(Invalid(format!("the option {key} is empty; give it a value, or leave it out")));
    }
    // `clone` may name a volume, as the engine shows it.
    let clone = options.remove("clone").map(|name| match name.trim() {
        label if label.contains('/') => Key::parse(Kind::Claim, label),
        volume => check_name(volume).map(|()| claim_of(volume)),
    });
    let clone = clone.transpose().map_err(|error| Invalid(format!("the option clone: {error}")))?;
    let mut take_key = |option: &str, kind| {
        let key = options.remove(option).map(|label| Key::parse(kind, label.trim()));
        key.transpose().map_err(|error| Invalid(format!("the option {option}: {error}")))
    };
    let claim = take_key("claim", Kind::Claim)?;
    let snapshot = take_key("snapshot", Kind::Snapshot)?;
    let class = take_key("class", Kind::Class)?.map(|class| class.name);
    let size = options.get("size").map(|size| read_size(size)).transpose()?;
    match (claim, snapshot, clone) {
        (Some(claim), None, None) if class.is_none() && size.is_none() => Ok(Order::Alias(claim)),
        (Some(_), ..) => {
            Err(Invalid("the option claim names a claim that exists; give no other option with it".into()))
        }
        (None, Some(_), Some(_)) => {
            Err(Invalid("the options snapshot and clone exclude each other; keep one".into()))
        }
        (None, snapshot, clone) => Ok(Order::New(NewClaim { class, size, source: snapshot.or(clone) })),
    }
}

/// Docker passes any name on. These are the names that both engines allow for their own volumes.
fn check_name(name: &str) -> Result<(), Invalid> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
    {
        return Ok(());
    }
    Err(Invalid(format!(
        "the name {:?} is not valid; use up to {MAX_NAME_BYTES} letters, digits, '_', '.' and '-'. For a claim in \
         another namespace, give the option claim=NAMESPACE/NAME",
        clipped(name)
    )))
}

fn read_size(text: &str) -> Result<Size, Invalid> {
    // To Docker, `500m` means mebibytes, and to Kubernetes half a byte.
    if text.trim().ends_with('m') {
        return Err(Invalid(format!(
            "the option size: {:?} is ambiguous; write it like 500Mi",
            clipped(text)
        )));
    }
    text.parse().map_err(|error| Invalid(format!("the option size: {error}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{is_readable, mangled};

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn no_option_is_dropped(text in mangled("class=fast,size=1.5Gi,clone=ml/data")) {
            let text = String::from_utf8_lossy(&text);
            let pairs = text.split(',').filter_map(|option| option.split_once('='));
            let options = BTreeMap::from_iter(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
            let count = options.len();
            match read("v", options, |_| Key::parse(Kind::Claim, "other").unwrap()) {
                Ok(Order::Alias(_)) => prop_assert_eq!(count, 1),
                Ok(Order::New(NewClaim { class, size, source })) => {
                    prop_assert_eq!(class.iter().len() + size.iter().len() + source.iter().len(), count);
                }
                Err(error) => prop_assert!(is_readable(&error.0)),
            }
        }
    }
}
