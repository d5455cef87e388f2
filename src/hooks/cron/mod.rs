//! Crontabs in shell-operator's dialect, which is that of Go's robfig/cron. No clock is read here.

#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, Zoned};

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::timestamp;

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
    /// If this is unset, the machine's time zone applies.
    zone: Option<TimeZone>,
    /// The machine's time zone at the time when the crontab was read. It is used whenever the current one cannot be
    /// looked up.
    fallback_zone: TimeZone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Field {
    values: u64,
    has_star: bool,
}

pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    match timestamp::parse_duration(text.trim()) {
        Ok(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Ok(_) => Err(Invalid("the longest time allowed is 366 days".into())),
        Err(_) => {
            Err(Invalid(format!("{:?} is not a time; write it like 500ms, 10s or 1h30m", clipped(text))))
        }
    }
}

impl Schedule {
    pub fn parse(crontab: &str) -> Result<Self, Invalid> {
        if crontab.len() > MAX_CRONTAB_BYTES {
            return Err(Invalid(format!(
                "it is longer than {MAX_CRONTAB_BYTES} bytes; use ranges and steps"
            )));
        }
        let mut words: Vec<_> = crontab.split_whitespace().collect();
        let zone = words.first().and_then(|word| word.strip_prefix("TZ=").or(word.strip_prefix("CRON_TZ=")));
        if zone.is_some() {
            words.remove(0);
        }
        let zone = zone.filter(|name| *name != "Local").map(find_zone).transpose()?;
        match words[..] {
            ["@every", period] => {
                return Ok(Self::Every(Duration::from_secs(parse_duration(period)?.as_secs().max(1))));
            }
            [word, ..] if word.starts_with('@') => {
                let known = DESCRIPTORS.iter().find(|(name, _)| [*name] == words[..]);
                let advice =
                    "write @hourly, @daily, @weekly, @monthly, @yearly, or @every and a time such as 90s";
                words = known.ok_or_else(|| Invalid(advice.to_owned()))?.1.split(' ').collect();
            }
            _ => {}
        }
        match words.len() {
            5 => words.insert(0, "0"),
            6 => {}
            count => {
                return Err(Invalid(format!("it has {count} fields; write 5, or 6 with the seconds first")));
            }
        }
        let mut fields = [Field::default(); 6];
        for ((field, word), (name, values, names)) in fields.iter_mut().zip(words).zip(FIELDS) {
            *field = Field::parse(word, &values, names).ok_or_else(|| {
                let (low, high) = values.into_inner();
                Invalid(format!(
                    "{word:?} is not a valid {name}; use *, N or A-B with A up to B, from {low} to {high}, \
                     with commas between them and /STEP after any"
                ))
            })?;
        }
        Ok(Self::Calendar(Calendar { fields, zone, fallback_zone: TimeZone::system() }))
    }
}

fn find_zone(name: &str) -> Result<TimeZone, Invalid> {
    TimeZone::get(name).map_err(|_| {
        Invalid(format!("there is no time zone {name:?}; write one like Europe/Berlin, and install tzdata"))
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
    /// The first match after `time`. The search steps through real time, so a time of day that a clock change skips
    /// does not match, and a time that the change repeats matches twice.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let [seconds, minutes, hours, _, months, _] = self.fields;
        let zone =
            self.zone.clone().or_else(|| TimeZone::try_system().ok()).unwrap_or(self.fallback_zone.clone());
        let mut at = Timestamp::from_second(time.as_second() + 1).ok()?.to_zoned(zone);
        let last_year = at.year() + MAX_YEARS_AHEAD;
        while at.year() <= last_year {
            let minute = i64::from(at.minute());
            let second = i64::from(at.second());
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
        let by_date = days.has(at.day());
        let by_weekday = weekdays.has(at.weekday().to_sunday_zero_offset());
        if days.has_star || weekdays.has_star { by_date && by_weekday } else { by_date || by_weekday }
    }
}
