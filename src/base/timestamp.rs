//! The time that a core is told, and wall-clock times for people and JSON.

use std::fmt;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use humantime::DurationError;
use serde::{Deserialize, Serialize, Serializer};

/// The last second of the year 9999, counted from the Unix epoch.
const LATEST_TIME: Duration = Duration::from_secs(253_402_300_799);

/// One reading of both clocks. An owner reads it, so that its core does not have to.
#[derive(Clone, Copy)]
pub struct Now {
    pub steady: Instant,
    pub wall: jiff::Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self { wall: jiff::Timestamp::now(), steady: Instant::now() }
    }

    pub fn timestamp(self) -> Timestamp {
        self.timestamp_of(self.steady)
    }

    /// When `deadline` falls, or now if it has passed.
    pub fn timestamp_of(self, deadline: Instant) -> Timestamp {
        (SystemTime::from(self.wall) + deadline.saturating_duration_since(self.steady)).into()
    }

    /// When `instant` falls, be that in the past.
    pub fn timestamp_at(self, instant: Instant) -> Timestamp {
        (self.timestamp_of(instant).0 - self.steady.saturating_duration_since(instant)).into()
    }

    #[cfg(test)]
    pub fn after(self, time: Duration) -> Self {
        Self { steady: self.steady + time, wall: self.wall + time }
    }
}

/// Reads a duration such as `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    // The library panics if the parts add up to exactly 2^64 seconds, so add them up here first.
    let is_same_part = |left: &u8, right: &u8| !left.is_ascii_alphabetic() || right.is_ascii_alphabetic();
    let mut total = Duration::ZERO;
    for part in text.trim().as_bytes().chunk_by(is_same_part) {
        let part = humantime::parse_duration(&String::from_utf8_lossy(part))?;
        total = total.checked_add(part).ok_or(DurationError::NumberOverflow)?;
    }
    humantime::parse_duration(text)
}

/// Writes a duration in the largest unit of which there are at least two, as in kubectl's ages.
pub fn brief(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

/// Writes a duration in its two largest units, such as `2h5m`.
pub fn in_two_units(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm'), (1, 's')];
    let mut units = units.into_iter().skip_while(|(size, _)| seconds < *size);
    let (size, unit) = units.next().unwrap_or((1, 's'));
    match units.next().map(|(smaller, unit)| (seconds % size / smaller, unit)) {
        Some((rest @ 1.., smaller_unit)) => format!("{}{unit}{rest}{smaller_unit}", seconds / size),
        _ => format!("{}{unit}", seconds / size),
    }
}

/// The moment at which the machine booted. With it, an instant can be stored, and means the same to the next daemon
/// of this boot however the wall clock has been set.
#[derive(Clone, Copy)]
pub struct Boot(pub Instant);

impl Boot {
    pub fn read() -> Self {
        let uptime = nix::time::ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let now = Instant::now();
        Self(now.checked_sub(uptime).unwrap_or(now))
    }

    /// It is negative for an instant before the boot.
    pub fn millis_to(self, instant: Instant) -> i64 {
        let millis = |time: Duration| i64::try_from(time.as_millis()).unwrap_or(i64::MAX);
        millis(instant.saturating_duration_since(self.0)) - millis(self.0.saturating_duration_since(instant))
    }

    pub fn after_millis(self, millis: i64) -> Instant {
        let time = Duration::from_millis(millis.unsigned_abs());
        if millis < 0 { self.0.checked_sub(time) } else { self.0.checked_add(time) }.unwrap_or(self.0)
    }
}

/// A wall-clock time. The wall clock can be changed, so a decision depends on one only if nothing else is known, as
/// after a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Timestamp(SystemTime);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// When `deadline` falls, or now if it has passed.
    pub fn of_deadline(deadline: Instant) -> Self {
        Now::read().timestamp_of(deadline)
    }

    pub fn in_microseconds<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&humantime::format_rfc3339_micros(self.0))
    }

    pub fn unix_seconds(self) -> u64 {
        self.0.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
    }

    pub fn unix_millis(self) -> i64 {
        self.0.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
    }

    pub fn from_unix_millis(millis: i64) -> Self {
        (UNIX_EPOCH + Duration::from_millis(millis.max(0).unsigned_abs())).into()
    }

    /// It is zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).unwrap_or_default()
    }

    /// The time in this machine's zone, in the given format of `strftime`.
    pub fn local(self, format: &str) -> String {
        jiff::Zoned::try_from(self.0)
            .map_or_else(|_| self.to_string(), |time| time.strftime(format).to_string())
    }

    pub fn age(self) -> Duration {
        self.0.elapsed().unwrap_or_default()
    }

    pub fn remaining(self) -> Duration {
        self.0.duration_since(SystemTime::now()).unwrap_or_default()
    }
}

impl From<SystemTime> for Timestamp {
    /// A file can carry any time, but RFC 3339 output covers only 1970 to 9999.
    fn from(time: SystemTime) -> Self {
        Self(time.clamp(UNIX_EPOCH, UNIX_EPOCH + LATEST_TIME))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(self.0).fmt(f)
    }
}

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        time.to_string()
    }
}

impl TryFrom<String> for Timestamp {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_rfc3339(&text).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{gap, mangled};

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_duration_is_the_sum_of_its_parts_or_too_long(
            seconds in prop_oneof![0..999u64, u64::MAX - 2..], millis in [0..5u64, 0..5], gap in gap(),
        ) {
            let [first, second] = millis.map(|quarters| quarters * 250);
            let sum = Duration::from_secs(seconds).checked_add(Duration::from_millis(first + second));
            prop_assert_eq!(parse_duration(&format!("{seconds}s{gap}{first}{gap}ms{second}000us{gap}")).ok(), sum);
        }

        #[test]
        fn a_mangled_duration_is_read_as_the_library_reads_it(text in mangled("1day 2h30m 1.5s")) {
            let text = String::from_utf8_lossy(&text);
            prop_assert_eq!(parse_duration(&text).ok(), humantime::parse_duration(&text).ok());
        }

        #[test]
        fn a_time_that_is_taken_can_be_written_and_read_again(text in mangled("9999-12-31T23:59:59.999Z")) {
            if let Ok(time) = Timestamp::try_from(String::from_utf8_lossy(&text).into_owned()) {
                prop_assert_eq!(Timestamp::try_from(time.to_string()).map(Timestamp::unix_millis), Ok(time.unix_millis()));
            }
        }
    }
}
