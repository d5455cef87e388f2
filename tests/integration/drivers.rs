//! CSI and DRA drivers, whose endpoint is usually not their registration socket.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use serde_json::json;

use crate::support::*;

#[test]
fn a_csi_driver_is_followed_through_restarts_behind_its_registrar() {
    let host = Host::running(&[]);
    let (socket, endpoint) = (host.registry("csi-reg.sock"), host.scratch("csi.sock"));
    let registrar = Fake::csi("not the driver").endpoint(&endpoint).at(&socket);
    host.blames(&socket, "Failed", "no such socket");

    for node_id in ["first", "second"] {
        let driver = Fake::csi(node_id).moved_to(&endpoint);
        let details = json!({"nodeId": node_id, "topology": {"zone": "a"}, "maxVolumes": 7});
        assert_eq!(host.serves(&socket)["details"], details);
        drop(driver);
        host.blames(&socket, "Unavailable", "nothing listens");
    }
    assert_eq!(registrar.verdicts(), [Ok(())]);
    assert_eq!([host.events("PluginUnavailable").len(), host.events("PluginRecovered").len()], [2, 1]);
}

#[test]
fn two_registrars_of_one_endpoint_overlap() {
    let host = Host::running(&[]);
    let endpoint = host.scratch("csi.sock");
    let _driver = Fake::csi("n").at(&endpoint);
    let [old, new] = ["old", "new"].map(|name| Fake::csi("n").endpoint(&endpoint).at(&host.registry(name)));
    assert_eq!([old.first_verdict(), new.first_verdict()], [Ok(()), Ok(())]);
    host.serves(&host.registry("old"));
    drop(old);
    eventually(|| host.events("PluginDeregistered"), |events| events.len() == 1);
    host.serves(&host.registry("new"));
    assert!(host.events("PluginUnavailable").is_empty());
}

#[test]
fn the_newest_connected_instance_is_chosen() {
    for make in [Fake::dra as fn() -> Fake, || Fake::csi("n")] {
        let host = Host::running(&[]);
        let start = |name: &str| {
            let endpoint = host.scratch(name);
            let parts = (make().at(&endpoint), make().endpoint(&endpoint).at(&host.registry(name)));
            host.serves(&host.registry(name));
            parts
        };
        let old = start("old");
        let (new_driver, _new_registrar) = start("new");
        host.plugin(&host.registry("old"), |old| old["standby"] == true);

        drop(new_driver);
        host.serves(&host.registry("old"));
        let _returned = make().at(&host.scratch("new"));
        host.serves(&host.registry("new"));

        drop(old);
        eventually(|| host.get("plugins"), |plugins| plugins.len() == 1);
        host.serves(&host.registry("new"));
    }
}

#[test]
fn the_newest_instance_is_still_chosen_after_a_restart() {
    let mut host = Host::stopped(&[]);
    let mut plugins = Vec::new();
    for (name, tv_sec) in [("a", 1), ("b", 3), ("c", 2)] {
        plugins.push(Fake::dra().at(&host.registry(name)));
        set_modified(&host.registry(name), tv_sec);
    }
    host.start();
    for name in ["a", "c"] {
        host.plugin(&host.registry(name), |plugin| plugin["standby"] == true);
    }
    host.serves(&host.registry("b"));
}

#[test]
fn a_dra_plugin_registers_before_its_endpoint_serves_and_speaks_the_best_service() {
    let host = Host::running(&[]);
    let _silent = UnixListener::bind(host.scratch("silent")).unwrap();
    for (name, cause) in [("absent", "no such socket"), ("silent", "no answer")] {
        let (socket, endpoint) = (host.registry(name), host.scratch(name));
        let registrar = Fake::dra().endpoint(&endpoint).at(&socket);
        assert_eq!(registrar.first_verdict(), Ok(()));
        assert_eq!(host.blames(&socket, "Unavailable", cause)["version"], "v1.DRAPlugin");
        if name == "absent" {
            let _driver = Fake::dra().at(&endpoint);
            host.serves(&socket);
        }
    }
}

#[test]
fn a_hung_instance_does_not_hold_up_another_of_its_name() {
    for method in ["NodeGetInfo", "NotifyRegistrationStatus"] {
        let host = Host::running(&["--csi-timeout=1h", "--notify-timeout=1h"]);
        let hung = Fake::csi("n").hanging(method).at(&host.registry("hung"));
        hung.await_calls(method, 1);
        let healthy = Fake::csi("n").at(&host.registry("healthy"));
        host.serves(&host.registry("healthy"));
        drop(healthy);
        eventually(|| host.events("PluginDeregistered"), |events| events.len() == 1);
        assert!(hung.verdicts().is_empty());
    }
}

#[test]
fn a_frozen_driver_gives_way_to_a_new_one_at_its_endpoint() {
    let host = Host::running(&["--probe-period=20ms", "--call-timeout=500ms"]);
    // Any gRPC server will do for a DRA endpoint, and this one is a process that can be frozen.
    let other = Host::running(&[]);
    let (socket, endpoint) = (host.registry("dra"), other.scratch("run/control.sock"));
    let _registrar = Fake::dra().endpoint(&endpoint).at(&socket);
    host.serves(&socket);
    other.daemon().freeze();
    host.blames(&socket, "Unavailable", "frozen");
    let _driver = Fake::dra().moved_to(&endpoint);
    assert_eq!(host.serves(&socket)["pid"], std::process::id());
}

#[test]
fn a_dra_endpoint_that_is_not_grpc_never_counts_as_alive() {
    let host = Host::running(&[]);
    let (socket, endpoint) = (host.registry("dra"), host.scratch("http"));
    let http = UnixListener::bind(&endpoint).unwrap();
    let _registrar = Fake::dra().endpoint(&endpoint).at(&socket);
    // An empty SETTINGS frame, and then one of a size that HTTP/2 forbids.
    let junk = [&b"HTTP/1.1 400 No\r\n\r\n"[..], b"\0\0\0\x04\0\0\0\0\0\xff\xff\xff\0\0\0\0\0\x01"];
    for reply in junk.iter().cycle().take(4) {
        let (mut peer, _) = http.accept().unwrap();
        peer.write_all(reply).unwrap();
        let _ = peer.read_to_end(&mut Vec::new());
    }
    host.blames(&socket, "Unavailable", "serves gRPC");
    assert!(host.events("PluginRecovered").is_empty());
}
