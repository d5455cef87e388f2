use std::io::{Seek, Write};

use serde_json::Value;

use super::{Host, Run, eventually};

pub const DRIVER: &str = "strict.example.com";

/// `more` is further fields, in YAML's flow style. Each manifest ends its document, so they can be added up.
pub fn class(name: &str, more: &str) -> String {
    format!(
        "{{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {{name: {name}}}, provisioner: {DRIVER}, {more}}}\n---\n"
    )
}

/// It is ReadWriteOnce, unless `more` of its spec says otherwise.
pub fn claim(name: &str, size: &str, more: &str) -> String {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    format!(
        "{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: {name}, namespace: {namespace}}}, \
         spec: {{{}resources: {{requests: {{storage: {size}}}}}, {more}}}}}\n---\n",
        default_modes(more)
    )
}

pub fn secret(name: &str, password: &str) -> String {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    format!(
        "{{apiVersion: v1, kind: Secret, metadata: {{name: {name}, namespace: {namespace}}}, stringData: {{password: {password}}}}}\n---\n"
    )
}

pub fn snapshot(name: &str, claim: &str) -> String {
    format!(
        "{{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {{name: {name}}}, \
         spec: {{source: {{persistentVolumeClaimName: {claim}}}}}}}\n---\n"
    )
}

fn default_modes(more: &str) -> &'static str {
    if more.contains("accessModes") { "" } else { "accessModes: [ReadWriteOnce], " }
}

impl Host {
    /// Unless `more` of its spec has a source, it is the scratch directory `disks/NAME`.
    pub fn volume(&self, name: &str, size: &str, more: &str) -> String {
        let has_source = ["csi:", "local:", "hostPath:"].iter().any(|source| more.contains(source));
        let directory = format!("hostPath: {{path: {}}}, ", self.scratch("disks").join(name).display());
        format!(
            "{{apiVersion: v1, kind: PersistentVolume, metadata: {{name: {name}}}, \
             spec: {{{}{}capacity: {{storage: {size}}}, {more}}}}}\n---\n",
            default_modes(more),
            if has_source { "" } else { &directory },
        )
    }

    pub fn apply(&self, manifest: &str) -> Run {
        Run::of(self.command(&["apply", "-f", "-"]).stdin(input(manifest)))
    }

    #[track_caller]
    pub fn object(&self, kind: &str, name: &str) -> Value {
        self.json(&["get", kind, name])["items"][0].clone()
    }

    /// Waits until the claim is bound, and returns its volume.
    #[track_caller]
    pub fn bound(&self, claim: &str) -> Value {
        let claim = eventually(|| self.object("pvc", claim), |claim| claim["status"]["phase"] == "Bound");
        self.object("pv", claim["spec"]["volumeName"].as_str().unwrap())
    }

    /// Waits until the claim's condition mentions `cause`, and returns the claim.
    #[track_caller]
    pub fn claim_says(&self, claim: &str, cause: &str) -> Value {
        let says = |claim: &Value| {
            claim["status"]["conditions"][0]["message"].as_str().is_some_and(|it| it.contains(cause))
        };
        eventually(|| self.object("pvc", claim), says)
    }

    /// The name and phase of each object of a kind, such as `a=Bound b=Available`.
    pub fn phases(&self, kind: &str) -> String {
        let phase =
            |it: &Value| format!("{}={}", it["metadata"]["name"], it["status"]["phase"]).replace('"', "");
        self.get(kind).iter().map(phase).collect::<Vec<_>>().join(" ")
    }
}

fn input(text: &str) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file.rewind().unwrap();
    file
}
