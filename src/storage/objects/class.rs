//! A StorageClass, and the parameters in it that are meant for the host.

use std::collections::HashMap;

use k8s_openapi::api::storage::v1::StorageClass;
use serde::{Deserialize, Serialize};

use super::templates::{Naming, secret_key};
use super::{Claim, Key, Owned};
use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};
use crate::kube::{Annotated, text};

pub(super) const PREFIX: &str = "csi.storage.k8s.io/";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
const DEFAULT_MARKS: [&str; 2] =
    ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];
/// The starts of two more secrets' parameters: the default secret for all calls, and the secret for a call that
/// nodeplug never makes.
const OTHER_SECRETS: [&str; 2] = ["", "controller-modify-"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Class(pub StorageClass);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SecretUse {
    Provisioner,
    ControllerPublish,
    NodeStage,
    NodePublish,
    ControllerExpand,
    NodeExpand,
}

impl SecretUse {
    /// Each use, with the start of its parameters' names.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Provisioner, "provisioner-"),
        (Self::ControllerPublish, "controller-publish-"),
        (Self::NodeStage, "node-stage-"),
        (Self::NodePublish, "node-publish-"),
        (Self::ControllerExpand, "controller-expand-"),
        (Self::NodeExpand, "node-expand-"),
    ];

    /// The start of the names that its parameters had before CSI 1.0. Kubernetes' provisioner still takes them.
    fn old_start(self) -> Option<&'static str> {
        match self {
            Self::Provisioner => Some("csiProvisioner"),
            Self::ControllerPublish => Some("csiControllerPublish"),
            Self::NodeStage => Some("csiNodeStage"),
            Self::NodePublish => Some("csiNodePublish"),
            Self::ControllerExpand | Self::NodeExpand => None,
        }
    }
}

/// A key and its value.
type Parameter<'a> = (&'a String, &'a String);

impl Class {
    pub fn name(&self) -> &str {
        text(&self.0.metadata.name)
    }

    pub fn is_default(&self) -> bool {
        DEFAULT_MARKS.iter().any(|mark| self.0.metadata.annotation(mark) == Some("true"))
    }

    pub fn waits_for_grant(&self) -> bool {
        text(&self.0.volume_binding_mode) == "WaitForFirstConsumer"
    }

    pub fn driver(&self) -> Option<&str> {
        Some(self.0.provisioner.as_str()).filter(|name| *name != NO_PROVISIONER)
    }

    pub fn fs_type(&self) -> Option<&str> {
        self.fs_types().next()
    }

    fn fs_types(&self) -> impl Iterator<Item = &str> {
        let names_one =
            |key: &str| key.eq_ignore_ascii_case("fstype") || key.strip_prefix(PREFIX) == Some("fstype");
        self.0
            .parameters
            .iter()
            .flatten()
            .filter(move |(key, _)| names_one(key))
            .map(|(_, value)| value.as_str())
    }

    /// The parameters that are meant for the driver.
    pub fn driver_parameters(&self) -> HashMap<String, String> {
        let parameters = self.0.parameters.iter().flatten().filter(|(key, _)| !key.starts_with(PREFIX));
        parameters.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub fn check_parameters(&self) -> Result<(), Invalid> {
        let starts = SecretUse::ALL.map(|(_, start)| start).into_iter().chain(OTHER_SECRETS);
        let keys = self.0.parameters.iter().flatten().map(|(key, _)| key);
        check_own_parameters(keys, starts, &["fstype"])?;
        if self.fs_types().count() > 1 {
            return Err(Invalid(format!("the file system is given twice; keep only {PREFIX}fstype")));
        }
        SecretUse::ALL.iter().try_for_each(|(purpose, _)| self.secret(*purpose, Naming::AnyClaim).map(drop))
    }

    pub fn secret(&self, purpose: SecretUse, naming: Naming) -> Result<Option<Key>, Invalid> {
        let filled = match self.secret_parameters(purpose)? {
            [None, None] => return Ok(None),
            [Some((parameter, name)), Some((_, namespace))] => {
                secret_key(name, namespace, naming).map_err(|error| Invalid(format!("{parameter}: {error}")))
            }
            [Some((parameter, _)), None] => {
                Err(Invalid(format!("{parameter}: it and {parameter}space go together; give both")))
            }
            [None, Some((parameter, _))] => {
                let name = parameter.trim_end_matches("space");
                Err(Invalid(format!("{name}: it and {parameter} go together; give both")))
            }
        };
        filled.map(Some)
    }

    /// Whether the member who owns the claim has a say in which secret is used.
    pub fn lets_member_choose_secret(&self, purpose: SecretUse, claim: &Claim) -> bool {
        // A member can edit the annotations even of a claim that root has named.
        let their_fields = if claim.is_named_by_member() { "${pvc." } else { "${pvc.annotations" };
        let parameters = self.secret_parameters(purpose).into_iter().flatten().flatten();
        parameters.into_iter().any(|(_, template)| template.contains(their_fields))
    }

    /// Finds the parameters that hold the templates of the secret's name and of its namespace.
    fn secret_parameters(&self, purpose: SecretUse) -> Result<[Option<Parameter<'_>>; 2], Invalid> {
        let find = |key: String| self.0.parameters.as_ref()?.get_key_value(&key);
        let find_own = |part: &str, old_part: &str| {
            let new = find(format!("{PREFIX}{}secret-{part}", SecretUse::ALL[purpose as usize].1));
            match (new, purpose.old_start().and_then(|start| find(format!("{start}Secret{old_part}")))) {
                (Some((new, _)), Some((old, _))) => {
                    Err(Invalid(format!("{old} is an old name of {new}; remove it")))
                }
                (new, old) => Ok(new.or(old)),
            }
        };
        Ok(match [find_own("name", "Name")?, find_own("namespace", "Namespace")?] {
            [None, None] => ["name", "namespace"].map(|part| find(format!("{PREFIX}secret-{part}"))),
            own => own,
        })
    }
}

/// Refuses a parameter that has [`PREFIX`], and is neither of one of the `secrets` nor among the `others`.
pub(super) fn check_own_parameters<'a>(
    keys: impl Iterator<Item = &'a String>,
    secrets: impl IntoIterator<Item = &'static str>,
    others: &[&str],
) -> Result<(), Invalid> {
    let secrets = secrets
        .into_iter()
        .flat_map(|start| ["name", "namespace"].map(|part| format!("{start}secret-{part}")));
    let known: Vec<_> = secrets.chain(others.iter().map(ToString::to_string)).collect();
    let mut ours = keys.filter_map(|key| key.strip_prefix(PREFIX));
    let Some(unknown) = ours.find(|key| !known.iter().any(|known| known == key)).map(clipped) else {
        return Ok(());
    };
    let advice = nearest(&unknown, &known).map_or("remove it".into(), |key| format!("did you mean {key}?"));
    Err(Invalid(format!("{PREFIX}{unknown} is not known; {advice}")))
}
