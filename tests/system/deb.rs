//! The deb, installed under a real systemd.

use std::process::Command;

use crate::guest::{FLAGS, Guest, INPUTS};
use crate::support::*;

pub const INSTALL: &str = "dpkg -i /srv/packages/*-1_*.deb";
const UPGRADE: &str = "dpkg -i /srv/packages/*-2_*.deb";
const WEB: &str = "--grant=web,device=example.com/null=1";
const ACQUIRE: &str = "nodeplug acquire job --device example.com/null=1";

/// Each fails for good if it starts before its grant's spec is there.
const WORKLOADS: [(&str, &str); 2] = [
    (
        "web",
        "[Unit]\nWants=nodeplug.service\nAfter=nodeplug.service\n\
         [Service]\nExecStartPre=nodeplug wait web\nExecStartPre=cat /run/cdi/nodeplug.local-grant_web.json\n\
         ExecStart=nodeplug run work --device example.com/null=1 --wait -- sleep infinity\n",
    ),
    (
        "docker",
        "[Service]\nExecStartPre=cat /run/cdi/nodeplug.local-grant_job.json\nExecStart=sleep infinity\n",
    ),
];

#[test]
fn the_service_keeps_its_grants_through_a_kill_a_freeze_an_upgrade_and_a_reboot() {
    let mut guest = Guest::booted();
    // The packaged minute would only make the test slow. A late plugin shows whether the boot waits for it.
    guest.write(
        "/etc/systemd/system/nodeplug.service.d/test.conf",
        "[Service]\nWatchdogSec=4s\nTimeoutAbortSec=1s\n",
    );
    guest.write(
        "/etc/systemd/system/nodeplug-share@.service.d/test.conf",
        "[Service]\nExecStartPre=sleep 2\n",
    );
    guest.run(&format!("{INSTALL}; nodeplug status"));
    guest.share_null();

    guest.run("useradd -G nodeplug member; useradd outsider");
    assert_eq!(guest.run(&format!("runuser -u member -- {ACQUIRE}")), "nodeplug.local/grant=job");
    guest.attempt(&format!("runuser -u outsider -- {ACQUIRE}")).fails(1, &["ermission denied", "group"]);
    guest.attempt("runuser -u member -- nodeplug reload").fails(1, &["only root"]);

    guest.run(&format!("echo {WEB} >>{FLAGS}; systemctl reload nodeplug; nodeplug wait web"));
    for (name, unit) in WORKLOADS {
        let unit = format!("{unit}[Install]\nWantedBy=multi-user.target\n");
        guest.write(&format!("/etc/systemd/system/{name}.service"), &unit);
    }
    guest.run("systemctl enable --now web docker");
    guest.awaits("nodeplug wait work");
    let lasting = |guest: &Guest| {
        guest.run(&format!("cat {FLAGS} /run/cdi/*_{{job,web}}.json; nodeplug wait job web work"))
    };
    let (before, workload) = (lasting(&guest), guest.property("web", "MainPID"));

    for disturbance in ["systemctl kill -s KILL nodeplug", "systemctl kill -s STOP nodeplug", UPGRADE] {
        let daemon = guest.property("nodeplug", "InvocationID");
        guest.run(disturbance);
        eventually(|| guest.property("nodeplug", "InvocationID"), |now| *now != daemon);
        guest.awaits("systemctl is-active nodeplug; nodeplug status | grep 'Nothing needs attention'");
        assert_eq!(
            (&lasting(&guest), &guest.property("web", "MainPID")),
            (&before, &workload),
            "{disturbance}"
        );
    }
    let journal = guest.run("journalctl -u nodeplug");
    assert_eq!(journal.matches("Watchdog timeout").count(), 1, "{journal}");
    assert!(guest.run("dpkg-query -W nodeplug").ends_with("-2"));

    guest.reboot();
    assert_eq!(guest.run("systemctl is-active web docker nodeplug-wait"), "active\nactive\nactive");
    guest.awaits("nodeplug wait work");
    assert_eq!(lasting(&guest), before);
    assert_mentions(guest.run("nodeplug get grants job"), &["member"]);

    guest.run("systemctl disable --now web docker; dpkg -r nodeplug");
    assert_eq!(
        guest.attempt("systemctl is-active nodeplug nodeplug-share@null").stdout,
        "inactive\ninactive\n"
    );
    assert!(guest.has("/var/lib/nodeplug/nodeplug.db") && guest.has(FLAGS));
    guest.run(&format!("{UPGRADE}; nodeplug wait job web"));
    guest.awaits("nodeplug status | grep 'Nothing needs attention'");

    guest.run("dpkg -P nodeplug");
    let left =
        guest.run("find /etc /usr /run/cdi /run/nodeplug* /var/lib -name '*nodeplug*' 2>/dev/null || true");
    // It holds the operator's own null.flags, as these two hold the test's drop-ins.
    let kept = [
        "/etc/nodeplug",
        "/etc/systemd/system/nodeplug-share@.service.d",
        "/etc/systemd/system/nodeplug.service.d",
    ];
    assert_eq!(left.lines().filter(|path| !kept.contains(path)).collect::<Vec<_>>(), [""; 0]);
    assert!(!guest.has(FLAGS));
}

#[test]
fn with_a_bad_flag_file_a_reload_and_an_upgrade_leave_the_daemon_running() {
    let guest = Guest::booted();
    guest.run(INSTALL);
    guest.share_null();
    let daemon = guest.property("nodeplug", "MainPID");
    guest.run(&format!("echo --log-levle=debug >>{FLAGS}"));
    guest.attempt("systemctl reload nodeplug").fails(1, &[]);
    guest.awaits("journalctl -u nodeplug -p err | grep 'did you mean --log-level'");
    assert_mentions(guest.property("nodeplug", "StatusText"), &["the old flags stay in use"]);
    let share = guest.property("nodeplug-share@null", "MainPID");
    let refusals =
        ["did you mean --log-level", "nodeplug.service was not restarted", "null.service keeps running, but"];
    guest.attempt(UPGRADE).fails(0, &refusals);
    assert_eq!(
        [daemon, share],
        ["nodeplug", "nodeplug-share@null"].map(|unit| guest.property(unit, "MainPID"))
    );

    // The reload still reaches the daemon, and after a restart clients follow the file to its new socket.
    guest
        .run(&format!("sed -i s,--log-levle=debug,--run-dir=/run/moved, {FLAGS}; systemctl reload nodeplug"));
    eventually(
        || guest.property("nodeplug", "StatusText"),
        |it| it == "restart the daemon to apply --run-dir",
    );
    guest.run("systemctl restart nodeplug; nodeplug status; test -S /run/moved/control.sock");

    // For a daemon that took the file as its default, losing it must not mean that every flag was removed.
    guest.run("systemctl stop nodeplug; systemd-run -p Type=notify nodeplug serve");
    guest.attempt(&format!("rm {FLAGS}; nodeplug reload --run-dir=/run/moved")).fails(1, &["is gone"]);
}

#[test]
fn a_daemon_that_is_disabled_stays_down() {
    let mut guest = Guest::booted();
    guest.run(INSTALL);
    guest.share_null();
    guest.attempt("systemctl start nodeplug-share@missing").fails(1, &["journalctl"]);
    let share = guest.property("nodeplug-share@null", "MainPID");
    guest.run(&format!(
        "systemctl disable --now nodeplug; {UPGRADE}; systemctl is-active nodeplug-share@null"
    ));
    assert_eq!(guest.property("nodeplug-share@null", "MainPID"), share);
    assert_eq!(guest.property("nodeplug", "ActiveState"), "inactive");
    guest.reboot();
    assert_eq!(guest.property("nodeplug", "ActiveState"), "inactive");
}

#[test]
fn a_purge_deletes_nothing_through_a_mount() {
    let guest = Guest::booted();
    for mount in ["/var/lib/nodeplug", "/var/lib/nodeplug/a b/volume", "/run/nodeplug/volume"] {
        guest.run(&format!("{INSTALL}; mkdir -p /srv/data '{mount}'; echo rows >/srv/data/table"));
        // From the same file system, which `rm --one-file-system` would enter.
        guest.run(&format!("mount --bind /srv/data '{mount}'; systemctl restart nodeplug"));
        guest.attempt("dpkg -P nodeplug").fails(0, &["kept"]);
        assert_eq!(guest.run(&format!("cat '{mount}/table'; umount '{mount}'")), "rows");
    }
}

#[test]
fn systemd_prometheus_man_and_the_shells_accept_what_it_installs() {
    let guest = Guest::booted();
    guest.run(&format!(
        "{INSTALL}; echo --metrics-address=127.0.0.1:9748 >>{FLAGS}; systemctl reload nodeplug"
    ));
    guest.share_null();
    guest.run(ACQUIRE);
    // It exits with 0 for a directive that it does not know.
    assert_eq!(
        guest.run(
            "systemd-analyze verify nodeplug.service nodeplug-wait.service nodeplug-share@fuse.service nodeplug-session@0.service 2>&1"
        ),
        ""
    );
    // With a mount namespace of its own, its mounts would be hidden from containers.
    let daemon = guest.property("nodeplug", "MainPID");
    assert_eq!(guest.run(&format!("readlink /proc/{daemon}/ns/mnt")), guest.run("readlink /proc/1/ns/mnt"));

    guest.run("promtool check rules /usr/share/nodeplug/alerts.yml");
    guest.run(r"exec 3<>/dev/tcp/127.0.0.1/9748; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; sed '1,/^\r$/d' <&3 >/srv/metrics");
    guest.run("grep '^kubelet_device_plugin_alloc' /srv/metrics");
    // That name is shell-operator's.
    let complaints = guest.attempt("promtool check metrics </srv/metrics").stderr;
    assert_eq!(complaints, "shell_operator_live_ticks counter metrics should have \"_total\" suffix\n");

    assert_mentions(
        guest.run("MANWIDTH=200 man nodeplug nodeplug-serve"),
        &["nodeplug-acquire(1)", "--metrics-address"],
    );
    // zsh completes only in a terminal, which its module zpty gives it.
    let completions = [
        ". /usr/share/bash-completion/bash_completion; _completion_loader nodeplug || true
         COMP_WORDS=(nodeplug $LINE) COMP_CWORD=2 COMP_TYPE=9
         $(complete -p nodeplug | awk '{ print $(NF - 1) }') nodeplug ${COMP_WORDS[2]} ${COMP_WORDS[1]}; echo $COMPREPLY",
        "fish -c \"complete -C 'nodeplug $LINE'\"",
        r#"timeout 20 zsh -fc 'zmodload zsh/zpty; zpty shell zsh -fi; zpty -w shell "autoload compinit; compinit -D"
           zpty -w shell "nodeplug $LINE"$'"'\t\1'"'"echo -n found; echo "; zpty -r shell seen "*foundnodeplug*"$'"'\n'"'; echo $seen'"#,
    ];
    for (line, expected) in [("serve --met", "--metrics-address"), ("release j", "job")] {
        for script in completions {
            assert_mentions(guest.run(&format!("export LINE='{line}'; {script}")), &[expected]);
        }
    }
}

#[test]
fn lintian_finds_no_error() {
    let lintian = r#"lintian --allow-root --fail-on error "$0"/packages/*-1_*.deb"#;
    Run::of(Command::new("sh").args(["-c", lintian, INPUTS])).succeeds();
}

/// `packaging/dev test-system` packs the program twice, some seconds apart.
#[test]
fn the_packages_do_not_depend_on_when_they_are_made() {
    for ending in ["-1_*.deb", "-1.*.rpm"] {
        let script = format!(r#"cmp "$0"/packages/*{ending} "$0"/packages-again/*{ending}"#);
        Run::of(Command::new("sh").args(["-c", &script, INPUTS])).succeeds();
    }
}
