//! What the daemon learns about GPUs from NVIDIA's kernel driver, for which a few files stand in.

use std::process::Command;

use serde_json::json;

use crate::jobs::{await_saved, opened_by};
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
    let share = start_with_driver(&mut host);
    (host, share)
}

/// Returns the plugin of [`OTHER`].
fn start_with_driver(host: &mut Host) -> Process {
    host.daemon = None;
    let arguments = ["--mount", "sh", "-ec", WITH_DRIVER, UUID, PROGRAM, &host.flagfile, "serve"];
    host.daemon = Some(Process::spawn(&mut command("unshare", &arguments), &host.scratch("")));
    let share = host.spawn(&["share", OTHER, "/dev/null"]);
    until(|| host.cli(&["get", "devices", OTHER]).stdout.contains("Healthy"));
    share
}

/// Publishes the GPU as a DRA driver does, and returns the slice's path in the API.
fn publish_gpu(host: &Host) -> String {
    let device = json!({ "name": "gpu-0", "attributes": { "uuid": { "string": UUID } } });
    let pool = json!({ "name": POOL, "generation": 1, "resourceSliceCount": 1 });
    let spec = json!({ "driver": DRA, "nodeName": "n1", "pool": pool, "devices": [device] });
    let slices = format!("{DRA_API}/resourceslices");
    host.api().create(&slices, &json!({ "metadata": { "name": "gpus" }, "spec": spec }));
    format!("{slices}/gpus")
}

fn can_a_job_open_the_gpu_unasked(host: &Host) -> bool {
    opened_by(job_without_gpu(host), &[&in_daemons_dev(host, "nvidia0")]) == "nvidia0"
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
    assert!(can_a_job_open_the_gpu_unasked(&host));
    let slice = publish_gpu(&host);
    until(|| !can_a_job_open_the_gpu_unasked(&host));
    host.api().delete(&slice);
    until(|| can_a_job_open_the_gpu_unasked(&host));
}

#[test]
fn after_a_restart_a_dra_drivers_gpu_is_denied_until_a_list_of_slices_lacks_it() {
    let (mut host, share) = host_with_driver();
    publish_gpu(&host);
    await_saved(&host, UUID);
    drop(share);

    // Without an API the slices are never listed, as when a cluster's server is down.
    host.set_flags(&["--node-name=n1", "--api-address=off"]);
    let share = start_with_driver(&mut host);
    assert!(!can_a_job_open_the_gpu_unasked(&host));
    drop(share);

    // The slice is for the node n1.
    host.set_flags(&["--node-name=n2"]);
    let _share = start_with_driver(&mut host);
    until(|| can_a_job_open_the_gpu_unasked(&host));
}

#[test]
fn a_holder_can_open_the_control_files_that_it_makes_though_their_siblings_are_denied() {
    let (host, _share) = host_with_driver();
    // The major number 60 is kept for local use, so no driver has it. The plugin's IDs say nothing of its files.
    let make = |name, major, minor| format!("mknod {} c {major} {minor}", in_daemons_dev(&host, name));
    let first = [make("nvidia9", 195, 9), make("nvidia-uvm", 60, 0)].join("; ");
    Run::of(&mut command("sh", &["-ec", &first])).succeeds();
    let files = [("a", "/dev/nvidia9"), ("b", "/dev/nvidia-uvm")];
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b", "c"]).with_files(&files));

    let later = [("nvidia-modeset", 195, 254), ("nvidia-uvm-tools", 60, 1), ("nvidia8", 195, 8)];
    let steps = later.map(|(name, major, minor)| {
        format!("{}; head -c0 {}", make(name, major, minor), in_daemons_dev(&host, name))
    });
    let [a, b] = ["a", "b"].map(|id| format!("--device-id={GPU}={id}"));
    let job = host.cli(&["run", &a, &b, "--", "sh", "-c", &steps.join("; ")]);
    let denied: Vec<_> = job.stderr.lines().filter(|line| line.contains("not permitted")).collect();
    assert!(matches!(denied[..], [only] if only.contains("nvidia8")), "{job:?}");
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
