//! Who reaches the API, and where.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{MAPS, config_map};
use crate::support::*;

fn address_of(api: &ApiClient) -> SocketAddr {
    api.url.trim_start_matches("https://").parse().unwrap()
}

#[test]
fn nothing_is_answered_without_the_token_and_only_the_daemons_user_has_it() {
    let host = Host::running(&["--log-level=trace"]);
    let api = host.api();
    api.create(MAPS, &config_map("private", "hunter22"));
    for token in ["", "wrong", &api.token[1..], &api.token.to_uppercase()] {
        let mut stranger = api.clone();
        stranger.token = token.to_owned();
        for path in ["/version", "/healthz", "/apis", "/no/such/path", MAPS] {
            let (code, answer) = stranger.send("GET", path, &Value::Null);
            assert_eq!((code, &answer["message"]), (401, &json!("Unauthorized")), "{path}");
        }
    }
    let mut plain = send(address_of(&api), b"GET /version HTTP/1.1\r\nHost: test\r\n\r\n");
    let mut answer = Vec::new();
    let _ = std::io::Read::read_to_end(&mut plain, &mut answer);
    assert!(!answer.starts_with(b"HTTP"));

    assert!(address_of(&api).ip().is_loopback());
    for file in [host.kubeconfig(), host.scratch("state/api.json")] {
        assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
    }
    let shown = host.daemon().output() + &host.text(&["status", "-o", "json"]);
    assert!(!shown.contains(&api.token) && !shown.contains("hunter22"));
    assert_eq!(host.json(&["status"])["api"]["unserved"], json!([]));
}

#[test]
fn a_client_outlasts_restarts_and_the_api_moves_only_if_its_port_is_taken() {
    let mut host = Host::running(&[]);
    let first = host.api();
    let node_uid = |api: &ApiClient| api.get("/api/v1/nodes")["items"][0]["metadata"]["uid"].clone();
    let uid = node_uid(&first);
    let kubeconfig = fs::read(host.kubeconfig()).unwrap();
    host.daemon = None;
    fs::remove_dir_all(host.scratch("run")).unwrap();
    // Another test may take the port in this moment, so it is held for as long as possible.
    drop(eventually(|| TcpListener::bind(address_of(&first)).ok(), Option::is_some));
    host.start();
    assert_eq!((fs::read(host.kubeconfig()).unwrap(), node_uid(&first)), (kubeconfig.clone(), uid.clone()));
    fs::remove_file(host.kubeconfig()).unwrap();
    until(|| fs::read(host.kubeconfig()).is_ok_and(|now| now == kubeconfig));

    host.daemon = None;
    let _other = eventually(|| TcpListener::bind(address_of(&first)).ok(), Option::is_some);
    let mut fixed = host.spawn(&["serve", &format!("--api-address={}", address_of(&first))]);
    assert_eq!(fixed.exit_code(), Some(1));
    assert_mentions(fixed.output(), &["cannot listen on", "choose another --api-address"]);
    host.start();
    host.daemon().says("the API moves");
    assert!(host.api().url != first.url && node_uid(&host.api()) == uid);
}

#[test]
fn it_listens_on_loopback_or_not_at_all() {
    for address in ["0.0.0.0:0", ":6443", "192.0.2.1:6443", "[::]:0"] {
        Host::stopped(&[])
            .cli(&["serve", &format!("--api-address={address}")])
            .fails(2, &["a loopback address"]);
    }
    let host = Host::running(&["--api-address=off"]);
    assert!(!host.kubeconfig().exists() && host.json(&["status"])["api"].is_null());
    host.cli(&["get", "deviceclasses"]).fails(1, &["--api-address=off"]);
}

#[test]
fn what_is_not_served_shows_in_status_with_the_clients_name() {
    let host = Host::running(&[]);
    let api = host.api();
    assert_eq!(api.get("/api/v1/pods?fieldSelector=spec.nodeName%3Dn1")["items"], json!([]));
    let requests = [
        ("GET", "/apis/apps/v1/namespaces/team/deployments/secret-name"),
        ("GET", "/apis/apps/v1/namespaces/default/deployments/other"),
        ("POST", "/api/v1/namespaces/default/pods"),
        ("POST", "/api/v1/nodes"),
        ("GET", "/logs/%1b[2J"),
    ];
    for (method, path) in requests {
        let (code, answer) = api.send(method, path, &Value::Null);
        assert_eq!(
            (code, &answer["kind"], &answer["reason"]),
            (404, &json!("Status"), &json!("NotFound")),
            "{path}"
        );
    }
    assert_eq!(api.raw("PATCH", &format!("{MAPS}/a"), "application/apply-patch+yaml", b"{}").0, 415);
    assert!(api.get(&format!("{MAPS}/missing")).is_null());

    let status = host.text(&["status"]);
    let lines = [
        "get apps/v1 deployments, asked by tester (2 so far)",
        "create v1 pods",
        "create v1 nodes",
        "server-side apply",
    ];
    assert_mentions(&status, &lines);
    assert!(status.matches("Not served:").count() == 5 && !status.contains("secret-name"), "{status}");
}

#[test]
fn a_service_accounts_watch_ends_with_its_token() {
    let host = Host::running(&[]);
    let mut pod = host.api();
    pod.token = "holder.secret".to_owned();
    let rules = json!([{ "apiGroups": [""], "resources": ["configmaps"], "verbs": ["watch"] }]);
    let digest = hex::encode(Sha256::digest(&pod.token));
    let file = host.scratch("run/accounts/holder");
    fs::create_dir(host.scratch("run/accounts")).unwrap();
    fs::write(
        &file,
        json!({ "token_digest": digest, "account": { "name": "a/b", "rules": rules } }).to_string(),
    )
    .unwrap();
    assert_eq!(pod.send("GET", MAPS, &Value::Null).0, 403);

    let mut events = pod.watch(&format!("{MAPS}?"));
    host.api().create(MAPS, &config_map("first", ""));
    assert_eq!(events.next().unwrap()["object"]["metadata"]["name"], "first");
    fs::remove_file(file).unwrap();
    host.api().create(MAPS, &config_map("second", ""));
    assert_eq!(events.next(), None);
    assert_eq!(pod.send("GET", MAPS, &Value::Null).0, 401);
}
