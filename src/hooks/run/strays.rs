//! Finds a run's processes in `/proc`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::getsid;
use rustix::process::{Pid, Signal, kill_process_group};

const VARIABLE: &str = "NODEPLUG_HOOK_RUN";

static OURSELVES: LazyLock<Stat> = LazyLock::new(|| Stat::read(Path::new("/proc/self")).unwrap_or_default());

#[derive(Default)]
struct Stat {
    name: String,
    is_dead: bool,
    group: i32,
    session: i32,
}

impl Stat {
    fn read(process: &Path) -> Option<Self> {
        let stat = fs::read(process.join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let [state, _, group, session] = fields.split_whitespace().take(4).collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_dead = matches!(state, "Z" | "X");
        Some(Self {
            name: name.to_owned(),
            is_dead,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
        })
    }
}

/// An orphan that has ended stays in its group until init reaps it, which in a container may be never.
fn living(is_candidate: impl Fn(i32) -> bool) -> impl Iterator<Item = (PathBuf, Stat)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(move |id| is_candidate(*id)).filter_map(|id| {
        let process = PathBuf::from(format!("/proc/{id}"));
        Stat::read(&process).filter(|stat| !stat.is_dead).map(|stat| (process, stat))
    })
}

/// A variable that a run's processes inherit. It finds those that have made a group of their own, as `timeout`
/// does, and those whose daemon has died. It holds the session too, so one that has called setsid is let go.
pub struct Mark(OsString);

impl Mark {
    pub fn of_all(tmp_dir: &Path) -> Self {
        Self(tmp_dir.join("").into())
    }

    pub fn of_one(tmp_dir: &Path) -> Self {
        Self(tmp_dir.join(format!("{:016x}", fastrand::u64(..))).into())
    }

    pub fn variable(&self) -> (&'static str, OsString) {
        (VARIABLE, self.in_session(OURSELVES.session))
    }

    /// The groups of the run that `leader` began, each with the name of a process that is still in it.
    pub fn remains(&self, leader: Pid) -> Vec<(Pid, String)> {
        // It follows every run, and this call is far quicker than reading a file of each process.
        let is_in_our_session = |id| {
            id != std::process::id() as i32
                && getsid(Some(nix::unistd::Pid::from_raw(id)))
                    .is_ok_and(|it| it.as_raw() == OURSELVES.session)
        };
        groups_of(
            living(is_in_our_session)
                .filter(|(process, stat)| stat.group == leader.as_raw_pid() || self.is_on(process, stat)),
        )
    }

    pub fn kill(&self) {
        for (group, _) in groups_of(living(|_| true).filter(|(process, stat)| self.is_on(process, stat))) {
            // It may have ended by now.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }

    fn is_on(&self, process: &Path, stat: &Stat) -> bool {
        let wanted = [VARIABLE.as_bytes(), b"=", self.in_session(stat.session).as_encoded_bytes()].concat();
        ![stat.session, OURSELVES.group].contains(&stat.group)
            && fs::read(process.join("environ")).is_ok_and(|environment| {
                environment.split(|byte| *byte == 0).any(|variable| variable.starts_with(&wanted))
            })
    }

    fn in_session(&self, session: i32) -> OsString {
        let mut value = OsString::from(format!("{session}:"));
        value.push(&self.0);
        value
    }
}

fn groups_of(processes: impl Iterator<Item = (PathBuf, Stat)>) -> Vec<(Pid, String)> {
    let groups: BTreeMap<_, _> = processes.map(|(_, stat)| (stat.group, stat.name)).collect();
    let groups = groups.into_iter().filter(|(group, _)| *group > 1);
    groups.filter_map(|(group, name)| Some((Pid::from_raw(group)?, name))).collect()
}
