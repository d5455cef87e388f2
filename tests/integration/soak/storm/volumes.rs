//! Volume claims come and go, and a snapshot or a clone has the data that its source had.

use std::fs;
use std::path::PathBuf;

use super::clients::{Round, Turn};
use super::machine::Machine;
use super::patience::retry;
use super::pause_up_to;
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] = &[
    Round("volume claims that are deleted at any stage", make_claim),
    Round("snapshots that are restored", restore_snapshot),
    Round("clones", clone_claim),
];

impl Turn<'_, Machine> {
    /// Applies a small claim of the strict driver, with `more` in its spec.
    pub fn apply_claim(&self, name: &str, more: &str) {
        self.apply(&claim(name, "1Gi", &format!("storageClassName: fast, {more}")));
    }

    /// Waits until the claim is bound, and returns the path of a file in the driver's storage for it.
    pub fn file_of(&self, claim: &str) -> PathBuf {
        let look = || self.list("pvc").into_iter().find(|it| it["metadata"]["name"] == claim);
        let bound = retry(|| look().expect("a claim is lost"), |claim| claim["status"]["phase"] == "Bound");
        self.host().scratch("storage").join(bound["spec"]["volumeName"].as_str().unwrap()).join("file")
    }
}

fn make_claim(turn: &Turn<Machine>) -> bool {
    turn.apply_claim(&turn.name, "");
    pause_up_to(200);
    turn.delete("pvc", &turn.name);
    true
}

fn restore_snapshot(turn: &Turn<Machine>) -> bool {
    let name = &turn.name;
    turn.apply_claim(name, "");
    let source = turn.file_of(name);
    fs::write(&source, name).unwrap();
    turn.insist(&["snapshot", name, name]);
    fs::write(&source, "written after the snapshot").unwrap();
    copy(turn, "volumesnapshot", "apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot");
    assert_eq!(fs::read_to_string(source).unwrap(), "written after the snapshot");
    turn.delete("pvc", name);
    true
}

fn clone_claim(turn: &Turn<Machine>) -> bool {
    turn.apply_claim(&turn.name, "");
    fs::write(turn.file_of(&turn.name), &turn.name).unwrap();
    copy(turn, "pvc", "kind: PersistentVolumeClaim");
    true
}

/// Fills a new claim from the object that has the turn's name, as its data does. It deletes both.
fn copy(turn: &Turn<Machine>, kind: &str, reference: &str) {
    let (source, copy) = (&turn.name, format!("{}-copy", turn.name));
    turn.apply_claim(&copy, &format!("dataSource: {{{reference}, name: {source}}}"));
    // The daemon must refuse this until the data has been copied.
    turn.delete(kind, source);
    assert_eq!(fs::read_to_string(turn.file_of(&copy)).ok().as_ref(), Some(source), "{copy} has other data");
    turn.delete("pvc", &copy);
}
