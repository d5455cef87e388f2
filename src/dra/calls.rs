//! Prepares and unprepares resource claims, with one call to each driver. This blocks, so it runs on a pool.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use protobuf::Message;

use super::{ClaimKey, DeviceId, PreparedDevice, Record, Reserved, no_driver};
use crate::base::text::{clipped, listed};
use crate::base::threads::Cancel;
use crate::plugins::dra::Service;
use crate::rpc::protos::dra::{Claim, ClaimsRequest, Device};
use crate::rpc::{Code, Connection, Failure, Method, Outcome};
use crate::store::{Store, Table};
use crate::telemetry::metrics::{self, Sample};
use crate::workloads::cdi::Catalog;

/// Replies are stored, so their size is limited. A resource claim has at most 32 devices.
const MAX_REPLY_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Plugin {
    pub connection: Connection,
    pub service: &'static Service,
}

/// What a task works with while it has exclusive use of some resource claims.
pub struct Session {
    /// The records of those resource claims, as they are in the store.
    pub records: BTreeMap<ClaimKey, Record>,
    /// By driver.
    pub plugins: HashMap<String, Plugin>,
    pub store: Store,
    pub boot: String,
    pub cdi_dirs: Arc<[PathBuf]>,
    pub timeout: Duration,
}

/// The resource claims that each driver is to be called about.
type Batches = BTreeMap<String, Vec<Reserved>>;

impl Session {
    pub fn prepare(
        &mut self,
        user: &str,
        claims: Vec<Reserved>,
    ) -> Result<Vec<Vec<PreparedDevice>>, Failure> {
        self.call_prepare(user, &claims)?;
        if claims.iter().any(|claim| self.records[&claim.key].may_lack_specs) {
            self.restore_specs(user, &claims)?;
        }
        let devices =
            |claim: &Reserved| self.records[&claim.key].prepared.values().flatten().cloned().collect();
        Ok(claims.iter().map(devices).collect())
    }

    /// A reboot removes the CDI specs in `/run`. A driver that remembers a resource claim on disk may then answer
    /// without writing its spec again, and does so only once it has unprepared the claim. Other drivers are spared
    /// that call, since it may wipe a device.
    fn restore_specs(&mut self, user: &str, claims: &[Reserved]) -> Result<(), Failure> {
        let catalog = Catalog::read(&self.cdi_dirs).map_err(Failure::postponed)?;
        let lacks_spec = |devices: &[PreparedDevice]| {
            devices.iter().any(|it| !catalog.resolve(&it.cdi_names).1.is_empty())
        };
        let mut records = self.records.clone();
        let mut batches = Batches::new();
        for record in
            records.values_mut().filter(|record| record.may_lack_specs && claims.contains(&record.claim))
        {
            for (driver, _) in record.prepared.extract_if(.., |_, devices| lacks_spec(devices)) {
                batches.entry(driver).or_default().push(record.claim.clone());
            }
        }
        self.save(records.clone())?;
        combined(self.call_unprepare(&batches))?;
        for record in records.values_mut().filter(|record| claims.contains(&record.claim)) {
            record.may_lack_specs = false;
        }
        self.save(records)?;
        self.call_prepare(user, claims)
    }

    fn call_prepare(&mut self, user: &str, claims: &[Reserved]) -> Result<(), Failure> {
        let mut records = self.records.clone();
        let mut batches = Batches::new();
        for claim in claims {
            let record = records.entry(claim.key.clone()).or_insert(Record {
                claim: claim.clone(),
                users: BTreeSet::new(),
                boot: self.boot.clone(),
                may_lack_specs: false,
                prepared: BTreeMap::new(),
            });
            if record.claim != *claim {
                return Err(Failure::postponed(format!(
                    "a grant still has an earlier resourceclaim {}, or allocation of it; release that first",
                    claim.key
                )));
            }
            if record.boot != self.boot {
                record.boot = self.boot.clone();
                record.may_lack_specs = true;
                record.prepared.clear();
            }
            record.users.insert(user.to_owned());
            for driver in claim.drivers().into_iter().filter(|driver| !record.prepared.contains_key(*driver))
            {
                // Fail before the record is saved. Otherwise the grant would have to unprepare the resource claim
                // with a driver that was never asked to prepare it.
                self.plugin(driver)?;
                batches.entry(driver.clone()).or_default().push(claim.clone());
            }
        }
        self.save(records.clone())?;

        let failures = self.call_each("PrepareResources", &batches, |plugin, driver, batch| {
            let method = &plugin.service.prepare;
            let mut results = self.call(plugin, driver, method, batch)?.claims;
            let mut errors = Vec::new();
            for claim in batch {
                let Some(result) = results.remove(&claim.uid) else {
                    errors.push(None);
                    continue;
                };
                if result.error.is_empty()
                    && let Some(record) = records.get_mut(&claim.key)
                {
                    let devices = result.devices.into_iter().map(|device| prepared_device(driver, device));
                    record.prepared.insert(driver.to_owned(), devices.collect());
                }
                errors.push(Some(result.error));
            }
            Ok(errors)
        });
        self.save_result(records)?;
        combined(failures)
    }

    pub fn unprepare(&mut self, user: &str, abandon: bool) -> Result<(), Failure> {
        let mut records = self.records.clone();
        let mut batches = Batches::new();
        let mut unused = Vec::new();
        for record in records.values_mut().filter(|record| record.users.contains(user)) {
            if record.users.len() > 1 {
                record.users.remove(user);
                continue;
            }
            record.prepared.clear();
            unused.push(record.claim.key.clone());
            for driver in record.claim.drivers() {
                batches.entry(driver.clone()).or_default().push(record.claim.clone());
            }
        }
        self.save(records.clone())?;

        let mut failures = self.call_unprepare(&batches);
        if abandon {
            for (claim, failure) in failures.drain(..) {
                log::warn!("abandoned the resourceclaim {claim}: {failure}");
            }
        }
        records.retain(|key, _| !unused.contains(key) || failures.iter().any(|(failed, _)| failed == key));
        self.save_result(records)?;
        combined(failures)
    }

    fn call_unprepare(&self, batches: &Batches) -> Vec<(ClaimKey, Failure)> {
        self.call_each("UnprepareResources", batches, |plugin, driver, batch| {
            let method = &plugin.service.unprepare;
            let mut results = self.call(plugin, driver, method, batch)?.claims;
            Ok(batch.iter().map(|claim| Some(results.remove(&claim.uid)?.error)).collect())
        })
    }

    /// Makes one call to each driver, and returns the failures. `call` returns the error of each resource claim in the
    /// batch: an empty string for a success, or `None` if the reply leaves the claim out.
    fn call_each(
        &self,
        operation: &'static str,
        batches: &Batches,
        mut call: impl FnMut(&Plugin, &str, &[Reserved]) -> Result<Vec<Option<String>>, Failure>,
    ) -> Vec<(ClaimKey, Failure)> {
        let began = Instant::now();
        let mut failures = Vec::new();
        for (driver, batch) in batches {
            let errors = self.plugin(driver).and_then(|plugin| call(plugin, driver, batch));
            for (position, Reserved { key, .. }) in batch.iter().enumerate() {
                let describe = |what: &str| {
                    format!("the driver {driver} fails the resourceclaim {key}: {what}; check its log")
                };
                let failure = match errors.as_ref().map(|errors| errors[position].as_deref()) {
                    Ok(Some("")) => continue,
                    // The error of a single resource claim has no status code, so it is not treated as final.
                    Ok(Some(error)) => Failure {
                        message: describe(&clipped(error)),
                        outcome: Outcome::Failed(Code::UNKNOWN),
                    },
                    Ok(None) => Failure::lasting(describe("its reply leaves it out")),
                    Err(failure) => failure.clone(),
                };
                failures.push((key.clone(), failure));
            }
        }
        if !batches.is_empty() {
            metrics::record(Sample::DraOperation {
                operation,
                failed: !failures.is_empty(),
                took: began.elapsed(),
            });
        }
        failures
    }

    fn plugin(&self, driver: &str) -> Result<&Plugin, Failure> {
        self.plugins.get(driver).ok_or_else(|| Failure::postponed(no_driver(driver)))
    }

    /// The call is never cancelled, since the driver would carry on and its result would be lost.
    fn call<Reply: Message>(
        &self,
        plugin: &Plugin,
        driver: &str,
        method: &Method<ClaimsRequest, Reply>,
        batch: &[Reserved],
    ) -> Result<Reply, Failure> {
        let claims = batch.iter().cloned().map(|Reserved { key, uid, .. }| Claim {
            namespace: key.namespace,
            name: key.name,
            uid,
            ..Default::default()
        });
        let request = ClaimsRequest { claims: claims.collect(), ..Default::default() };
        let reply = plugin.connection.call_with_limit(
            method,
            &request,
            self.timeout,
            &Cancel::never(),
            MAX_REPLY_BYTES,
        );
        reply.map_err(|error| Failure::of_call(driver, &error, "--dra-timeout"))
    }

    /// Replaces the session's records with `records`, and returns once they are stored.
    fn save(&mut self, records: BTreeMap<ClaimKey, Record>) -> Result<(), Failure> {
        let rows = self.rows_for(&records)?;
        if !rows.is_empty() {
            self.store.write(Table::Claims, rows).map_err(Failure::postponed)?;
        }
        self.records = records;
        Ok(())
    }

    /// As [`Self::save`], but the grant's next commit stores them. If a crash comes first, the calls are repeated.
    fn save_result(&mut self, records: BTreeMap<ClaimKey, Record>) -> Result<(), Failure> {
        self.store.write_later(Table::Claims, self.rows_for(&records)?);
        self.records = records;
        Ok(())
    }

    /// The rows to set and to delete, so that `records` replace the session's.
    fn rows_for(
        &self,
        records: &BTreeMap<ClaimKey, Record>,
    ) -> Result<Vec<(String, Option<String>)>, Failure> {
        let gone = self
            .records
            .keys()
            .filter(|key| !records.contains_key(key))
            .map(|key| Ok((key.to_string(), None)));
        let kept =
            records.iter().map(|(key, record)| Ok((key.to_string(), Some(serde_json::to_string(record)?))));
        gone.chain(kept).collect::<serde_json::Result<_>>().map_err(Failure::lasting)
    }
}

fn prepared_device(driver: &str, device: Device) -> PreparedDevice {
    PreparedDevice {
        id: DeviceId { driver: driver.to_owned(), pool: device.pool_name, device: device.device_name },
        cdi_names: device.cdi_device_ids,
        share_id: device.share_id,
    }
}

/// Combines the failures into one, which can succeed later only if each of them can.
fn combined(failures: Vec<(ClaimKey, Failure)>) -> Result<(), Failure> {
    let can_succeed_later = |failure: &Failure| (failure.may_pass(), failure.is_worth_repeating());
    let Some((_, worst)) = failures.iter().min_by_key(|(_, failure)| can_succeed_later(failure)) else {
        return Ok(());
    };
    let mut messages: Vec<_> = failures.iter().map(|(_, failure)| &failure.message).collect();
    messages.dedup();
    Err(Failure { message: listed(messages), outcome: worst.outcome })
}
