//! The rpm, in a root whose other files dpkg has installed. So rpm is told to check no dependencies.

use crate::guest::{FLAGS, Guest};
use crate::support::*;

const INSTALL: &str = "rpm -i --nodeps /srv/packages/*-1.*.rpm";
const UPGRADE: &str = "rpm -U --nodeps /srv/packages/*-2.*.rpm";
const ENABLED: &str = "systemctl is-enabled nodeplug nodeplug-wait";

/// rpm only warns of a scriptlet that fails.
#[track_caller]
fn transact(guest: &Guest, command: &str) {
    let run = guest.attempt(command);
    assert!(!run.stderr.contains("scriptlet"), "{run:?}");
    run.succeeds();
}

#[test]
fn it_installs_upgrades_and_erases_in_a_root_that_is_not_booted() {
    let guest = Guest::unbooted();
    // As on Fedora and its kin.
    guest.write("/usr/lib/systemd/system-preset/99-default.preset", "disable *\n");
    transact(&guest, INSTALL);
    guest.run("getent group nodeplug; nodeplug validate; rpm -V --nodeps nodeplug");
    assert_eq!(guest.run(ENABLED), "enabled\nenabled");
    assert_mentions(guest.run("rpm -qR nodeplug"), &["libc.so.6(GLIBC_2.", "libstdc++.so.6"]);

    guest.run(&format!("echo --log-level=debug >>{FLAGS}; systemctl disable nodeplug-wait"));
    transact(&guest, UPGRADE);
    assert_eq!(
        guest.run(&format!("rpm -q --qf %{{RELEASE}}\\\\n nodeplug; tail -1 {FLAGS}")),
        "2\n--log-level=debug"
    );
    assert_eq!(guest.attempt(ENABLED).stdout, "enabled\ndisabled\n");

    guest.run("systemctl enable nodeplug-share@fuse");
    transact(&guest, "rpm -e nodeplug");
    assert_eq!(guest.run("find /usr /etc/systemd -name '*nodeplug*'"), "");
    assert!(guest.has(&format!("{FLAGS}.rpmsave")));
}

#[test]
fn an_upgrade_restarts_the_service_and_erasing_stops_it_but_keeps_the_store() {
    let guest = Guest::booted();
    transact(&guest, INSTALL);
    guest.run("systemctl start nodeplug");
    guest.share_null();
    guest.run("nodeplug acquire job --device example.com/null=1");
    let daemon = guest.property("nodeplug", "MainPID");

    transact(&guest, UPGRADE);
    guest.run("nodeplug wait job");
    assert_ne!(guest.property("nodeplug", "MainPID"), daemon);

    transact(&guest, "rpm -e nodeplug");
    assert_eq!(
        guest.attempt("systemctl is-active nodeplug nodeplug-share@null").stdout,
        "inactive\ninactive\n"
    );
    transact(&guest, UPGRADE);
    guest.run("systemctl start nodeplug; nodeplug wait job");
}
