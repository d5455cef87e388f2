//! Hooks among several users, beside mounts, and under systemd.

use std::os::unix::fs::lchown;
use std::os::unix::process::CommandExt;

use crate::guest::Guest;
use crate::machine::{DATA, NOBODY, mounting_host, open_host};
use crate::support::*;

#[test]
fn a_member_can_neither_skip_a_blocking_hook_nor_have_it_run_early() {
    let host = open_host();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.add_hook("wipe", &on_events("GrantReleased", "blocking: true"), "await never");
    let as_member = |arguments: &[&str]| {
        let mut command = host.command(arguments);
        command.uid(NOBODY).gid(NOBODY);
        command
    };
    let mut command =
        Process::spawn(&mut as_member(&["run", "job", &gpus(1), "--", "sleep", "600"]), &host.scratch(""));
    host.grant_is("job", "Ready");
    Run::of(&mut as_member(&["release", "job", "--skip-hooks"])).fails(1, &["only root", "skip hooks"]);
    host.grant_is("job", "Ready");
    Run::of(&mut as_member(&["release", "job", "--force"])).fails(0, &["until the hook wipe"]);
    assert!(!command.is_running());

    host.runs("wipe", 1);
    Run::of(&mut as_member(&["release", "job", "--skip-hooks"])).fails(1, &["only root"]);
    host.text(&["release", "job", "--skip-hooks"]);
    host.holds_nothing();
}

#[test]
fn a_hook_is_refused_if_another_user_owns_it_or_its_directory() {
    let host = open_host();
    let hook = host.add_hook("dir/hook", ON_STARTUP, "");
    for path in [&*hook, hook.parent().unwrap()] {
        lchown(path, Some(NOBODY), None).unwrap();
        host.hook_is("dir/hook", "Broken", &format!("{} belongs to user {NOBODY}", path.display()));
        lchown(path, Some(0), None).unwrap();
        host.hook_is("dir/hook", "Ready", "");
    }
}

#[test]
fn wiped_devices_do_not_wait_for_a_driver_that_hangs() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.add_hook("wipe", &on_events("GrantReleased", "blocking: true"), "await go");
    host.text(&["acquire", "job", &gpus(1), DATA]);
    driver.upset("NodeUnpublishVolume", Moment::Before, Fault::Hang);
    let mut release = host.spawn(&["release", "job"]);
    driver.await_faults(1);
    host.touch("go");
    host.text(&["acquire", "next", &gpus(1), "--wait=15s"]);
    driver.mend();
    assert_eq!(release.exit_code(), Some(0));
    assert_eq!(host.get("grants").len(), 1);
}

#[test]
fn the_service_runs_an_installed_example_and_waits_for_a_hook_when_it_stops() {
    let guest = Guest::booted();
    guest.run(crate::deb::INSTALL);
    guest.share_null();
    guest.run("cp /usr/share/nodeplug/hooks/meter-devices.sh /etc/nodeplug/hooks/");
    guest.awaits("nodeplug get hooks meter-devices.sh | grep Ready");
    guest.run("nodeplug acquire job --device example.com/null=1");
    guest.awaits("nodeplug get hooks meter-devices.sh | grep Succeeded");

    // It outlasts the time that the unit allows, and needs the daemon at its end.
    guest.write("/etc/systemd/system/nodeplug.service.d/stop.conf", "[Service]\nTimeoutStopSec=1s\n");
    guest.write(
        "/srv/slow",
        "#!/bin/sh\n[ \"$1\" ] && exec echo onStartup: 1\necho '{\"level\": \"warn\", \"msg\": \"begun\"}'\n\
         until systemctl is-active nodeplug | grep -q deactivating; do sleep 0.1; done\n\
         sleep 2; nodeplug get grants >/srv/grants\n",
    );
    guest.run("systemctl daemon-reload; install /srv/slow /etc/nodeplug/hooks/");
    guest.awaits("journalctl -u nodeplug -p warning | grep 'begun hook=slow'");
    guest.run("systemctl stop nodeplug; grep job /srv/grants");
    assert_eq!(guest.property("nodeplug", "Result"), "success");

    guest.run("dpkg -P nodeplug");
    assert!(guest.has("/etc/nodeplug/hooks/slow") && !guest.has("/usr/share/nodeplug"));
}
