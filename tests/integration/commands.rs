//! What `status`, `get` and `events` show to people and programs.

use std::fs;

use crate::support::*;

#[test]
fn without_a_daemon_a_client_names_the_socket() {
    let mut host = Host::stopped(&[]);
    for _never_started_then_killed in 0..2 {
        for command in [&["status"][..], &["get", "plugins"], &["events", "--follow"]] {
            let run = host.cli(command);
            assert_eq!((run.code, &*run.stdout), (Some(1), ""));
            assert_mentions(
                run.stderr,
                &["no daemon is running", host.scratch("run/control.sock").to_str().unwrap()],
            );
        }
        host.start();
        host.daemon = None;
    }
}

#[test]
fn tables_show_plugins_and_devices() {
    let host = Host::running(&[]);
    assert_mentions(host.cli(&["get", "plugins"]).stderr, &["There are no plugins"]);
    let _plugins = [
        Fake::device(GPU, &["a", "b!"]).at(&host.registry("gpu")),
        Fake::csi("node-7").at(&host.registry("csi")),
    ];
    ["gpu", "csi"].iter().for_each(|name| drop(host.serves(&host.registry(name))));

    let plugins = host.text(&["get", "plugins"]);
    let rows = words(&plugins);
    assert_eq!(rows[0], ["NAME", "TYPE", "VERSIONS", "STATE", "AGE", "RETRY", "SOCKET"]);
    assert_eq!(rows[2][..4], [GPU, "DevicePlugin", "v1beta1", "Registered"]);
    assert_eq!(rows[2][5..], ["-", "plugins_registry/gpu"]);
    for name in ["csi.example.com", "plugins_registry/csi", host.registry("csi").to_str().unwrap()] {
        assert_mentions(host.text(&["get", "plugin", name]), &["nodeId:", "node-7"]);
    }
    assert_eq!(words(&host.text(&["get", "devices"]))[1], [GPU, "2", "1", "1", "Active", "a,", "b"]);
    assert_eq!(
        words(&host.text(&["get", "devices", GPU]))[1..],
        [[GPU, "a", "Healthy", "-", "-"], [GPU, "b", "Unhealthy", "-", "-"]]
    );

    let missing = host.cli(&["get", "devices", "example.com/none"]);
    assert_eq!(missing.code, Some(1));
    assert_mentions(missing.stderr, &["example.com/none", "nodeplug get devices"]);
    assert_eq!(host.cli(&["get", "toasters"]).code, Some(2));
}

#[test]
fn status_fits_one_screen_and_its_json_has_everything() {
    let host = Host::running(&[]);
    let plugin = Fake::device(GPU, &["a", "b"]).at(&host.registry("gpu"));
    host.serves(&host.registry("gpu"));
    assert_mentions(
        host.text(&["status"]),
        &["1 registered", "2 of 2 devices healthy", "Nothing needs attention"],
    );

    plugin.offer(&["a", "b!"]);
    (0..30).for_each(|index| fs::write(host.registry(index.to_string()), "").unwrap());
    let status =
        eventually(|| host.json(&["status"]), |status| status["attention"].as_array().unwrap().len() == 31);
    assert_eq!(status["pid"], host.daemon().pid());
    let screen = host.text(&["status"]);
    assert!(screen.lines().count() <= 24);
    assert_mentions(screen, &["1 of 2 devices unhealthy", "not a socket", "21 more"]);
}

#[test]
fn following_events_prints_each_once_and_in_order() {
    let host = Host::running(&[]);
    let follower = host.spawn(&["events", "--follow", "-o", "json"]);
    follower.says("DaemonStarted");
    let _plugin = Fake::dra().at(&host.registry("dra"));
    follower.says("PluginRegistered");
    fs::remove_file(host.registry("dra")).unwrap();
    let output = eventually(|| follower.output(), |output| output.matches('\n').count() >= 3);

    let events: Vec<serde_json::Value> =
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let types: Vec<_> = events.iter().map(|event| &event["type"]).collect();
    assert_eq!(types, ["DaemonStarted", "PluginRegistered", "PluginDeregistered"]);
    assert_eq!([&events[1]["name"], &events[1]["pluginType"]], ["dra.example.com", "DRAPlugin"]);
    assert!(humantime::parse_rfc3339(events[1]["time"].as_str().unwrap()).is_ok());
}

#[test]
fn text_from_plugins_cannot_drive_a_terminal_or_forge_a_line() {
    let host = Host::running(&[]);
    let nasty = "x\x1b[2J\nFORGED\t";
    let _plugins = [
        Fake::new(nasty, nasty, &[nasty]).at(&host.registry(nasty)),
        Fake::device(GPU, &[&format!("{nasty}!")]).at(&host.registry("gpu")),
    ];
    assert_eq!(host.blames(&host.registry(nasty), "Refused", "no handler")["name"], nasty);
    host.serves(&host.registry("gpu"));
    let commands = [
        &["status"][..],
        &["events"],
        &["get", "plugins"],
        &["get", "plugins", nasty],
        &["get", "devices"],
        &["get", "devices", GPU],
    ];
    for output in commands.map(|command| host.text(command)).into_iter().chain([host.daemon().output()]) {
        assert_mentions(&output, &["x\\u{1b}[2J\\nFORGED"]);
        assert!(!output.contains(['\x1b', '\t']) && !output.contains("\nFORGED"), "{output}");
    }
}

#[test]
fn the_daemons_help_leads_with_a_dozen_flags_and_ends_with_tuning() {
    let help = Run::of(&mut command(PROGRAM, &["serve", "--help"])).stdout;
    let (main, rest) = help.split_once("\nLess common:\n").unwrap();
    let (middle, tuning) = rest.split_once("\nTuning:\n").unwrap();
    let flags = main.lines().filter(|line| line.starts_with("      --") && !line.contains("--flagfile"));
    assert_eq!(flags.count(), 12, "{main}");
    assert!(!main.contains("<TIME>") && !middle.contains("<TIME>"));
    assert_mentions(tuning, &["--reconcile-period", "--hook-timeout", "--api-timeout"]);
    assert!(tuning.lines().all(|line| line.is_empty() || line.starts_with(' ')), "{tuning}");
}
