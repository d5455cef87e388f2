//! Device plugins that live in a benchmark's own process.

use std::fs;
use std::path::Path;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use nix::time::ClockId;
use nodeplug::rpc::protos::device_plugin::*;
use nodeplug::rpc::protos::plugin_registration::*;
use nodeplug::rpc::{Feed, Server, Service};
use nodeplug::threads::Pool;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::PATIENCE;

/// Milliseconds on a clock that all processes share.
pub fn now() -> f64 {
    milliseconds(ClockId::CLOCK_MONOTONIC)
}

pub fn milliseconds(clock: ClockId) -> f64 {
    Duration::from(clock.now().unwrap()).as_secs_f64() * 1e3
}

/// Makes device plugins, each with 8 devices.
pub struct Factory {
    pool: Pool,
    notices: (Sender<f64>, Receiver<f64>),
    pub feeds: (Sender<Feed>, Receiver<Feed>),
}

impl Factory {
    pub fn new() -> Self {
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        Self { pool: Pool::new("plugins", 8), notices: unbounded(), feeds: unbounded() }
    }

    pub fn plugin(&self, socket: &Path) -> Server {
        let info = PluginInfo {
            type_: "DevicePlugin".into(),
            name: format!("example.com/{}", socket.file_name().unwrap().display()),
            supported_versions: vec!["v1beta1".into()],
            ..Default::default()
        };
        let device = |n| Device { id: format!("gpu{n}"), health: "Healthy".into(), ..Default::default() };
        let list = ListAndWatchResponse { devices: (0..8).map(device).collect(), ..Default::default() };
        let (notices, feeds) = (self.notices.0.clone(), self.feeds.0.clone());
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let service = Service::new(&self.pool)
            .unary(&GET_INFO, move |_| Ok(info.clone()))
            .unary(&GET_DEVICE_PLUGIN_OPTIONS, |_| Ok(Default::default()))
            .unary(&NOTIFY_REGISTRATION_STATUS, move |status| {
                assert!(status.plugin_registered && notices.send(now()).is_ok());
                Ok(Default::default())
            })
            .stream(&LIST_AND_WATCH, move |mut feed| assert!(feed.send(&list) && feeds.send(feed).is_ok()));
        service.serve(socket, 0o700).unwrap()
    }

    /// When the next plugin was told that it is registered.
    pub fn next_notice(&self) -> f64 {
        self.notices.1.recv_timeout(PATIENCE).unwrap()
    }
}
