//! `serve --trace`.

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::device_plugin::ContainerAllocateResponse;
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn traced(host: &Host, message: &str, status: &str) -> Value {
    let look = || {
        let log = host.daemon().output();
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.find(|line| line["message"] == message && line["status"].as_str().unwrap_or_default() == status)
    };
    eventually(look, Option::is_some).unwrap()
}

#[test]
fn a_reload_switches_it_on_and_off_whatever_the_log_level() {
    let quiet = ["--log-format=json", "--log-level=error"];
    let host = Host::running(&quiet);
    host.set_flags(&[&quiet[..], &["--trace"]].concat());
    assert_eq!(host.text(&["reload"]), "Applied --trace.\n");
    let reply = ContainerAllocateResponse {
        envs: [("KEY".into(), "hunter2".into())].into(),
        annotations: [("a".into(), "hunter2".into())].into(),
        ..Default::default()
    };
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a@1"]).allocating(reply));
    host.acquire("job", 1);

    let allocate = traced(&host, "called Allocate", "OK");
    assert!(allocate["ms"].as_f64().unwrap() > 0.0 && allocate["socket"] == json!(host.registry("gpu")));
    assert_eq!(allocate["request"], json!({"container_requests": [{"device_ids": ["a"]}]}));
    assert_eq!(
        allocate["reply"],
        json!({"container_responses": [{"envs": {"KEY": "***"}, "annotations": {"a": "***"}}]})
    );
    let device = json!({"id": "a", "health": "Healthy", "topology": {"nodes": [{"id": 1}]}});
    assert_eq!(traced(&host, "heard from ListAndWatch", "")["reply"], json!({"devices": [device]}));
    assert!(traced(&host, "served Acquire", "OK")["reply"].is_null());
    assert!(!host.daemon().output().contains("hunter2"));

    host.set_flags(&quiet);
    host.text(&["reload"]);
    host.text(&["release", "job"]);
    host.set_flags(&[&quiet[..], &["--trace=true"]].concat());
    host.text(&["reload"]);
    host.register("gpu", "none.sock", "v1beta1").unwrap_err();
    assert_mentions(&traced(&host, "served Register", "UNKNOWN")["error"], &["DOMAIN/NAME"]);
    assert!(!host.daemon().output().contains("served Release"));
}

#[test]
fn secrets_are_hidden_even_where_a_driver_repeats_them() {
    let names =
        "parameters: {csi.storage.k8s.io/secret-name: key, csi.storage.k8s.io/secret-namespace: default}";
    let class = class("fast", &format!("mountOptions: [pass=swordfish], {names}"));
    // The second makes a request too large to be kept.
    for password in ["hunter2".to_owned(), "hunter2".repeat(3000)] {
        let host = Host::running(&["--trace", "--log-format=json"]);
        let driver = host.plug_driver(Traits::default());
        driver.upset("CreateVolume", Moment::Before, Fault::Fail(Code::INVALID_ARGUMENT));
        host.apply(&(secret("key", &password) + &class + &claim("data", "1Gi", "storageClassName: fast")))
            .succeeds();
        let call = traced(&host, "called CreateVolume", "INVALID_ARGUMENT");
        assert_mentions(&call["error"], &["***"]);
        assert!(call["request"]["secrets"] == json!({"password": "***"}) || password.len() > 7, "{call}");
        let log = host.daemon().output();
        let mut trace = log.lines().filter(|line| line.contains(r#""level":"trace""#));
        assert_eq!(trace.find(|line| line.contains("hunter2") || line.contains("swordfish")), None);
    }
}
