//! The columns of each kind, for `kubectl get` and for `nodeplug get`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Kind;
use super::object::Object;
use super::request::{Request, Target};
use crate::base::text::listed;
use crate::base::timestamp::brief;
use crate::kube::items;
use crate::kube::json::text;

/// How a client wants a Table: with how much of the object in each row.
#[derive(Clone, Copy)]
pub enum TableFormat {
    WithoutObjects,
    WithMetadata,
    WithObjects,
}

impl TableFormat {
    /// Returns `None` if the client wants the objects themselves.
    pub fn asked_for(request: &Request) -> Option<Self> {
        request.accept.contains("as=Table").then(|| match request.parameter("includeObject") {
            "None" => Self::WithoutObjects,
            "Object" => Self::WithObjects,
            _ => Self::WithMetadata,
        })
    }

    pub fn table(self, target: &Target, metadata: Value, objects: &[Arc<Object>]) -> Value {
        let titles = columns(target.kind, &Value::Null).into_iter().map(|(title, _)| title);
        let definition = |title| {
            let format = if title == "Name" { "name" } else { "" };
            json!({ "name": title, "type": "string", "format": format, "description": "", "priority": 0 })
        };
        let definitions: Vec<_> = ["Name"].into_iter().chain(titles).map(definition).collect();
        let rows: Vec<_> = objects.iter().map(|object| self.row(target, object)).collect();
        json!({
            "kind": "Table", "apiVersion": "meta.k8s.io/v1", "metadata": metadata,
            "columnDefinitions": definitions, "rows": rows,
        })
    }

    fn row(self, target: &Target, object: &Object) -> Value {
        let mut content = object.content();
        let cells = columns(target.kind, &content).into_iter().map(|(_, cell)| cell);
        let cells: Vec<_> = [object.key.name().to_owned()].into_iter().chain(cells).collect();
        let shown = match self {
            Self::WithoutObjects => Value::Null,
            Self::WithMetadata => partial_object(&content["metadata"]),
            Self::WithObjects => {
                content["kind"] = target.kind.name().into();
                content["apiVersion"] = target.api_version.as_str().into();
                content
            }
        };
        json!({ "cells": cells, "object": shown })
    }
}

/// What stands for an object if the client wants only its metadata.
pub fn partial_object(metadata: &Value) -> Value {
    json!({ "kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": metadata })
}

/// The title and the cell of each column that follows the name.
pub fn columns(kind: Kind, object: &Value) -> Vec<(&'static str, String)> {
    let at = |pointer: &str| object.pointer(pointer).unwrap_or(&Value::Null);
    let string = |pointer: &str| text(at(pointer)).to_owned();
    let count = |pointer: &str| at(pointer).as_object().map_or(items(at(pointer)).len(), |map| map.len());
    let mut columns = match kind {
        Kind::ConfigMap => vec![("Data", (count("/data") + count("/binaryData")).to_string())],
        Kind::Event => vec![
            ("Type", string("/type")),
            ("Reason", string("/reason")),
            (
                "Object",
                format!(
                    "{}/{}",
                    string("/involvedObject/kind").to_lowercase(),
                    string("/involvedObject/name")
                ),
            ),
            ("Message", string("/message")),
        ],
        Kind::Namespace => vec![("Status", string("/status/phase"))],
        Kind::Node => vec![("Version", string("/status/nodeInfo/kubeletVersion"))],
        Kind::PersistentVolumeClaim => vec![
            ("Status", string("/status/phase")),
            ("Volume", string("/spec/volumeName")),
            ("Capacity", string("/status/capacity/storage")),
            ("StorageClass", string("/spec/storageClassName")),
        ],
        Kind::PersistentVolume => vec![
            ("Capacity", string("/spec/capacity/storage")),
            ("Status", string("/status/phase")),
            ("Claim", string("/spec/claimRef/name")),
            ("StorageClass", string("/spec/storageClassName")),
        ],
        Kind::Pod => Vec::new(),
        Kind::Secret => vec![("Type", string("/type")), ("Data", count("/data").to_string())],
        Kind::Lease => vec![("Holder", string("/spec/holderIdentity"))],
        Kind::DeviceClass => vec![("Resource", string("/spec/extendedResourceName"))],
        Kind::DeviceTaintRule => {
            let selected =
                ["driver", "pool", "device"].map(|it| at("/spec/deviceSelector")[it].as_str().unwrap_or("*"));
            let devices =
                if at("/spec/deviceSelector").is_null() { String::new() } else { selected.join("/") };
            vec![
                ("Key", string("/spec/taint/key")),
                ("Effect", string("/spec/taint/effect")),
                ("Devices", devices),
            ]
        }
        Kind::ResourceClaim => {
            let devices =
                items(at("/status/allocation/devices/results")).iter().map(|it| text(&it["device"]));
            vec![
                ("State", claim_state(object)),
                ("Requests", requests(at("/spec"))),
                ("Devices", listed(devices)),
            ]
        }
        Kind::ResourceClaimTemplate => vec![("Requests", requests(at("/spec/spec")))],
        Kind::ResourceSlice => vec![
            ("Node", string("/spec/nodeName")),
            ("Driver", string("/spec/driver")),
            ("Pool", string("/spec/pool/name")),
            ("Devices", count("/spec/devices").to_string()),
        ],
        Kind::CsiDriver => vec![("AttachRequired", at("/spec/attachRequired").to_string())],
        Kind::CsiNode => vec![("Drivers", count("/spec/drivers").to_string())],
        Kind::VolumeSnapshotClass => {
            vec![("Driver", string("/driver")), ("DeletionPolicy", string("/deletionPolicy"))]
        }
        Kind::VolumeSnapshotContent => vec![
            ("ReadyToUse", at("/status/readyToUse").to_string()),
            ("DeletionPolicy", string("/spec/deletionPolicy")),
            ("VolumeSnapshot", string("/spec/volumeSnapshotRef/name")),
        ],
        Kind::VolumeSnapshot => vec![
            ("ReadyToUse", at("/status/readyToUse").to_string()),
            ("SourcePVC", string("/spec/source/persistentVolumeClaimName")),
            ("RestoreSize", string("/status/restoreSize")),
        ],
        Kind::StorageClass => {
            vec![("Provisioner", string("/provisioner")), ("ReclaimPolicy", string("/reclaimPolicy"))]
        }
    };
    let created = string("/metadata/creationTimestamp").parse::<jiff::Timestamp>().ok();
    let age =
        created.map(|created| jiff::Timestamp::now().duration_since(created).try_into().unwrap_or_default());
    columns.push(("Age", age.map(brief).unwrap_or_default()));
    columns
}

/// In the words that kube-apiserver uses.
fn claim_state(claim: &Value) -> String {
    let states = [
        ("deleted", &claim["metadata"]["deletionTimestamp"]),
        ("allocated", &claim["status"]["allocation"]),
        ("reserved", &claim["status"]["reservedFor"]),
    ];
    let states: Vec<_> =
        states.into_iter().filter(|(_, field)| !field.is_null()).map(|(name, _)| name).collect();
    if states.is_empty() { "pending".to_owned() } else { states.join(",") }
}

/// Such as `gpu.example.com=2`, with `|` between alternatives.
fn requests(spec: &Value) -> String {
    let demand = |demand: &Value| {
        let amount = demand["count"].as_i64().map_or("all".to_owned(), |count| count.to_string());
        format!("{}={amount}", text(&demand["deviceClassName"]))
    };
    listed(items(&spec["devices"]["requests"]).iter().map(|request| {
        let demands = request.get("exactly").into_iter().chain(items(&request["firstAvailable"]));
        demands.map(demand).collect::<Vec<_>>().join("|")
    }))
}
