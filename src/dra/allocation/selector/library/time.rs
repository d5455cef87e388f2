//! CEL's timestamps and durations. Those of the `cel` crate would bring in a second time library, with a copy of
//! every time zone.

use std::cmp::Ordering;

use cel::common::traits::{Adder, Comparer, Subtractor};
use cel::common::types::{CelInt, CelString};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;

use super::{Outcome, string};
use crate::base::text::clipped;

const SECOND: i64 = 1_000_000_000;
/// In nanoseconds.
const UNITS: [(&str, i64); 8] = [
    ("ns", 1),
    ("us", 1000),
    ("µs", 1000),
    ("μs", 1000),
    ("ms", 1_000_000),
    ("s", SECOND),
    ("m", 60 * SECOND),
    ("h", 3600 * SECOND),
];

/// In nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Duration(i64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Timestamp(jiff::Timestamp);

/// Gives a type the operators `+`, `-` and `<`. The first two come from its methods `plus` and `minus`.
macro_rules! time_value {
    ($type:ident, $name:literal) => {
        cel_value!(
            $type,
            $name,
            fn as_comparer(&self) -> Option<&dyn Comparer> {
                Some(self)
            },
            fn as_adder<'b, 'v>(&'b self) -> Option<&'b (dyn Adder + 'v)>
            where
                Self: 'v,
            {
                Some(self)
            },
            fn as_subtractor<'b, 'v>(&'b self) -> Option<&'b (dyn Subtractor + 'v)>
            where
                Self: 'v,
            {
                Some(self)
            }
        );

        impl Comparer for $type {
            fn compare(&self, other: &dyn Val) -> Result<Ordering, ExecutionError> {
                other.downcast_ref::<Self>().map(|other| self.cmp(other)).ok_or_else(|| mismatch("<"))
            }
        }

        impl Adder for $type {
            fn add<'b, 'v>(&'b self, other: &(dyn Val + 'v)) -> Outcome<'b, 'v>
            where
                Self: 'v,
            {
                self.plus(other).ok_or_else(|| mismatch("+"))
            }
        }

        impl Subtractor for $type {
            fn sub<'b, 'v>(&'b self, other: &(dyn Val + 'v)) -> Outcome<'b, 'v>
            where
                Self: 'v,
            {
                self.minus(other).ok_or_else(|| mismatch("-"))
            }
        }
    };
}

time_value!(Duration, "google.protobuf.Duration");
time_value!(Timestamp, "google.protobuf.Timestamp");

fn mismatch(operator: &str) -> ExecutionError {
    ExecutionError::function_error(
        operator,
        "the other value has the wrong type, or the result is out of range",
    )
}

impl Duration {
    fn plus<'b, 'v>(&self, other: &dyn Val) -> Option<CowVal<'b, 'v>> {
        match other.downcast_ref::<Timestamp>() {
            Some(timestamp) => timestamp.plus(self),
            None => Some(CowVal::owned(Self(self.0.checked_add(other.downcast_ref::<Self>()?.0)?))),
        }
    }

    fn minus<'b, 'v>(&self, other: &dyn Val) -> Option<CowVal<'b, 'v>> {
        Some(CowVal::owned(Self(self.0.checked_sub(other.downcast_ref::<Self>()?.0)?)))
    }
}

impl Timestamp {
    fn plus<'b, 'v>(&self, other: &dyn Val) -> Option<CowVal<'b, 'v>> {
        let duration = SignedDuration::from_nanos(other.downcast_ref::<Duration>()?.0);
        Some(CowVal::owned(Self(self.0.checked_add(duration).ok()?)))
    }

    fn minus<'b, 'v>(&self, other: &dyn Val) -> Option<CowVal<'b, 'v>> {
        if let Some(earlier) = other.downcast_ref::<Self>() {
            return Some(CowVal::owned(Duration(
                self.0.duration_since(earlier.0).as_nanos().try_into().ok()?,
            )));
        }
        self.plus(&Duration(other.downcast_ref::<Duration>()?.0.checked_neg()?))
    }
}

/// Declares a method that reads a field of a timestamp, in UTC or in a given time zone.
macro_rules! declare_field {
    ($env:ident, $name:literal, $read:expr) => {{
        fn in_zone(this: &Timestamp, zone: &CelString) -> Result<CelInt, ExecutionError> {
            let read: fn(DateTime) -> i16 = $read;
            Ok(i64::from(read(time_zone(zone.inner())?.to_datetime(this.0))).into())
        }
        fn in_utc(this: &Timestamp) -> Result<CelInt, ExecutionError> {
            in_zone(this, &"UTC".into())
        }
        add_member_overload!($env, fn in_zone: (Timestamp, CelString) -> Result<CelInt>, name = $name)?;
        add_member_overload!($env, fn in_utc: (Timestamp) -> Result<CelInt>, name = $name)?;
    }};
}

/// Declares a method that tells how many whole units a duration has.
macro_rules! declare_unit {
    ($env:ident, $name:literal, $nanoseconds:expr) => {{
        fn count(this: &Duration) -> CelInt {
            (this.0 / $nanoseconds).into()
        }
        add_member_overload!($env, fn count: (Duration) -> CelInt, name = $name)?;
    }};
}

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_type(Duration::cel_type().to_owned())?;
    env.add_type(Timestamp::cel_type().to_owned())?;
    add_overload!(env, fn duration: (CelString) -> Result<Duration>)?;
    add_overload!(env, fn same: (Duration) -> Duration, name = "duration")?;
    add_overload!(env, fn duration_text: (Duration) -> CelString, name = "string")?;
    add_overload!(env, fn nanoseconds: (Duration) -> CelInt, name = "int")?;
    add_overload!(env, fn timestamp: (CelString) -> Result<Timestamp>)?;
    add_overload!(env, fn from_unix_time: (CelInt) -> Result<Timestamp>, name = "timestamp")?;
    add_overload!(env, fn same: (Timestamp) -> Timestamp, name = "timestamp")?;
    add_overload!(env, fn timestamp_text: (Timestamp) -> CelString, name = "string")?;
    add_overload!(env, fn unix_time: (Timestamp) -> CelInt, name = "int")?;

    declare_unit!(env, "getHours", 3600 * SECOND);
    declare_unit!(env, "getMinutes", 60 * SECOND);
    declare_unit!(env, "getSeconds", SECOND);
    declare_unit!(env, "getMilliseconds", 1_000_000);
    declare_field!(env, "getFullYear", |time| time.year());
    declare_field!(env, "getMonth", |time| i16::from(time.month()) - 1);
    declare_field!(env, "getDayOfYear", |time| time.day_of_year() - 1);
    declare_field!(env, "getDayOfMonth", |time| i16::from(time.day()) - 1);
    declare_field!(env, "getDate", |time| time.day().into());
    declare_field!(env, "getDayOfWeek", |time| time.weekday().to_sunday_zero_offset().into());
    declare_field!(env, "getHours", |time| time.hour().into());
    declare_field!(env, "getMinutes", |time| time.minute().into());
    declare_field!(env, "getSeconds", |time| time.second().into());
    declare_field!(env, "getMilliseconds", |time| time.millisecond());
    Ok(())
}

fn unreadable(function: &str, text: &str, example: &str) -> ExecutionError {
    ExecutionError::function_error(function, format!("{:?} is not like {example}", clipped(text)))
}

fn time_zone(name: &str) -> Result<TimeZone, ExecutionError> {
    let zone = match name {
        "UTC" => Ok(TimeZone::UTC),
        _ if name.starts_with(['+', '-']) => DateTimeParser::new().parse_time_zone(name),
        _ if name.contains(':') => DateTimeParser::new().parse_time_zone(format!("+{name}")),
        _ => TimeZone::get(name),
    };
    zone.map_err(|_| unreadable("the time zone", name, "Europe/Paris or +02:00"))
}

fn duration(text: &CelString) -> Result<Duration, ExecutionError> {
    parse_duration(text.inner()).map(Duration).ok_or_else(|| unreadable("duration", text.inner(), "1h30m"))
}

/// Reads an optional sign and then numbers with units, in any order. Each number may have a fraction.
fn parse_duration(text: &str) -> Option<i64> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if unsigned == "0" {
        return Some(0);
    }
    if !unsigned.starts_with(is_numeric) || unsigned.ends_with(is_numeric) {
        return None;
    }
    let numbers = unsigned.split(|c| !is_numeric(c)).filter(|it| !it.is_empty());
    let units = unsigned.split(is_numeric).filter(|it| !it.is_empty());
    let mut total: i64 = 0;
    for (number, unit) in numbers.zip(units) {
        let (_, unit) = UNITS.iter().find(|(name, _)| *name == unit)?;
        if number == "." {
            return None;
        }
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole = format!("0{whole}").parse::<i64>().ok()?.checked_mul(*unit)?;
        let fraction = format!("0.{fraction}").parse::<f64>().ok()? * *unit as f64;
        total = total.checked_add(whole)?.checked_add(fraction.round() as i64)?;
    }
    Some(if text.starts_with('-') { -total } else { total })
}

fn timestamp(text: &CelString) -> Result<Timestamp, ExecutionError> {
    let parsed = parse_timestamp(text.inner()).map(Timestamp);
    parsed.ok_or_else(|| unreadable("timestamp", text.inner(), "2025-01-31T12:00:00Z"))
}

/// Reads RFC 3339. `jiff` alone would also take the shorter forms of ISO 8601.
pub fn parse_timestamp(text: &str) -> Option<jiff::Timestamp> {
    let has = |index: usize, separator: u8| text.as_bytes().get(index) == Some(&separator);
    let sign = text.len().saturating_sub("+01:00".len());
    let has_offset = text.ends_with('Z') || ((has(sign, b'+') || has(sign, b'-')) && has(sign + 3, b':'));
    let has_seconds = has(13, b':') && has(16, b':');
    let is_leap_second = has(17, b'6');
    text.parse()
        .ok()
        .filter(|_| has(4, b'-') && has(10, b'T') && has_seconds && has_offset && !is_leap_second)
}

fn from_unix_time(seconds: &CelInt) -> Result<Timestamp, ExecutionError> {
    let time = jiff::Timestamp::from_second(*seconds.inner());
    time.map(Timestamp).map_err(|why| ExecutionError::function_error("timestamp", why))
}

fn same<T: Clone>(this: &T) -> T {
    this.clone()
}

fn duration_text(this: &Duration) -> CelString<'static> {
    string(format!("{}s", SignedDuration::from_nanos(this.0).as_secs_f64()))
}

fn nanoseconds(this: &Duration) -> CelInt {
    this.0.into()
}

fn timestamp_text(this: &Timestamp) -> CelString<'static> {
    string(this.0.to_string())
}

fn unix_time(this: &Timestamp) -> CelInt {
    this.0.as_second().into()
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use regex::Regex;

    use super::*;
    use crate::base::testing::mangled;

    #[test]
    fn other_forms_of_iso_8601_are_refused() {
        for text in ["2025-01-31T12+01:00", "2025-01-31T12:00:00+01:00:00", "2025-01-31T12:00Z"] {
            assert_eq!(parse_timestamp(text), None, "{text}");
        }
    }

    // Each is compiled once, since that takes far longer than a case does.
    static DURATION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^[-+]?(0|(([01]+\.?[01]*|\.[01]+)(h|ms|µs))+)$").unwrap());
    static RFC_3339: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^[0-9-]{10}T[0-9:]{8}([.,][0-9]+)?(Z|[-+][0-9:]{5})$").unwrap());

    proptest! {
        #![proptest_config(crate::base::testing::seeded(300))]

        #[test]
        fn a_duration_has_gos_syntax(text in r"[-+]?([01.]{0,3}(h|ms|µs|x)){0,3}[01]?") {
            prop_assert_eq!(parse_duration(&text).is_some(), DURATION.is_match(&text));
        }

        #[test]
        fn a_duration_is_the_sum_of_its_parts(hours in 0..9999i64, millis in 0..1000i64, nanoseconds in 0..9999i64) {
            let sum = hours * 3600 * SECOND + millis * 1_000_000 + nanoseconds;
            prop_assert_eq!(parse_duration(&format!("-{nanoseconds}ns.{millis:03}s{hours}h")), Some(-sum));
        }

        #[test]
        fn a_timestamp_that_is_taken_has_the_syntax_of_rfc_3339(text in mangled("2025-01-31T12:00:00.5+01:00")) {
            let text = String::from_utf8_lossy(&text);
            prop_assert!(parse_timestamp(&text).is_none() || RFC_3339.is_match(&text), "{}", text);
        }
    }
}
