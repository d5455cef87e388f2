//! The daemon and the engine are killed at seeded points of `compose up` and `compose down`.

use super::*;

const SEED: u64 = 24;

/// Runs the command, and kills `victim` a seeded time after the number of grants has first come to a seeded value.
/// Returns whether the command was still running then.
fn interrupt(machine: &Machine, command: &str, victim: &str, random: &mut fastrand::Rng) -> bool {
    let comparison = if command == "down" { "-le" } else { "-ge" };
    let grants = random.u32(1..=3);
    let seconds = f64::from(random.u32(..150)) / 1000.0;
    eprintln!("{command}: at {grants} grants and {seconds} s, {victim}");
    let printed = machine.run(&format!(
        "compose {command} &>/tmp/interrupted & shopt -s nullglob
        until specs=(/run/cdi/*.json); [ ${{#specs[@]}} {comparison} {grants} ] || ! kill -0 $!; do sleep 0.001; done
        sleep {seconds}; if kill -0 $!; then echo running; fi; {victim}; wait $! || true"
    ));
    machine.awaits("nodeplug status; engine ps");
    printed == "running"
}

pub(super) fn survive_kills(machine: &Machine, rounds: usize) {
    let daemon = "systemctl kill --kill-whom=main --signal=KILL nodeplug";
    let engine = match machine.engine {
        Engine::Docker => "systemctl kill --kill-whom=main --signal=KILL docker",
        // Podman has no daemon. The guest has its own PID namespace, so these are the commands that the test has started.
        _ => "busybox killall -KILL podman-compose podman || true",
    };
    let mut random = fastrand::Rng::with_seed(SEED);
    for victim in [daemon, engine].into_iter().cycle().take(rounds) {
        let has_hit_up = interrupt(machine, "up -d", victim, &mut random);
        machine.check_workers();
        machine.run("compose down");
        machine.holds_nothing();

        machine.run("compose up -d");
        assert_eq!(machine.check_workers(), 4);
        let has_hit_down = interrupt(machine, "down", victim, &mut random);
        assert!(has_hit_up || has_hit_down, "both commands had ended before `{victim}`");
        machine.run("compose down");
        machine.holds_nothing();
    }
}

#[test]
fn docker_leaks_nothing() {
    let machine = Machine::new(Engine::Docker);
    survive_kills(&machine, 4);

    // With live-restore the containers outlast both, and nobody unmounts the volume for those that end meanwhile.
    machine.run("jq '.[\"live-restore\"] = true' /etc/docker/daemon.json >new; mv new /etc/docker/daemon.json; systemctl restart docker");
    machine.run(&format!(
        "compose up -d; engine run -d --name=lost --network=none --mount=src=later,dst=/data,volume-driver=nodeplug,volume-opt=class=fast {IMAGE}
        lost=$(engine inspect --format={{{{.State.Pid}}}} lost)
        systemctl mask --runtime docker.service; systemctl stop docker.socket docker.service
        systemctl kill --kill-whom=main --signal=KILL nodeplug; kill -KILL $lost"
    ));
    machine.awaits(
        "nodeplug get grants >grants; grep -v -q volume-later grants; [ -z \"$(grep volume-later grants)\" ]",
    );
    machine.run("systemctl unmask --runtime docker.service; systemctl start docker");
    assert_eq!(machine.check_workers(), 4);
    machine.run("compose down --volumes");
    machine.holds_nothing();
}

#[test]
fn podman_leaks_nothing() {
    let machine = Machine::new(Engine::Podman);
    survive_kills(&machine, 4);

    // Podman is killed while the runtime works, so it never learns that the container was created.
    machine.run(&format!(
        "nodeplug acquire all --device example.com/gpu=4
        podman run -d --name=forgotten -v app_data:/data --runtime=nodeplug --annotation={REQUEST},wait=1m {IMAGE} &
        until nodeplug get grants | grep -q Waiting; do kill -0 $!; done
        kill -KILL $!; nodeplug release all"
    ));
    machine.awaits(
        "journalctl -u nodeplug | grep \"ended the container $(engine ps -aq --filter name=forgotten)\"",
    );
    machine.holds_nothing();
    machine.run("engine rm forgotten; compose up -d");
    assert_eq!(machine.check_workers(), 4);
}
