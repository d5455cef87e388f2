//! Plugins start, freeze, die and are replaced while clients acquire and release, hooks run, and the daemon is
//! killed. `packaging/dev soak` runs it for longer, or with another seed.

mod clients;
mod footprint;
mod plugins;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;

use crate::support::*;
use clients::Tally;
use footprint::Footprint;
use plugins::Plugins;

const FLAGS: [&str; 8] = [
    "--reconcile-period=100ms",
    "--probe-period=200ms",
    "--call-timeout=500ms",
    "--get-info-timeout=500ms",
    "--allocate-timeout=500ms",
    "--device-grace-period=1s",
    "--log-level=error",
    QUICK_RETRIES,
];
/// A client marks each device that it gets, and only this takes the mark away.
const WIPE: &str =
    r#"jq -r '.[].event.devices[].id' "$BINDING_CONTEXT_PATH" | sed 's,^,dirty/,' | xargs rm -f"#;

struct Soak {
    host: Host,
    plugins: Plugins,
    driver: Driver,
    random: Rng,
    tally: Tally,
}

impl Soak {
    fn start(seed: u64) -> Self {
        let host = Host::running(&FLAGS);
        fs::create_dir(host.scratch("dirty")).unwrap();
        hook(&host, "wipe", &on_events("GrantReleased", "blocking: true, queue: wipes"), WIPE);
        let flaky = "[ $(($$ % 5)) != 0 ]";
        hook(&host, "observer", &on_events("PluginRegistered, PluginUnavailable", "jqFilter: .name"), flaky);
        let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
        until(|| store.query_row("SELECT count(*) FROM hooks", [], |row| row.get(0)) == Ok(1));
        let driver = host.plug_driver(Traits::default());
        host.apply(&class("fast", "")).succeeds();
        Self {
            host,
            plugins: Plugins::default(),
            driver,
            random: Rng::with_seed(seed),
            tally: Tally::default(),
        }
    }

    fn storm(&mut self, length: Duration, kills_daemon: bool) {
        let (began, is_over) = (Instant::now(), AtomicBool::new(false));
        let clock = hook(&self.host, "clock", "schedule: [{crontab: '@every 1s', queue: clock}]", "true");
        let mut daemon = self.host.daemon.take();
        let Self { host, plugins, random, tally, .. } = self;
        thread::scope(|scope| {
            let mut clients = clients::start(scope, host, random, &is_over, tally);
            // A panic below must end the clients too.
            let _end = clients::EndOnDrop(&is_over);
            let mut next_kill = began + Duration::from_millis(random.u64(500..1500));
            while began.elapsed() < length && !clients.iter_mut().any(|client| client.is_finished()) {
                plugins.disturb(host, random);
                tally.disturbances.fetch_add(1, SeqCst);
                if kills_daemon && Instant::now() > next_kill {
                    assert!(daemon.take().unwrap().is_running(), "the daemon has ended by itself");
                    daemon = Some(host.spawn(&["serve"]));
                    tally.kills.fetch_add(1, SeqCst);
                    next_kill = Instant::now() + Duration::from_millis(random.u64(20..4000));
                }
                thread::sleep(Duration::from_millis(random.u64(..200)));
            }
        });
        self.host.daemon = daemon;
        fs::remove_file(clock).unwrap();
    }

    /// Waits until actual state equals desired, and nothing is left over.
    fn settle(&mut self) -> Footprint {
        let host = &self.host;
        host.text(&["wait"]);
        self.plugins.restore(host);
        host.holds_nothing();
        eventually(
            || (host.get("pvc"), host.get("pv"), self.driver.volumes().len()),
            |left| *left == (vec![], vec![], 0),
        );
        let hooks = || {
            host.get("hooks").iter().map(|it| format!("{} {}", it["name"], it["state"])).collect::<Vec<_>>()
        };
        eventually(hooks, |hooks| hooks == &[r#""observer" "Ready""#, r#""wipe" "Ready""#]);
        assert_eq!(fs::read_dir(host.scratch("dirty")).unwrap().count(), 0, "a device was not wiped");
        eventually(|| host.text(&["status"]), |status| status.contains("Nothing needs attention"));
        Footprint::at_rest(host.daemon())
    }
}

fn hook(host: &Host, name: &str, config: &str, action: &str) -> std::path::PathBuf {
    let answer =
        format!("if [ \"$1\" = --config ]; then cat <<'END'\nconfigVersion: v1\n{config}\nEND\nexit; fi");
    let path = host.script(name, &format!("{answer}\n{action}"));
    host.hook(name, |hook| hook["configVersion"] == "v1");
    path
}

#[test]
fn the_daemon_comes_through_a_storm_whole_and_no_larger() {
    let length = humantime::parse_duration(&env::var("NODEPLUG_SOAK_TIME").unwrap_or("20s".into())).unwrap();
    let seed = env::var("NODEPLUG_SOAK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut soak = Soak::start(seed);
    let fresh = soak.settle();
    println!("seed {seed}; a fresh daemon has {fresh}");

    soak.storm(length.mul_f32(0.4), true);
    // From here on one daemon lives, so that a leak adds up. First its bounded histories and caches fill.
    soak.storm(length.mul_f32(0.2), false);
    let warm = soak.settle();
    println!("after {}, it has {warm}", soak.tally);
    soak.storm(length.mul_f32(0.4), false);
    soak.settle();
    let is_back = |now: &Footprint| now.has_handles_of(&fresh) && now.has_memory_of(&warm);
    let last = eventually(|| Footprint::at_rest(soak.host.daemon()), is_back);
    println!("after {}, it has {last}", soak.tally);
    assert!(soak.tally.has_all(), "the storm has missed something: {}", soak.tally);
}
