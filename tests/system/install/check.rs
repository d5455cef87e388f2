//! `nodeplug check -f`.

use super::*;

#[test]
fn a_plugin_is_checked_as_it_is_shipped_beside_the_daemon() {
    let guest = machine();
    let check = |flags: &str, manifest: &str| {
        guest.write("/root/manifest.yaml", manifest);
        let run = guest.attempt(&format!("nodeplug check --settle=200ms {flags} -f /root/manifest.yaml"));
        has_no_trace(&guest);
        run
    };
    assert_mentions(check("--expect=example.com/gpu=4", &device_plugin("")).succeeds(), &[GPU, "registers"]);
    let driver = check("", include_str!("pod.yaml")).succeeds();
    assert_mentions(driver, &["cards.example.com", "prepare"]);
    assert_mentions(check("", include_str!("storage.yaml")).succeeds(), &["disks.example.com"]);

    let stubborn = check("--timeout=8s", &device_plugin("ignores-sigterm"));
    assert_eq!(stubborn.code, Some(1));
    assert_mentions(&stubborn.stderr, &["the container plugin still runs after SIGTERM"]);
    assert_mentions(stubborn.stdout, &["after SIGTERM, these still ran"]);
    assert_eq!(guest.run("nodeplug events | grep -c example.com || true"), "0");
}
