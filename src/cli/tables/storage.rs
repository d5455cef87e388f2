//! Tables of Kubernetes' objects, with kubectl's columns where they mean something here.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::{Width, brief, remark};
use crate::kube::{Annotated, Size, now, server, text};
use crate::storage::objects::Object;
use crate::storage::objects::annotation::{SECRET_KEYS, USED_BY, USED_BYTES};

/// Prints objects of one kind. What is wrong with an object goes below the table.
pub fn objects(out: &mut impl Write, objects: &[Object], width: Width) -> io::Result<()> {
    let titles = objects.iter().take(1).flat_map(columns).map(|(title, _)| title);
    let heading = ["NAME"].into_iter().chain(titles).chain(["AGE", "LABELS"]);
    let rows = objects.iter().map(|object| {
        let created = object.metadata().creation_timestamp.as_ref();
        let age = created.map(|time| brief(now().0.duration_since(time.0).try_into().unwrap_or_default()));
        let labels = labels(&json!(object.metadata().labels));
        let cells = columns(object).into_iter().map(|(_, cell)| cell);
        [object.key().label()].into_iter().chain(cells).chain([age.unwrap_or_default(), labels])
    });
    width.table(out, heading, 1, rows)?;
    for object in objects {
        let why = match object {
            Object::Claim(claim) => claim.condition().and_then(|condition| condition.message.as_deref()),
            Object::Volume(volume) => volume.message(),
            Object::Snapshot(snapshot) => snapshot.status.error.as_ref().map(|error| error.message.as_str()),
            Object::SnapshotContent(content) => {
                content.status.error.as_ref().map(|error| error.message.as_str())
            }
            _ => None,
        };
        if let Some(why) = why {
            remark(out, &object.key().label(), why)?;
        }
    }
    Ok(())
}

/// Prints objects of one of the DRA kinds, or namespaces.
pub fn api_objects(
    out: &mut impl Write,
    kind: server::Kind,
    objects: &[Value],
    width: Width,
) -> io::Result<()> {
    let titles = server::columns(kind, &Value::Null).into_iter().map(|(title, _)| title.to_uppercase());
    let heading = ["NAME".to_owned()].into_iter().chain(titles).chain(["LABELS".to_owned()]);
    let rows = objects.iter().map(|object| {
        let cells = server::columns(kind, object).into_iter().map(|(_, cell)| cell);
        let name = server::Key::of(kind, object).label().to_owned();
        [name].into_iter().chain(cells).chain([labels(&object["metadata"]["labels"])])
    });
    width.table(out, heading, 1, rows)
}

fn labels(labels: &Value) -> String {
    let pairs = labels.as_object().into_iter().flatten();
    Vec::from_iter(pairs.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default())))
        .join(",")
}

fn columns(object: &Object) -> Vec<(&'static str, String)> {
    let metadata = object.metadata();
    let annotation = |name| metadata.annotation(name).unwrap_or_default().to_owned();
    let status =
        |phase: &str| if metadata.deletion_timestamp.is_some() { "Terminating" } else { phase }.to_owned();
    let flag = |flag: Option<bool>| flag.unwrap_or_default().to_string();
    match object {
        Object::Claim(claim) => vec![
            ("STATUS", status(if claim.is_bound() { "Bound" } else { "Pending" })),
            ("VOLUME", claim.volume_name().unwrap_or_default().to_owned()),
            ("CAPACITY", Size::written(claim.capacity()).unwrap_or_default().to_owned()),
            (
                "USED",
                annotation(USED_BYTES)
                    .parse()
                    .map(|bytes| Size::from_bytes(bytes).rounded())
                    .unwrap_or_default(),
            ),
            ("ACCESS", claim.modes().to_string()),
            ("CLASS", claim.class().unwrap_or_default().to_owned()),
            ("GRANTS", annotation(USED_BY)),
        ],
        Object::Volume(volume) => vec![
            ("STATUS", status(volume.phase().name())),
            ("CLAIM", volume.claim().map(|claim| claim.label()).unwrap_or_default()),
            ("CAPACITY", Size::written(&volume.spec().capacity).unwrap_or_default().to_owned()),
            ("ACCESS", volume.modes().to_string()),
            ("RECLAIM", volume.reclaim_policy().to_owned()),
            ("CLASS", volume.class().to_owned()),
        ],
        Object::Class(class) => vec![
            ("DEFAULT", class.is_default().to_string()),
            ("PROVISIONER", class.0.provisioner.clone()),
            ("RECLAIM", text(&class.0.reclaim_policy).to_owned()),
            ("BINDING", text(&class.0.volume_binding_mode).to_owned()),
            ("EXPANSION", flag(class.0.allow_volume_expansion)),
        ],
        Object::Driver(driver) => vec![
            ("ATTACH", flag(driver.spec.attach_required)),
            ("POD INFO", flag(driver.spec.pod_info_on_mount)),
            ("CAPACITY", flag(driver.spec.storage_capacity)),
            ("GROUP POLICY", text(&driver.spec.fs_group_policy).to_owned()),
        ],
        Object::Snapshot(snapshot) => vec![
            ("STATUS", status(if snapshot.status.ready_to_use { "Ready" } else { "Pending" })),
            ("CLAIM", snapshot.claim().map(|claim| claim.label()).unwrap_or_default()),
            ("SIZE", snapshot.status.restore_size.clone().unwrap_or_default().0),
            ("CLASS", text(&snapshot.spec.volume_snapshot_class_name).to_owned()),
        ],
        Object::SnapshotContent(content) => vec![
            ("STATUS", status(if content.status.ready_to_use { "Ready" } else { "Pending" })),
            ("SNAPSHOT", content.snapshot().label()),
            ("DRIVER", content.spec.driver.clone()),
            ("DELETION", content.spec.deletion_policy.clone()),
        ],
        Object::SnapshotClass(class) => vec![
            ("DEFAULT", class.is_default().to_string()),
            ("DRIVER", class.driver.clone()),
            ("DELETION", class.deletion_policy.clone()),
        ],
        Object::Secret(secret) => {
            vec![("TYPE", text(&secret.type_).to_owned()), ("KEYS", annotation(SECRET_KEYS))]
        }
    }
}
