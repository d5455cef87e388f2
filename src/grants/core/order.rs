//! The order in which requests are served.
//!
//! Whoever has used least of the devices lately goes first, and one user's requests keep the order of their arrival.
//! A request that has been its user's first for a day goes ahead of those, so none waits for ever. The day begins only
//! then, so that one user's long list of jobs does not become everyone's wait.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::queue::Request;
use super::shares::{Shares, supplies};
use super::supply::Supply;

pub const OVERDUE_AFTER: Duration = Duration::from_secs(24 * 3600);
/// Each device that a user holds or has asked for earlier counts as this much use. So users with the same past take
/// turns, even if many devices become free at once.
const WEIGHT_OF_A_DEVICE: Duration = Duration::from_secs(3600);

/// What has changed a request's place, apart from use and time.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Moved {
    #[default]
    No,
    /// It is ahead of all but the standing grants. Of several, the one with the highest number is first.
    ToFront(u64),
    /// It is behind every request with an earlier arrival, until it is overdue.
    ToBack,
}

/// What a request's place depends on, beside its user's use.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Seniority {
    /// A request that has come later has a higher number.
    pub arrival: u64,
    pub moved: Moved,
    /// Since when its user has had no earlier request for the same devices.
    pub first_since: Option<Instant>,
}

/// The lowest goes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    #[default]
    Standing,
    MovedToFront(Reverse<u64>),
    Overdue(Instant),
    ByUse(Duration),
}

/// The lowest goes first. All standing grants have the default, and so keep their order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(Priority, u64);

/// Gives each request its rank, and sorts them by it.
pub fn put_in_order(requests: &mut VecDeque<Request>, shares: &Shares, supply: &Supply, now: Instant) {
    let mut of_clients: Vec<_> = requests.iter_mut().filter(|request| !request.is_standing()).collect();
    of_clients.sort_by_key(|request| request.seniority.arrival);

    let mut asked_earlier = HashMap::<(u32, &str), usize>::new();
    let mut by_name = HashMap::<&str, Priority>::new();
    let mut worst = Priority::Standing;
    for Request { name, wants, user, amounts, seniority, rank, .. } in of_clients {
        // A repeated or rival request must not push out the one that has the name.
        if let Some(priority) = by_name.get(name.as_str()) {
            *rank = Rank(*priority, seniority.arrival);
            continue;
        }
        let mut is_first = true;
        let mut device_seconds = 0.0;
        // The order must not change while a plugin is away, as it is after each start of the daemon.
        let could_be_met = supply.could_meet(wants) || supply.lacks_a_plugin(wants);
        for (name, count) in supplies(amounts) {
            let earlier = asked_earlier.entry((user.uid, name)).or_default();
            is_first &= *earlier == 0;
            let devices = shares.held(user.uid, name) + *earlier;
            device_seconds += shares.device_seconds(user.uid, name, now);
            device_seconds += WEIGHT_OF_A_DEVICE.as_secs_f64() * devices as f64;
            *earlier += if could_be_met { count } else { 0 };
        }
        seniority.first_since = is_first.then(|| seniority.first_since.unwrap_or(now));

        let by_use = Priority::ByUse(Duration::try_from_secs_f64(device_seconds).unwrap_or(Duration::MAX));
        let overdue_since = seniority.first_since.filter(|since| *since + OVERDUE_AFTER <= now);
        let priority = match (seniority.moved, overdue_since) {
            (Moved::ToFront(number), _) => Priority::MovedToFront(Reverse(number)),
            (_, Some(since)) => Priority::Overdue(since),
            (Moved::ToBack, None) => by_use.max(worst),
            (Moved::No, None) => by_use,
        };
        worst = worst.max(priority);
        by_name.insert(name, priority);
        *rank = Rank(priority, seniority.arrival);
    }
    requests.make_contiguous().sort_by_key(|request| request.rank);
}
