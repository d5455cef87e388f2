use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nodeplug::rpc::protos::device_plugin::{REGISTER, RegisterRequest};
use nodeplug::rpc::protos::pod_resources::GET_ALLOCATABLE_RESOURCES;
use nodeplug::rpc::{CallError, Connection, Method};
use nodeplug::threads::Cancel;
use protobuf::Message;
use serde_json::Value;
use tempfile::TempDir;

use super::process::{PROGRAM, command};
use super::{ApiClient, PATIENCE, Process, Run, eventually};

/// A scratch directory, a flag file that points into it, and a daemon.
pub struct Host {
    pub daemon: Option<Process>,
    pub flagfile: String,
    pub root: PathBuf,
    pub program: PathBuf,
    dir: TempDir,
}

impl Host {
    pub fn stopped(flags: &[&str]) -> Self {
        Self::with_root("root", flags)
    }

    pub fn with_root(root: &str, flags: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (flagfile, root) = (dir.path().join("nodeplug.flags"), dir.path().join(root));
        let flagfile = format!("--flagfile={}", flagfile.display());
        let host = Self { daemon: None, flagfile, root, program: PROGRAM.into(), dir };
        host.set_flags(flags);
        host
    }

    /// Writes the flag file: the scratch directories, short periods, and then `flags`.
    pub fn set_flags(&self, flags: &[&str]) {
        let dirs = [
            ("run", "run"),
            ("state", "state"),
            ("cdi", "cdi"),
            ("vendor-cdi", "vendor"),
            ("hooks", "hooks"),
            ("crun", "crun"),
        ];
        let dirs = dirs.map(|(flag, name)| format!("--{flag}-dir={}", self.scratch(name).display()));
        let root = format!("--root-dir={}", self.root.display());
        let quick =
            "--reconcile-period=20ms\n--initial-backoff=10ms\n--max-backoff=100ms\n--rescan-period=20ms";
        fs::write(
            self.scratch("nodeplug.flags"),
            [&root, &dirs.join("\n"), quick, &flags.join("\n")].join("\n"),
        )
        .unwrap();
    }

    pub fn running(flags: &[&str]) -> Self {
        let mut host = Self::stopped(flags);
        host.start();
        host
    }

    /// Kills the daemon if there is one, and returns once a new one answers.
    pub fn start(&mut self) {
        self.start_with(&[]);
    }

    pub fn start_with(&mut self, flags: &[&str]) {
        self.daemon = None;
        self.daemon = Some(self.spawn(&[&["serve"], flags].concat()));
        eventually(|| self.cli(&["status"]), |run| run.code == Some(0));
    }

    pub fn daemon(&self) -> &Process {
        self.daemon.as_ref().unwrap()
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.scratch("run/kubeconfig")
    }

    /// A client of the built-in API.
    pub fn api(&self) -> ApiClient {
        ApiClient::from_kubeconfig(&self.kubeconfig())
    }

    pub fn registry(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join("plugins_registry").join(name)
    }

    pub fn device_plugins(&self, name: &str) -> PathBuf {
        self.root.join("device-plugins").join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = command(&self.program, &[&[&*self.flagfile], arguments].concat());
        // As on a machine that has no certificate authorities.
        command.env("SSL_CERT_FILE", "/dev/null").env_remove("SSL_CERT_DIR");
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.command(arguments), self.dir.path())
    }

    pub fn cli(&self, arguments: &[&str]) -> Run {
        Run::of(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn text(&self, arguments: &[&str]) -> String {
        self.cli(arguments).succeeds()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.text(&[arguments, &["-o", "json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn get(&self, kind: &str) -> Vec<Value> {
        self.json(&["get", kind])["items"].as_array().unwrap().clone()
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        let lines = self.text(&["events", "-o", "json"]);
        let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["type"] == kind).collect()
    }

    /// Waits until the plugin on `socket` satisfies `holds`, and returns it.
    #[track_caller]
    pub fn plugin(&self, socket: &Path, holds: impl Fn(&Value) -> bool) -> Value {
        let wanted = |plugin: &&Value| plugin["socket"] == *socket.to_string_lossy() && holds(plugin);
        let plugins =
            eventually(|| self.get("plugins"), |plugins| plugins.iter().any(|plugin| wanted(&plugin)));
        plugins.iter().find(wanted).unwrap().clone()
    }

    #[track_caller]
    pub fn serves(&self, socket: &Path) -> Value {
        self.plugin(socket, |plugin| plugin["state"] == "Registered" && plugin["active"] == true)
    }

    /// Waits until the plugin on `socket` is in `state`, with an error that mentions `cause`.
    #[track_caller]
    pub fn blames(&self, socket: &Path, state: &str, cause: &str) -> Value {
        let mentions = |error: &Value| error.as_str().is_some_and(|error| error.contains(cause));
        self.plugin(socket, |plugin| plugin["state"] == state && mentions(&plugin["error"]))
    }

    #[track_caller]
    pub fn has_no_plugins(&self) {
        eventually(|| self.get("plugins"), Vec::is_empty);
    }

    /// Waits until PodResources reports exactly these healthy devices.
    #[track_caller]
    pub fn offers(&self, resource: &str, ids: &[&str]) {
        let healthy = || -> BTreeSet<String> {
            let entries =
                self.pod_resources(&GET_ALLOCATABLE_RESOURCES, &Default::default()).unwrap().devices;
            entries
                .into_iter()
                .filter(|entry| entry.resource_name == resource)
                .flat_map(|entry| entry.device_ids)
                .collect()
        };
        let wanted: BTreeSet<_> = ids.iter().map(ToString::to_string).collect();
        eventually(healthy, |healthy| *healthy == wanted);
    }

    pub fn pod_resources<Q: Message, R: Message>(
        &self,
        method: &Method<Q, R>,
        request: &Q,
    ) -> Result<R, CallError> {
        Self::call(&self.root.join("pod-resources/kubelet.sock"), method, request)
    }

    pub fn register(&self, resource: &str, endpoint: &str, version: &str) -> Result<(), CallError> {
        let (resource_name, endpoint, version) = (resource.into(), endpoint.into(), version.into());
        let request = RegisterRequest { resource_name, endpoint, version, ..Default::default() };
        Self::call(&self.device_plugins("kubelet.sock"), &REGISTER, &request).map(drop)
    }

    pub fn call<Q: Message, R: Message>(
        socket: &Path,
        method: &Method<Q, R>,
        request: &Q,
    ) -> Result<R, CallError> {
        let connection = Connection::to_path(socket, PATIENCE, &Cancel::never()).unwrap();
        connection.call_with_limit(method, request, PATIENCE, &Cancel::never(), usize::MAX)
    }
}
