//! Adds grants to the history, finds them there, and sums their device-hours.
//!
//! An index on the end alone cannot find the grants that overlap some day in the past, since any later grant may have
//! begun before that day. So each grant has a *span*: the least N for which it has lasted under 8^N seconds. Within
//! one span, a grant that overlaps the day has ended at most that long after it.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use rusqlite::{Connection, named_params};

use super::HistoryRow;
use crate::base::timestamp::Timestamp;
use crate::views::{HoldView, UsageView};

/// The last of these spans is longer than any time that a timestamp can hold.
const SPANS: std::ops::RangeInclusive<u32> = 0..=13;
const MILLIS_PER_HOUR: f64 = 3_600_000.0;
/// How many other grants may have begun and ended between the listing of the current grants and a query.
const MAX_ENDED_MEANWHILE: i64 = 256;

/// Which grants are wanted. A field that is unset allows any.
#[derive(Clone, Default)]
pub struct Filter {
    pub name: Option<String>,
    /// A name or a number.
    pub user: Option<String>,
    pub resource: Option<String>,
    pub device: Option<String>,
    /// The grant was held at some time between these.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Filter {
    pub fn takes(&self, hold: &HoldView) -> bool {
        let is_resource = |resource: &String| self.resource.as_ref().is_none_or(|it| it == resource);
        let has_device =
            |id: &String| hold.devices.iter().any(|it| it.id == *id && is_resource(&it.resource));
        self.name.as_ref().is_none_or(|name| *name == hold.name)
            && self.takes_user(hold.uid, &hold.user)
            && self.resource.as_ref().is_none_or(|resource| hold.counts.contains_key(resource))
            && self.device.as_ref().is_none_or(has_device)
            && self.since.zip(hold.until).is_none_or(|(since, ended)| since <= ended)
            && self.until.is_none_or(|until| hold.since < until)
    }

    fn takes_user(&self, uid: u32, name: &str) -> bool {
        self.user.as_ref().is_none_or(|user| user == name || user.parse() == Ok(uid))
    }

    fn window(&self) -> (i64, i64) {
        (self.since.map_or(0, Timestamp::unix_millis), self.until.map_or(i64::MAX, Timestamp::unix_millis))
    }
}

/// The device-hours within the filter's times, by user and resource.
pub struct Totals {
    filter: Filter,
    sums: BTreeMap<(u32, String), UsageView>,
}

impl Totals {
    pub fn new(filter: Filter) -> Self {
        Self { filter, sums: BTreeMap::new() }
    }

    /// Counts a grant that is not in the history yet.
    pub fn add_current(&mut self, hold: &HoldView, now: Timestamp) {
        let times = (hold.since.unix_millis(), hold.until.unwrap_or(now).unix_millis());
        self.add(hold.uid, &hold.user, times, &hold.counts);
    }

    fn add(&mut self, uid: u32, user: &str, (since, until): (i64, i64), counts: &BTreeMap<String, usize>) {
        let (from, to) = self.filter.window();
        if until < from || since >= to || !self.filter.takes_user(uid, user) {
            return;
        }
        let hours = (until.min(to) - since.max(from)).max(0) as f64 / MILLIS_PER_HOUR;
        let wanted = |(resource, _): &(&String, _)| self.filter.resource.iter().all(|it| it == *resource);
        for (resource, count) in counts.iter().filter(wanted) {
            let new =
                || UsageView { user: user.to_owned(), uid, resource: resource.clone(), ..Default::default() };
            let sum = self.sums.entry((uid, resource.clone())).or_insert_with(new);
            sum.device_hours += hours * *count as f64;
            sum.grants += 1;
        }
    }
}

fn longest_in(span: u32) -> i64 {
    1000 * 8_i64.pow(span)
}

/// A grant that the history has already is not added again.
pub fn add(history: &Connection, HistoryRow { id, hold }: &HistoryRow) -> Result<()> {
    let since = hold.since.unix_millis();
    let until = hold.until.map_or(since, Timestamp::unix_millis);
    let mut insert = history.prepare_cached(
        "INSERT OR IGNORE INTO holds (grant_id, span, since, until, name, uid, user, counts, record)
         VALUES (:id, :span, :since, :until, :name, :uid, :user, :counts, :record)",
    )?;
    insert.execute(named_params! {
        ":id": id.cast_signed(),
        ":span": SPANS.into_iter().find(|span| until - since < longest_in(*span)),
        ":since": since,
        ":until": until,
        ":name": hold.name,
        ":uid": hold.uid,
        ":user": hold.user,
        ":counts": serde_json::to_string(&hold.counts)?,
        ":record": serde_json::to_string(hold)?,
    })?;
    Ok(())
}

/// Leaves out the grants that have ended since they were listed, so that none counts twice.
pub fn not_added(history: &Connection, current: Vec<HistoryRow>) -> Result<Vec<HoldView>> {
    // Such a grant can only be among the latest rows.
    let count = i64::try_from(current.len())? + MAX_ENDED_MEANWHILE;
    let mut select = history.prepare("SELECT grant_id FROM holds ORDER BY number DESC LIMIT ?")?;
    let latest: HashSet<i64> = select.query_map([count], |row| row.get(0))?.collect::<Result<_, _>>()?;
    Ok(current
        .into_iter()
        .filter(|row| !latest.contains(&row.id.cast_signed()))
        .map(|row| row.hold)
        .collect())
}

/// The lowest and the highest number among the grants that were held between the filter's times.
fn numbers_within(history: &Connection, filter: &Filter) -> Result<(i64, i64)> {
    if filter.since.is_none() {
        return Ok((0, i64::MAX));
    }
    let (from, to) = filter.window();
    let mut select = history
        .prepare("SELECT min(number), max(number) FROM holds WHERE span = ? AND until BETWEEN ? AND ?")?;
    let mut lowest = i64::MAX;
    let mut highest = 0;
    for span in SPANS {
        let latest = to.saturating_add(longest_in(span));
        let (low, high): (Option<i64>, Option<i64>) =
            select.query_row((span, from, latest), |row| row.try_into())?;
        lowest = lowest.min(low.unwrap_or(i64::MAX));
        highest = highest.max(high.unwrap_or(0));
    }
    Ok((lowest, highest))
}

pub fn page(
    history: &Connection,
    filter: &Filter,
    before: Option<i64>,
    count: usize,
) -> Result<Vec<HoldView>> {
    let (from, to) = filter.window();
    let (lowest, highest) = numbers_within(history, filter)?;
    // These conditions only spare most records from being decoded. `Filter::takes` has the last word.
    let mut select = history.prepare(
        "SELECT number, record FROM holds NOT INDEXED
         WHERE number BETWEEN :lowest AND :highest AND until >= :from AND since < :to
           AND (:name IS NULL OR name = :name)
           AND (:user IS NULL OR user = :user OR uid = :user)
           AND (:resource IS NULL OR instr(counts, json_quote(:resource)))
           AND (:device IS NULL OR instr(record, json_quote(:device)))
         ORDER BY number DESC",
    )?;
    let mut rows = select.query(named_params! {
        ":lowest": lowest,
        ":highest": before.map_or(highest, |before| before.saturating_sub(1).min(highest)),
        ":from": from,
        ":to": to,
        ":name": filter.name,
        ":user": filter.user,
        ":resource": filter.resource,
        ":device": filter.device,
    })?;
    let mut found = Vec::new();
    while found.len() < count
        && let Some(row) = rows.next()?
    {
        let hold: HoldView = serde_json::from_str(row.get_ref(1)?.as_str()?)?;
        if filter.takes(&hold) {
            found.push(HoldView { number: row.get(0)?, ..hold });
        }
    }
    Ok(found)
}

/// The user with the most device-hours comes first.
pub fn usage(history: &Connection, mut totals: Totals) -> Result<Vec<UsageView>> {
    let (from, to) = totals.filter.window();
    let mut select = history.prepare(
        "SELECT uid, user, since, until, counts FROM holds WHERE span = ? AND until BETWEEN ? AND ?",
    )?;
    for span in SPANS {
        let mut rows = select.query((span, from, to.saturating_add(longest_in(span))))?;
        while let Some(row) = rows.next()? {
            let counts = serde_json::from_str(row.get_ref(4)?.as_str()?)?;
            totals.add(row.get(0)?, row.get_ref(1)?.as_str()?, (row.get(2)?, row.get(3)?), &counts);
        }
    }
    let mut sums: Vec<_> = totals.sums.into_values().collect();
    sums.sort_by(|a, b| b.device_hours.total_cmp(&a.device_hours));
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use proptest::prelude::*;

    use super::*;
    use crate::store::history::Bounds;
    use crate::store::history::schema::open_to_write;
    use crate::views::DeviceName;

    fn at(seconds: u64) -> Timestamp {
        (UNIX_EPOCH + Duration::from_secs(seconds)).into()
    }

    fn hold(uid: u32, since: u64, length: u64, count: usize) -> HoldView {
        let resource = format!("x/gpu{}", count % 2);
        HoldView {
            number: None,
            name: "job".to_owned(),
            user: format!("user{uid}"),
            uid,
            devices: vec![DeviceName { resource: resource.clone(), id: format!("\"{uid}") }],
            counts: [(resource, count)].into(),
            volume_claims: Vec::new(),
            waited_seconds: 0.0,
            since: at(since),
            until: Some(at(since + length)),
            ending: None,
        }
    }

    #[test]
    fn only_the_hours_between_the_times_count() {
        let mut totals =
            Totals::new(Filter { since: Some(at(3600)), until: Some(at(3 * 3600)), ..Filter::default() });
        for (since, length) in [(0, 1800), (1800, 3600), (0, 9 * 3600), (3 * 3600, 60)] {
            totals.add_current(&hold(1, since, length, 2), at(0));
        }
        totals.add_current(&HoldView { until: None, ..hold(1, 3600, 0, 2) }, at(2 * 3600));
        let sum = &totals.sums[&(1, "x/gpu0".to_owned())];
        assert_eq!((sum.device_hours, sum.grants), (2.0 * (0.5 + 2.0 + 1.0), 3));
    }

    #[test]
    fn a_flood_of_grants_pushes_out_only_its_like() {
        let dir = tempfile::tempdir().unwrap();
        let history = open_to_write(&dir.path().join("history")).unwrap();
        let earlier = [hold(2, 0, 0, 1), hold(2, 1, 3600, 1), hold(1, 2, 3600, 1)];
        let flood = (3..100).map(|since| hold(1, since, 0, 1));
        for (id, hold) in (1..).zip(earlier.into_iter().chain(flood)) {
            add(&history, &HistoryRow { id, hold }).unwrap();
        }
        let kept_within = |grants| {
            assert!(!Bounds { grants, events: 0 }.enforce(&history).unwrap());
            let holds = page(&history, &Filter::default(), None, 100).unwrap();
            Vec::from_iter(holds.iter().map(|hold| hold.since.unix_seconds()))
        };
        assert_eq!(kept_within(6), [99, 98, 97, 2, 1, 0]);
        assert_eq!(kept_within(2), [99, 2]);
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(60))]

        #[test]
        fn the_index_and_the_pages_find_what_a_look_at_every_grant_finds(
            holds in prop::collection::vec((0..3u32, 0..100_000u64, 0..17u32, 1..4usize), 1..40),
            since in prop::option::of(0..100_000u64),
            until in prop::option::of(0..200_000u64),
            user in prop::option::of("1|user2"),
            resource in prop::option::of("x/gpu[01]?"),
            device in prop::option::of("\"[01]"),
        ) {
            let dir = tempfile::tempdir().unwrap();
            let history = open_to_write(&dir.path().join("history")).unwrap();
            let holds: Vec<_> = holds.into_iter().map(|(uid, since, power, count)| hold(uid, since, 1 << power, count)).collect();
            for (id, hold) in (1..).zip(&holds).chain((1..).zip(&holds)) {
                add(&history, &HistoryRow { id, hold: hold.clone() }).unwrap();
            }
            let filter = Filter { since: since.map(at), until: until.map(at), user, resource, device, name: None };

            let mut paged: Vec<HoldView> = Vec::new();
            while let next @ [_, ..] = &page(&history, &filter, paged.last().and_then(|it| it.number), 3).unwrap()[..] {
                paged.extend_from_slice(next);
            }
            let paged: Vec<_> = paged.into_iter().rev().map(|hold| HoldView { number: None, ..hold }).collect();
            prop_assert_eq!(paged, Vec::from_iter(holds.iter().filter(|hold| filter.takes(hold)).cloned()));

            let mut expected = Totals::new(filter.clone());
            holds.iter().for_each(|hold| expected.add_current(hold, at(0)));
            let sums = usage(&history, Totals::new(filter)).unwrap();
            prop_assert_eq!(sums.len(), expected.sums.len());
            for sum in sums {
                let expected = &expected.sums[&(sum.uid, sum.resource)];
                prop_assert!(sum.grants == expected.grants && (sum.device_hours - expected.device_hours).abs() < 1e-9);
            }
        }
    }
}
