use std::fs;
use std::time::Duration;

use nodeplug::rpc::protos::control::{ACQUIRE, AcquireRequest, DeviceRequest, RELEASE, ReleaseRequest};
use nodeplug::rpc::{CallError, Connection};
use nodeplug::threads::Cancel;
use serde_json::{Value, json};

use super::{Fake, GPU, Host, PATIENCE, eventually};

/// The flag that asks for this many GPUs.
pub fn gpus(count: u32) -> String {
    format!("--device={GPU}={count}")
}

/// The IDs of a grant's devices.
pub fn ids(grant: &Value) -> Vec<String> {
    grant["devices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|device| device["id"].as_str().unwrap().to_owned())
        .collect()
}

impl Host {
    /// A running host with one plugin.
    pub fn with_gpus(flags: &[&str], devices: &[&str]) -> (Self, Fake) {
        let host = Self::running(flags);
        let plugin = host.plug("gpu", Fake::device(GPU, devices));
        (host, plugin)
    }

    /// Returns once the plugin serves.
    pub fn plug(&self, socket: &str, plugin: Fake) -> Fake {
        let plugin = plugin.at(&self.registry(socket));
        self.serves(&self.registry(socket));
        plugin
    }

    /// Returns the IDs of the GPUs.
    #[track_caller]
    pub fn acquire(&self, name: &str, count: u32) -> Vec<String> {
        ids(&self.json(&["acquire", name, &gpus(count)]))
    }

    /// Waits until a grant or request of this name satisfies `holds`, and returns it.
    #[track_caller]
    pub fn grant(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let wanted = |grant: &&Value| grant["name"] == name && holds(grant);
        let grants = eventually(|| self.get("grants"), |grants| grants.iter().any(|grant| wanted(&grant)));
        grants.iter().find(wanted).unwrap().clone()
    }

    #[track_caller]
    pub fn grant_is(&self, name: &str, state: &str) -> Value {
        self.grant(name, |grant| grant["state"] == state)
    }

    /// Null if the grant has none.
    pub fn spec(&self, name: &str) -> Value {
        let file = fs::read(self.scratch(&format!("cdi/nodeplug.local-grant_{name}.json")));
        file.map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap())
    }

    pub fn edits(&self, name: &str) -> Value {
        self.spec(name)["devices"][0]["containerEdits"].clone()
    }

    pub fn cdi_files(&self) -> usize {
        let entries = fs::read_dir(self.scratch("cdi")).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_name() != ".nodeplug.lock").count()
    }

    /// Waits until there is no grant, and checks that none has left anything behind.
    #[track_caller]
    pub fn holds_nothing(&self) {
        eventually(|| self.get("grants"), Vec::is_empty);
        self.get("devices").iter().for_each(|resource| assert_eq!(resource["free"], resource["allocatable"]));
        assert_eq!(self.cdi_files(), 0);
    }

    pub fn control(&self) -> Control {
        self.try_control().unwrap()
    }

    pub fn try_control(&self) -> Option<Control> {
        Connection::to_daemon(&self.scratch("run/control.sock")).ok().map(Control)
    }
}

/// A client that is much quicker than a process for each request.
pub struct Control(Connection);

impl Control {
    pub fn acquire(&self, name: &str, count: u32, wait: Duration) -> Result<Vec<String>, CallError> {
        let request = AcquireRequest {
            name: name.into(),
            devices: vec![DeviceRequest { resource: GPU.into(), count, ..Default::default() }],
            wait_millis: wait.as_millis().try_into().unwrap(),
            ..Default::default()
        };
        Ok(ids(&self.send(&request)?))
    }

    /// Returns the grant.
    pub fn send(&self, request: &AcquireRequest) -> Result<Value, CallError> {
        let patience = Duration::from_millis(request.wait_millis) + PATIENCE;
        let reply = self.0.call(&ACQUIRE, request, patience, &Cancel::never())?;
        Ok(serde_json::from_str(&reply.grant).unwrap())
    }

    pub fn release(&self, name: &str) -> Result<(), CallError> {
        let request = ReleaseRequest { name: name.into(), ..Default::default() };
        self.0.call(&RELEASE, &request, PATIENCE, &Cancel::never()).map(drop)
    }
}

impl Host {
    /// Leaves what crun does when it restores the container `of-GRANT`, with this process and the grant's hook.
    pub fn restore_with_crun(&self, grant: &str, init: &super::Process) {
        let stat = fs::read_to_string(format!("/proc/{}/stat", init.pid())).unwrap();
        let started: u64 = stat.split(' ').nth(21).unwrap().parse().unwrap();
        let dir = self.scratch("crun").join(format!("of-{grant}"));
        fs::create_dir_all(&dir).unwrap();
        let status = json!({ "pid": init.pid(), "process-start-time": started });
        fs::write(dir.join("status"), status.to_string()).unwrap();
        let config = json!({ "hooks": { "createRuntime": self.edits(grant)["hooks"] } });
        fs::write(dir.join("config.json"), config.to_string()).unwrap();
    }
}
