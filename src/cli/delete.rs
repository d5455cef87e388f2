//! `nodeplug delete`: objects by name, by label or from their manifests, and grants.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::args::{Delete, Listing, ObjectKind};
use super::get::{is_in_scope, label_of};
use super::manifest_files::{files_at, kind_of, name_of, put_in_namespace, read_within};
use super::queries::parse_all;
use super::storage::report;
use super::{Severity, complain};
use crate::base::error::Invalid;
use crate::base::text::printable;
use crate::daemon::control::client::{Client, Failure};
use crate::kube::DEFAULT_NAMESPACE;
use crate::kube::server::LabelSelector;
use crate::rpc::protos::control::{DeleteRequest, ReleaseRequest};
use crate::storage::objects::manifest;

/// A kind and a label.
type Doomed = (Listing, String);

pub fn delete(flags: &Delete) -> Result<()> {
    let client = Client::connect(&flags.daemon.run_dir)?;
    let doomed = match &flags.target {
        Some(target) => choose(&client, target.kind, target.labels(&flags.names, &flags.scope)?, flags)?,
        None => in_files(flags)?,
    };
    let mut errors = Vec::new();
    for (kind, label) in &doomed {
        match delete_one(&client, *kind, label, flags.force) {
            Ok(notice) => {
                let _ = writeln!(io::stdout(), "{} {} deleted", kind.noun(), printable(label));
                if !notice.is_empty() {
                    complain(Severity::Notice, &notice);
                }
            }
            Err(failure) if failure.is_not_found() && flags.ignore_not_found => {}
            Err(failure) => errors.push(failure.to_string()),
        }
    }
    report(&errors, doomed.len(), "objects could not be deleted")
}

/// Returns a notice, which may be empty.
fn delete_one(client: &Client, kind: Listing, label: &str, force: bool) -> Result<String, Failure> {
    let name = label.to_owned();
    if matches!(kind, Listing::Objects(_)) {
        return client.delete(&DeleteRequest { kind: kind.plural(), name, force, ..Default::default() });
    }
    // A release of what does not exist succeeds, and a deletion does not.
    client.get(&kind.plural(), label)?;
    client.release(&ReleaseRequest { name, force, ..Default::default() })
}

fn choose(client: &Client, kind: Listing, labels: Vec<String>, flags: &Delete) -> Result<Vec<Doomed>> {
    let instead = match kind {
        Listing::Objects(_) | Listing::Grants | Listing::Queue => None,
        Listing::Installs => Some("use `nodeplug uninstall`"),
        Listing::Plugins => Some("stop the plugin"),
        Listing::Devices => Some("use `nodeplug cordon`"),
        Listing::Hooks => Some("remove the hook's file"),
        Listing::Events => Some("the oldest go by themselves"),
    };
    if let Some(instead) = instead {
        bail!("{} cannot be deleted; {instead}", kind.plural());
    }
    // An empty selector, as from a variable that is unset, would select everything.
    if flags.scope.selector.as_ref().is_none_or(LabelSelector::is_empty) {
        ensure!(!labels.is_empty(), "no {} is named; give names, -l or -f", kind.noun());
        return Ok(labels.into_iter().map(|label| (kind, label)).collect());
    }
    ensure!(labels.is_empty(), "both names and -l are given; leave one out");
    // A list spans all namespaces by default. A deletion does so only with -A, as with kubectl.
    let mut scope = flags.scope.clone();
    scope.namespace.get_or_insert_with(|| DEFAULT_NAMESPACE.to_owned());
    let mut items = parse_all(&client.get(&kind.plural(), "")?)?;
    items.retain(|item| is_in_scope(kind, item, &scope));
    if items.is_empty() {
        complain(Severity::Notice, &format!("no {} matches, so nothing was deleted", kind.noun()));
    }
    Ok(items.iter().map(|item| (kind, label_of(kind, item))).collect())
}

/// Every file is read before anything is deleted.
fn in_files(flags: &Delete) -> Result<Vec<Doomed>> {
    let mut doomed = Vec::new();
    let mut room = manifest::MAX_BYTES;
    for path in &flags.filename {
        for file in files_at(path)? {
            let found = in_file(&file, flags, &mut room);
            doomed.extend(found.map_err(|error| anyhow!("cannot read {}: {error}", name_of(&file)))?);
        }
    }
    ensure!(
        !doomed.is_empty(),
        "there is nothing to delete in these files; give those that you have applied"
    );
    doomed.sort_by_cached_key(|(kind, label)| (turn_of(*kind), kind.noun(), label.clone()));
    doomed.dedup();
    Ok(doomed)
}

fn in_file(file: &Path, flags: &Delete, room: &mut usize) -> Result<Vec<Doomed>, Invalid> {
    let mut doomed = Vec::new();
    for mut document in manifest::split(&read_within(file, room)?)? {
        put_in_namespace(&mut document, flags.scope.namespace())?;
        let place = &document.place;
        let Some(kind) = kind_of(&document) else {
            if document.foreign_kind().is_none() {
                return Err(Invalid(format!("{place}: its kind is missing or mistyped; correct it")));
            }
            continue;
        };
        if document.content["metadata"]["name"]
            .as_str()
            .is_none_or(|name| name.is_empty() || name.contains('/'))
        {
            return Err(Invalid(format!("{place}: metadata.name is missing or is no name; correct it")));
        }
        if is_in_scope(kind, &document.content, &flags.scope) {
            doomed.push((kind, label_of(kind, &document.content)));
        }
    }
    Ok(doomed)
}

/// An object that others refer to cannot be deleted before them.
fn turn_of(kind: Listing) -> u8 {
    match kind {
        Listing::Objects(ObjectKind::Volumesnapshots) => 0,
        Listing::Objects(ObjectKind::Pvc | ObjectKind::Resourceclaims) => 1,
        Listing::Objects(ObjectKind::Pv | ObjectKind::Volumesnapshotcontents) => 2,
        Listing::Objects(ObjectKind::Namespaces) => 4,
        _ => 3,
    }
}
