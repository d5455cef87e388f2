//! Crontabs in shell-operator's dialect, which is that of Go's robfig/cron. No clock is read here.

use std::ops::RangeInclusive;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, Zoned};

use crate::text::clipped;

const MAX_CRONTAB_BYTES: usize = 1024;
const LONGEST_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);
/// The longest wait for a 29 February on a given weekday.
const MAX_YEARS_AHEAD: i16 = 40;

const DESCRIPTORS: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];

/// The name, values and value names of each field.
const FIELDS: [(&str, RangeInclusive<u8>, &str); 6] = [
    ("second", 0..=59, ""),
    ("minute", 0..=59, ""),
    ("hour", 0..=23, ""),
    ("day of the month", 1..=31, ""),
    ("month", 1..=12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("day of the week", 0..=6, "sun mon tue wed thu fri sat"),
];

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    Every(Duration),
    Calendar(Calendar),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Calendar {
    /// As in [`FIELDS`].
    fields: [Field; 6],
    /// Unset for the machine's.
    zone: Option<TimeZone>,
    /// The machine's when the crontab was read, for a moment at which it cannot be looked up.
    fallback_zone: TimeZone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Field {
    values: u64,
    has_star: bool,
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Ok(_) => Err("the longest time allowed is 366 days".to_owned()),
        Err(_) => Err(format!("{:?} is not a time; write it like 500ms, 10s or 1h30m", clipped(text))),
    }
}

impl Schedule {
    pub fn parse(crontab: &str) -> Result<Self, String> {
        if crontab.len() > MAX_CRONTAB_BYTES {
            return Err(format!("it is longer than {MAX_CRONTAB_BYTES} bytes; use ranges and steps"));
        }
        let mut words: Vec<_> = crontab.split_whitespace().collect();
        let zone = words.first().and_then(|word| word.strip_prefix("TZ=").or(word.strip_prefix("CRON_TZ=")));
        words.drain(..usize::from(zone.is_some()));
        let zone = zone.filter(|name| *name != "Local").map(find_zone).transpose()?;
        match words[..] {
            ["@every", period] => {
                return Ok(Self::Every(Duration::from_secs(parse_duration(period)?.as_secs().max(1))));
            }
            [word, ..] if word.starts_with('@') => {
                let known = DESCRIPTORS.iter().find(|(name, _)| [*name] == words[..]);
                let advice =
                    "write @hourly, @daily, @weekly, @monthly, @yearly, or @every and a time such as 90s";
                words = known.ok_or(advice)?.1.split(' ').collect();
            }
            _ => {}
        }
        match words.len() {
            5 => words.insert(0, "0"),
            6 => {}
            count => return Err(format!("it has {count} fields; write 5, or 6 with the seconds first")),
        }
        let mut fields = [Field::default(); 6];
        for ((field, word), (name, values, names)) in fields.iter_mut().zip(words).zip(FIELDS) {
            *field = Field::parse(word, &values, names).ok_or_else(|| {
                let (low, high) = values.into_inner();
                format!(
                    "{word:?} is not a valid {name}; use *, N or A-B with A up to B, from {low} to {high}, \
                     with commas between them and /STEP after any"
                )
            })?;
        }
        Ok(Self::Calendar(Calendar { fields, zone, fallback_zone: TimeZone::system() }))
    }
}

fn find_zone(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name).map_err(|_| {
        format!("there is no time zone {name:?}; write one like Europe/Berlin, and install tzdata")
    })
}

impl Field {
    fn parse(list: &str, allowed: &RangeInclusive<u8>, names: &str) -> Option<Self> {
        let value = |word: &str| {
            let named =
                (*allowed.start()..).zip(names.split_whitespace()).find(|it| it.1.eq_ignore_ascii_case(word));
            named.map(|(value, _)| value).or(word.parse().ok()).filter(|value| allowed.contains(value))
        };
        let mut field = Self::default();
        for item in list.split(',').filter(|item| !item.is_empty()) {
            let (range, step) =
                item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
            let is_star = matches!(range, "*" | "?");
            let values = match range.split_once('-') {
                _ if is_star => allowed.clone(),
                Some((low, high)) => value(low)?..=value(high)?,
                None if step.is_some() => value(range)?..=*allowed.end(),
                None => value(range)?..=value(range)?,
            };
            let step = step
                .map_or(Some(1), |step| step.parse().ok())
                .filter(|step| *step > 0 && !values.is_empty())?;
            field.values |= values.step_by(step).fold(0, |bits, value| bits | 1 << value);
            field.has_star |= is_star;
        }
        (field.values != 0).then_some(field)
    }

    fn has(self, value: i8) -> bool {
        self.values >> value & 1 == 1
    }
}

impl Calendar {
    /// The first match after `time`. It steps through real time, so an hour that a clock change skips has no
    /// match, and one that it repeats has two.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let [seconds, minutes, hours, _, months, _] = self.fields;
        let zone =
            self.zone.clone().or_else(|| TimeZone::try_system().ok()).unwrap_or(self.fallback_zone.clone());
        let mut at = Timestamp::from_second(time.as_second() + 1).ok()?.to_zoned(zone);
        let last_year = at.year() + MAX_YEARS_AHEAD;
        while at.year() <= last_year {
            let (minute, second) = (i64::from(at.minute()), i64::from(at.second()));
            let later = |seconds| at.checked_add(SignedDuration::from_secs(seconds)).ok();
            at = if !months.has(at.month()) {
                at.last_of_month().ok()?.tomorrow().ok()?.start_of_day().ok()?
            } else if !self.has_day(&at) {
                at.tomorrow().ok()?.start_of_day().ok()?
            } else if !hours.has(at.hour()) {
                later(3600 - 60 * minute - second)?
            } else if !minutes.has(at.minute()) {
                later(60 - second)?
            } else if !seconds.has(at.second()) {
                later(1)?
            } else {
                return Some(at.timestamp());
            };
        }
        None
    }

    /// Whether it names no particular time of day.
    pub fn is_frequent(&self) -> bool {
        let [_, minutes, hours, ..] = self.fields;
        minutes.has_star || hours.has_star
    }

    fn has_day(&self, at: &Zoned) -> bool {
        let [.., days, _, weekdays] = self.fields;
        let (by_date, by_weekday) = (days.has(at.day()), weekdays.has(at.weekday().to_sunday_zero_offset()));
        if days.has_star || weekdays.has_star { by_date && by_weekday } else { by_date || by_weekday }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn calendar(crontab: &str) -> Calendar {
        match Schedule::parse(crontab) {
            Ok(Schedule::Calendar(calendar)) => calendar,
            other => panic!("{crontab}: {other:?}"),
        }
    }

    fn next_three(crontab: &str, from: &str) -> String {
        let calendar = calendar(crontab);
        let times = std::iter::successors(Some(from.parse().unwrap()), |time| calendar.after(*time));
        let times = times.skip(1).take(3).map(|time| time.strftime("%y-%m-%dT%T").to_string());
        times.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_spelling_has_its_times() {
        // A Thursday.
        const FROM: &str = "2026-01-01T10:07:30.5Z";
        for (crontab, expected) in [
            ("* * * * *", "26-01-01T10:08:00 26-01-01T10:09:00 26-01-01T10:10:00"),
            ("*/20 * * * * *", "26-01-01T10:07:40 26-01-01T10:08:00 26-01-01T10:08:20"),
            ("  5,50\t10-11 ? * ? ", "26-01-01T10:50:00 26-01-01T11:05:00 26-01-01T11:50:00"),
            ("40/15 * * * *", "26-01-01T10:40:00 26-01-01T10:55:00 26-01-01T11:40:00"),
            ("0 0 1 fEb-JUL/2 *", "26-02-01T00:00:00 26-04-01T00:00:00 26-06-01T00:00:00"),
            ("0 0 * * Sat,0", "26-01-03T00:00:00 26-01-04T00:00:00 26-01-10T00:00:00"),
            ("0 0 6 * MON", "26-01-05T00:00:00 26-01-06T00:00:00 26-01-12T00:00:00"),
            ("0 0 */2 * MON", "26-01-05T00:00:00 26-01-19T00:00:00 26-02-09T00:00:00"),
            ("0 0 29 2 *", "28-02-29T00:00:00 32-02-29T00:00:00 36-02-29T00:00:00"),
            ("0 0 30 2 *", ""),
            ("@hourly", "26-01-01T11:00:00 26-01-01T12:00:00 26-01-01T13:00:00"),
            ("@daily", "26-01-02T00:00:00 26-01-03T00:00:00 26-01-04T00:00:00"),
            ("@midnight", "26-01-02T00:00:00 26-01-03T00:00:00 26-01-04T00:00:00"),
            ("@weekly", "26-01-04T00:00:00 26-01-11T00:00:00 26-01-18T00:00:00"),
            ("@monthly", "26-02-01T00:00:00 26-03-01T00:00:00 26-04-01T00:00:00"),
            ("@yearly", "27-01-01T00:00:00 28-01-01T00:00:00 29-01-01T00:00:00"),
            ("@annually", "27-01-01T00:00:00 28-01-01T00:00:00 29-01-01T00:00:00"),
        ] {
            assert_eq!(next_three(&format!("TZ=UTC {crontab}"), FROM), expected, "{crontab}");
        }
    }

    #[test]
    fn a_zone_follows_its_clock_changes() {
        let berlin = |from| next_three("CRON_TZ=Europe/Berlin 30 2 * * *", from);
        assert_eq!(berlin("2026-03-28T00:00Z"), "26-03-28T01:30:00 26-03-30T00:30:00 26-03-31T00:30:00");
        assert_eq!(berlin("2026-10-25T00:00Z"), "26-10-25T00:30:00 26-10-25T01:30:00 26-10-26T01:30:00");
    }

    #[test]
    fn a_period_is_whole_seconds_and_at_least_one() {
        for (period, seconds) in
            [("1h30m10s", 5410), ("2.9s", 2), ("1500ms", 1), ("10µs", 1), ("0", 1), ("0.5h", 1800)]
        {
            let parsed = Schedule::parse(&format!("@every {period}"));
            assert_eq!(parsed, Ok(Schedule::Every(Duration::from_secs(seconds))), "{period}");
        }
    }

    #[test]
    fn an_error_names_the_field() {
        for (crontab, cause) in [
            ("", "it has 0 fields"),
            ("* * * * * * *", "it has 7 fields"),
            ("*/0 * * * *", "\"*/0\" is not a valid minute"),
            ("* 5-2 * * *", "not a valid hour"),
            ("* * L * *", "not a valid day of the month"),
            ("* * 15W * *", "not a valid day of the month"),
            ("* * * 0 *", "not a valid month"),
            ("* * * * 7", "not a valid day of the week"),
            ("* * * * 5#3", "not a valid day of the week"),
            (", * * * *", "not a valid minute"),
            ("@reboot", "write @hourly"),
            ("@every", "write @hourly"),
            ("@every -1s", "is not a time"),
            ("@every 9999999h", "366 days"),
            ("TZ=Nowhere/Land @daily", "no time zone \"Nowhere/Land\""),
        ] {
            let error = Schedule::parse(crontab).unwrap_err();
            assert!(error.contains(cause), "{crontab}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn skipping_ahead_finds_what_a_look_at_each_minute_does(
            crontab in "TZ=(UTC|America/Sao_Paulo|Australia/Lord_Howe|Asia/Kathmandu) ([1-5][0-9]|\\*/[1-9]) (1?[0-9]|\\*) (\\*|[1-9]/2) \\* (\\*|[0-6])",
            minute in 25_000_000..26_000_000i64,
        ) {
            let calendar = calendar(&crontab);
            let [_, minutes, hours, ..] = calendar.fields;
            let time = |minute| Timestamp::from_second(minute * 60).unwrap();
            let first = (minute + 1..).map(time).find(|time| {
                let at = time.to_zoned(calendar.zone.clone().unwrap());
                minutes.has(at.minute()) && hours.has(at.hour()) && calendar.has_day(&at)
            });
            prop_assert_eq!(calendar.after(time(minute)), first);
        }
    }
}
