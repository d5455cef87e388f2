//! A lab's machine: the deb under systemd, four devices, and users with accounts and logins of their own.

use std::fs::File;
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use crate::deb::INSTALL;
use crate::guest::{FLAGS, Guest};
use crate::machine::{LoopDevice, as_member, open_host};
use crate::support::*;

struct Lab(Guest);

impl Lab {
    /// alice and bob are students, and carol is not.
    fn new(flags: &[&str]) -> Self {
        let guest = Guest::booted();
        guest.run(&format!("{INSTALL}; groupadd students; useradd -m -G nodeplug carol"));
        guest.run("for user in alice bob; do useradd -m -G nodeplug,students $user; done");
        guest.run(&format!("printf '%s\\n' {} >>{FLAGS}; systemctl restart nodeplug", flags.join(" ")));
        guest.share_null();
        Self(guest)
    }

    /// Runs a script in a unit of that user, which stands for a login. All its processes end with it.
    fn attempt(&self, user: &str, script: &str) -> Run {
        self.0.write(&format!("/home/{user}/script"), &script.replace("GPU", "--device=example.com/null"));
        self.0.attempt(&format!(
            "systemd-run -qP --wait --uid={user} -p WorkingDirectory=/home/{user} -p LimitNOFILE=777 bash -e script"
        ))
    }

    #[track_caller]
    fn run(&self, user: &str, script: &str) -> String {
        self.attempt(user, script).succeeds().trim().to_owned()
    }

    fn items(&self, command: &str) -> Vec<Value> {
        items(&serde_json::from_str::<Value>(&self.0.run(&format!("nodeplug {command} -o json"))).unwrap()["items"]).to_vec()
    }

    fn names(&self, command: &str) -> String {
        Vec::from_iter(self.items(command).iter().map(|item| item["name"].as_str().unwrap().to_owned()))
            .join(" ")
    }
}

#[test]
fn limits_hold_for_each_user_of_a_group() {
    let lab = Lab::new(&[
        "--limit=group=students,device=example.com/null=1,storage=1Gi,time=1h",
        "--limit=user=bob,device=example.com/null=2",
    ]);
    lab.run("alice", "nodeplug acquire a GPU=1");
    lab.attempt("alice", "nodeplug acquire more GPU=1").fails(1, &["the limit of alice is 1", "1 held"]);
    lab.attempt("bob", "nodeplug acquire b GPU=2 --time=2h").fails(1, &["the time limit of bob is 1h"]);
    lab.run("bob", "nodeplug acquire b GPU=2");
    lab.run("carol", "nodeplug acquire c GPU=1");
    let times = Vec::from_iter(lab.items("get grants").iter().map(|grant| grant["timeSeconds"].clone()));
    assert_eq!(json!(times), json!([3600.0, 3600.0, null]));

    let apply =
        |user, size| lab.attempt(user, &format!("nodeplug apply -f - <<END\n{}\nEND", claim(user, size, "")));
    apply("alice", "2Gi").fails(1, &["your limit of storage is 1Gi"]);
    for (user, size) in [("alice", "1Gi"), ("bob", "1Gi"), ("carol", "9Gi")] {
        apply(user, size).succeeds();
    }

    lab.0.run(&format!("nodeplug release c; echo --limit=user=alice,device=example.com/null=2 >>{FLAGS}; systemctl reload nodeplug"));
    lab.run("alice", "nodeplug acquire more GPU=1");
    assert_mentions(lab.run("carol", "nodeplug usage -o csv"), &["\nalice,", "\nbob,", "\ncarol,"]);
}

#[test]
fn a_users_time_limit_ends_even_a_job_that_resists() {
    let lab = Lab::new(&["--limit=user=alice,time=3s", "--time-grace-period=1s"]);
    let job = "trap 'echo got TERM' TERM; setsid sh -c 'trap \"\" TERM; sleep 600' & while :; do sleep 0.05 || :; done";
    lab.0.write("/srv/job", job);
    lab.run("alice", "nodeplug run stubborn --detach GPU=4 -- sh /srv/job");
    assert_eq!(
        lab.run(
            "bob",
            "nodeplug run GPU=1 --wait -- sh -c 'grep -ls \"^sleep.600\" /proc/*/cmdline | wc -l'"
        ),
        "0"
    );
    assert_mentions(
        lab.run("alice", "nodeplug logs -f stubborn"),
        &["the time of stubborn is up", "got TERM", "SIGKILL"],
    );
    let hold = &lab.items("history stubborn")[0];
    assert_eq!(json!([hold["user"], hold["ending"]]), json!(["alice", "TimeLimit"]));
}

#[test]
fn a_detached_job_outlives_its_login_as_its_user() {
    let lab = Lab::new(&[]);
    lab.0.run("nodeplug acquire all --device=example.com/null=4");
    let job = r#"echo "$(id -un) $PWD $TOKEN $(ulimit -n) $NODEPLUG_CDI" '$% é'; until [ -e go ]; do sleep 0.05; done
        (sleep 0.3; echo from its child) & echo to stderr >&2; exit 3"#;
    lab.0.write("/srv/job", job);
    let started = lab
        .attempt("alice", "mkdir work; cd work; TOKEN=hunter22 nodeplug run train -d GPU=1 -- sh /srv/job");
    started.fails(0, &["position 1 in the queue, behind root", "nodeplug logs -f train"]);
    assert_eq!(started.stdout, "train\n");
    lab.attempt("alice", "nodeplug run train -d GPU=1 -- true").fails(1, &["the name train is taken"]);
    lab.attempt("bob", "nodeplug run -d GPU=1 --wait=0s -- true").fails(1, &["has 0 of 4 devices free"]);
    lab.attempt("bob", "setpriv --no-new-privs nodeplug run -d GPU=1 -- true")
        .fails(1, &["a container or a sandbox"]);

    lab.0.run("systemctl restart nodeplug; nodeplug release all; nodeplug wait train");
    let expected = "alice /home/alice/work hunter22 777 nodeplug.local/grant=train $% é";
    eventually(|| lab.run("alice", "nodeplug logs train --tail=1"), |line| line == expected);
    lab.attempt("bob", "nodeplug logs train").fails(1, &["there is no log of train"]);
    assert!(
        !lab.0.run("journalctl; systemctl show 'nodeplug-job-*'; ls -A /run/nodeplug").contains("hunter22")
    );
    assert_eq!(
        lab.0.run("systemctl show --value -p Slice 'nodeplug-job-train-*'"),
        lab.0.run("echo user-$(id -u alice).slice")
    );
    assert_eq!(lab.0.run("systemctl is-active nodeplug-session@$(id -u alice)"), "active");
    // This reads the file as needrestart does, and prints the units that it would still restart.
    let restarted = r#"systemctl list-units --plain --no-legend --type=service 'nodeplug*' | cut -d' ' -f1 |
        perl -nle 'BEGIN { do "/etc/needrestart/conf.d/nodeplug.conf" }
            @only_listed = grep { !$nrconf{override_rc}{$_} } keys %{$nrconf{override_rc}};
            $unit = $_; print unless grep { $unit =~ $_ } @{$nrconf{blacklist_rc}}, @only_listed'"#;
    assert_eq!(lab.0.run(restarted), "nodeplug-wait.service\nnodeplug.service");

    let log = lab.run("alice", "(sleep 0.2; touch work/go) & nodeplug logs -f train");
    assert_mentions(log, &["to stderr", "with exit status: 3", "from its child"]);
    lab.0.awaits("[ -z \"$(nodeplug get grants -o name; systemctl list-units -q --all 'nodeplug-job-*')\" ]");
    assert_eq!(
        lab.run("bob", "nodeplug run quick -d GPU=1 -- echo done; nodeplug logs -f quick | grep -x done"),
        "quick\ndone"
    );
}

#[test]
fn a_detached_job_keeps_its_shared_memory_and_runtime_directory_past_the_last_logout() {
    // Only this guest has what makes a login a session.
    let guest = Guest::for_engines();
    guest.write("/etc/systemd/logind.conf.d/test.conf", "[Login]\nUserStopDelaySec=0\n");
    guest.run(&format!("{INSTALL}; useradd -m -G nodeplug alice; systemctl restart systemd-logind"));
    guest.share_null();
    let files = "/dev/shm/batch /run/user/1000/state";
    guest.run(&format!(
        "runuser -l alice -c 'touch {files}; nodeplug run train -d --device=example.com/null=1 -- sleep infinity'"
    ));
    let sessions =
        "loginctl show-user alice --value -p Sessions | xargs -r loginctl show-session --value -p Service";
    eventually(|| guest.run(sessions), |services| !services.contains("runuser"));
    assert_mentions(guest.run(sessions), &["nodeplug-session"]);
    guest.run(&format!("ls {files}; nodeplug release train --force"));
    guest.awaits(&format!("! ls {files} 2>/dev/null | grep ."));
}

#[test]
fn a_full_queue_keeps_its_order_through_a_restart_and_a_crash() {
    let lab = Lab::new(&[]);
    lab.run("alice", "nodeplug run earlier GPU=4 -- sleep 1");
    lab.0.run("nodeplug acquire all --device=example.com/null=4 --wait; install -m 666 /dev/null /srv/order");
    for user in ["alice", "bob", "carol"] {
        let job = format!("nodeplug run {user}$n -d GPU=4 -- sh -c \"echo {user}$n >>/srv/order\"");
        lab.run(user, &format!("for n in 1 2 3 4 5 6 7 8; do {job}; done"));
    }
    lab.attempt("bob", "nodeplug move bob8 first").fails(1, &["only root"]);
    lab.attempt("bob", "nodeplug cancel carol1").fails(1, &["belongs to carol"]);
    lab.0.run("nodeplug move alice8 first; nodeplug cancel carol8");
    let order = lab.names("get queue");
    assert!(order.starts_with("alice8 bob1 carol1 alice1 bob2 carol2 alice2 "), "{order}");

    for stop in [
        "systemctl restart nodeplug",
        "systemctl kill -s KILL --kill-whom=main nodeplug; systemctl restart nodeplug",
    ] {
        lab.0.run(stop);
        assert_eq!(lab.names("get queue"), order, "{stop}");
    }
    lab.0.run("nodeplug release all");
    lab.0.awaits("[ $(wc -l </srv/order) = 23 ]");
    let ran = lab.0.run("cat /srv/order");
    assert!(ran.starts_with("alice8\nbob1\ncarol1\n"), "{ran}");
    for user in ["bob", "carol"] {
        assert!(ran.lines().filter(|name| name.starts_with(user)).is_sorted(), "{ran}");
    }
}

#[test]
fn root_cordons_a_device_and_a_hook_refuses_a_user() {
    let mut lab = Lab::new(&[]);
    lab.attempt("alice", "nodeplug cordon example.com/null null::1").fails(1, &["only root"]);
    lab.0.run("nodeplug cordon example.com/null null::1 --reason 'fan is broken'");
    lab.0.write(
        "/srv/policy",
        r#"#!/bin/sh
[ "$1" = --config ] && exec echo '{configVersion: v1, nodeplug: [{events: [GrantRequested], blocking: true}]}'
[ "$(jq -r '.[0].event.user' "$BINDING_CONTEXT_PATH")" != bob ] || { echo 'bob has not signed the rules' >&2; exit 1; }
"#,
    );
    lab.0.run("install -D /srv/policy /etc/nodeplug/hooks/policy");
    lab.0.reboot();
    lab.0.awaits("nodeplug get devices example.com/null | grep Healthy");

    lab.attempt("alice", "nodeplug run GPU=4 -- true").fails(1, &["null::1 is cordoned (fan is broken)"]);
    lab.run("alice", "nodeplug run GPU=3 -- true");
    for flag in ["--wait", "--detach"] {
        lab.attempt("bob", &format!("nodeplug run GPU=1 {flag} -- true"))
            .fails(1, &["the hook policy refuses it: bob has not signed the rules"]);
    }
    lab.0.run("nodeplug uncordon example.com/null null::1; nodeplug status --check");
    lab.run("carol", "nodeplug run GPU=4 -- true");
}

#[test]
fn another_user_on_a_held_device_is_an_outsider_and_the_jobs_own_processes_are_not() {
    let host = open_host();
    let disk = LoopDevice::new(&host, "disk");
    let _plugin = host.plug("gpu", Fake::device(GPU, &["0"]).with_files(&[("0", &disk.file)]));
    let script =
        format!("exec 3<{}; exec setpriv --reuid=60001 sh -c 'echo ready; exec sleep 600'", disk.file);
    let job = host.spawn(&["run", &gpus(1), "--", "sh", "-c", &script]);
    job.says("ready");
    host.text(&["status", "--check"]);

    let mut sleep = command("sleep", &["600"]);
    let outsider =
        Process::spawn(sleep.uid(60_002).stdin(File::open(&disk.file).unwrap()), &host.scratch(""));
    drop(sleep);
    let outsiders = host.json(&["status"])["outsiders"].clone();
    assert_eq!(
        json!([items(&outsiders).len(), outsiders[0]["pid"], outsiders[0]["user"]]),
        json!([1, outsider.pid(), "60002"])
    );
    drop(job);
    Run::of(&mut as_member(&host, 60_001, &["run", &gpus(1), "--", "true"]))
        .fails(1, &["used without a grant"]);
}
