//! Device plugins that call Register on `kubelet.sock`.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;

use nodeplug::rpc::Code;

use crate::support::*;

#[test]
fn a_caller_is_registered_until_it_goes() {
    let host = Host::running(&[NO_PASSES]);
    for (name, endpoint) in [("gpu.sock", "gpu.sock"), ("a.sock", "/a.sock"), ("sub/b", "./x/../sub/b")] {
        let socket = host.device_plugins(name);
        let plugin = Fake::device(GPU, &["d"]).at(&socket);
        host.register(GPU, endpoint, "v1beta1").unwrap();
        assert_eq!(plugin.calls("GetDevicePluginOptions"), 1);
        assert_eq!(host.serves(&socket)["route"], "RegisterCall");
        host.offers(GPU, &["d"]);
        drop(plugin);
        host.has_no_plugins();
        host.offers(GPU, &[]);
    }
}

#[test]
fn a_plugin_may_call_before_it_listens_or_serves() {
    let host = Host::running(&[NO_PASSES]);
    host.register(GPU, "late.sock", "v1beta1").unwrap();
    host.blames(&host.device_plugins("late.sock"), "Unavailable", "no such socket");
    let late = Fake::device(GPU, &["late"]).at(&host.device_plugins("late.sock"));
    host.offers(GPU, &["late"]);
    drop(late);

    let busy =
        Fake::device(GPU, &["busy"]).hanging("GetDevicePluginOptions").at(&host.device_plugins("busy.sock"));
    host.register(GPU, "busy.sock", "v1beta1").unwrap();
    busy.mend();
    host.offers(GPU, &["busy"]);
}

#[test]
fn a_caller_that_never_listens_is_forgotten() {
    let host = Host::running(&["--device-grace-period=50ms"]);
    host.register(GPU, "never.sock", "v1beta1").unwrap();
    host.has_no_plugins();
    assert_eq!(host.events("PluginDeregistered").len(), 1);
}

#[test]
fn a_live_caller_that_fails_is_kept_past_the_grace_period() {
    let host = Host::running(&["--device-grace-period=10ms"]);
    let socket = host.device_plugins("gpu.sock");
    let plugin = Fake::device(GPU, &["d"]).failing("GetDevicePluginOptions", Code::INTERNAL).at(&socket);
    host.register(GPU, "gpu.sock", "v1beta1").unwrap();
    plugin.await_calls("GetDevicePluginOptions", 4);
    host.blames(&socket, "Unavailable", "out of order");
    plugin.mend();
    host.offers(GPU, &["d"]);
}

#[test]
fn a_link_that_appears_after_the_call_may_not_leave_the_directory() {
    let host = Host::running(&[]);
    let outside = Fake::device(GPU, &["d"]).at(&host.root.join("outside.sock"));
    host.register(GPU, "link.sock", "v1beta1").unwrap();
    symlink(host.root.join("outside.sock"), host.device_plugins("link.sock")).unwrap();
    host.blames(&host.device_plugins("link.sock"), "Unavailable", "link that leaves");
    assert_eq!(outside.calls("GetDevicePluginOptions"), 0);
}

#[test]
fn registering_again_keeps_the_one_stream() {
    let host = Host::running(&[]);
    let plugin = Fake::device(GPU, &["a"]).at(&host.device_plugins("gpu.sock"));
    let register_again = |plugin: &Fake, id| {
        host.register(GPU, "gpu.sock", "v1beta1").unwrap();
        plugin.offer(&[id]);
        host.offers(GPU, &[id]);
    };
    register_again(&plugin, "b");
    register_again(&plugin, "c");
    let plugin = plugin.failing("GetDevicePluginOptions", Code::INTERNAL);
    register_again(&plugin, "d");
    assert_eq!((plugin.calls("ListAndWatch"), host.get("plugins").len()), (1, 1));
}

#[test]
fn a_successor_may_call_while_its_predecessor_still_listens_at_the_path() {
    for predecessor_stays in [true, false] {
        let host = Host::running(&[]);
        let socket = host.device_plugins("gpu.sock");
        let old = Fake::device(GPU, &["old"]).at(&socket);
        host.register(GPU, "gpu.sock", "v1beta1").unwrap();
        host.offers(GPU, &["old"]);

        host.register(GPU, "gpu.sock", "v1beta1").unwrap();
        let _old = predecessor_stays.then_some(old);
        let _new = Fake::device(GPU, &["new"]).moved_to(&socket);
        host.offers(GPU, &["new"]);
    }
}

#[test]
fn a_plugin_that_comes_by_both_routes_is_one_plugin() {
    let host = Host::running(&[]);
    let (socket, endpoint) = (host.registry("gpu"), host.device_plugins("gpu.sock"));
    let first = Fake::device(GPU, &["first"]).at(&endpoint);
    let _registrar = Fake::device(GPU, &[]).endpoint(&endpoint).at(&socket);
    host.serves(&socket);
    host.register(GPU, "gpu.sock", "v1beta1").unwrap();
    assert_eq!(host.json(&["status"])["registeredPlugins"], 1);
    drop(first);
    let _second = Fake::device(GPU, &["second"]).at(&endpoint);
    host.offers(GPU, &["second"]);
}

#[test]
fn a_successor_at_the_same_path_takes_over_without_a_gap() {
    let host = Host::running(&[]);
    let socket = host.device_plugins("gpu.sock");
    let [old, _new] = ["old", "new"].map(|name| {
        let plugin = Fake::device(GPU, &["shared", name]).moved_to(&socket);
        host.register(GPU, "gpu.sock", "v1beta1").unwrap();
        host.offers(GPU, &["shared", name]);
        plugin
    });
    drop(old);
    host.serves(&socket);
    assert!(host.events("DeviceHealthChanged").is_empty());
}

#[test]
fn a_stranger_at_a_dead_plugins_path_is_not_taken_for_it() {
    let host = Host::running(&[]);
    let socket = host.device_plugins("gpu.sock");
    let plugin = Fake::device(GPU, &["d"]).moved_to(&socket);
    host.register(GPU, "gpu.sock", "v1beta1").unwrap();
    drop(plugin);
    host.blames(&socket, "Unavailable", "nothing listens");
    let stranger = Fake::device("example.com/other", &["x"]).moved_to(&socket);
    host.blames(&socket, "Unregistered", "has not called Register");
    assert_eq!(stranger.calls("ListAndWatch"), 0);
}

#[test]
fn refused_calls_are_told_and_listed_with_the_reason() {
    let host = Host::running(&[]);
    let outside = Fake::device(GPU, &["d"]).at(&host.root.join("outside.sock"));
    symlink(host.root.join("outside.sock"), host.device_plugins("link.sock")).unwrap();
    let absolute = host.root.join("outside.sock");
    let cases = [
        (GPU, "gpu.sock", "v1alpha", "speaks v1beta1"),
        ("kubernetes.io/gpu", "gpu.sock", "v1beta1", "reserved"),
        (GPU, "../outside.sock", "v1beta1", "leaves the directory"),
        (GPU, "a/../../outside.sock", "v1beta1", "leaves the directory"),
        (GPU, "link.sock", "v1beta1", "link that leaves"),
        (GPU, absolute.to_str().unwrap(), "v1beta1", "absolute path"),
        (GPU, "", "v1beta1", "names no socket"),
        (GPU, &"x".repeat(2000), "v1beta1", "longer than 1024 bytes"),
        (GPU, "kubelet.sock", "v1beta1", "UNIMPLEMENTED"),
    ];
    for (resource, endpoint, version, reason) in cases {
        let refusal = host.register(resource, endpoint, version).unwrap_err();
        assert!(refusal.has_code(Code::UNKNOWN));
        assert_mentions(refusal, &[reason]);
        assert_mentions(host.text(&["get", "plugins"]), &["Refused", reason]);
    }
    assert_eq!(outside.calls("GetDevicePluginOptions"), 0);

    fs::remove_file(host.device_plugins("link.sock")).unwrap();
    let _mended = Fake::device(GPU, &["d"]).at(&host.device_plugins("gpu.sock"));
    host.register(GPU, "gpu.sock", "v1beta1").unwrap();
    assert_eq!(host.get("plugins").len(), 1);
}

#[test]
fn a_refused_instance_stays_listed_beside_an_accepted_one() {
    let host = Host::running(&[]);
    let [old, _new] =
        ["old.sock", "new.sock"].map(|name| Fake::device(GPU, &[]).at(&host.device_plugins(name)));
    host.register(GPU, "old.sock", "v1alpha").unwrap_err();
    host.register(GPU, "new.sock", "v1beta1").unwrap();
    host.blames(&host.device_plugins("old.sock"), "Refused", "speaks v1beta1");
    drop(old);
    assert_eq!(host.get("plugins").len(), 1);
}

#[test]
fn a_repeated_refusal_is_counted_and_announced_once() {
    let host = Host::running(&[]);
    for endpoint in ["1.sock", "2.sock", "3.sock"] {
        host.register("gpu", endpoint, "v1beta1").unwrap_err();
    }
    assert_eq!(host.blames(&host.device_plugins("3.sock"), "Refused", "DOMAIN/NAME")["failures"], 3);
    assert_eq!((host.get("plugins").len(), host.events("PluginFailed").len()), (1, 1));
}

#[test]
fn sockets_that_never_registered_are_listed() {
    let host = Host::running(&[]);
    let _shy = Fake::device(GPU, &[]).at(&host.device_plugins("shy.sock"));
    drop(UnixListener::bind(host.device_plugins("dead.sock")).unwrap());
    let shy = host.blames(&host.device_plugins("shy.sock"), "Unregistered", "has not called Register");
    assert_eq!(shy["pid"], std::process::id());
    host.blames(&host.device_plugins("dead.sock"), "Unregistered", "nothing listens");
    assert_eq!(host.get("plugins").len(), 2);
}
