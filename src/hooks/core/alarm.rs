//! When a schedule binding is next due. No clock is read here.

use std::time::{Duration, Instant, SystemTime};

use jiff::{SignedDuration, Timestamp};

use crate::base::timestamp::{self, Now};
use crate::hooks::cron::{Calendar, Schedule};

/// Sleeps are kept this short because they do not follow the wall clock, which may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// If the wall clock is set back by less than this, no time of day is run twice. A larger step counts as a correction
/// of the clock, as it does for cron.
const LARGEST_STEP_BACK: SignedDuration = SignedDuration::from_hours(3);
/// The same limit for a calendar that runs all day, which would otherwise not run for as long as the step.
const LARGEST_STEP_BACK_IF_FREQUENT: SignedDuration = SignedDuration::from_mins(1);

pub enum Alarm {
    Every { period: Duration, due: Instant },
    Calendar { calendar: Calendar, set: Timestamp, due: Option<Timestamp> },
}

impl Alarm {
    pub fn new(schedule: &Schedule, now: Now) -> Self {
        match schedule.clone() {
            Schedule::Every(period) => Self::Every { period, due: now.steady + period },
            Schedule::Calendar(calendar) => {
                Self::Calendar { due: calendar.after(now.wall), set: now.wall, calendar }
            }
        }
    }

    /// Returns whether the alarm is due, and if so advances it to its next time. Any number of missed times count as
    /// one.
    pub fn advance_if_due(&mut self, now: Now) -> bool {
        match self {
            Self::Every { due, .. } if now.steady < *due => false,
            Self::Every { period, due } => {
                let next = *due + *period;
                *due = if now.steady < next { next } else { now.steady + *period };
                true
            }
            Self::Calendar { calendar, set, due } => {
                let is_due = due.is_some_and(|due| due <= now.wall);
                let largest =
                    if calendar.is_frequent() { LARGEST_STEP_BACK_IF_FREQUENT } else { LARGEST_STEP_BACK };
                if is_due || set.duration_since(now.wall) > largest {
                    *set = now.wall;
                    *due = calendar.after(now.wall);
                }
                is_due
            }
        }
    }

    pub fn next_look(&self, now: Now) -> Option<Instant> {
        match self {
            Self::Every { due, .. } => Some(*due),
            Self::Calendar { due, .. } => {
                let left = Duration::try_from((*due)?.duration_since(now.wall)).unwrap_or_default();
                Some(now.steady + left.min(LONGEST_SLEEP))
            }
        }
    }

    pub fn due(&self, now: Now) -> Option<timestamp::Timestamp> {
        match self {
            Self::Every { due, .. } => Some(now.timestamp_of(*due)),
            Self::Calendar { due, .. } => due.map(|due| SystemTime::from(due).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is the seconds since the start by the steady clock, and by the wall clock.
    fn rings(crontab: &str, looks: &[(u64, i64)]) -> Vec<bool> {
        let (steady, wall) = (Instant::now(), "2026-01-01T00:00:01Z".parse::<Timestamp>().unwrap());
        let mut alarm = Alarm::new(&Schedule::parse(crontab).unwrap(), Now { steady, wall });
        let at = |&(by_steady, by_wall)| Now {
            steady: steady + Duration::from_secs(by_steady),
            wall: wall + SignedDuration::from_secs(by_wall),
        };
        looks.iter().map(|look| alarm.advance_if_due(at(look))).collect()
    }

    #[test]
    fn a_period_ignores_the_wall_clock_and_does_not_drift_or_catch_up() {
        let looks = [(9, 9999), (11, 0), (19, 0), (20, 0), (100, 0), (101, 0)];
        assert_eq!(rings("@every 10s", &looks), [false, true, false, true, true, false]);
    }

    #[test]
    fn a_calendar_survives_steps_of_the_clock() {
        const DAY: i64 = 86_400;
        let minutely = |walls: [i64; 4]| rings("TZ=UTC * * * * *", &walls.map(|wall| (0, wall)));
        assert_eq!(minutely([58, DAY, DAY + 1, DAY + 59]), [false, true, false, true]);
        assert_eq!(minutely([59, 0, 59, 119]), [true, false, false, true]);
        assert_eq!(minutely([59, -DAY, -DAY + 58, -DAY + 59]), [true, false, false, true]);
        assert_eq!(minutely([7199, 0, 58, 59]), [true, false, false, true]);
        assert_eq!(rings("TZ=UTC 0 2 * * *", &[(0, 7199), (0, 0), (0, 7199)]), [true, false, false]);
    }
}
