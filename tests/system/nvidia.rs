//! What the daemon learns about GPUs from NVIDIA's kernel driver, for which a few files stand in.

use std::process::Command;

use serde_json::json;

use crate::jobs::opened_by;
use crate::support::api::DRA_API;
use crate::support::dra::{DRA, POOL};
use crate::support::*;

const UUID: &str = "GPU-1b7e40c2-93d5-4f6a-8c21-5e0d7a9b3f14";
const OTHER: &str = "example.com/other";

/// Runs its arguments with a `/dev` and a `/proc/driver` of their own. The GPU has the number of `/dev/full`.
const WITH_DRIVER: &str = r#"
    mount -t tmpfs none /proc/driver
    printf 'GPU UUID: %s\nDevice Minor: 0\n' "$0" | install -D /dev/stdin /proc/driver/nvidia/gpus/0/information
    mount -t tmpfs none /dev
    mknod /dev/null c 1 3
    mknod /dev/urandom c 1 9
    mknod /dev/nvidia0 c 1 7
    exec "$@""#;

/// Its daemon sees one GPU, and offers [`OTHER`] too.
fn host_with_driver() -> (Host, Process) {
    let mut host = Host::stopped(&["--node-name=n1"]);
    let arguments = ["--mount", "sh", "-ec", WITH_DRIVER, UUID, PROGRAM, &host.flagfile, "serve"];
    host.daemon = Some(Process::spawn(&mut command("unshare", &arguments), &host.scratch("")));
    let share = host.spawn(&["share", OTHER, "/dev/null"]);
    until(|| host.cli(&["get", "devices", OTHER]).stdout.contains("Healthy"));
    (host, share)
}

/// The path at which we find a file of the daemon's own `/dev`.
fn in_daemons_dev(host: &Host, name: &str) -> String {
    format!("/proc/{}/root/dev/{name}", host.daemon().pid())
}

fn job_without_gpu(host: &Host) -> Command {
    host.command(&["run", &format!("--device={OTHER}=1"), "--wait=30s"])
}

#[test]
fn a_dra_drivers_gpu_is_denied_to_other_jobs_for_as_long_as_it_is_published() {
    let (host, _share) = host_with_driver();
    let gpu = in_daemons_dev(&host, "nvidia0");
    let opened = || opened_by(job_without_gpu(&host), &[&gpu]);
    assert_eq!(opened(), "nvidia0");

    let device = json!({ "name": "gpu-0", "attributes": { "uuid": { "string": UUID } } });
    let pool = json!({ "name": POOL, "generation": 1, "resourceSliceCount": 1 });
    let spec = json!({ "driver": DRA, "nodeName": "n1", "pool": pool, "devices": [device] });
    let slices = format!("{DRA_API}/resourceslices");
    host.api().create(&slices, &json!({ "metadata": { "name": "gpus" }, "spec": spec }));
    eventually(opened, String::is_empty);

    host.api().delete(&format!("{slices}/gpus"));
    eventually(opened, |files| files == "nvidia0");
}

#[test]
fn a_job_can_open_a_control_file_that_has_appeared_since_its_start() {
    let (host, _share) = host_with_driver();
    let slices = [0, 1].map(|number| format!("{UUID}::{number}"));
    // By default, the reply of NVIDIA's plugin names no file.
    let plugin = Fake::device(GPU, &[&slices[0], &slices[1]]).allocating(Default::default());
    let _plugin = host.plug("gpu", plugin);
    let control = in_daemons_dev(&host, "nvidia-uvm");
    let script = host.script("../job", &format!("await go; : <{control} && echo opened"));
    let mut job = host.spawn(&["run", "first", &gpus(1), "--", script.to_str().unwrap()]);
    host.grant_is("first", "Ready");

    Run::of(&mut command("mknod", &[&control, "c", "1", "5"])).succeeds();
    host.text(&["acquire", "second", &gpus(1)]);
    host.touch("go");
    assert_eq!(job.exit_code(), Some(0));
    job.says("opened");
}
