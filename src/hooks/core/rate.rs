//! A hook's token bucket. No clock is read here.

use std::time::Instant;

use crate::hooks::config::Settings;

#[derive(Default)]
pub struct Bucket {
    /// Unset if no token was ever taken.
    full_at: Option<Instant>,
}

impl Bucket {
    pub fn next_token(&self, settings: &Settings, now: Instant) -> Instant {
        let reserve = settings.min_interval * (settings.burst - 1);
        let until_full = self.full_at.unwrap_or(now).saturating_duration_since(now);
        now + until_full.saturating_sub(reserve)
    }

    pub fn take(&mut self, settings: &Settings, now: Instant) {
        self.full_at = Some(self.full_at.unwrap_or(now).max(now) + settings.min_interval);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_is_followed_by_one_run_in_each_interval() {
        for (interval, burst, wanted, granted) in [
            (10, 3, [0, 0, 0, 0, 0, 0], [0, 0, 0, 10, 20, 30]),
            (10, 2, [0, 0, 99, 99, 99, 99], [0, 0, 99, 99, 109, 119]),
            (10, 1, [0, 4, 25, 26, 50, 50], [0, 10, 25, 35, 50, 60]),
            (0, 1, [0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1]),
        ] {
            let settings =
                Settings { min_interval: Duration::from_secs(interval), burst, timeout: None, combine: true };
            let (start, mut bucket) = (Instant::now(), Bucket::default());
            let times = wanted.map(|second| {
                let at = bucket.next_token(&settings, start + Duration::from_secs(second));
                bucket.take(&settings, at);
                (at - start).as_secs()
            });
            assert_eq!(times, granted, "{burst} in {interval} s");
        }
    }
}
