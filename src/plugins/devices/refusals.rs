//! Refused Register calls, kept for whoever asks why a plugin is missing.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::plugins::instances::Key;
use crate::telemetry::events::{Event, Subject};
use crate::views::PluginView;

#[derive(Clone)]
pub struct Refusal {
    pub call: PluginView,
    /// A later call with the same name was accepted, from the same plugin after a fix or from another instance.
    pub superseded: bool,
    at: Instant,
}

#[derive(Default)]
pub struct Refusals(VecDeque<Refusal>);

impl Refusals {
    const KEPT: usize = 256;
    const KEPT_FOR: Duration = Duration::from_secs(3600);

    /// Returns an event unless the refusal only repeats an earlier one.
    pub fn note(&mut self, mut call: PluginView) -> Option<Event> {
        // The endpoint is not compared, because some plugins pick a new socket name for every try.
        let repeats = |known: &Refusal| known.call.name == call.name && known.call.error == call.error;
        let earlier = self.0.iter().position(repeats).and_then(|index| self.0.remove(index));
        let event = if let Some(Refusal { call: earlier, .. }) = earlier {
            call.since = earlier.since;
            call.failures = earlier.failures.saturating_add(1);
            None
        } else {
            let PluginView { plugin_type, name, endpoint, error, .. } = call.clone();
            error.map(|error| Event::PluginFailed { plugin: Subject { plugin_type, name, endpoint }, error })
        };
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front(Refusal { call, superseded: false, at: Instant::now() });
        event
    }

    /// Forgets the refusals at the accepted plugin's endpoint, and marks the others with its name as superseded.
    pub fn note_accepted(&mut self, accepted: &Key) {
        self.0.retain(|refusal| Path::new(&refusal.call.endpoint) != accepted.endpoint);
        for refusal in &mut self.0 {
            refusal.superseded |= refusal.call.name == accepted.name;
        }
    }

    pub fn recent(&mut self) -> Vec<Refusal> {
        self.0.retain(|refusal| refusal.at.elapsed() < Self::KEPT_FOR);
        self.0.iter().cloned().collect()
    }
}
