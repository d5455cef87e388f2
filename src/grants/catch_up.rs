//! Brings a store that was restored or replaced up to what is in use on this machine.
//!
//! A grant that was made after the backup stays if something runs with it. If it is idle it is released, so that
//! its volumes are unmounted and its devices wiped. A grant of the backup is left out if one of those has its name
//! or one of its devices.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;

use super::record::{Asker, Grant, Phase};
use crate::kube::server::keep_prepared_claims;
use crate::storage::binder;
use crate::store::{Change, Contents, Table};
use crate::workloads::jobs::Running;

pub fn catch_up(store: &Contents, mirror: &Contents) -> Result<Vec<Change>> {
    let read =
        |contents: &Contents| contents.records::<Grant>(Table::Grants, |record| serde_json::from_str(record));
    let restored = read(store)?;
    let current = read(mirror)?;
    let mut changes =
        vec![Change::Write(Table::Grants, restored.iter().map(|grant| (grant.name.clone(), None)).collect())];

    let has_blocking_hooks = !mirror.rows(Table::Hooks)?.is_empty();
    let in_backup: HashSet<_> = restored.iter().map(|grant| grant.id).collect();
    let mut kept = BTreeMap::new();
    for mut grant in current {
        if !in_backup.contains(&grant.id) && !grant.standing && !is_in_use(&grant)? {
            log::warn!(
                "the grant {} is released, since it is not in the store and nothing runs with it",
                grant.name
            );
            if !grant.needs_drivers() && !has_blocking_hooks && grant.blockers().is_empty() {
                continue;
            }
            if grant.phase == Phase::Held {
                grant.phase = Phase::Released;
            }
        }
        kept.insert(grant.name.clone(), grant);
    }
    let bindings = kept.values().filter_map(Grant::volumes).flat_map(|part| part.bindings.iter().cloned());
    changes.push(binder::keep_used_volumes(store, mirror)?);
    changes.push(binder::keep_bindings(store, bindings.collect())?);

    let taken: HashSet<_> = kept.values().flat_map(Grant::holds).collect();
    let claimed: HashSet<_> = kept.values().flat_map(|grant| grant.wants.volumes.claims()).cloned().collect();
    for mut grant in restored {
        let is_displaced = kept.contains_key(&grant.name)
            || grant.holds().iter().any(|device| taken.contains(device))
            || grant.wants.volumes.claims().iter().any(|claim| claimed.contains(*claim));
        // The grant has been released since the backup, and its reservations in the cluster went with it.
        let cannot_return = grant.asker != Asker::User
            || grant.phase != Phase::Held
            || grant.command.is_some()
            || grant.claims().is_some();
        if is_displaced || cannot_return {
            log::info!("the backup's grant {} has ended since, and is left out", grant.name);
        } else {
            // As after a reboot, all its parts are prepared again.
            grant.boot.clear();
            kept.insert(grant.name.clone(), grant);
        }
    }
    for grant in kept.into_values() {
        changes.push(Change::SaveGrant {
            record: serde_json::to_string(&grant)?,
            holds: grant.holds(),
            name: grant.name,
        });
    }

    // What drivers have set up and who waits are as the mirror says, whatever they were at the time of the backup. A
    // device that is cordoned in either stays so.
    for table in [Table::Mounts, Table::Claims, Table::Queue] {
        changes.push(Change::Write(
            table,
            store.rows(table)?.into_iter().map(|(name, _)| (name, None)).collect(),
        ));
    }
    for table in [Table::Mounts, Table::Claims, Table::Queue, Table::Cordons, Table::Hooks, Table::Cluster] {
        changes.push(Change::Write(
            table,
            mirror.rows(table)?.into_iter().map(|(name, row)| (name, Some(row))).collect(),
        ));
    }
    changes.push(keep_prepared_claims(mirror)?);
    Ok(changes)
}

fn is_in_use(grant: &Grant) -> Result<bool> {
    // The volume driver finds out by itself whether containers have its volumes.
    if grant.asker == Asker::VolumeDriver {
        return Ok(true);
    }
    for process in grant.processes() {
        if Running::find_again(process)?.is_some() {
            return Ok(true);
        }
    }
    Ok(grant.job.as_ref().map(|job| job.survivors()).transpose()?.flatten().is_some())
}
