//! What a grant's CDI spec carries.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use nodeplug::rpc::protos::device_plugin::{CdiDevice, ContainerAllocateResponse as Reply, Mount};
use serde_json::json;

use crate::support::*;

/// Acquires `job` from a plugin that gives this reply, and returns the warnings.
fn acquire_from(host: &Host, reply: Reply) -> (Fake, String) {
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]).allocating(reply));
    let run = host.cli(&["acquire", "job", &gpus(1)]);
    assert_eq!(run.stdout, "nodeplug.local/grant=job\n", "{run:?}");
    (plugin, run.stderr)
}

fn pairs(pairs: &[(&str, &str)]) -> std::collections::HashMap<String, String> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// Adds the mode and the group of the device's file on the host.
fn node(mut fields: serde_json::Value) -> serde_json::Value {
    let file = fs::metadata(fields.get("hostPath").unwrap_or(&fields["path"]).as_str().unwrap()).unwrap();
    fields["fileMode"] = (file.mode() & 0o777).into();
    fields["gid"] = file.gid().into();
    fields
}

fn mount_of(source: &str, read_only: bool) -> Mount {
    Mount { host_path: source.into(), container_path: "/opt".into(), read_only, ..Default::default() }
}

fn naming(device: &str) -> Reply {
    Reply { cdi_devices: vec![CdiDevice { name: device.into(), ..Default::default() }], ..Default::default() }
}

fn write_vendor_spec(host: &Host, file: &str, text: &str) {
    fs::create_dir_all(host.scratch("vendor")).unwrap();
    fs::write(host.scratch("vendor/draft"), text).unwrap();
    fs::rename(host.scratch("vendor/draft"), host.scratch("vendor").join(file)).unwrap();
}

#[test]
fn a_plain_reply_gives_a_spec_of_the_oldest_version() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("job", 1);
    let spec = host.spec("job");
    let id = &host.edits("job")["hooks"][0]["args"][4];
    let hook = json!({
        "hookName": "createRuntime",
        "path": fs::canonicalize(&host.program).unwrap(),
        "args": ["nodeplug", "oci-hook", format!("--run-dir={}", host.scratch("run").display()), "job", id],
    });
    let edits = json!({"env": ["IDS=a"], "deviceNodes": [node(json!({"path": "/dev/null", "permissions": "rw"}))], "hooks": [hook]});
    let devices = json!([{"name": "job", "containerEdits": edits}]);
    assert_eq!(spec, json!({"cdiVersion": "0.3.0", "kind": "nodeplug.local/grant", "devices": devices}));

    let file = host.scratch("cdi/nodeplug.local-grant_job.json");
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
    fs::remove_dir_all(host.scratch("cdi")).unwrap();
    eventually(|| host.spec("job"), |restored| *restored == spec);
}

#[test]
fn a_vendors_keys_count_in_any_case() {
    let host = Host::running(&[]);
    let spec = "CDIVersion: 0.7.0\nKind: vendor.com/gpu\nContainerEdits: {Env: [ALL=1]}\n\
        devices: [{name: 0, containeredits: {additionalGIDs: [44], ENV: [ONE=1], deviceNodes: [{Path: /dev/zero}]}}]\n";
    write_vendor_spec(&host, "gpu.yaml", spec);
    let _plugin = acquire_from(&host, naming("vendor.com/gpu=0"));
    let edits = host.edits("job");
    assert_eq!(
        json!([edits["env"], edits["deviceNodes"][0]["path"]]),
        json!([["ALL=1", "ONE=1"], "/dev/zero"])
    );
}

#[test]
fn links_directories_and_mounts_are_carried_as_cri_runtimes_take_them() {
    let mut host = Host::running(&[]);
    let [link, source] = ["link", "not/there"].map(|name| host.scratch(name).display().to_string());
    symlink("/dev/zero", &link).unwrap();
    let mount = mount_of(&source, false);
    let devices = vec![device_spec(&link, "/dev/gpu"), device_spec("/dev/pts", "/dev/many")];
    let (_plugin, warnings) =
        acquire_from(&host, Reply { devices, mounts: vec![mount], ..Default::default() });

    let edits = host.edits("job");
    let nodes = edits["deviceNodes"].as_array().unwrap();
    assert_eq!(nodes[0], node(json!({"path": "/dev/gpu", "hostPath": "/dev/zero", "permissions": "rw"})));
    assert!(nodes.contains(&node(
        json!({"path": "/dev/many/ptmx", "hostPath": "/dev/pts/ptmx", "permissions": "rw"})
    )));
    assert_eq!(
        edits["mounts"],
        json!([{"hostPath": source, "containerPath": "/opt", "options": ["rbind", "rprivate", "rw"]}])
    );
    assert!(host.scratch("not/there").is_dir());
    assert_eq!((&host.spec("job")["cdiVersion"], &*warnings), (&json!("0.5.0"), ""));

    // The source may be a file that its plugin will make again.
    fs::remove_dir(&source).unwrap();
    host.start();
    assert_mentions(&host.get("grants")[0]["warnings"], &["the mount source"]);
    fs::write(&source, "").unwrap();
    host.grant("job", |grant| grant["warnings"] == json!([]));
}

#[test]
fn a_link_that_share_offers_is_followed_when_it_changes() {
    let host = Host::running(&[]);
    let [link, draft] = ["by-id", "draft"].map(|name| host.scratch(name));
    symlink("/dev/zero", &link).unwrap();
    let _share = host.spawn(&["share", GPU, link.to_str().unwrap()]);
    host.text(&["acquire", "job", &gpus(1), "--wait"]);
    assert_eq!(host.edits("job")["deviceNodes"][0]["hostPath"], "/dev/zero");
    symlink("/dev/null", &draft).unwrap();
    fs::rename(draft, link).unwrap();
    eventually(|| host.edits("job"), |edits| edits["deviceNodes"][0]["hostPath"] == "/dev/null");
}

#[test]
fn what_cannot_be_carried_draws_a_warning() {
    let null = || Reply { devices: vec![device_spec("/dev/null", "")], ..Default::default() };
    let cases = [
        (
            Reply { envs: pairs(&[("NVIDIA_VISIBLE_DEVICES", "GPU-1")]), ..Default::default() },
            "--device-list-strategy=cdi-cri",
        ),
        (Reply { envs: pairs(&[("A", "1")]), ..Default::default() }, "only environment variables"),
        (Reply::new(), "nothing for a container"),
        (
            Reply { annotations: pairs(&[("vendor/mode", "fast")]), ..null() },
            "cannot carry annotations (vendor/mode)",
        ),
        (Reply { envs: pairs(&[("A=\x1b[2J", "1")]), ..null() }, "is not valid"),
        (Reply { devices: vec![device_spec("/dev/absent", "")], ..null() }, "the device /dev/absent"),
        (
            Reply {
                devices: vec![device_spec("/dev/null", ""), device_spec("/dev/zero", "/dev/null")],
                ..null()
            },
            "conflicts",
        ),
    ];
    for (reply, warning) in cases {
        let host = Host::running(&[]);
        let (_plugin, warnings) = acquire_from(&host, reply);
        assert_mentions(&warnings, &["warning: ", "example.com/gpu: ", warning]);
        assert!(!warnings.contains('\x1b'));
        assert_mentions(host.text(&["get", "grant", "job"]), &[warning]);
    }
}

#[test]
fn nvidias_default_reply_gets_the_gpus_of_the_toolkits_spec_once_there_is_one() {
    let host = Host::running(&[]);
    let reply = Reply { envs: pairs(&[("NVIDIA_VISIBLE_DEVICES", "GPU-1")]), ..Default::default() };
    let (_plugin, warnings) = acquire_from(&host, reply);
    assert_mentions(warnings, &["nvidia-ctk cdi generate"]);
    let spec =
        "{kind: nvidia.com/gpu, containerEdits: {env: [NVIDIA_VISIBLE_DEVICES=void, COMMON=1]}, devices: [
        {name: GPU-0, containerEdits: {deviceNodes: [{path: /dev/full}]}},
        {name: GPU-1, containerEdits: {deviceNodes: [{path: /dev/zero}]}}]}";
    write_vendor_spec(&host, "nvidia.yaml", spec);
    let edits = eventually(|| host.edits("job"), |edits| !edits["deviceNodes"].is_null());
    assert_eq!(edits["deviceNodes"], json!([node(json!({"path": "/dev/zero"}))]));
    assert_eq!(edits["env"], json!(["NVIDIA_VISIBLE_DEVICES=GPU-1", "COMMON=1"]));
    eventually(|| host.text(&["get", "grant", "job"]), |shown| !shown.contains("nvidia-ctk"));
}

#[test]
fn devices_named_in_the_field_and_in_annotations_are_copied_and_followed() {
    let host = Host::running(&[]);
    let vendor = |library: &str| {
        format!(
            "\u{feff}# Generated.\r\ncdiVersion: 0.5.0\r\nkind: vendor.com/gpu\r\n\r\ndevices:\r\n\
             - name: \"0\"\r\n  containerEdits: {{deviceNodes: [{{path: /dev/zero, fileMode: 0666}}]}}\r\n\
             - name: \"1\"\r\n  containerEdits: {{env: [ONE=1], hooks: null, mounts: }}\r\n\
             - name: \"2\"\r\n  containerEdits: {{env: [TWO=2]}}\r\n\
             containerEdits:\r\n  hooks: [{{hookName: createContainer, path: /bin/vendor}}]\r\n  \
             mounts: [{{hostPath: {library}, containerPath: /lib/gpu.so}}]\r\n"
        )
    };
    write_vendor_spec(&host, "gpu.yaml", &vendor("/lib/gpu.so.1"));
    write_vendor_spec(&host, "broken.json", "{");
    let annotations = pairs(&[("cdi.k8s.io/vendor", "vendor.com/gpu=1, vendor.com/gpu=0")]);
    let (_plugin, warnings) = acquire_from(&host, Reply { annotations, ..naming("vendor.com/gpu=0") });

    let edits = host.edits("job");
    assert_eq!(
        json!([warnings, edits["env"], edits["deviceNodes"], edits["mounts"][0]["hostPath"]]),
        json!(["", ["ONE=1"], [node(json!({"path": "/dev/zero"}))], "/lib/gpu.so.1"])
    );
    assert_eq!(
        edits["hooks"].as_array().unwrap()[1..],
        [json!({"hookName": "createContainer", "path": "/bin/vendor"})]
    );

    write_vendor_spec(&host, "gpu.yaml", &vendor("/lib/gpu.so.2"));
    eventually(|| host.edits("job"), |edits| edits["mounts"][0]["hostPath"] == "/lib/gpu.so.2");
}

#[test]
fn a_device_that_no_spec_defines_keeps_the_grant_unready_until_one_does() {
    let host = Host::running(&[]);
    write_vendor_spec(&host, "gpu.json", "{\"kind\": ");
    let (_plugin, warnings) = acquire_from(&host, naming("vendor.com/gpu=0"));
    assert_mentions(warnings, &["no spec defines the CDI device vendor.com/gpu=0", "gpu.json"]);
    assert_mentions(host.text(&["status"]), &["grant job: containers cannot start"]);
    host.grant_is("job", "Preparing");
    host.cli(&["wait", "job", "--timeout=0s"]).fails(1, &["vendor.com/gpu=0"]);

    let edits = json!({"deviceNodes": [{"path": "/dev/zero", "fileMode": 0o660, "gid": 44}], "additionalGids": [44, 45]});
    let spec = json!({"kind": "vendor.com/gpu", "devices": [{"name": "0", "containerEdits": edits}]});
    write_vendor_spec(&host, "gpu.json", &spec.to_string());
    host.text(&["wait", "job"]);
    assert_eq!(
        (&host.spec("job")["cdiVersion"], &host.edits("job")["additionalGids"]),
        (&json!("0.7.0"), &json!([44]))
    );
    assert_mentions(&host.get("grants")[0]["warnings"], &["CDI 0.7.0"]);
}

#[test]
fn a_spec_that_cannot_be_written_leaves_nothing_reserved() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    fs::remove_dir_all(host.scratch("cdi")).unwrap();
    fs::write(host.scratch("cdi"), "in the way").unwrap();
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["cannot write", "nodeplug.local-grant_job.json"]);
    host.holds_nothing();
}

#[test]
fn a_vendors_stale_numbers_and_needless_group_are_left_out() {
    let host = Host::running(&[]);
    let stale = json!({"path": "/dev/zero", "type": "b", "major": 1, "minor": 7});
    let devices = json!([{"name": "0", "containerEdits": {"deviceNodes": [stale], "additionalGids": [44]}}]);
    write_vendor_spec(&host, "gpu.json", &json!({"kind": "vendor.com/gpu", "devices": devices}).to_string());
    let (_plugin, warnings) = acquire_from(&host, naming("vendor.com/gpu=0"));
    assert_eq!(host.edits("job")["deviceNodes"], json!([node(json!({"path": "/dev/zero"}))]));
    assert_eq!((&host.spec("job")["cdiVersion"], &*warnings), (&json!("0.3.0"), ""));
}

#[test]
fn a_missing_file_keeps_the_grant_unready_and_gets_no_directory_in_its_place() {
    for (name, read_only) in [("libaccel.so.1", true), ("accel-smi", true), ("accel.sock", false)] {
        let host = Host::running(&[]);
        let source = host.scratch(name);
        let reply =
            Reply { mounts: vec![mount_of(source.to_str().unwrap(), read_only)], ..Default::default() };
        let (_plugin, warnings) = acquire_from(&host, reply);
        assert_mentions(warnings, &["containers cannot start", name]);
        assert!(!source.exists());
        host.grant_is("job", "Preparing");
        fs::write(&source, "").unwrap();
        host.grant_is("job", "Ready");
    }
}
