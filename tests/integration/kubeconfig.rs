//! Kubeconfig files as users write them, and exec plugins that fail.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// Nothing is sent there: each test fails or ends before a request.
const SERVER: &str = "https://127.0.0.1:1";

#[test]
fn a_file_as_kubectl_writes_it_is_read_however_it_was_saved() {
    let host = Host::stopped(&[]);
    let clean = "# Mine.\napiVersion: v1\nclusters:\n- cluster:\n    server: https://127.0.0.1:1/ \n    certificate-authority: ca.crt\n  name: one\n\n\
        contexts:\n- context:\n    cluster: one\n    namespace: x\n    user: me\n  name: only\ncurrent-context: \"\"\n\
        kind: Config\npreferences: {}\nusers:\n- name: me\n  user:\n    tokenFile: token\n    as-user-extra: null\n";
    make_certificate(&host.scratch(""), "ca", "127.0.0.1");
    fs::write(host.scratch("token"), "\u{feff}abc\r\n").unwrap();
    for text in
        [clean.to_owned(), format!("\u{feff}{}", clean.replace('\n', "\r\n")), format!("---\n{clean}\n---\n")]
    {
        fs::write(host.scratch("config"), text).unwrap();
        let flag = format!("--kubeconfig={}", host.scratch("config").display());
        assert_mentions(
            host.text(&["validate", &flag, "--node-name=N1"]),
            &["cluster at https://127.0.0.1:1, as the node n1"],
        );
        host.cli(&["validate", &flag, "--node-name=n_1"]).fails(2, &["with '-' or '.' between them"]);
        host.cli(&["validate", &flag, &format!("--node-name={}", "n".repeat(253))])
            .fails(1, &["cannot name a Node"]);
    }
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_its_cause() {
    let host = Host::stopped(&[]);
    let (plain, secret) = (absent_cluster(), json!({ "token": "hunter2" }));
    let exec = |more: &str, value: &str| json!({ "exec": { "apiVersion": "client.authentication.k8s.io/v1", "command": "a", more: value } });
    let cases = [
        (json!({}), &secret, "missing field `server`"),
        (json!({ "server": "ftp://a" }), &secret, "not a plain URL"),
        (json!({ "server": "https://me:hunter2@127.0.0.1" }), &secret, "not a plain URL"),
        (json!({ "server": "http://127.0.0.1:1" }), &secret, "in the clear"),
        (json!({ "server": SERVER, "certificate-authority": "gone.crt" }), &secret, "gone.crt: No such file"),
        (json!({ "server": SERVER, "certificate-authority": "/dev/zero" }), &secret, "not a regular file"),
        (json!({ "server": SERVER, "certificate-authority-data": "-----BEGIN" }), &secret, "not base64"),
        (json!({ "server": SERVER, "certificate-authority-data": "YQ==" }), &secret, "no certificate in PEM"),
        (
            json!({ "server": SERVER, "tls-server-name": "other" }),
            &secret,
            "tls-server-name is not supported",
        ),
        (
            json!({ "server": SERVER, "insecure-skip-tls-verify": true, "proxy-url": "socks5://127.0.0.1:1" }),
            &secret,
            "proxy-url",
        ),
        (plain.clone(), &json!({ "username": "me", "password": "hunter2" }), "username is not supported"),
        (plain.clone(), &json!({ "token": "hunter2 hunter2" }), "one word"),
        (plain.clone(), &json!({ "token": ["hunter2"] }), "not a string"),
        (plain.clone(), &json!({ "client-key-data": "YQ==" }), "give both"),
        (plain.clone(), &exec("interactiveMode", "Always"), "no terminal"),
        (plain.clone(), &exec("apiVersion", "v0"), "exec.apiVersion"),
        (plain, &Value::Null, "no fields under `user:`"),
    ];
    for (cluster, user, cause) in cases {
        let flag = write_kubeconfig(&host.scratch("config"), cluster, user.clone());
        let run = host.cli(&["validate", &flag]);
        run.fails(1, &["the kubeconfig", "config", cause]);
        assert!(!run.stderr.contains("hunter2"), "{run:?}");
    }
    let mut daemon = host.spawn(&["serve", "--kubeconfig", host.scratch("absent").to_str().unwrap()]);
    assert_eq!(daemon.exit_code(), Some(1));
    assert_mentions(daemon.output(), &["absent", "No such file"]);
}

#[test]
fn the_systems_authorities_are_needed_only_for_tls() {
    let host = Host::stopped(&[]);
    let validate =
        |cluster| host.command(&["validate", &write_kubeconfig(&host.scratch("config"), cluster, json!({}))]);
    Run::of(&mut validate(json!({ "server": "http://127.0.0.1:1" }))).succeeds();
    make_certificate(&host.scratch(""), "ca", "127.0.0.1");
    for cluster in [
        json!({ "server": SERVER }),
        json!({ "server": SERVER.to_uppercase() }),
        json!({ "server": "http://127.0.0.1:1", "proxy-url": SERVER }),
    ] {
        let mut command = validate(cluster);
        Run::of(&mut command).fails(1, &["the system's certificate authorities", "install them"]);
        Run::of(command.env("SSL_CERT_FILE", host.scratch("ca.crt"))).succeeds();
    }
}

#[test]
fn an_exec_plugin_that_fails_costs_only_the_cluster() {
    let cases = [
        ("/no/such/program", "", "cannot start it: No such file or directory (os error 2); ask Ops"),
        ("sh", "exit 3", "exit status: 3"),
        ("sh", "echo hunter2", "printed no ExecCredential"),
        ("sh", "yes", "printed over 4 MiB"),
    ];
    for (program, script, cause) in cases {
        let mut host = Host::stopped(&[]);
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1beta1", "command": program, "args": ["-c", script], "installHint": "ask Ops",
        });
        host.start_with(&[&write_kubeconfig(
            &host.scratch("config"),
            absent_cluster(),
            json!({ "exec": exec }),
        )]);
        let status = eventually(|| host.text(&["status"]), |status| status.contains(cause));
        assert!(!status.contains("hunter2"));
        let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
        host.acquire("job", 1);
    }
}
