//! A guest with the daemon, four devices, a CSI driver and one engine.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::guest::Guest;
use crate::support::*;

pub const IMAGE: &str = "example.com/worker:1";
pub const REQUEST: &str = "nodeplug.local/request=device=example.com/gpu=1";
const SET_UP_DOCKER: &str =
    r#"echo '{"runtimes": {"nodeplug": {"path": "/usr/bin/nodeplug-runtime"}}}' >/etc/docker/daemon.json"#;
const SET_UP_PODMAN: &str =
    "cp /usr/share/nodeplug/podman.conf /etc/containers/containers.conf.d/nodeplug.conf";

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Docker,
    Podman,
    RootlessPodman,
}

/// A guest in which one engine has been set up as the guide says.
pub struct Machine {
    pub guest: Guest,
    pub engine: Engine,
}

impl Machine {
    pub fn new(engine: Engine) -> Self {
        Self::of(Guest::for_engines(), engine)
    }

    pub fn of(guest: Guest, engine: Engine) -> Self {
        guest.copy(specimen().as_ref(), "/srv/specimen");
        guest.run(include_str!("set-up.sh"));
        guest.run(include_str!("../make-image.sh"));
        guest.awaits(
            "nodeplug get devices example.com/gpu; nodeplug get plugins disks.example.com | grep Registered",
        );
        let (name, missing, set_up) = match engine {
            Engine::Docker => ("Docker", "\"path\": \"/usr/bin/nodeplug-runtime\"", SET_UP_DOCKER),
            _ => (
                "Podman",
                "under [engine.runtimes]: nodeplug = [\"/usr/bin/nodeplug-runtime\"]",
                SET_UP_PODMAN,
            ),
        };
        assert_mentions(guest.run("nodeplug status"), &[missing, "Nothing needs attention"]);
        guest.run(&format!("{set_up}; nodeplug status | grep '^{name}: *set up'"));

        let mut file = include_str!("compose.yaml").to_owned();
        match engine {
            Engine::Docker => drop(guest.run("systemctl enable --now docker")),
            Engine::Podman => {}
            Engine::RootlessPodman => {
                guest.run("useradd -m -G nodeplug member; systemctl start user@1000");
                file = file.split("    volumes:").next().unwrap().to_owned() + "    network_mode: none\n";
            }
        }
        guest.write("/srv/app/compose.yaml", &file);
        let machine = Self { guest, engine };
        machine.run(&format!(
            "engine import --change 'CMD [\"/bin/work\"]' --change 'ENV PATH=/bin' /srv/image.tar {IMAGE}"
        ));
        machine
    }

    /// In the script, `engine` and `compose` are this engine's commands.
    pub fn attempt(&self, script: &str) -> Run {
        let (user, engine, compose) = match self.engine {
            Engine::Docker => ("", "docker", "docker compose"),
            Engine::Podman => ("", "podman", "podman-compose"),
            Engine::RootlessPodman => (
                "systemd-run -qP --wait --uid=member -E XDG_RUNTIME_DIR=/run/user/1000 -p KillMode=process -d",
                "podman",
                "podman-compose",
            ),
        };
        self.guest.attempt(&format!(
            "mkdir -p /srv/app; cd /srv/app
            engine() {{ {user} {engine} \"$@\"; }}
            compose() {{ {user} {compose} \"$@\"; }}
            {script}"
        ))
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.attempt(script).succeeds().trim().to_owned()
    }

    #[track_caller]
    pub fn awaits(&self, script: &str) {
        eventually(|| self.attempt(script), |run| run.code == Some(0));
    }

    pub fn grants(&self) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.run("nodeplug get grants -o json")).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// Checks that each running worker has one device, which a grant holds for it alone, and that it writes to the
    /// volume. Returns how many run.
    #[track_caller]
    pub fn check_workers(&self) -> usize {
        let grants = self.grants();
        let mut devices = BTreeSet::new();
        for id in
            self.run("engine ps --quiet --no-trunc --filter name=worker --filter status=running").lines()
        {
            let grant = grants.iter().find(|grant| grant["containers"][0]["id"] == id);
            let grant = grant.unwrap_or_else(|| panic!("{id} runs without a grant: {grants:#?}"));
            let root = format!("/proc/{}/root", grant["containers"][0]["pid"]);
            let device = self.run(&format!("cd {root}/dev; echo gpu*"));
            assert_eq!(device, ids(grant).join(" "));
            assert!(devices.insert(device));
            if self.engine != Engine::RootlessPodman {
                self.run(&format!("echo {id} >{root}/data/file; grep {id} /storage/*/file; grep /var/lib/kubelet/pods /proc/mounts"));
            }
        }
        devices.len()
    }

    #[track_caller]
    pub fn holds_nothing(&self) {
        eventually(|| self.grants(), Vec::is_empty);
        eventually(|| self.run("nodeplug status"), |status| status.contains("Nothing needs attention"));
        assert_eq!(self.run("grep /var/lib/kubelet /proc/mounts || true; ls /run/cdi /var/lib/kubelet/pods | grep -v ^/ || true"), "");
    }
}
