//! A real control plane on loopback: etcd, kube-apiserver with RBAC and the shipped roles, and the controller manager.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub const TOKEN: &str = "the-token-of-a-node";
/// It belongs to a user who has no role.
pub const STRANGERS_TOKEN: &str = "the-token-of-a-stranger";
pub const PROGRAMS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/kubernetes/bin");
const CONTROLLERS: &str = "persistentvolume-binder-controller,persistentvolumeclaim-protection-controller,\
    persistentvolume-protection-controller,node-lifecycle-controller,garbage-collector-controller,resourceclaim-controller,\
    daemonset-controller,serviceaccount-controller";
const MAKE_KEYS: &str = "new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $1.key -out $1.crt \
        -subj $2 $3 $4; }
    leaf='-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE'
    new ca /CN=test
    new server /CN=server \"$leaf\" '-addext subjectAltName=IP:127.0.0.1'
    new node /O=nodeplug:nodes/CN=by-certificate \"$leaf\"";
const AUDIT_POLICY: &str = "---\n{apiVersion: audit.k8s.io/v1, kind: Policy, omitStages: [RequestReceived], \
    rules: [{level: Metadata, userGroups: ['nodeplug:nodes']}]}";
/// Several may start at once on two cores.
const START_PATIENCE: Duration = Duration::from_secs(120);

pub struct Plane {
    server: Option<Process>,
    etcd: Option<Process>,
    others: Vec<Process>,
    /// Of etcd's clients, its peers, the API server, and a proxy that is the cluster's administrator.
    ports: [u16; 4],
    /// Further flags of the API server.
    server_flags: String,
    dir: TempDir,
}

/// Reads and writes as the administrator, and is much quicker than kubectl.
#[derive(Clone)]
pub struct Admin(String, ureq::Agent);

impl Plane {
    pub fn start() -> Self {
        Self::start_with("")
    }

    pub fn start_with(server_flags: &str) -> Self {
        let mut plane = Self::without_controllers(server_flags);
        plane.apply(include_str!("../../../packaging/rbac.yaml"));
        let flags = format!(
            "--kubeconfig=admin --secure-port=0 --leader-elect=false --controllers={CONTROLLERS} \
             --flex-volume-plugin-dir=flex --node-monitor-period=1s --kube-api-qps=500 --kube-api-burst=500"
        );
        let controllers = plane.spawn("kube-controller-manager", &flags);
        plane.others.push(controllers);
        plane
    }

    /// Only etcd and the API server, so that nothing changes the objects but the test.
    pub fn without_controllers(server_flags: &str) -> Self {
        let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let mut plane = Self {
            server: None,
            etcd: None,
            others: Vec::new(),
            ports,
            server_flags: server_flags.to_owned(),
            dir: tempfile::tempdir().unwrap(),
        };
        Run::of(command("sh", &["-ec", MAKE_KEYS]).current_dir(plane.file(""))).succeeds();
        let users = format!(
            "admin,admin,1,system:masters\n{TOKEN},by-token,2,nodeplug:nodes\n{STRANGERS_TOKEN},stranger,3"
        );
        fs::write(plane.file("tokens.csv"), users).unwrap();
        fs::write(plane.file("audit.yaml"), AUDIT_POLICY).unwrap();
        plane.kubeconfig("admin", json!({ "token": "admin" }));

        let proxy = plane
            .spawn("kubectl", &format!("--kubeconfig=admin proxy --address=127.0.0.1 --port={}", ports[3]));
        plane.others.push(proxy);
        plane.start_etcd();
        plane.start_server();
        plane
    }

    /// Kills etcd first, if it runs.
    pub fn start_etcd(&mut self) {
        self.etcd = None;
        let [clients, peers] = [self.ports[0], self.ports[1]].map(|port| format!("http://127.0.0.1:{port}"));
        let flags = format!(
            "--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients} \
             --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        );
        self.etcd = Some(self.spawn("etcd", &flags));
    }

    #[allow(dead_code, reason = "only a benchmark uses it")]
    pub fn etcd(&self) -> &Process {
        self.etcd.as_ref().unwrap()
    }

    /// Returns before the server answers.
    pub fn spawn_server(&mut self) {
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:{} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=198.51.100.0/24 --authorization-mode=RBAC \
             --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt --token-auth-file=tokens.csv \
             --service-account-issuer=https://localhost --service-account-key-file=server.crt \
             --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
             --service-account-signing-key-file=server.key --audit-policy-file=audit.yaml --audit-log-path=audit.log {}",
            self.ports[0], self.ports[2], self.server_flags
        );
        self.server = Some(self.spawn("kube-apiserver", &flags));
    }

    pub fn start_server(&mut self) {
        self.spawn_server();
        let (admin, deadline) = (self.admin(), Instant::now() + START_PATIENCE);
        while ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-node-lease"]
            .iter()
            .any(|it| admin.text(it).is_none())
        {
            assert!(
                Instant::now() < deadline && !self.server().output().contains("command failed"),
                "the API server does not start"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Starts kube-scheduler, which runs until the result is dropped.
    pub fn scheduler(&self, flags: &str) -> Process {
        self.spawn("kube-scheduler", &format!("--secure-port=0 {flags}"))
    }

    pub fn kill_server(&mut self) {
        self.server = None;
    }

    pub fn server(&self) -> &Process {
        self.server.as_ref().unwrap()
    }

    pub fn server_address(&self) -> String {
        format!("127.0.0.1:{}", self.ports[2])
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Returns the flag that names it.
    pub fn kubeconfig(&self, name: &str, user: Value) -> String {
        let server = format!("https://{}", self.server_address());
        let cluster = json!({ "server": server, "certificate-authority": "ca.crt" });
        write_kubeconfig(&self.file(name), cluster, user)
    }

    /// The flags of a daemon that is to be this node.
    pub fn flags(&self, node: &str) -> [String; 2] {
        [self.kubeconfig(node, json!({ "token": TOKEN })), format!("--node-name={node}")]
    }

    /// Returns once it has joined.
    pub fn host(&self, node: &str, flags: &[&str]) -> Host {
        let own = self.flags(node);
        let host = Host::running(&[&[&*own[0], &own[1]], flags].concat());
        is_connected(&host, true);
        host
    }

    /// Its hooks may do anything.
    pub fn host_for_hooks(&self, flags: &[&str]) -> Host {
        self.empower_nodes();
        self.host("n1", flags)
    }

    pub fn empower_nodes(&self) {
        let binding = "create clusterrolebinding hooks --clusterrole=cluster-admin --group=nodeplug:nodes";
        Run::of(&mut self.kubectl(binding)).succeeds();
    }

    /// Returns once the kind is served.
    pub fn define(&self, definition: &Value) {
        self.admin().create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
        let version =
            format!("/apis/example.com/{}", definition["spec"]["versions"][0]["name"].as_str().unwrap());
        [version.clone(), version + "/widgets"]
            .iter()
            .for_each(|path| drop(self.shows(path, Value::is_object)));
    }

    /// A client that is the administrator, and shows refusals as they are.
    pub fn api(&self) -> ApiClient {
        let authority = fs::read(self.file("ca.crt")).unwrap();
        ApiClient::new(&format!("https://{}", self.server_address()), &authority, "admin")
    }

    pub fn admin(&self) -> Admin {
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE));
        Admin(format!("http://127.0.0.1:{}", self.ports[3]), config.build().new_agent())
    }

    /// Waits until the object at `path`, which is null if there is none, satisfies `holds`.
    #[track_caller]
    pub fn shows(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let admin = self.admin();
        eventually(|| admin.get(path), holds)
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        self.command("kubectl", &format!("--kubeconfig=admin --cache-dir=cache {arguments}"))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        // Without the marker, kubectl takes flow style for JSON.
        fs::write(self.file("manifest"), format!("---\n{manifest}")).unwrap();
        Run::of(&mut self.kubectl("apply --validate=false -f manifest")).succeeds();
    }

    /// The requests that the nodes have made, each as its verb and its URI.
    pub fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.file("audit.log")).unwrap();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.map(|it| format!("{} {}", it["verb"], it["requestURI"]).replace('"', "")).collect()
    }

    fn command(&self, program: &str, flags: &str) -> Command {
        let program = PathBuf::from(PROGRAMS).join(program);
        assert!(program.exists(), "{} is missing; run `packaging/dev setup-kubernetes`", program.display());
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).env_clear().current_dir(self.file(""));
        command
    }

    fn spawn(&self, program: &str, flags: &str) -> Process {
        Process::spawn(&mut self.command(program, flags), self.dir.path())
    }
}

impl Admin {
    fn text(&self, path: &str) -> Option<String> {
        self.1.get(format!("{}{path}", self.0)).call().ok()?.body_mut().read_to_string().ok()
    }

    pub fn get(&self, path: &str) -> Value {
        self.text(path).map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) {
        self.1
            .post(format!("{}{path}", self.0))
            .content_type("application/json")
            .send(object.to_string())
            .unwrap();
    }

    /// It sends JSON with spaces, as Python's client does.
    #[track_caller]
    pub fn send_spaced(&self, method: &str, path: &str, object: &Value) {
        let request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.0));
        let request = request.header("Content-Type", "application/json").body(format!("{object:#}"));
        self.1.run(request.unwrap()).unwrap();
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) {
        let request = self.1.patch(format!("{}{path}", self.0)).content_type("application/merge-patch+json");
        request.send(patch.to_string()).unwrap();
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.1.delete(format!("{}{path}", self.0)).call().unwrap();
    }
}

/// That of a Widget, which is stored in the first of these versions and may hold anything.
pub fn definition(versions: &[&str]) -> Value {
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let version = |name: &&str| json!({ "name": name, "served": true, "storage": *name == versions[0], "schema": schema, "subresources": { "status": {} } });
    let (names, versions) =
        (json!({ "kind": "Widget", "plural": "widgets" }), Vec::from_iter(versions.iter().map(version)));
    json!({
        "metadata": { "name": "widgets.example.com" },
        "spec": { "group": "example.com", "scope": "Cluster", "names": names, "versions": versions },
    })
}

/// Waits until it is or is not, and returns what `status` then says about the cluster.
#[track_caller]
pub fn is_connected(host: &Host, wanted: bool) -> Value {
    let is_settled = |it: &Value| it["connected"] == wanted && (wanted || it["error"].is_string());
    eventually(|| host.json(&["status"])["cluster"].clone(), is_settled)
}
