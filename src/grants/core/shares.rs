//! What each user holds now, and how much they have used lately.
//!
//! Invariant: the accounts are the sum of the charges of all grants.

use std::collections::{BTreeMap, HashMap};
use std::f64::consts::LN_2;
use std::time::{Duration, Instant};

use crate::base::timestamp::Now;
use crate::store::history::RecentUse;

/// Use counts half after this time. Slurm has the same default.
const HALF_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
/// An account with nothing held is forgotten once it has fewer device-seconds than this.
const NEGLIGIBLE: f64 = 1e-6;

/// Numbers of devices, by a plugin's resource, a DeviceClass or a DRA driver. A DRA device counts for its driver, for
/// each class that selects it, and for [`ANY_DRA`].
pub type Amounts = BTreeMap<String, usize>;

/// Nothing says beforehand which DRA devices a template will take, so the queue treats them all as one supply.
pub const ANY_DRA: &str = "";

/// The supplies that requests compete for. Each device is in exactly one.
pub fn supplies(amounts: &Amounts) -> impl Iterator<Item = (&str, usize)> + Clone {
    let is_supply = |name: &str| name == ANY_DRA || name.contains('/');
    amounts.iter().map(|(name, count)| (name.as_str(), *count)).filter(move |(name, _)| is_supply(name))
}

/// What one grant counts for.
#[derive(Default, PartialEq)]
pub struct Charge {
    pub amounts: Amounts,
    /// Whether its user has the devices. An attempt that may fail only books them.
    pub is_use: bool,
}

struct Account {
    held: usize,
    in_use: usize,
    /// As of `at`.
    device_seconds: f64,
    at: Instant,
}

impl Account {
    fn device_seconds(&self, now: Instant) -> f64 {
        let mean_life = HALF_LIFE.as_secs_f64() / LN_2;
        let lost = -(-now.saturating_duration_since(self.at).as_secs_f64() / mean_life).exp_m1();
        self.device_seconds * (1.0 - lost) + self.in_use as f64 * mean_life * lost
    }
}

#[derive(Default)]
pub struct Shares {
    /// By user, and then by the names of [`Amounts`].
    accounts: HashMap<u32, BTreeMap<String, Account>>,
}

impl Shares {
    pub fn restore(&mut self, past: Vec<RecentUse>, now: Now) {
        for RecentUse { uid, resource, device_seconds, at } in past {
            let halvings = now.timestamp().since(at).div_duration_f64(HALF_LIFE);
            let device_seconds = device_seconds * 0.5_f64.powf(halvings);
            let account = Account { held: 0, in_use: 0, device_seconds, at: now.steady };
            self.accounts.entry(uid).or_default().insert(resource, account);
        }
    }

    pub fn replace(&mut self, uid: u32, old: &Charge, new: &Charge, now: Instant) {
        for (name, count) in &new.amounts {
            let account = self.brought_up_to(now, uid, name);
            account.held += count;
            account.in_use += if new.is_use { *count } else { 0 };
        }
        for (name, count) in &old.amounts {
            let account = self.brought_up_to(now, uid, name);
            account.held -= count;
            account.in_use -= if old.is_use { *count } else { 0 };
        }
    }

    pub fn held(&self, uid: u32, name: &str) -> usize {
        self.account(uid, name).map_or(0, |account| account.held)
    }

    pub fn device_seconds(&self, uid: u32, supply: &str, now: Instant) -> f64 {
        self.account(uid, supply).map_or(0.0, |account| account.device_seconds(now))
    }

    /// Returns what is worth storing, and forgets the rest.
    pub fn recent_use(&mut self, now: Now) -> Vec<RecentUse> {
        let mut all = Vec::new();
        self.accounts.retain(|&uid, accounts| {
            accounts.retain(|_, account| account.held > 0 || account.device_seconds(now.steady) > NEGLIGIBLE);
            all.extend(accounts.iter().map(|(resource, account)| RecentUse {
                uid,
                resource: resource.clone(),
                device_seconds: account.device_seconds(now.steady),
                at: now.timestamp(),
            }));
            !accounts.is_empty()
        });
        all
    }

    fn account(&self, uid: u32, name: &str) -> Option<&Account> {
        self.accounts.get(&uid)?.get(name)
    }

    fn brought_up_to(&mut self, now: Instant, uid: u32, name: &str) -> &mut Account {
        let new = Account { held: 0, in_use: 0, device_seconds: 0.0, at: now };
        let account = self.accounts.entry(uid).or_default().entry(name.to_owned()).or_insert(new);
        account.device_seconds = account.device_seconds(now);
        account.at = now;
        account
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn use_grows_while_devices_are_held_and_halves_in_a_week_also_across_a_restart() {
        let start = Now::read();
        let charge = |is_use| Charge { amounts: [("x/gpu".to_owned(), 2)].into(), is_use };
        let hours = |shares: &Shares, now: Now| shares.device_seconds(7, "x/gpu", now.steady) / 3600.0;
        let mut shares = Shares::default();
        shares.replace(7, &Charge::default(), &charge(false), start.steady);
        let began = start.after(Duration::from_secs(60));
        assert_eq!((hours(&shares, began), shares.held(7, "x/gpu")), (0.0, 2));

        shares.replace(7, &charge(false), &charge(true), began.steady);
        let ended = began.after(Duration::from_secs(3600));
        shares.replace(7, &charge(true), &Charge::default(), ended.steady);
        let later = ended.after(HALF_LIFE);
        assert!((hours(&shares, ended) - 2.0).abs() < 0.01 && (hours(&shares, later) - 1.0).abs() < 0.01);

        let mut restarted = Shares::default();
        restarted.restore(shares.recent_use(ended), later);
        assert!((hours(&restarted, later) - hours(&shares, later)).abs() < 1e-6);
        assert_eq!(shares.recent_use(later.after(HALF_LIFE * 52)), []);
    }
}
