//! What a plugin is told, and when it is tried again.

use std::os::unix::net::UnixListener;

use nodeplug::rpc::Code;

use crate::support::*;

#[test]
fn tells_a_plugin_why_it_is_refused() {
    let host = Host::running(&[]);
    let cases = [
        (Fake::new("Toaster", "t", &["v1"]), "no handler for type \"Toaster\""),
        (Fake::new("DevicePlugin", GPU, &["v9"]), "speaks v1beta1"),
        (Fake::device("gpu", &[]), "DOMAIN/NAME"),
        (Fake::device(GPU, &[]).endpoint("unix:///gpu.sock"), "not an absolute path"),
        (Fake::device(GPU, &[]).failing("GetDevicePluginOptions", Code::UNIMPLEMENTED), "UNIMPLEMENTED"),
        (Fake::new("CSIPlugin", "csi.example.com", &["0.3.0"]), "CSI 1.x"),
        (Fake::new("CSIPlugin", "../csi", &["1.0.0"]), "driver name"),
        (Fake::csi(""), "node ID of 0 bytes"),
        (Fake::new("DRAPlugin", "dra.example.com", &["v1alpha3.Node"]), "v1.DRAPlugin"),
    ];
    for (index, (plugin, reason)) in cases.into_iter().enumerate() {
        let socket = host.registry(index.to_string());
        let plugin = plugin.at(&socket);
        assert_mentions(plugin.first_verdict().unwrap_err(), &[reason]);
        assert!(host.blames(&socket, "Refused", reason)["nextRetry"].is_string());
        plugin.await_calls("GetInfo", 2);
    }
}

#[test]
fn a_plugin_that_exits_when_refused_still_shows_why() {
    let host = Host::running(&["--connect-timeout=10ms"]);
    let socket = host.registry("csi");
    let plugin = Fake::new("CSIPlugin", "csi.example.com", &["0.3.0"]).moved_to(&socket);
    plugin.first_verdict().unwrap_err();
    drop(plugin);
    assert_mentions(&host.blames(&socket, "Refused", "nothing listens")["error"], &["CSI 1.x"]);
}

#[test]
fn retries_a_passing_fault_without_refusing_and_reports_it_once() {
    let host = Host::running(&[]);
    for method in ["GetInfo", "NodeGetInfo"] {
        let socket = host.registry(method);
        let plugin = Fake::csi("n").failing(method, Code::INTERNAL).at(&socket);
        plugin.await_calls(method, 3);
        host.blames(&socket, "Failed", "out of order");
        plugin.mend();
        host.serves(&socket);
        assert_eq!(plugin.verdicts(), [Ok(())]);
    }
    assert_eq!(host.events("PluginFailed").len(), 2);
}

#[test]
fn refuses_once_a_fault_has_lasted_and_still_retries() {
    let host = Host::running(&["--refuse-after=50ms"]);
    let socket = host.registry("csi");
    let plugin = Fake::csi("n").failing("NodeGetInfo", Code::UNAVAILABLE).at(&socket);
    assert_mentions(plugin.first_verdict().unwrap_err(), &["NodeGetInfo", "out of order"]);
    assert!(plugin.calls("NodeGetInfo") > 1);
    plugin.mend();
    host.serves(&socket);
}

#[test]
fn undoes_a_registration_that_the_plugin_never_heard_of() {
    let host = Host::running(&[]);
    let socket = host.registry("gpu");
    let plugin = Fake::device(GPU, &["d"]).failing("NotifyRegistrationStatus", Code::INTERNAL).at(&socket);
    host.blames(&socket, "Failed", "undone");
    plugin.await_calls("NotifyRegistrationStatus", 3);
    host.offers(GPU, &[]);
    plugin.mend();
    host.offers(GPU, &["d"]);

    // Had an undo been missed, the handler would go on serving the live plugin after this.
    std::fs::remove_file(&socket).unwrap();
    host.offers(GPU, &[]);
}

#[test]
fn every_call_has_its_deadline() {
    let cases = [
        ("--get-info-timeout", "GetInfo", Fake::dra()),
        ("--call-timeout", "GetDevicePluginOptions", Fake::device(GPU, &[])),
        ("--csi-timeout", "NodeGetInfo", Fake::csi("n")),
        ("--notify-timeout", "NotifyRegistrationStatus", Fake::dra()),
    ];
    for (flag, method, plugin) in cases {
        let host = Host::running(&[&format!("{flag}=77ms")]);
        let _plugin = plugin.hanging(method).at(&host.registry("p"));
        host.blames(&host.registry("p"), "Failed", &format!("{method} got no answer within 77ms"));
    }
}

#[test]
fn a_new_socket_owes_nothing_of_the_old_ones_back_off() {
    let host = Host::running(&["--initial-backoff=1h", "--max-backoff=1h"]);
    let socket = host.registry("gpu");
    drop(UnixListener::bind(&socket).unwrap());
    host.blames(&socket, "Failed", "nothing listens");
    assert_mentions(host.text(&["get", "plugins"]), &["in 59m"]);
    let _plugin = Fake::device(GPU, &["d"]).moved_to(&socket);
    host.serves(&socket);
}

#[test]
fn replacing_a_socket_cancels_its_handshake() {
    let host =
        Host::running(&[NO_PASSES, "--get-info-timeout=1h", "--call-timeout=1h", "--notify-timeout=1h"]);
    let socket = host.registry("gpu");
    let mut stuck = Vec::new();
    for method in ["GetInfo", "GetDevicePluginOptions", "NotifyRegistrationStatus"] {
        let plugin = Fake::device(GPU, &["stuck"]).hanging(method).moved_to(&socket);
        plugin.await_calls(method, 1);
        stuck.push(plugin);
    }
    let _plugin = Fake::device(GPU, &["d"]).moved_to(&socket);
    host.serves(&socket);
    host.offers(GPU, &["d"]);
}

#[test]
fn without_events_a_socket_waits_for_the_pass() {
    let waiting = Host::running(&["--reconcile-on-event=false", NO_PASSES]);
    let passing = Host::running(&["--reconcile-on-event=false"]);
    let plugins = [&waiting, &passing].map(|host| Fake::dra().at(&host.registry("p")));
    waiting.plugin(&waiting.registry("p"), |plugin| plugin["state"] == "Registering");
    passing.serves(&passing.registry("p"));
    assert_eq!(plugins.map(|plugin| plugin.calls("GetInfo")), [0, 1]);
}
