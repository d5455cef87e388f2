//! Starts gRPC's own threads, and has the settings that every connection shares.

use std::sync::{Arc, OnceLock};

use grpcio::{ChannelBuilder, EnvBuilder, Environment};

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
        Arc::new(EnvBuilder::new().cq_count(1).name_prefix("grpc").build())
    };
    ENVIRONMENT.get_or_init(start).clone()
}
