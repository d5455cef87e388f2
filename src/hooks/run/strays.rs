//! Finds a run's processes in `/proc`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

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
fn living() -> impl Iterator<Item = (fs::DirEntry, Stat)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit));
    processes
        .filter_map(|entry| Stat::read(&entry.path()).filter(|stat| !stat.is_dead).map(|stat| (entry, stat)))
}

/// The name of a process that runs in `group`.
pub fn member_of(group: Pid) -> Option<String> {
    test_kill_process_group(group).ok()?;
    living().find(|(_, stat)| stat.group == group.as_raw_pid()).map(|(_, stat)| stat.name)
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

    pub fn groups(&self) -> Vec<Pid> {
        let has_mark = |(process, stat): &(fs::DirEntry, Stat)| {
            let wanted =
                [VARIABLE.as_bytes(), b"=", self.in_session(stat.session).as_encoded_bytes()].concat();
            let environment = fs::read(process.path().join("environ")).unwrap_or_default();
            environment.split(|byte| *byte == 0).any(|variable| variable.starts_with(&wanted))
        };
        let others = living().filter(|(_, stat)| ![stat.session, OURSELVES.group].contains(&stat.group));
        let groups: BTreeSet<_> = others.filter(has_mark).map(|(_, stat)| stat.group).collect();
        groups.into_iter().filter(|group| *group > 1).filter_map(Pid::from_raw).collect()
    }

    pub fn kill(&self) {
        for group in self.groups() {
            // It may have ended by now.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }

    fn in_session(&self, session: i32) -> OsString {
        let mut value = OsString::from(format!("{session}:"));
        value.push(&self.0);
        value
    }
}
