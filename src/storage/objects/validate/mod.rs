//! The rules that an object must keep on its own, regardless of other objects. Each error begins with its field.

mod snapshots;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, PersistentVolumeSpec, Secret};
use k8s_openapi::api::storage::v1::CSIDriverSpec;

use super::annotation::{OWNER, SECRET_KEYS};
use super::{AccessMode, Claim, Class, Key, Kind, Object, SecretUse, Volume};
use crate::base::error::Invalid;
use crate::base::text::{check_name, clipped};
use crate::kube::{Annotated, Resources, Size, text};

const VOLUME_MODES: [&str; 2] = ["Filesystem", "Block"];
const HOST_PATH_TYPES: [&str; 8] =
    ["", "DirectoryOrCreate", "Directory", "FileOrCreate", "File", "Socket", "CharDevice", "BlockDevice"];
const REQUEST: &str = "spec.resources.requests.storage";
const CAPACITY: &str = "spec.capacity.storage";
const MAX_LABELS: usize = 256;
/// The limit for the labels, expressions and values in a claim's selector, counted together.
const MAX_SELECTOR_TERMS: usize = 512;
const FIELD_OPERATORS: [&str; 2] = ["In", "NotIn"];
const LABEL_OPERATORS: [&str; 4] = ["In", "NotIn", "Exists", "DoesNotExist"];
const NODE_LABEL_OPERATORS: [&str; 6] = ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];

type Checked = Result<(), Invalid>;

/// Checks an object, and returns the warnings about it.
pub fn check(object: &Object) -> Result<Vec<String>, Invalid> {
    let metadata = object.metadata();
    require("metadata.name", !text(&metadata.name).is_empty())?;
    at("metadata", object.key().check())?;
    if metadata.labels.as_ref().is_some_and(|labels| labels.len() > MAX_LABELS) {
        return Err(Invalid(format!("metadata.labels: there are more than {MAX_LABELS}; remove some")));
    }
    if metadata.annotation(OWNER).is_some_and(|owner| owner.parse::<u32>().is_err()) {
        return Err(Invalid(format!(
            "metadata.annotations: {OWNER} is not a user ID; give the number that `id -u` prints"
        )));
    }
    match object {
        Object::Class(class) => check_class(class),
        Object::Driver(driver) => check_driver(&driver.spec),
        Object::Secret(secret) => check_secret(secret).map(|()| Vec::new()),
        Object::Volume(volume) => check_volume(volume).map(|()| warn_of_volume(volume)),
        Object::Claim(claim) => check_claim(claim).map(|()| warn_if_tiny(REQUEST, claim.request())),
        Object::SnapshotClass(class) => snapshots::check_class(class),
        Object::SnapshotContent(content) => snapshots::check_content(content).map(|()| Vec::new()),
        Object::Snapshot(snapshot) => snapshots::check_snapshot(snapshot).map(|()| Vec::new()),
    }
}

fn check_class(class: &Class) -> Result<Vec<String>, Invalid> {
    require("provisioner", !class.0.provisioner.is_empty())?;
    one_of("reclaimPolicy", text(&class.0.reclaim_policy), &["Delete", "Retain"])?;
    one_of("volumeBindingMode", text(&class.0.volume_binding_mode), &["Immediate", "WaitForFirstConsumer"])?;
    // Bad parameters are only a warning. Kubernetes accepts such a class too, and it may be meant only for volumes
    // that exist.
    let fault = class.check_parameters().err();
    Ok(Vec::from_iter(fault.map(|error| format!("it can provision nothing: parameters: {error}"))))
}

fn check_driver(spec: &CSIDriverSpec) -> Result<Vec<String>, Invalid> {
    one_of("spec.fsGroupPolicy", text(&spec.fs_group_policy), &["ReadWriteOnceWithFSType", "File", "None"])?;
    for mode in spec.volume_lifecycle_modes.iter().flatten() {
        one_of("spec.volumeLifecycleModes", mode, &["Persistent", "Ephemeral"])?;
    }
    let mut warnings = Vec::new();
    if spec.token_requests.as_ref().is_some_and(|requests| !requests.is_empty()) {
        warnings.push("spec.tokenRequests: the driver will get no token".to_owned());
    }
    if spec.requires_republish == Some(true) {
        warnings.push("spec.requiresRepublish: a mounted volume is not published again".to_owned());
    }
    Ok(warnings)
}

fn check_secret(secret: &Secret) -> Checked {
    if secret.metadata.annotation(SECRET_KEYS).is_some() {
        return Err(Invalid(format!(
            "metadata.annotations: {SECRET_KEYS} marks the output of `nodeplug get`, which has no values; \
             add them, and remove the annotation"
        )));
    }
    Ok(())
}

fn check_claim(claim: &Claim) -> Checked {
    let spec = claim.spec();
    snapshots::check_data_source(claim)?;
    check_reference("spec.storageClassName", Kind::Class, claim.class().unwrap_or_default())?;
    check_reference("spec.volumeName", Kind::Volume, text(&spec.volume_name))?;
    check_modes(&spec.access_modes)?;
    check_size(REQUEST, claim.requests())?;
    let limits = spec.resources.as_ref().map_or(&None, |resources| &resources.limits);
    at("spec.resources.limits.storage", Size::written(limits).map(str::parse::<Size>).transpose())?;
    one_of("spec.volumeMode", text(&spec.volume_mode), &VOLUME_MODES)?;
    if let Some(selector) = &spec.selector {
        let expressions = selector.match_expressions.iter().flatten();
        let of_expressions: usize =
            expressions.map(|expression| 1 + expression.values.iter().flatten().count()).sum();
        if selector.match_labels.iter().flatten().count() + of_expressions > MAX_SELECTOR_TERMS {
            return Err(Invalid(format!(
                "spec.selector: it has more than {MAX_SELECTOR_TERMS} labels, expressions and values; remove some"
            )));
        }
    }
    for expression in spec.selector.iter().flat_map(|selector| selector.match_expressions.iter().flatten()) {
        let field = "spec.selector.matchExpressions";
        check_operator(field, &expression.operator, &expression.values, &LABEL_OPERATORS)?;
    }
    Ok(())
}

fn check_volume(volume: &Volume) -> Checked {
    let spec = volume.spec();
    check_source(spec)?;
    check_reference("spec.storageClassName", Kind::Class, volume.class())?;
    check_modes(&spec.access_modes)?;
    check_size(CAPACITY, &spec.capacity)?;
    one_of("spec.volumeMode", text(&spec.volume_mode), &VOLUME_MODES)?;
    one_of("spec.persistentVolumeReclaimPolicy", volume.reclaim_policy(), &["Retain", "Delete", "Recycle"])?;
    if let Some(claim) = volume.claim().filter(|claim| !claim.name.is_empty()) {
        at("spec.claimRef", claim.check())?;
    }
    for secret in SecretUse::ALL.iter().filter_map(|(purpose, _)| volume.secret(*purpose)) {
        at("spec.csi: in a reference to a secret", secret.check())?;
    }
    let Some(affinity) = &spec.node_affinity else { return Ok(()) };
    let terms = affinity.required.as_ref().map_or(&[][..], |required| &required.node_selector_terms);
    require("spec.nodeAffinity.required.nodeSelectorTerms", !terms.is_empty())?;
    terms.iter().try_for_each(check_term)
}

fn warn_of_volume(volume: &Volume) -> Vec<String> {
    let mut warnings = warn_if_tiny(CAPACITY, volume.capacity());
    if volume.claim().is_some_and(|claim| claim.name.is_empty()) {
        warnings.push(
            "spec.claimRef: it names no claim, so none can have the volume; write claimRef: null".to_owned(),
        );
    }
    warnings
}

fn check_source(spec: &PersistentVolumeSpec) -> Checked {
    let others = PersistentVolumeSpec {
        access_modes: None,
        capacity: None,
        claim_ref: None,
        mount_options: None,
        node_affinity: None,
        persistent_volume_reclaim_policy: None,
        storage_class_name: None,
        volume_attributes_class_name: None,
        volume_mode: None,
        ..spec.clone()
    };
    let others = serde_json::to_value(others).unwrap_or_default();
    let sources: Vec<_> =
        others.as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str)).collect();
    match (&sources[..], &spec.csi, &spec.local, &spec.host_path) {
        ([], ..) => Err(Invalid("spec: it has no source; add csi, local or hostPath".into())),
        ([_], Some(csi), ..) => {
            at("spec.csi.driver", check_name("driver", &clipped(&csi.driver)))?;
            require("spec.csi.volumeHandle", !csi.volume_handle.is_empty())
        }
        ([_], _, Some(local), _) => check_path("spec.local.path", &local.path),
        ([_], _, _, Some(host)) => {
            one_of("spec.hostPath.type", text(&host.type_), &HOST_PATH_TYPES)?;
            check_path("spec.hostPath.path", &host.path)
        }
        ([source], ..) => Err(Invalid(format!(
            "spec.{source}: nodeplug has no built-in plugin for this; run its CSI driver, and use spec.csi"
        ))),
        _ => Err(Invalid(format!("spec: it has the sources {}; keep one", sources.join(" and ")))),
    }
}

fn check_reference(field: &str, kind: Kind, name: &str) -> Checked {
    if name.is_empty() { Ok(()) } else { at(field, Key::new(kind, "", name).check()) }
}

fn check_path(field: &str, path: &str) -> Checked {
    if path.starts_with('/') && !path.contains('\0') && path.split('/').all(|part| part != "..") {
        return Ok(());
    }
    Err(Invalid(format!("{field}: {:?} is not valid; give an absolute path without \"..\"", clipped(path))))
}

fn check_term(term: &NodeSelectorTerm) -> Checked {
    for requirement in term.match_fields.iter().flatten() {
        one_of("spec.nodeAffinity: matchFields.key", &requirement.key, &["metadata.name"])?;
        let field = "spec.nodeAffinity: matchFields";
        check_operator(field, &requirement.operator, &requirement.values, &FIELD_OPERATORS)?;
    }
    for requirement in term.match_expressions.iter().flatten() {
        let field = "spec.nodeAffinity: matchExpressions";
        check_operator(field, &requirement.operator, &requirement.values, &NODE_LABEL_OPERATORS)?;
    }
    Ok(())
}

fn check_operator(field: &str, operator: &str, values: &Option<Vec<String>>, allowed: &[&str]) -> Checked {
    one_of(&format!("{field}.operator"), operator, allowed)?;
    let needs = match (operator, values.as_deref().unwrap_or_default()) {
        ("In" | "NotIn", [_, ..]) | ("Exists" | "DoesNotExist", []) => return Ok(()),
        ("Gt" | "Lt", [bound]) if bound.parse::<i64>().is_ok() => return Ok(()),
        ("In" | "NotIn", _) => "at least one",
        ("Gt" | "Lt", _) => "one whole number",
        _ => "none",
    };
    Err(Invalid(format!("{field}.values: they do not suit {operator}; give {needs}")))
}

fn check_modes(modes: &Option<Vec<String>>) -> Checked {
    let modes = modes.as_deref().unwrap_or_default();
    require("spec.accessModes", !modes.is_empty())?;
    modes
        .iter()
        .try_for_each(|mode| one_of("spec.accessModes", mode, &AccessMode::ALL.map(|(_, name, _)| name)))?;
    if modes.iter().any(|mode| mode == "ReadWriteOncePod") && modes.iter().any(|mode| *mode != modes[0]) {
        return Err(Invalid(
            "spec.accessModes: ReadWriteOncePod excludes the others; keep it or them".into(),
        ));
    }
    Ok(())
}

fn check_size(field: &str, resources: &Resources) -> Checked {
    require(field, Size::written(resources).is_some())?;
    let size: Size = at(field, Size::written(resources).unwrap_or_default().parse())?;
    if size == Size::default() {
        return Err(Invalid(format!("{field}: it is zero; write it like 500Mi")));
    }
    Ok(())
}

fn warn_if_tiny(field: &str, size: Size) -> Vec<String> {
    let warning =
        || format!("{field}: it is less than a byte, since 500m means thousandths; write it like 500Mi");
    Vec::from_iter((size < Size::from_bytes(1)).then(warning))
}

fn one_of(field: &str, value: &str, allowed: &[&str]) -> Checked {
    if allowed.contains(&value) {
        return Ok(());
    }
    let allowed: Vec<_> = allowed.iter().copied().filter(|name| !name.is_empty()).collect();
    Err(Invalid(format!("{field}: {:?} is not valid; use one of {}", clipped(value), allowed.join(", "))))
}

fn require(field: &str, is_given: bool) -> Checked {
    if is_given { Ok(()) } else { Err(Invalid(format!("{field}: it is missing; add it"))) }
}

fn at<T>(field: &str, result: Result<T, Invalid>) -> Result<T, Invalid> {
    result.map_err(|error| Invalid(format!("{field}: {error}")))
}
