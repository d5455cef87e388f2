//! Plays the owner, the hooks and the grants for the core, and checks its invariants from the effects alone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::base::testing::{Transcript, assert_can_sleep};
use crate::base::timestamp::Now;
use crate::hooks::blocking::ReleasedGrant;
use crate::hooks::config::{Config, Means};
use crate::hooks::core::*;
use crate::hooks::discovery::{Found, HookFile};
use crate::hooks::error::{FilterFailed, RunFailed};
use crate::hooks::metrics::parse_operations;
use crate::hooks::tasks::{Ended, Ran};
use crate::hooks::watches::{Report, WatchState};
use crate::hooks::webhooks::WebhookRequest;
use crate::telemetry::events::{Event, Record};
use crate::views::Blocker;

/// The kinds of hook that a file can hold.
pub const CONFIGS: [(&str, &str); 7] = [
    ("events", "nodeplug: [{name: events, events: [ResourceRemoved]}]"),
    ("startup", "onStartup: 1, nodeplug: [{name: events, events: [ResourceRemoved], queue: side}]"),
    ("wipe", "nodeplug: [{name: wipe, events: [GrantReleased], blocking: true, queue: side}]"),
    ("filtered", "nodeplug: [{name: wipe, events: [GrantReleased], blocking: true, jqFilter: .name}]"),
    ("schedule", "schedule: [{name: schedule, crontab: '@every 10s'}]"),
    ("watch", "kubernetes: [{name: watch, kind: Pod}]"),
    (
        "webhook",
        "kubernetesValidating: [{name: a.example.com, rules: [{operations: ['*'], apiGroups: [''], apiVersions: [v1], resources: [pods]}]}]",
    ),
];

pub struct World {
    core: Core,
    now: Now,
    numbers_used: u64,
    /// By hook, the stamp of its file and the kind of its configuration.
    files: BTreeMap<String, (u64, &'static str)>,
    /// The stamps of the files that have given their configuration.
    loaded: BTreeSet<u64>,
    is_scanning: bool,
    is_saving: bool,
    config_calls: Vec<(u64, HookFile)>,
    filtering: VecDeque<(String, Offer)>,
    /// By queue.
    runs: BTreeMap<String, RunSpec>,
    reviews: BTreeSet<u64>,
    /// By mirror, the hook.
    followers: BTreeMap<u64, String>,
    /// Those that have no answer yet. Each that is about a release has its grant.
    askers: BTreeMap<u64, Option<u64>>,
    /// By grant, the hooks that block it and have neither succeeded nor let it go.
    releases: BTreeMap<u64, BTreeSet<String>>,
    pub is_closed: bool,
    pub transcript: Transcript,
}

impl World {
    pub fn new() -> Self {
        let now = Now::read();
        let settings = Settings {
            policy: Policy { limit: 5, retry_delay: Duration::from_secs(5), max_attempts: 3 },
            means: Means { api: true, cluster: true, webhooks: true },
            hooks_dir: "/hooks".into(),
            run_timeout: Duration::from_secs(600),
            stop_timeout: Duration::from_secs(30),
            max_reviews: Some(1),
        };
        let mut world = Self {
            core: Core::new(settings, BTreeMap::new(), now).unwrap(),
            now,
            numbers_used: 0,
            files: BTreeMap::new(),
            loaded: BTreeSet::new(),
            is_scanning: false,
            is_saving: false,
            config_calls: Vec::new(),
            filtering: VecDeque::new(),
            runs: BTreeMap::new(),
            reviews: BTreeSet::new(),
            followers: BTreeMap::new(),
            askers: BTreeMap::new(),
            releases: BTreeMap::new(),
            is_closed: false,
            transcript: Transcript::default(),
        };
        world.play("sleep 0");
        world
    }

    /// A command that does not apply at this moment only lets the core take a step.
    pub fn play(&mut self, command: &str) {
        self.transcript.note_command(command);
        let input = self.input(&Vec::from_iter(command.split(' ')));
        for effect in self.core.step(input, self.now) {
            self.take(effect);
        }
        assert_can_sleep(self.core.next_alarm(), self.now);
    }

    /// Whether each release has had all its hooks.
    pub fn has_served_releases(&self) -> bool {
        self.releases.values().all(BTreeSet::is_empty)
    }

    pub fn has_answered_all(&self) -> bool {
        self.askers.is_empty()
    }

    fn input(&mut self, words: &[&str]) -> Option<Input> {
        let name = words.get(1).map(|name| (*name).to_owned()).unwrap_or_default();
        Some(match words[0] {
            "write" => {
                let (kind, _) = CONFIGS.iter().find(|(kind, _)| *kind == words[2]).unwrap();
                let stamp = self.next_number();
                self.files.insert(name, (stamp, kind));
                Input::FilesChanged
            }
            "remove" => self.files.remove(&name).map(|_| Input::FilesChanged)?,
            "reload" => Input::Reload,
            "scan" => std::mem::take(&mut self.is_scanning).then(|| Input::Scanned(Ok(self.scan())))?,
            "saved" => std::mem::take(&mut self.is_saving).then_some(Input::Saved(Ok(())))?,
            "config" | "break" => {
                let (serial, file) =
                    self.config_calls.extract_if(.., |(_, file)| file.name == name).next()?;
                let answer = self.config_of(&file).filter(|_| words[0] == "config");
                self.loaded.extend(answer.as_ref().map(|_| file.stamp));
                Input::Answered { hook: name, serial, answer: answer.ok_or(RunFailed("broken".to_owned())) }
            }
            "event" => Input::Event(self.event()),
            "pass" | "skip" | "choke" => self.end_filter(words[0])?,
            "ok" | "fail" | "stale" => {
                let run = self.runs.remove(&name)?;
                if let Some(grant) = run.grant_id.filter(|_| words[0] == "ok") {
                    self.note_hook_done(grant, &run.file.name);
                }
                Input::Ran(name, ran(words[0]))
            }
            "listed" => {
                let (&mirror, _) = self.followers.iter().find(|(_, hook)| **hook == name)?;
                let report = Report::State(WatchState { is_listed: true, ..WatchState::default() });
                Input::Watched { hook: name, mirror, report }
            }
            "list" => Input::ListBlockers { asker: self.asker(None) },
            "release" => {
                let id = name.parse().unwrap();
                let hooks = self.releases.entry(id).or_insert_with(|| [words[2].to_owned()].into());
                let blockers =
                    hooks.iter().map(|hook| Blocker { hook: hook.clone(), binding: "wipe".to_owned() });
                let grant = ReleasedGrant { id, blockers: blockers.collect(), event: self.event() };
                Input::RunBlockers { asker: self.asker(Some(id)), grant }
            }
            "close" => {
                let grant_id = name.parse().unwrap();
                self.releases.remove(&grant_id)?;
                Input::CloseRelease { asker: self.asker(Some(grant_id)), grant_id }
            }
            "request" => {
                let route = self.core.routes().admissions.values().find(|route| route.hook == name)?.clone();
                let deadline = self.now.steady + Duration::from_secs(10);
                Input::ReviewRequested(
                    self.asker(None),
                    WebhookRequest { route, context: "{}".to_owned(), deadline },
                )
            }
            "reviewed" => Input::ReviewEnded(self.reviews.pop_first()?, Some(ran("ok"))),
            "stop" => Input::Close,
            "withdrawn" => Input::Withdrawn,
            "sleep" => {
                self.now = self.now.after(Duration::from_secs(name.parse().unwrap()));
                return None;
            }
            other => panic!("there is no command {other}"),
        })
    }

    fn scan(&self) -> Scan {
        let file = |(name, (stamp, _)): (&String, &(u64, _))| HookFile {
            name: name.clone(),
            stamp: *stamp,
            ..HookFile::default()
        };
        let mut found = Found::default();
        found.hooks = self.files.iter().map(file).collect();
        Scan { found, is_watched: true }
    }

    /// A file that has changed since the scan gives no configuration.
    fn config_of(&self, file: &HookFile) -> Option<Config> {
        let (_, kind) = self.files.get(&file.name).filter(|(stamp, _)| *stamp == file.stamp)?;
        let (_, text) = CONFIGS.iter().find(|(name, _)| name == kind)?;
        Some(Config::parse(format!("{{configVersion: v1, {text}}}").as_bytes()).unwrap())
    }

    fn event(&self) -> Arc<Record> {
        Arc::new(Record::at(self.now.timestamp(), Event::ResourceRemoved { resource: "x/gpu".to_owned() }))
    }

    fn end_filter(&mut self, ending: &str) -> Option<Input> {
        let (hook, offer) = self.filtering.pop_front()?;
        let verdict = match ending {
            "pass" => Ok(Some("{}".to_owned())),
            "skip" => Ok(None),
            _ => Err(FilterFailed("choked".to_owned())),
        };
        if let Some(grant) = offer.grant_id.filter(|_| ending == "skip") {
            self.note_hook_done(grant, &hook);
        }
        Some(Input::Filtered(hook, offer, verdict))
    }

    fn note_hook_done(&mut self, grant: u64, hook: &str) {
        if let Some(hooks) = self.releases.get_mut(&grant) {
            hooks.remove(hook);
        }
    }

    fn take(&mut self, effect: Effect) {
        match effect {
            Effect::Scan { .. } => {
                assert!(!std::mem::replace(&mut self.is_scanning, true), "scans do not overlap")
            }
            Effect::SaveBlockers { .. } => {
                assert!(!std::mem::replace(&mut self.is_saving, true), "saves do not overlap")
            }
            Effect::AskConfig { serial, file } => self.config_calls.push((serial, file)),
            Effect::Filter(hook, offer) => self.filtering.push_back((hook, offer)),
            Effect::Follow { hook, mirror, .. } => assert!(self.followers.insert(mirror, hook).is_none()),
            Effect::Unfollow { mirror } => assert!(self.followers.remove(&mirror).is_some()),
            Effect::Run { queue, run } => {
                let run = run.expect("only a hook that is there is run");
                self.note_run(&run);
                assert!(
                    run.grant_id.is_none_or(|id| self.releases.contains_key(&id)),
                    "a closed release gets no run"
                );
                assert!(self.runs.insert(queue, run).is_none(), "a queue has one run in flight");
            }
            Effect::Review(asker, run) => {
                self.askers.remove(&asker).expect("a request is answered once");
                let Ok(run) = run else { return self.transcript.note("refused".to_owned()) };
                self.note_run(&run);
                self.reviews.insert(asker);
            }
            Effect::Stop(Call::Queue(queue)) => self.transcript.note(format!("stop {queue}")),
            Effect::Blockers { asker, blockers } => {
                let grant = self.askers.remove(&asker).expect("a release is answered once");
                let hooks = BTreeSet::from_iter(blockers.into_iter().map(|blocker| blocker.hook));
                let pending = grant.and_then(|grant| self.releases.get(&grant));
                assert!(pending.is_none_or(|pending| pending.is_subset(&hooks)), "no hook is passed over");
                self.transcript.note(format!("blocked by [{}]", String::from_iter(hooks)));
            }
            Effect::ReleaseClosed { asker } => {
                let grant = self.askers.remove(&asker).expect("a release is answered once");
                assert!(
                    self.runs.values().all(|run| run.grant_id != grant),
                    "no hook runs for a closed release"
                );
                self.transcript.note("closed".to_owned());
            }
            Effect::Closed => {
                assert!(self.runs.is_empty() && self.reviews.is_empty() && self.config_calls.is_empty());
                self.is_closed = true;
            }
            _ => {}
        }
    }

    fn note_run(&mut self, run: &RunSpec) {
        assert!(self.loaded.contains(&run.file.stamp), "only a file that has given its configuration is run");
        assert!(!self.is_closed, "nothing runs after the end");
        self.transcript.note(format!("{} {} x{}", run.file.name, run.binding.name, run.contexts.0.len()));
    }

    fn next_number(&mut self) -> u64 {
        self.numbers_used += 1;
        self.numbers_used
    }

    fn asker(&mut self, grant: Option<u64>) -> u64 {
        let asker = self.next_number();
        self.askers.insert(asker, grant);
        asker
    }
}

fn ran(ending: &str) -> Ran {
    match ending {
        "ok" => Ran::Ended(Ended {
            result: Ok(parse_operations(b"").unwrap()),
            usage: None,
            dropped_lines: 0,
            has_error_code: false,
        }),
        "stale" => Ran::Stale,
        _ => Ran::failed(RunFailed("failed".to_owned())),
    }
}
