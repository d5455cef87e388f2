//! Each bad plugin gets its own error, and a good one beside it is served.

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::thread;

use nodeplug::rpc::Code;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use crate::support::*;

#[track_caller]
fn still_serves_others(host: &Host) {
    let _plugin = Fake::device("example.com/good", &["d"]).at(&host.registry("good"));
    host.offers("example.com/good", &["d"]);
}

#[test]
fn sockets_that_are_no_plugins() {
    let host = Host::running(&["--get-info-timeout=300ms", "--connect-timeout=10ms"]);
    drop(UnixListener::bind(host.registry("dead")).unwrap());
    let _silent = UnixListener::bind(host.registry("silent")).unwrap();
    let http = UnixListener::bind(host.registry("http")).unwrap();
    thread::spawn(move || {
        http.incoming().flatten().for_each(|mut peer| drop(peer.write(b"HTTP/1.1 400 No\r\n\r\n")))
    });
    let full = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&full, &SocketAddrUnix::new(host.registry("full")).unwrap()).unwrap();
    rustix::net::listen(&full, 0).unwrap();

    let causes = [
        ("dead", "nothing listens on it; restart the plugin"),
        ("silent", "GetInfo got no answer"),
        ("http", "serves the gRPC registration API"),
        ("full", "accepts no connections"),
    ];
    causes.iter().for_each(|(name, cause)| drop(host.blames(&host.registry(name), "Failed", cause)));
    still_serves_others(&host);
}

#[test]
fn malformed_replies() {
    let host = Host::running(&[]);
    let cases = [
        (Fake::dra().answering("GetInfo", &[b"\xff\xff\xff"]), "Failed", "reply to GetInfo is malformed"),
        (Fake::dra().answering("GetInfo", &[b"\x12\x01\xff"]), "Failed", "UTF-8"),
        (Fake::dra().answering("GetInfo", &[]), "Failed", "exactly one message"),
        (Fake::dra().answering("GetInfo", &[b"", b""]), "Failed", "exactly one message"),
        (Fake::csi("n").answering("NodeGetInfo", &[&vec![0; (64 << 20) + 1]]), "Failed", "larger than max"),
        (Fake::device(&"n".repeat(20_000), &[]), "Failed", "the limit is 16384"),
        (
            Fake::csi("n").answering("NodeGetInfo", &[b"\x0a\x7f"]),
            "Refused",
            "reply to NodeGetInfo is malformed",
        ),
        (Fake::device(GPU, &[]).failing("ListAndWatch", Code::INTERNAL), "Unavailable", "out of order"),
        (Fake::device(GPU, &[]).answering("ListAndWatch", &[]), "Unavailable", "keeps ending"),
    ];
    for (index, (plugin, state, cause)) in cases.into_iter().enumerate() {
        let socket = host.registry(index.to_string());
        let _plugin = plugin.at(&socket);
        host.blames(&socket, state, cause);
    }
    still_serves_others(&host);
}

#[test]
fn a_bad_device_list_withdraws_the_devices_until_a_good_one_comes() {
    let host = Host::running(&[]);
    let socket = host.registry("gpu");
    let plugin = Fake::device(GPU, &["d"]).at(&socket);
    for (list, cause) in [(b"\x0a\x7f".to_vec(), "malformed"), (vec![0; (64 << 20) + 1], "up to 64 MiB")] {
        host.offers(GPU, &["d"]);
        plugin.offer_encoded(list);
        host.blames(&socket, "Unavailable", cause);
        host.offers(GPU, &[]);
        still_serves_others(&host);
        plugin.offer(&["d"]);
    }
    host.offers(GPU, &["d"]);
}

#[test]
fn a_plugin_that_lists_nothing_is_shown_so_until_it_does() {
    let host = Host::running(&["--call-timeout=200ms"]);
    let plugin = Fake::new("DevicePlugin", GPU, &["v1beta1"]).at(&host.registry("gpu"));
    host.blames(&host.registry("gpu"), "Unavailable", "no device list within 200ms");
    assert!(host.get("devices").is_empty());
    plugin.offer(&["d"]);
    host.offers(GPU, &["d"]);
}

#[test]
fn hung_plugins_hold_up_nobody_and_leave_nothing_behind() {
    let host = Host::running(&["--get-info-timeout=1h", "--call-timeout=1h"]);
    still_serves_others(&host);
    host.has_no_plugins();
    let (descriptors, threads) = (host.daemon().count("fd"), host.daemon().count("task"));

    let hang = |(index, method): (usize, &&'static str)| {
        let plugin = Fake::device(&format!("example.com/hung{index}"), &[]).hanging(method);
        let plugin = plugin.at(&host.registry(index.to_string()));
        plugin.await_calls(method, 1);
        plugin
    };
    let hung: Vec<_> =
        ["GetInfo", "GetDevicePluginOptions"].iter().cycle().take(48).enumerate().map(hang).collect();
    still_serves_others(&host);

    drop(hung);
    eventually(|| host.daemon().count("fd"), |now| *now <= descriptors);
    eventually(|| host.daemon().count("task"), |now| *now <= threads);
}
