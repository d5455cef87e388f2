//! The subcommand that takes a snapshot. It applies a VolumeSnapshot, and waits for it.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::output::Stdout;
use super::queries::parse;
use super::{Severity, args, complain};
use crate::daemon::control::client::{Client, Failure};
use crate::rpc::protos::control::{ApplyRequest, DeleteRequest, Document, ManifestFile};
use crate::storage::objects::annotation::OWNER;
use crate::storage::objects::{Claim, Key, Kind, Owned, Snapshot};

pub fn take(flags: &args::Snapshot) -> Result<()> {
    let key = Key::new(Kind::Snapshot, &flags.claim.namespace, &flags.name);
    key.check()?;
    let snapshot = apply_and_wait(flags, &key).with_context(|| format!("cannot take the {key}"))?;
    let size = snapshot.status.restore_size.map(|size| format!(", for a claim of {} or more", size.0));
    Ok(writeln!(Stdout, "{key} ready{}", size.unwrap_or_default())?)
}

fn apply_and_wait(flags: &args::Snapshot, key: &Key) -> Result<Snapshot> {
    let run_dir = &flags.daemon.run_dir;
    let client = Client::connect(run_dir)?;
    let is_new = apply(&client, flags, key)?;
    let look = |client: &Client| {
        let found = client.get(key.kind.short(), &key.label())?.concat();
        let snapshot: Snapshot = parse(&found).map_err(Failure::lasting)?;
        if snapshot.status.ready_to_use || snapshot.status.error.is_some() {
            return Ok(snapshot);
        }
        Err(Failure::passing("its driver has not finished it yet; repeat this command to go on waiting"))
    };
    let snapshot = Client::persist(run_dir, Instant::now() + flags.timeout, |_| {}, look)?;
    let Some(error) = &snapshot.status.error else {
        if let Some(created) = snapshot.metadata.creation_timestamp.as_ref().filter(|_| !is_new) {
            let notice =
                format!("the {key} is from {}; for the data as it is now, choose another name", created.0);
            complain(Severity::Notice, &notice);
        }
        return Ok(snapshot);
    };
    // No driver has been asked for it. If it stayed, it would be taken at some later time that nobody has chosen.
    if is_new && snapshot.content().is_none() {
        let request =
            DeleteRequest { kind: key.kind.short().to_owned(), name: key.label(), ..Default::default() };
        client.delete(&request)?;
        bail!("{}", error.message);
    }
    bail!("{}. It is tried again until you run `nodeplug delete {key}`", error.message)
}

/// A snapshot that root takes of a member's claim belongs to that member.
fn choose_owner(client: &Client, claim: &Key) -> Result<u32> {
    let us = rustix::process::geteuid();
    // If the claim is missing, the daemon says so of the snapshot.
    let found = client.get(claim.kind.short(), &claim.label()).ok().filter(|_| us.is_root());
    let claim: Option<Claim> = found.map(|found| parse(&found.concat())).transpose()?;
    Ok(claim.and_then(|claim| claim.member()).unwrap_or(us.as_raw()))
}

/// Returns whether the snapshot is new.
fn apply(client: &Client, flags: &args::Snapshot, key: &Key) -> Result<bool> {
    let owner = choose_owner(client, &flags.claim)?;
    let manifest = json!({
        "apiVersion": key.kind.api_version(),
        "kind": key.kind.name(),
        "metadata": { "name": key.name, "namespace": key.namespace, "annotations": { OWNER: owner.to_string() } },
        "spec": { "source": { "persistentVolumeClaimName": flags.claim.name }, "volumeSnapshotClassName": flags.class },
    });
    // Applying it again would remove the labels that it has been given since.
    if let Ok(found) = client.get(key.kind.short(), &key.label()) {
        let existing: Snapshot = parse(&found.concat())?;
        ensure!(
            existing.claim().as_ref() == Some(&flags.claim),
            "a snapshot of something else has that name; choose another"
        );
        let has_class = flags.class.is_none() || existing.spec.volume_snapshot_class_name == flags.class;
        if has_class && existing.metadata.owner() == Some(owner) {
            return Ok(false);
        }
    }
    let document =
        Document { place: "the request".to_owned(), json: manifest.to_string(), ..Default::default() };
    let file = ManifestFile { documents: vec![document], ..Default::default() };
    let outcome = client.apply(&ApplyRequest { files: vec![file], ..Default::default() })?.outcomes.pop();
    let outcome = outcome.context("the daemon has not answered; use its version of nodeplug")?;
    ensure!(outcome.error.is_empty(), "{}", outcome.error);
    Ok(outcome.results.iter().any(|result| result.ends_with(" created")))
}
