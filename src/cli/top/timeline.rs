//! Who has had each device over the last day, and the letter and colour that stand for each user.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use crossterm::style::Color;

use crate::base::timestamp::Timestamp;
use crate::views::HoldView;

pub const SPAN: Duration = Duration::from_secs(24 * 3600);
/// Red is kept for trouble.
const COLORS: [Color; 8] = [
    Color::DarkGreen,
    Color::DarkCyan,
    Color::DarkYellow,
    Color::DarkMagenta,
    Color::Blue,
    Color::Green,
    Color::Magenta,
    Color::Cyan,
];

pub struct Timelines<'a> {
    now: i64,
    /// By resource and ID.
    holds: HashMap<(&'a str, &'a str), Vec<&'a HoldView>>,
}

impl<'a> Timelines<'a> {
    pub fn new(all: &'a [HoldView], now: Timestamp) -> Self {
        let mut holds = HashMap::<_, Vec<_>>::new();
        for hold in all {
            for device in &hold.devices {
                holds.entry((&*device.resource, &*device.id)).or_default().push(hold);
            }
        }
        Self { now: now.unix_millis(), holds }
    }

    /// Cuts the day into `count` parts, and returns the user who has had the device longest in each.
    pub fn of(&self, resource: &str, id: &str, count: usize) -> Vec<Option<&'a str>> {
        let length = SPAN.as_millis() as i64 / count.max(1) as i64;
        let start = self.now - length * count as i64;
        let mut parts = vec![BTreeMap::<&str, i64>::new(); count];
        for hold in self.holds.get(&(resource, id)).into_iter().flatten() {
            let since = hold.since.unix_millis().max(start) - start;
            let until = hold.until.map_or(self.now, Timestamp::unix_millis).min(self.now) - start;
            let touched = (0..).zip(&mut parts).skip((since / length) as usize);
            for (index, part) in touched.take_while(|(index, _)| index * length < until) {
                *part.entry(&hold.user).or_default() +=
                    until.min((index + 1) * length) - since.max(index * length);
            }
        }
        parts
            .into_iter()
            .map(|part| part.into_iter().max_by_key(|(_, millis)| *millis).map(|it| it.0))
            .collect()
    }
}

/// By user. The letters work without the colours, as in a pipe.
pub struct Badges<'a>(pub BTreeMap<&'a str, (char, Color)>);

impl<'a> Badges<'a> {
    /// Each user gets their initial if that is free, and otherwise the first letter that is.
    pub fn new(users: BTreeSet<&'a str>) -> Self {
        let mut taken = BTreeSet::new();
        let mut letters = BTreeMap::new();
        for user in &users {
            let initial = user.chars().next().filter(char::is_ascii_alphabetic);
            letters.extend(initial.filter(|initial| taken.insert(*initial)).map(|initial| (*user, initial)));
        }
        let badges = users.iter().zip(COLORS.iter().cycle()).map(|(user, color)| {
            let initial = user.chars().take(1).map(|initial| initial.to_ascii_uppercase());
            let mut others = initial.chain('a'..='z').chain('A'..='Z').filter(char::is_ascii_alphabetic);
            let letter = letters.get(user).copied().or_else(|| others.find(|letter| taken.insert(*letter)));
            (*user, (letter.unwrap_or('#'), *color))
        });
        Self(badges.collect())
    }

    pub fn of(&self, user: &str) -> (char, Color) {
        self.0.get(user).copied().unwrap_or(('#', Color::Reset))
    }
}
