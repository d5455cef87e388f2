//! CSI and DRA drivers, whose endpoint is usually not their registration socket.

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
