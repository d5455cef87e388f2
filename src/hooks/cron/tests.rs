use proptest::prelude::*;

use super::*;
use crate::base::testing::{is_readable, mangled};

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
        assert!(error.0.contains(cause), "{crontab}: {error}");
    }
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(100))]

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

    #[test]
    fn lists_ranges_steps_and_names_give_their_values(
        items in prop::collection::vec((1..=12usize, 0..12usize, 1..5usize, any::<bool>()), 1..4),
    ) {
        const MONTHS: [&str; 12] = ["JAN", "feb", "Mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dEC"];
        let (mut written, mut wanted) = (Vec::new(), 0u64);
        for (low, span, step, by_name) in items {
            let high = 12.min(low + span);
            let word = |month: usize| if by_name { MONTHS[month - 1].to_owned() } else { month.to_string() };
            written.push(if span == 0 { word(low) } else { format!("{}-{}/{step}", word(low), word(high)) });
            (low..=high).filter(|month| (month - low) % step == 0).for_each(|month| wanted |= 1 << month);
        }
        let five = format!("1 2 3 {} *", written.join(","));
        prop_assert_eq!(calendar(&five).fields.map(|it| it.values), [1, 2, 4, 8, wanted, 127]);
        prop_assert_eq!(calendar(&five), calendar(&format!("0 {five}")));
    }

    #[test]
    fn a_mangled_crontab_is_refused_or_looks_ahead(text in mangled("TZ=UTC 0 */15 1-5,7 ? jan-dec/2 mon")) {
        match Schedule::parse(&String::from_utf8_lossy(&text)) {
            Ok(Schedule::Calendar(it)) => prop_assert!(it.after(Timestamp::UNIX_EPOCH).is_none_or(|at| at.as_second() > 0)),
            other => prop_assert!(other.err().is_some_and(|error| is_readable(&error.0))),
        }
    }
}
