//! A plugin as a process of its own, for the tests of `check` and `install`, and for the soak test.
//!
//! Usage: `specimen ROOT KIND NAME [FAULT...]`. The kinds are `caller` and `watched`, which are device plugins
//! on the two routes, `csi` and `dra`. Without a fault it keeps every rule. The kind `controller` serves a CSI
//! controller at `ROOT/csi.sock`. In a pod, `specimen / ask METHOD PATH` prints the API's status code.
//! The kinds `nvidia`, `hostpath` and `example-dra` stand in for vendors' plugins in the test of the guides.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../integration/support/api.rs"]
mod client;
mod dra;
mod in_pod;
mod services;
mod stand_ins;
mod volumes;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fs, process, thread};

use nodeplug::rpc::protos::device_plugin::{REGISTER, RegisterRequest};
use nodeplug::rpc::protos::plugin_registration::{GET_INFO, NOTIFY_REGISTRATION_STATUS, PluginInfo};
use nodeplug::rpc::{Code, Connection, Server, Service, SocketFile, Status};
use nodeplug::threads::{Cancel, Pool};

static ARGUMENTS: LazyLock<Vec<String>> = LazyLock::new(|| std::env::args().skip(1).collect());
const LOOK_PERIOD: Duration = Duration::from_millis(10);

fn has(fault: &str) -> bool {
    ARGUMENTS[3..].iter().any(|given| given == fault)
}

fn or_fail<T>(fault: &str, reply: T) -> Result<T, Status> {
    if has(fault) { Err(Status::new(Code::INTERNAL, "out of <order> & \x1b[2J\n")) } else { Ok(reply) }
}

fn version(usual: &str) -> String {
    if has("old-version") { "v0.3" } else { usual }.to_owned()
}

fn main() {
    let [root, kind, name, ..] = &ARGUMENTS[..] else { panic!("usage: specimen ROOT KIND NAME [FAULT...]") };
    let stopped = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGTERM, stopped.clone()).unwrap();
    let goes_on = || {
        thread::sleep(LOOK_PERIOD);
        has("ignores-sigterm") || !stopped.load(SeqCst)
    };
    let pool = Pool::new("specimen", 16);
    let _health = std::env::var("HEALTH_PORT")
        .ok()
        .filter(|_| has("in-pod"))
        .map(|port| in_pod::serve_health(&port, &pool));
    let servers = match &**kind {
        "ask" => return println!("{}", in_pod::api().send(name, &ARGUMENTS[3], &serde_json::Value::Null).0),
        "controller" => serve_controller(Path::new(root), name, &pool, goes_on),
        "caller" => call_register(Path::new(root), name, &pool, goes_on),
        _ => await_handshakes(Path::new(root), kind, name, &pool, goes_on),
    };
    if has("leaves-socket") {
        process::exit(0);
    }
    drop(servers);
}

fn socket_name() -> String {
    match () {
        () if has("same-socket") => format!("{}.sock", ARGUMENTS[1]),
        // It fits an address only by way of `/proc/self/fd`.
        () if has("long-path") => format!("{}.sock", "s".repeat(79)),
        () => format!("s{}.sock", process::id()),
    }
}

/// Listens at `path` anew, unless `server` still does.
fn keep_serving(server: &mut Option<Server>, path: &Path, service: impl Fn() -> Service) {
    if !server.as_ref().is_some_and(|server| server.file().is_in_place()) {
        let _ = fs::remove_file(path);
        *server = service().serve(path, 0o700).ok();
    }
}

fn serve_controller(dir: &Path, name: &str, pool: &Pool, goes_on: impl Fn() -> bool) -> Vec<Server> {
    let mut server = None;
    while goes_on() {
        keep_serving(&mut server, &dir.join("csi.sock"), || volumes::controller(Service::new(pool), name));
    }
    server.into_iter().collect()
}

fn call_register(root: &Path, name: &str, pool: &Pool, goes_on: impl Fn() -> bool) -> Vec<Server> {
    let (dir, endpoint) = (root.join("device-plugins"), socket_name());
    let request = RegisterRequest {
        version: version("v1beta1"),
        endpoint: endpoint.clone(),
        resource_name: name.to_owned(),
        ..Default::default()
    };
    let register = |host: Connection| -> Option<SocketFile> {
        let answer = host.call(&REGISTER, &request, Duration::from_secs(30), &Cancel::never());
        // A host may stop between taking the call and answering it.
        let is_over = has("registers-once") || !answer.is_err_and(|error| error.is_unanswered());
        is_over.then(|| host.file().clone())
    };
    let (mut server, mut host): (Option<Server>, Option<SocketFile>) = (None, None);
    while goes_on() {
        let listens = server.as_ref().is_some_and(|server| server.file().is_in_place());
        match &host {
            Some(host) if host.is_in_place() && listens => continue,
            Some(_) if has("registers-once") => continue,
            Some(_) if has("exits-with-host") => process::exit(1),
            _ => {}
        }
        // It connects first, because a host that starts unlinks the plugins' sockets before it listens.
        let connection =
            Connection::to_path(&dir.join("kubelet.sock"), Duration::ZERO, &Cancel::never()).ok();
        if has("serves-late") {
            host = connection.clone().and_then(register);
        }
        keep_serving(&mut server, &dir.join(&endpoint), || services::devices(Service::new(pool)));
        if !has("serves-late") && !has("never-calls") {
            host = connection.and_then(register);
        }
    }
    server.into_iter().collect()
}

fn await_handshakes(
    root: &Path,
    kind: &str,
    name: &str,
    pool: &Pool,
    goes_on: impl Fn() -> bool,
) -> Vec<Server> {
    let (plugin_type, versions, methods): (_, &[_], fn(_) -> _) = match kind {
        "watched" => ("DevicePlugin", &["v1beta1"], services::devices),
        "csi" => ("CSIPlugin", &["1.0.0"], services::csi),
        "nvidia" => ("DevicePlugin", &["v1beta1"], stand_ins::nvidia_plugin),
        "hostpath" => ("CSIPlugin", &["1.0.0"], stand_ins::hostpath_driver),
        "example-dra" => ("DRAPlugin", &["v1.DRAPlugin"], stand_ins::example_dra_driver),
        _ => ("DRAPlugin", &["v1.DRAPlugin", "v1beta1.DRAPlugin"], dra::serve),
    };
    let endpoint = Path::new("plugins").join(socket_name());
    let advertised = match () {
        () if has("scheme") => PathBuf::from(format!("unix://{}", root.join(&endpoint).display())),
        () if has("in-container") => Path::new("/var/lib/kubelet").join(&endpoint),
        () => root.join(&endpoint),
    };
    let info = PluginInfo {
        type_: if has("odd-type") { "GPUPlugin" } else { plugin_type }.to_owned(),
        name: name.to_owned(),
        endpoint: advertised.to_str().unwrap().to_owned(),
        supported_versions: versions.iter().map(|usual| version(usual)).collect(),
        ..Default::default()
    };
    let (mut registrar, mut server) = (None, None);
    while goes_on() {
        if !has("serves-late") {
            keep_serving(&mut server, &root.join(&endpoint), || methods(Service::new(pool)));
        }
        keep_serving(&mut registrar, &root.join("plugins_registry").join(socket_name()), || {
            registration(pool, info.clone())
        });
    }
    registrar.into_iter().chain(server).collect()
}

fn registration(pool: &Pool, info: PluginInfo) -> Service {
    let has_answered = AtomicBool::new(false);
    // A busy host may give up on GetInfo and call again, so only NotifyRegistrationStatus ends a handshake.
    let is_notified = Arc::new(AtomicBool::new(false));
    let set_notified = is_notified.clone();
    Service::new(pool)
        .unary(&GET_INFO, move |_| {
            let is_first = !has_answered.swap(true, SeqCst);
            if has("slow-info") || is_first && has("slow-start") {
                thread::sleep(Duration::from_millis(1500));
            }
            if is_notified.load(SeqCst) { or_fail("registers-once", info.clone()) } else { Ok(info.clone()) }
        })
        .unary(&NOTIFY_REGISTRATION_STATUS, move |_| {
            set_notified.store(true, SeqCst);
            or_fail("fails-notify", Default::default())
        })
}
