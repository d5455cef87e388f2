//! The latest events, each at its position.

use std::collections::VecDeque;

use super::{Event, Record};

pub const KEPT: usize = 4096;

pub struct Page {
    /// As JSON.
    pub records: Vec<String>,
    /// Where to read from next.
    pub next: u64,
}

#[derive(Default)]
pub struct Recent {
    /// The records, one after the other. If each were allocated apart, they would lie scattered among the short-lived
    /// data of a busy daemon, and each would keep a page of memory from being given back.
    text: String,
    /// Where each record begins in `text`. What comes before the first has been forgotten.
    starts: VecDeque<usize>,
    forgotten: u64,
}

impl Recent {
    pub fn append(&mut self, record: &str) {
        if self.starts.len() == KEPT {
            self.starts.pop_front();
            self.forgotten += 1;
        }
        self.starts.push_back(self.text.len());
        self.text.push_str(record);
        // Moving the text is costly, so it waits until a good part of it has been forgotten.
        if self.starts[0] > self.text.len() / 4 {
            self.drop_forgotten_text();
        }
    }

    fn drop_forgotten_text(&mut self) {
        let first = self.starts[0];
        self.text = self.text.split_off(first);
        self.starts.iter_mut().for_each(|start| *start -= first);
    }

    pub fn next(&self) -> u64 {
        self.forgotten + self.starts.len() as u64 + 1
    }

    pub fn read(&self, from: u64) -> Page {
        let oldest = self.forgotten + 1;
        let mut records = Vec::new();
        if (1..oldest).contains(&from) {
            records.push(Record::from(Event::EventsMissed { count: oldest - from }).to_json().to_string());
        }
        let seen = usize::try_from(from.saturating_sub(oldest)).unwrap_or(usize::MAX);
        for index in seen..self.starts.len() {
            let end = self.starts.get(index + 1).copied().unwrap_or(self.text.len());
            records.push(self.text[self.starts[index]..end].to_owned());
        }
        Page { records, next: self.next() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_what_is_new_and_is_told_what_it_missed() {
        let numbered = |number: usize| Event::ResourceRemoved { resource: number.to_string() };
        let mut recent = Recent::default();
        for number in 1..=KEPT + 10 {
            recent.append(&Record::from(numbered(number)).to_json());
        }
        let last = KEPT as u64 + 10;
        let cases = [
            (0, KEPT, Some(numbered(11))),
            (4, KEPT + 1, Some(Event::EventsMissed { count: 7 })),
            (11, KEPT, Some(numbered(11))),
            (last, 1, Some(numbered(KEPT + 10))),
            (last + 1, 0, None),
            (u64::MAX, 0, None),
        ];
        for (from, count, first) in cases {
            let Page { records, next } = recent.read(from);
            assert_eq!((records.len(), next), (count, last + 1), "from {from}");
            let message =
                |json: &String| serde_json::from_str::<serde_json::Value>(json).unwrap()["message"].take();
            assert_eq!(
                records.first().map(message),
                first.map(|event| event.to_string().into()),
                "from {from}"
            );
        }
    }

    #[test]
    fn the_text_of_forgotten_events_is_dropped_and_the_rest_stays_whole() {
        let record = |number: usize| format!("é{number}");
        let mut recent = Recent::default();
        (0..3 * KEPT).for_each(|number| recent.append(&record(number)));
        let kept = Vec::from_iter((2 * KEPT..3 * KEPT).map(record));
        assert_eq!(recent.read(0).records, kept);
        assert!(recent.text.len() < 2 * kept.concat().len());
    }
}
