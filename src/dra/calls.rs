//! Prepares and unprepares claims, with one call to each driver. This blocks, so it runs on a pool.

use std::collections::{BTreeMap, HashMap};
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

/// Replies are stored. A claim has up to 32 devices.
const MAX_REPLY_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Plugin {
    pub connection: Connection,
    pub service: &'static Service,
}

/// What a task has to work with while it has some claims to itself.
pub struct Session {
    /// As the store has them.
    pub records: BTreeMap<ClaimKey, Record>,
    /// By driver.
    pub plugins: HashMap<String, Plugin>,
    pub store: Store,
    pub boot: String,
    pub timeout: Duration,
}

/// The claims that each driver is to be called about.
type Batches = BTreeMap<String, Vec<Reserved>>;

impl Session {
    pub fn prepare(
        &mut self,
        user: &str,
        claims: Vec<Reserved>,
    ) -> Result<Vec<Vec<PreparedDevice>>, Failure> {
        let (mut records, mut batches) = (self.records.clone(), Batches::new());
        for claim in &claims {
            let (users, boot, prepared) = Default::default();
            let record = records.entry(claim.key.clone()).or_insert(Record {
                claim: claim.clone(),
                users,
                boot,
                prepared,
            });
            if record.claim != *claim {
                return Err(Failure::postponed(format!(
                    "a grant still has an earlier resourceclaim {}, or allocation of it; release that first",
                    claim.key
                )));
            }
            if std::mem::replace(&mut record.boot, self.boot.clone()) != self.boot {
                record.prepared.clear();
            }
            record.users.insert(user.to_owned());
            for driver in claim.drivers().into_iter().filter(|driver| !record.prepared.contains_key(*driver))
            {
                // Or the grant would owe a call to a driver that never heard of it.
                self.plugin(driver)?;
                batches.entry(driver.clone()).or_default().push(claim.clone());
            }
        }
        self.save(records.clone())?;

        let failures = self.call_each("PrepareResources", &batches, |plugin, driver, batch| {
            let method = &plugin.service.prepare;
            let mut results = self.call(plugin, driver, method, batch)?.claims;
            Ok(Vec::from_iter(batch.iter().map(|claim| {
                let result = results.remove(&claim.uid)?;
                if let Some(record) = records.get_mut(&claim.key).filter(|_| result.error.is_empty()) {
                    let devices = result.devices.into_iter().map(|device| prepared_device(driver, device));
                    record.prepared.insert(driver.to_owned(), devices.collect());
                }
                Some(result.error)
            })))
        });
        let saved = if batches.is_empty() { Ok(()) } else { self.save(records) };
        combined(failures).and(saved)?;
        let devices =
            |claim: &Reserved| self.records[&claim.key].prepared.values().flatten().cloned().collect();
        Ok(claims.iter().map(devices).collect())
    }

    pub fn unprepare(&mut self, user: &str, abandon: bool) -> Result<(), Failure> {
        let (mut records, mut batches, mut leaving) = (self.records.clone(), Batches::new(), Vec::new());
        for record in records.values_mut().filter(|record| record.users.contains(user)) {
            if record.users.len() > 1 {
                record.users.remove(user);
                continue;
            }
            record.prepared.clear();
            leaving.push(record.claim.key.clone());
            for driver in record.claim.drivers() {
                batches.entry(driver.clone()).or_default().push(record.claim.clone());
            }
        }
        self.save(records.clone())?;

        let mut failures = self.call_each("UnprepareResources", &batches, |plugin, driver, batch| {
            let method = &plugin.service.unprepare;
            let mut results = self.call(plugin, driver, method, batch)?.claims;
            Ok(batch.iter().map(|claim| Some(results.remove(&claim.uid)?.error)).collect())
        });
        if abandon {
            failures
                .drain(..)
                .for_each(|(claim, failure)| log::warn!("abandoned the resourceclaim {claim}: {failure}"));
        }
        records.retain(|key, _| !leaving.contains(key) || failures.iter().any(|(failed, _)| failed == key));
        let saved = if leaving.is_empty() { Ok(()) } else { self.save(records) };
        combined(failures).and(saved)
    }

    /// `call` returns each claim's error, which is empty for a success, or `None` if the reply has left it out.
    fn call_each(
        &self,
        operation: &'static str,
        batches: &Batches,
        mut call: impl FnMut(&Plugin, &str, &[Reserved]) -> Result<Vec<Option<String>>, Failure>,
    ) -> Vec<(ClaimKey, Failure)> {
        let (began, mut failures) = (Instant::now(), Vec::new());
        for (driver, batch) in batches {
            let errors = self.plugin(driver).and_then(|plugin| call(plugin, driver, batch));
            for (position, Reserved { key, .. }) in batch.iter().enumerate() {
                let blame = |what: &str| {
                    format!("the driver {driver} fails the resourceclaim {key}: {what}; check its log")
                };
                let failure = match errors.as_ref().map(|errors| errors[position].as_deref()) {
                    Ok(Some("")) => continue,
                    // The API has no code for one claim's error, so nothing says that it is final.
                    Ok(Some(error)) => {
                        Failure { message: blame(&clipped(error)), outcome: Outcome::Failed(Code::UNKNOWN) }
                    }
                    Ok(None) => Failure::lasting(blame("its reply leaves it out")),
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

    /// It is never cancelled, since the driver would carry on unseen.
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

    /// Returns once `records` are durable, in place of those that the session had.
    fn save(&mut self, records: BTreeMap<ClaimKey, Record>) -> Result<(), Failure> {
        let gone = self
            .records
            .keys()
            .filter(|key| !records.contains_key(key))
            .map(|key| Ok((key.to_string(), None)));
        let kept =
            records.iter().map(|(key, record)| Ok((key.to_string(), Some(serde_json::to_string(record)?))));
        let rows: Vec<_> = gone.chain(kept).collect::<serde_json::Result<_>>().map_err(Failure::lasting)?;
        if !rows.is_empty() {
            self.store.write(Table::Claims, rows).map_err(Failure::postponed)?;
        }
        self.records = records;
        Ok(())
    }
}

fn prepared_device(driver: &str, device: Device) -> PreparedDevice {
    PreparedDevice {
        id: DeviceId { driver: driver.to_owned(), pool: device.pool_name, device: device.device_name },
        cdi_names: device.cdi_device_ids,
        share_id: device.share_id,
    }
}

/// It may pass only if each of them may.
fn combined(failures: Vec<(ClaimKey, Failure)>) -> Result<(), Failure> {
    let can_succeed_later = |failure: &Failure| (failure.may_pass(), failure.is_worth_repeating());
    let Some((_, worst)) = failures.iter().min_by_key(|(_, failure)| can_succeed_later(failure)) else {
        return Ok(());
    };
    let mut messages: Vec<_> = failures.iter().map(|(_, failure)| &failure.message).collect();
    messages.dedup();
    Err(Failure { message: listed(messages), outcome: worst.outcome })
}
