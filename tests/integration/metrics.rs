//! What `--metrics-address` serves, and to which clients.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::pod_resources::GET;

use crate::support::*;

#[test]
fn they_follow_plugins_devices_and_grants_and_the_manual_lists_each() {
    let (host, plugin) = Host::with_gpus(&[ANY_PORT], &["a", "b", "c", "d!"]);
    host.acquire("job", 1);
    let socket = host.registry("gpu").display().to_string();
    host.measures(&[
        &format!(r#"plugin_manager_total_plugins{{socket_path="{socket}",state="actual_state_of_world"}} 1"#),
        r#"nodeplug_plugins{name="example.com/gpu",state="Registered",type="DevicePlugin"} 1"#,
        r#"nodeplug_registration_duration_seconds_count{route="Watcher",type="DevicePlugin"} 1"#,
        r#"nodeplug_devices{resource_name="example.com/gpu",state="free"} 2"#,
        r#"nodeplug_devices{resource_name="example.com/gpu",state="held"} 1"#,
        r#"nodeplug_devices{resource_name="example.com/gpu",state="unhealthy"} 1"#,
        r#"nodeplug_grants{state="Ready"} 1"#,
        r#"kubelet_device_plugin_alloc_duration_seconds_count{resource_name="example.com/gpu"} 1"#,
        r#"nodeplug_plugin_call_duration_seconds_count{code="OK",method="Allocate",service="v1beta1.DevicePlugin"} 1"#,
        r#"nodeplug_request_duration_seconds_count{code="OK",method="Acquire",service="nodeplug.v1.Control"} 1"#,
        r#"nodeplug_thread_up{thread="store"} 1"#,
        r#"nodeplug_thread_queue_length{thread="grants"} 0"#,
        "nodeplug_daemon_problems 0",
    ]);

    let pty = Terminal::new();
    let _serial =
        host.plug("serial", Fake::device("example.com/tty", &["t"]).with_files(&[("t", &pty.path)]));
    let _outsider = pty.sleeper(&host);
    let _waiting = host.spawn(&["acquire", "next", "--device=example.com/tty", "--wait"]);
    host.text(&["cordon", GPU, "c"]);
    let user = host.get("grants")[0]["user"].clone();
    host.measures(&[
        "nodeplug_queue_requests 1",
        &format!(r#"nodeplug_queue_devices{{resource_name="example.com/tty",user={user}}} 1"#),
        &format!(r#"nodeplug_user_devices{{resource_name="example.com/gpu",user={user}}} 1"#),
        &format!(r#"nodeplug_outsiders{{resource_name="example.com/tty",user={user}}} 1"#),
        r#"nodeplug_cordons{resource_name="example.com/gpu"} 1"#,
        r#"nodeplug_devices{resource_name="example.com/gpu",state="withheld"} 1"#,
    ]);

    host.register(GPU, "old.sock", "v1alpha").unwrap_err();
    host.offers(GPU, &["a", "b", "c"]);
    host.pod_resources(&GET, &Default::default()).unwrap_err();
    drop(plugin);
    let _other = host.plug("dra", Fake::dra());
    host.apply(&claim("data", "1Gi", "")).succeeds();
    host.add_hook("hook", ON_STARTUP, "");
    let page = host.measures(&[
        r#"kubelet_device_plugin_registration_total{resource_name="example.com/gpu"} 1"#,
        r#"nodeplug_registration_failures_total{reason="refused",route="RegisterCall",type="DevicePlugin"} 1"#,
        r#"nodeplug_resource_active{resource_name="example.com/gpu"} 0"#,
        r#"nodeplug_devices{resource_name="example.com/gpu",state="unhealthy"} 4"#,
        r#"kubelet_pod_resources_endpoint_requests_total{server_api_version="v1"} 2"#,
        r#"kubelet_pod_resources_endpoint_requests_get_allocatable{server_api_version="v1"} 1"#,
        r#"kubelet_pod_resources_endpoint_errors_get_allocatable{server_api_version="v1"} 0"#,
        r#"kubelet_pod_resources_endpoint_errors_get{server_api_version="v1"} 1"#,
        r#"nodeplug_grant_problems{grant="job"} 1"#,
        r#"nodeplug_storage_objects{kind="pvc",phase="Pending"} 1"#,
        r#"nodeplug_storage_problems{kind="pvc",name="data",namespace="default"} 1"#,
        r#"shell_operator_hook_run_success_total{binding="",hook="hook",queue=""} 1"#,
    ]);

    let served: BTreeSet<_> =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let rows =
        include_str!("../../docs/reference/metrics.md").lines().filter_map(|row| row.strip_prefix("| `"));
    let listed = rows.filter_map(|row| row.split('`').next()).filter(|name| name.contains('_'));
    // These need a mount or a cluster, so the system tests have them.
    let prefixes =
        ["kubelet_volume_stats_", "dra_", "nodeplug_cluster_", "nodeplug_api_", "shell_operator_kube_"];
    let (elsewhere, listed): (Vec<_>, Vec<_>) =
        listed.partition(|name| prefixes.iter().any(|it| name.starts_with(it)));
    let listed = listed
        .iter()
        .flat_map(|name| ["list", "get", "get_allocatable"].map(|it| name.replace("METHOD", it)));
    assert_eq!(served.iter().map(ToString::to_string).collect::<BTreeSet<_>>(), listed.collect());
    let words =
        include_str!("../../packaging/alerts.yml").split(|it: char| it != '_' && !it.is_alphanumeric());
    for name in words.filter(|word| word.starts_with("nodeplug_")) {
        assert!(served.contains(name) || elsewhere.contains(&name), "an alert uses {name}");
    }
}

#[test]
fn a_failure_is_counted_and_a_plugins_text_stays_in_its_label() {
    let host = Host::running(&[ANY_PORT, "--initial-backoff=1h", "--max-backoff=1h"]);
    let _mute = Fake::dra().failing("GetInfo", Code::INTERNAL).at(&host.registry("mute"));
    let _odd = Fake::new("Made\"Up", "a\"} 1\nforged", &["1"]).at(&host.registry("odd"));
    host.blames(&host.registry("odd"), "Refused", "");
    let page = host.measures(&[
        r#"nodeplug_registration_failures_total{reason="handshake",route="Watcher",type="unknown"} 1"#,
        r#"nodeplug_registration_failures_total{reason="refused",route="Watcher",type="unknown"} 1"#,
        r#"nodeplug_plugins{name="a\"} 1\nforged",state="Refused",type="Made\"Up"} 1"#,
    ]);
    assert_mentions(page, &[r#"_count{code="INTERNAL",method="GetInfo","#]);
}

#[test]
fn calls_that_wait_for_a_thread_show_as_queued() {
    let host = Host::running(&[ANY_PORT, "--max-pool-threads=1", "--get-info-timeout=1h"]);
    let _hung = ["a", "b", "c"].map(|name| Fake::dra().hanging("GetInfo").at(&host.registry(name)));
    host.measures(&[
        r#"nodeplug_pool_jobs{pool="handshake",state="running"} 1"#,
        r#"nodeplug_pool_jobs{pool="handshake",state="queued"} 2"#,
    ]);
}

#[test]
fn a_daemon_that_has_lost_a_socket_is_healthy_but_not_ready() {
    let host = Host::running(&[ANY_PORT, NO_PASSES]);
    let address = host.metrics_address();
    assert_eq!(fetch(address, "/readyz"), (200, "ok\n".into()));
    fs::remove_file(host.device_plugins("kubelet.sock")).unwrap();
    let _other = UnixListener::bind(host.device_plugins("kubelet.sock")).unwrap();
    let (code, reason) = fetch(address, "/readyz");
    assert_eq!((code, fetch(address, "/healthz").0), (503, 200));
    assert_mentions(reason, &["another process has taken over", "kubelet.sock"]);
    host.measures(&["nodeplug_daemon_problems 1"]);
}

#[test]
fn each_kind_of_request_gets_its_answer() {
    let host = Host::running(&[ANY_PORT]);
    let long = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(100_000));
    let many = format!("GET /healthz HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(101));
    let cases: [(&[u8], _, _); 8] = [
        (b"GET /healthz?verbose HTTP/1.0\n\n", 200, "ok"),
        (b"HEAD /metrics HTTP/1.1\r\n\r\n", 200, ""),
        (b"GET / HTTP/1.1\r\n\r\n", 404, "try /metrics"),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\nbody", 405, "use GET"),
        (b"\x16\x03\x01\x02\x00", 400, "without TLS"),
        (long.as_bytes(), 431, "16384 bytes"),
        (many.as_bytes(), 431, "100 headers"),
        (b"GET /healthz HTTP/1.1\r\n", 408, "within 5 s"),
    ];
    for (request, code, advice) in cases {
        let answer = response(send(host.metrics_address(), request));
        assert_eq!((answer.0, answer.1.is_empty()), (code, advice.is_empty()), "{answer:?}");
        assert_mentions(answer.1, &[advice]);
    }
}

#[test]
fn clients_that_never_finish_keep_nobody_out() {
    let host = Host::running(&[ANY_PORT]);
    let sockets = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", host.daemon().pid())).unwrap().flatten();
        let targets = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    };
    let (address, at_rest) = (host.metrics_address(), sockets());
    let mut slow: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    // The oldest have been closed, so the write may fail.
    slow.iter_mut().for_each(|stream| drop(stream.write_all(b"GET /met")));
    assert_eq!(fetch(address, "/healthz").0, 200);
    assert!(sockets() <= at_rest + 130);
    eventually(sockets, |count| *count <= at_rest);
}

#[test]
fn a_port_in_use_stops_the_start_before_any_plugin_is_disturbed() {
    let (host, taken) = (Host::stopped(&[]), TcpListener::bind("127.0.0.1:0").unwrap());
    fs::create_dir_all(host.device_plugins("")).unwrap();
    let _plugin = UnixListener::bind(host.device_plugins("gpu.sock")).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    host.cli(&["serve", "--metrics-address", &address]).fails(1, &[&address, "in use", "--metrics-address"]);
    assert!(host.device_plugins("gpu.sock").exists());
    host.cli(&["serve", "--metrics-address=9748"]).fails(2, &["such as 127.0.0.1:9748"]);
}

#[test]
fn an_address_that_the_machine_lacks_does_not_stop_the_start() {
    let host = Host::running(&["--metrics-address=203.0.113.77:0"]);
    assert_mentions(host.text(&["status"]), &["not served until this machine has the address 203.0.113.77"]);
    host.set_flags(&[ANY_PORT]);
    host.text(&["reload"]);
    assert_eq!(fetch(host.metrics_address(), "/readyz").0, 200);
    assert_mentions(host.text(&["status"]), &["Nothing needs attention"]);
}
