//! Remembers who has asked for something that is not served, so that `status` can say why a plugin fails.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::views::UnservedView;

const MAX_ENTRIES: usize = 32;
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// The oldest comes first. Each entry has the time of its latest request.
#[derive(Default)]
pub struct Unserved(VecDeque<(UnservedView, Instant)>);

impl Unserved {
    pub fn note(&mut self, client: String, request: String, now: Instant) {
        let position =
            self.0.iter().position(|(entry, _)| entry.client == client && entry.request == request);
        let earlier = position.and_then(|position| self.0.remove(position));
        let count = earlier.map_or(0, |(entry, _)| entry.count) + 1;
        if self.0.len() == MAX_ENTRIES {
            self.0.pop_front();
        }
        self.0.push_back((UnservedView { client, request, count }, now));
    }

    pub fn views(&self, now: Instant) -> Vec<UnservedView> {
        let recent = self.0.iter().filter(|(_, latest)| now.duration_since(*latest) < KEPT_FOR);
        recent.map(|(entry, _)| entry.clone()).collect()
    }
}
