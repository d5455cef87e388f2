//! Fetches what `nodeplug top` shows.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, bounded};

use super::timeline::SPAN;
use crate::base::threads::spawn_named;
use crate::base::timestamp::Timestamp;
use crate::cli::queries::parse_all;
use crate::daemon::control::client::Client;
use crate::rpc::protos::control::HistoryRequest;
use crate::views::{GrantState, GrantView, HoldView, ResourceView};

const PERIOD: Duration = Duration::from_secs(1);
/// If more grants than this have ended in a day, the timeline lacks the oldest.
const MAX_ENDED: u32 = 20_000;

pub struct Snapshot {
    pub now: Timestamp,
    pub resources: Vec<ResourceView>,
    /// Those that hold something.
    pub grants: Vec<GrantView>,
    pub queue: Vec<GrantView>,
    /// Those of the last day, including the ones that are still held.
    pub holds: Vec<HoldView>,
}

pub struct Feed {
    run_dir: PathBuf,
    /// By number. They are kept, so that each fetch needs only the latest.
    ended: BTreeMap<i64, HoldView>,
    fetched_up_to: i64,
}

impl Feed {
    pub fn new(run_dir: &Path) -> Self {
        Self { run_dir: run_dir.to_owned(), ended: BTreeMap::new(), fetched_up_to: 0 }
    }

    /// Fetches on a thread of its own, so that a daemon that is stuck does not block the keyboard.
    pub fn follow(mut self) -> io::Result<Receiver<Result<Snapshot>>> {
        let (send, updates) = bounded(1);
        spawn_named("feed", move || {
            std::thread::sleep(PERIOD);
            while send.send(self.fetch()).is_ok() {
                std::thread::sleep(PERIOD);
            }
        })?;
        Ok(updates)
    }

    pub fn fetch(&mut self) -> Result<Snapshot> {
        let client = Client::connect(&self.run_dir)?;
        let resources = parse_all(&client.get("devices", "")?)?;
        let mut grants: Vec<GrantView> = parse_all(&client.get("grants", "")?)?;
        grants.retain(|grant| grant.state != GrantState::Waiting);
        let queue = parse_all(&client.get("queue", "")?)?;
        // The rest of the screen is of use even if the history cannot be read.
        let holds = self.holds(&client).unwrap_or_default();
        Ok(Snapshot { now: Timestamp::now(), resources, grants, queue, holds })
    }

    fn holds(&mut self, client: &Client) -> Result<Vec<HoldView>> {
        let now = Timestamp::now().unix_millis();
        let oldest = now - SPAN.as_millis() as i64;
        let since_millis = Some(self.fetched_up_to.max(oldest));
        let page = client.history(HistoryRequest { since_millis, count: MAX_ENDED, ..Default::default() })?;
        let mut current = Vec::new();
        for hold in parse_all::<HoldView>(&page.items)? {
            match hold.number {
                Some(number) => drop(self.ended.insert(number, hold)),
                None => current.push(hold),
            }
        }
        // A grant that has ended gets its number only once its hooks and drivers are done.
        self.fetched_up_to =
            current.iter().filter_map(|hold| hold.until).map(Timestamp::unix_millis).fold(now, i64::min);
        self.fetched_up_to -= PERIOD.as_millis() as i64;
        self.ended.retain(|_, hold| hold.until.is_some_and(|until| until.unix_millis() >= oldest));
        Ok(self.ended.values().cloned().chain(current).collect())
    }
}
