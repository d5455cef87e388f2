//! A month of a lab's jobs, played through the core: 20 users share 8 devices. Every task ends at once.
//!
//! To see its figures, run these tests with `--nocapture`. `NODEPLUG_SEEDS` says how many months each one plays.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::world::{RESOURCE, client, new_core, spec, user, wants};
use crate::base::timestamp::Now;
use crate::grants::core::entry::Purpose;
use crate::grants::core::*;
use crate::grants::record::Phase;
use crate::grants::{LONGEST_TIME, Limits, parse_limit};
use crate::plugins::devices::{PluginOptions, Resource};

const DEVICES: usize = 8;
const USERS: usize = 20;
const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const MONTH: u64 = 30 * DAY;
/// The jobs ask for this share of all the device-hours that the month has.
const LOAD: f64 = 0.95;
/// The first few users may take the whole machine, and the others half of it. Nobody may hold a device for over a day.
const USERS_WITH_ALL: usize = 5;
const LONGEST_HOLD: u64 = DAY;

/// Its times are in seconds.
#[derive(Clone)]
struct Job {
    user: usize,
    devices: usize,
    arrival: u64,
    /// How long it would run if nothing ended it.
    length: u64,
    time: Option<u64>,
}

impl Job {
    fn longest(&self) -> u64 {
        self.time.unwrap_or(LONGEST_HOLD)
    }
}

fn most_devices_of(user: usize) -> usize {
    if user < USERS_WITH_ALL { DEVICES } else { DEVICES / 2 }
}

/// A few users send most jobs, mostly by day, and sometimes several at once. Most jobs take one device, and run for
/// 5 minutes to 12 hours. Most have a `--time` of up to three times their length, some too short a one, and some none.
fn jobs(seed: u64, percentages: [usize; 4]) -> Vec<Job> {
    let sizes =
        Vec::from_iter([1, 2, 4, 8].into_iter().zip(percentages).flat_map(|(size, count)| vec![size; count]));
    let mut rng = Rng::with_seed(seed);
    let mut jobs = Vec::new();
    let mut device_seconds = 0;
    while (device_seconds as f64) < LOAD * (DEVICES as u64 * MONTH) as f64 {
        let user = (rng.f64().powi(2) * USERS as f64) as usize * 7 % USERS;
        let hour = if rng.f64() < 0.8 { 9.0 + 10.0 * rng.f64() } else { 24.0 * rng.f64() };
        let arrival = rng.u64(..30) * DAY + (hour * HOUR as f64) as u64;
        let devices = sizes[rng.usize(..100)].min(most_devices_of(user));
        for _ in 0..if rng.f64() < 0.1 { rng.usize(2..=8) } else { 1 } {
            let length = (300.0 * 144_f64.powf(rng.f64())) as u64;
            let time = (rng.f64() < 0.85)
                .then(|| ((length as f64 * (0.9 + 2.1 * rng.f64())) as u64).min(LONGEST_HOLD));
            let job = Job { user, devices, arrival, length, time };
            device_seconds += job.length.min(job.longest()) * devices as u64;
            jobs.push(job);
        }
    }
    jobs.sort_by_key(|job| job.arrival);
    jobs
}

#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Fair,
    /// The core is told of no user, limit or time, and so serves in the order of arrival.
    ByArrival,
}

struct Lab<'a> {
    core: Core,
    policy: Policy,
    jobs: &'a [Job],
    start: Now,
    second: u64,
    /// By the job's index, which is also its name and its client.
    running: BTreeMap<usize, u64>,
    starts: BTreeMap<usize, u64>,
    backfills: usize,
    /// The job that was first in line at the latest check, and when it could start at the latest.
    first: Option<(usize, u64)>,
}

struct Figures {
    /// Of the devices, while any job waits.
    busy: f64,
    backfills: usize,
    /// Sorted.
    waits: Vec<u64>,
    /// The longest that a job has waited since its user had no earlier one waiting.
    longest_as_first: u64,
}

impl<'a> Lab<'a> {
    fn play(jobs: &'a [Job], policy: Policy) -> Figures {
        let start = Now::read();
        let core = new_core(start, Duration::from_secs(HOUR));
        let mut lab = Self {
            core,
            policy,
            jobs,
            start,
            second: 0,
            running: BTreeMap::new(),
            starts: BTreeMap::new(),
            backfills: 0,
            first: None,
        };
        let plugin = PluginOptions { pre_start_required: false, get_preferred_allocation_available: false };
        let resource = Some(Resource::of_letters("abcdefgh"));
        lab.step(vec![
            Input::Resource { name: RESOURCE.to_owned(), resource, plugin: Some(plugin) },
            lab.limits(),
        ]);

        let mut arrived = 0;
        let mut seconds_with_work = 0;
        let mut busy_seconds = 0;
        while lab.starts.len() < jobs.len() || !lab.running.is_empty() {
            let alarm = lab.core.next_alarm().map(|alarm| (alarm - start.steady).as_secs_f64().ceil() as u64);
            let ends = lab.running.keys().map(|index| lab.end_of(*index));
            let next = ends.chain(jobs.get(arrived).map(|job| job.arrival)).chain(alarm).min().unwrap();
            assert!(next < 2 * MONTH, "a request has starved");
            if arrived > lab.starts.len() {
                seconds_with_work += next - lab.second;
                busy_seconds += (next - lab.second) * lab.held_by(|_| true) as u64;
            }
            lab.second = next;

            let ended = lab.running.keys().filter(|index| lab.end_of(**index) <= next);
            let release = Release { uid: Some(0), ..Release::default() };
            let mut inputs =
                Vec::from_iter(ended.map(|index| {
                    Input::Order(index.to_string(), ClientId(u64::MAX), Order::Release(release))
                }));
            while jobs.get(arrived).is_some_and(|job| job.arrival <= next) {
                inputs.push(lab.request(arrived));
                arrived += 1;
            }
            lab.step(inputs);
        }
        lab.figures(busy_seconds as f64 / (seconds_with_work * DEVICES as u64) as f64)
    }

    fn now(&self) -> Now {
        self.start.after(Duration::from_secs(self.second))
    }

    fn limits(&self) -> Input {
        let flags = (0..USERS)
            .map(|user| format!("user=u{user},device={RESOURCE}={},time=24h", most_devices_of(user)));
        let limits = flags.filter(|_| self.policy == Policy::Fair).map(|flag| parse_limit(&flag).unwrap());
        Input::Redeclare(Declared { limits: Limits(limits.collect()), ..Declared::default() })
    }

    fn request(&self, index: usize) -> Input {
        let job = &self.jobs[index];
        let is_fair = self.policy == Policy::Fair;
        let user = if is_fair { user(&format!("u{}", job.user)) } else { user("root") };
        let client = client(ClientId(index as u64), None, LONGEST_TIME, self.now());
        let mut request =
            Request::new(index.to_string(), wants(&job.devices.to_string()), user, self.now(), Some(client));
        request.time = job.time.filter(|_| is_fair).map(Duration::from_secs);
        Input::Acquire(request.into())
    }

    /// When the job ends by itself. Without the core's time limits, its user ends it as early, so that the work is the same.
    fn end_of(&self, index: usize) -> u64 {
        let job = &self.jobs[index];
        self.running[&index]
            + if self.policy == Policy::Fair { job.length } else { job.length.min(job.longest()) }
    }

    fn held_by(&self, is_counted: impl Fn(&Job) -> bool) -> usize {
        self.running
            .keys()
            .map(|index| &self.jobs[*index])
            .filter(|job| is_counted(job))
            .map(|job| job.devices)
            .sum()
    }

    /// Takes steps until nothing more follows.
    fn step(&mut self, mut inputs: Vec<Input>) {
        loop {
            let mut started = Vec::new();
            for effect in self.core.step(std::mem::take(&mut inputs), self.now()) {
                match effect {
                    Effect::Start(subject, step) => inputs.push(self.do_task(*subject, &step, &mut started)),
                    Effect::Survey(_) => inputs.push(Input::Surveyed(None)),
                    Effect::Acquired(_, Err(refusal)) => panic!("a request is refused: {refusal}"),
                    _ => {}
                }
            }
            self.check(&started);
            if inputs.is_empty() {
                return;
            }
        }
    }

    fn do_task(
        &mut self,
        Subject { mut grant, .. }: Subject,
        step: &Step,
        started: &mut Vec<usize>,
    ) -> Input {
        let index = grant.name.parse().unwrap();
        let is_gone = !matches!(step, Step::Acquire { .. });
        if is_gone {
            grant.phase = Phase::Released;
            self.running.remove(&index);
        } else {
            grant.phase = Phase::Held;
            self.running.insert(index, self.second);
            self.starts.insert(index, self.second);
            started.push(index);
        }
        let name = grant.name.clone();
        let progress = Progress { grant, spec: spec(), is_gone, awaits_hooks: false, restored: Vec::new() };
        Input::Done(name, Outcome { result: Ok(()), progress: Some(progress) }.into())
    }

    /// Of the core, it trusts only the order of the queue.
    fn check(&mut self, started: &[usize]) {
        assert!(self.held_by(|_| true) <= DEVICES);
        if self.policy == Policy::ByArrival {
            return;
        }
        for (index, start) in &self.running {
            let job = &self.jobs[*index];
            assert!(
                self.held_by(|it| it.user == job.user) <= most_devices_of(job.user),
                "a limit on devices is passed"
            );
            assert!(self.second < start + job.longest(), "a time limit is passed");
        }
        let rank_of =
            |index: usize| match self.core.grants.get(&index.to_string()).and_then(|it| it.purpose()) {
                Some(Purpose::Acquire(request)) => Some(request.rank),
                _ => self.core.queue.iter().find(|it| it.name == index.to_string()).map(|it| it.rank),
            };
        let first = self.core.queue.iter().find(|request| !request.obstacle.is_limit_that_bars());
        // Only a request that has come to be ahead of it may put off the start of the first in line.
        if let Some((index, promised)) = self.first.filter(|(index, _)| !self.starts.contains_key(index)) {
            let mut others = started.iter().map(|it| rank_of(*it)).chain(first.map(|it| Some(it.rank)));
            let is_overtaken = others.any(|rank| rank < rank_of(index));
            assert!(
                is_overtaken || self.latest_start(index, &[]) <= promised.max(self.second),
                "the first in line is delayed"
            );
        }
        let first = first.map(|request| request.name.parse().unwrap());
        if let Some(index) = first {
            let passers = Vec::from_iter(started.iter().copied().filter(|it| rank_of(*it) > rank_of(index)));
            assert_eq!(
                self.latest_start(index, &[]),
                self.latest_start(index, &passers),
                "backfill delays it"
            );
            self.backfills += passers.len();
        }
        self.first = first.map(|index| (index, self.latest_start(index, &[])));
    }

    /// When the time limits will have made room for a job, if the jobs that are `left_out` had not started.
    fn latest_start(&self, index: usize, left_out: &[usize]) -> u64 {
        let Job { user, devices, .. } = self.jobs[index];
        let counted = self.running.iter().filter(|(index, _)| !left_out.contains(index));
        let ends = Vec::from_iter(
            counted.map(|(index, start)| (start + self.jobs[*index].longest(), &self.jobs[*index])),
        );
        let fits = |time: &u64| {
            let running = || ends.iter().filter(|(end, _)| end > time).map(|(_, job)| job);
            let of_all: usize = running().map(|job| job.devices).sum();
            let of_user: usize = running().filter(|job| job.user == user).map(|job| job.devices).sum();
            of_all + devices <= DEVICES && of_user + devices <= most_devices_of(user)
        };
        ends.iter().map(|(end, _)| *end).chain([self.second]).filter(fits).min().unwrap()
    }

    fn figures(&self, busy: f64) -> Figures {
        let mut waits = Vec::new();
        let mut longest_as_first = 0;
        let mut earlier_started = [0; USERS];
        for (job, start) in self.jobs.iter().zip(self.starts.values()) {
            waits.push(start - job.arrival);
            longest_as_first =
                longest_as_first.max(start.saturating_sub(job.arrival.max(earlier_started[job.user])));
            earlier_started[job.user] = earlier_started[job.user].max(*start);
        }
        waits.sort_unstable();
        Figures { busy, backfills: self.backfills, waits, longest_as_first }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { busy, backfills, waits, longest_as_first } = self;
        let [median, longest, as_first] = [waits[waits.len() / 2], waits[waits.len() - 1], *longest_as_first]
            .map(|it| it as f64 / HOUR as f64);
        write!(
            f,
            "{:.1} % busy, {backfills} backfills; waits in hours: median {median:.1}, longest {longest:.1}, as a user's first {as_first:.1}",
            100.0 * busy
        )
    }
}

/// `percentages` are those of the jobs that take 1, 2, 4 and 8 devices.
fn check_month(percentages: [usize; 4], least_busy: f64) {
    let seeds = std::env::var("NODEPLUG_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 1..=seeds {
        let jobs = jobs(seed, percentages);
        let [fair, by_arrival] = [Policy::Fair, Policy::ByArrival].map(|policy| Lab::play(&jobs, policy));
        println!(
            "{percentages:?}, seed {seed}, {} jobs\n  fair:       {fair}\n  by arrival: {by_arrival}",
            jobs.len()
        );
        assert!(fair.backfills > 0 && fair.longest_as_first < 4 * DAY, "seed {seed}: {fair}");
        assert!(fair.busy >= least_busy && fair.busy > by_arrival.busy, "seed {seed}: {fair}");
    }
}

#[test]
fn a_month_of_mostly_small_jobs() {
    check_month([60, 30, 9, 1], 0.9);
}

/// Devices stand idle while they are kept for a large job, so this mix and the next fall short of 90 %.
#[test]
fn a_month_with_many_large_jobs() {
    check_month([70, 10, 15, 5], 0.8);
}

#[test]
fn a_month_with_many_jobs_for_the_whole_machine() {
    check_month([60, 20, 10, 10], 0.8);
}
