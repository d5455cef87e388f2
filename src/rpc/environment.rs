//! Starts gRPC's own threads, and has the settings that every connection shares.

use std::num::NonZeroU64;
use std::sync::{Arc, OnceLock};

use grpcio::{ChannelBuilder, EnvBuilder, Environment};
use rustix::thread::{current_timer_slack, set_current_timer_slack};

/// How late gRPC's timers may fire. Its two timer threads would otherwise wake three times a second with nothing to
/// do. Because of this delay, we enforce the deadline of each call ourselves.
const TIMER_SLACK_NANOSECONDS: u64 = 3_000_000_000;

/// The settings of every connection. The features that they turn off cost memory, timers or pings, and a Unix socket
/// needs none of them.
pub fn channel_settings() -> ChannelBuilder {
    ChannelBuilder::new(environment())
        .http2_bdp_probe(false)
        .raw_cfg_int(c"grpc.enable_channelz".into(), 0)
        // gRPC takes the largest value for "never".
        .raw_cfg_int(c"grpc.keepalive_time_ms".into(), i32::MAX)
}

/// Returns the process's gRPC environment. One completion thread is enough, because it only forwards to channels.
pub fn environment() -> Arc<Environment> {
    static ENVIRONMENT: OnceLock<Arc<Environment>> = OnceLock::new();
    let start = || {
        grpcio::redirect_log();
        let usual_slack = timer_slack();
        // The completion thread starts our pools' threads, which must not inherit the slack.
        let builder = EnvBuilder::new()
            .cq_count(1)
            .name_prefix("grpc")
            .after_start(move || set_timer_slack(usual_slack));
        Arc::new(with_late_timers(|| builder.build()))
    };
    ENVIRONMENT.get_or_init(start).clone()
}

/// Runs `start`, which may have gRPC start a timer thread. A thread inherits the timer slack of its creator.
pub fn with_late_timers<T>(start: impl FnOnce() -> T) -> T {
    let usual_slack = timer_slack();
    set_timer_slack(NonZeroU64::new(TIMER_SLACK_NANOSECONDS));
    let started = start();
    set_timer_slack(usual_slack);
    started
}

fn timer_slack() -> Option<NonZeroU64> {
    current_timer_slack().ok().and_then(NonZeroU64::new)
}

fn set_timer_slack(nanoseconds: Option<NonZeroU64>) {
    // If the kernel refuses, gRPC's threads only wake more often.
    let _ = set_current_timer_slack(nanoseconds);
}
