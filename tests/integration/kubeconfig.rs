//! Kubeconfig files as users write them, and exec plugins that fail.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::support::*;

/// Nothing is sent there: each test fails or ends before a request.
const SERVER: &str = "https://127.0.0.1:1";

#[test]
fn a_file_as_kubectl_writes_it_is_read_however_it_was_saved() {
    let host = Host::stopped(&[]);
    let clean = "# Mine.\napiVersion: v1\nclusters:\n- cluster:\n    server: https://127.0.0.1:1/ \n    certificate-authority: ca.crt\n  name: one\n\n\
        contexts:\n- context:\n    cluster: one\n    namespace: x\n    user: me\n  name: only\ncurrent-context: \"\"\n\
        kind: Config\npreferences: {}\nusers:\n- name: me\n  user:\n    tokenFile: token\n    as: ''\n    as-uid: null\n    as-groups: []\n    as-user-extra: {}\n";
    make_certificate(&host.scratch(""), "ca", "127.0.0.1");
    fs::write(host.scratch("token"), "\u{feff}abc\r\n").unwrap();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for text in
        [clean.into(), utf16(&windows), windows.into_bytes(), format!("---\n{clean}\n---\n").into_bytes()]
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
fn what_kubectl_connects_with_is_taken() {
    let host = Host::stopped(&[]);
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "command": "a", "args": [null], "env": [{ "name": "A" }],
    });
    let unused = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": "a", "interactiveMode": "Always" });
    let through =
        |proxy: &str| json!({ "server": SERVER, "insecure-skip-tls-verify": true, "proxy-url": proxy });
    let cases = [
        (absent_cluster(), Value::Null, SERVER),
        (absent_cluster(), json!({ "token": "t", "tokenFile": "gone" }), SERVER),
        (absent_cluster(), json!({ "exec": exec }), SERVER),
        (absent_cluster(), json!({ "token": "t", "exec": unused }), SERVER),
        (through("socks5://127.0.0.1:1"), json!({}), SERVER),
        (through("HTTP://127.0.0.1:1"), json!({}), SERVER),
        (json!({ "server": "127.0.0.1:1" }), json!({}), "http://127.0.0.1:1"),
        (json!({ "server": "127.0.0.1:1", "insecure-skip-tls-verify": true }), json!({}), SERVER),
    ];
    for (cluster, user, url) in cases {
        let flag = write_kubeconfig(&host.scratch("config"), cluster, user);
        assert_mentions(host.text(&["validate", &flag]), &[&format!("cluster at {url},")]);
    }
}

/// Returns the first caller, and the daemon.
fn call_of(cluster: impl Fn(String) -> Value) -> (BufReader<TcpStream>, Host) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let cluster = cluster(listener.local_addr().unwrap().to_string());
    let mut host = Host::stopped(&[]);
    host.start_with(&[&write_kubeconfig(&host.scratch("config"), cluster, json!({ "token": "hunter2" }))]);
    listener.set_nonblocking(true).unwrap();
    let (caller, _) = eventually(|| listener.accept(), Result::is_ok).unwrap();
    caller.set_read_timeout(Some(PATIENCE)).unwrap();
    (BufReader::new(caller), host)
}

#[test]
fn a_server_without_tls_gets_no_credentials() {
    let (caller, _host) = call_of(|address| json!({ "server": format!("http://{address}") }));
    let head: String = caller.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head.contains("nodeplug/") && !head.contains("hunter2"), "{head}");
}

#[test]
fn a_socks_proxy_is_given_the_servers_name() {
    let (mut caller, _host) = call_of(
        |address| json!({ "server": "https://api.invalid", "insecure-skip-tls-verify": true, "proxy-url": format!("socks5://{address}") }),
    );
    let mut greeting = [0; 3];
    caller.read_exact(&mut greeting).unwrap();
    caller.get_mut().write_all(&[5, 0]).unwrap();
    let mut request = [0; 16];
    caller.read_exact(&mut request).unwrap();
    assert_eq!(&request, b"\x05\x01\x00\x03\x0bapi.invalid");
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
        (json!({ "server": "https://127.0.0.1:1#a" }), &secret, "not a plain URL"),
        (json!({ "server": SERVER, "certificate-authority": "gone.crt" }), &secret, "gone.crt: No such file"),
        (json!({ "server": SERVER, "certificate-authority": "/dev/zero" }), &secret, "not a regular file"),
        (json!({ "server": SERVER, "certificate-authority-data": "-----BEGIN" }), &secret, "not base64"),
        (json!({ "server": SERVER, "certificate-authority-data": "YQ==" }), &secret, "no certificate in PEM"),
        (
            json!({ "server": SERVER, "tls-server-name": "other:443" }),
            &secret,
            "tls-server-name is no host name",
        ),
        (
            json!({ "server": SERVER, "insecure-skip-tls-verify": true, "proxy-url": "ftp://127.0.0.1:1" }),
            &secret,
            "proxy-url",
        ),
        (plain.clone(), &json!({ "username": "me", "password": "hunter2" }), "username is not supported"),
        (plain.clone(), &json!({ "token": "hunter2 hunter2" }), "one word"),
        (plain.clone(), &json!({ "token": ["hunter2"] }), "not a string"),
        (plain.clone(), &json!({ "client-key-data": "YQ==" }), "give both"),
        (plain.clone(), &exec("interactiveMode", "Always"), "no terminal"),
        (plain.clone(), &exec("apiVersion", "v0"), "exec.apiVersion"),
        (plain, &json!({ "tokenFile": "gone" }), "gone: No such file"),
        (Value::Null, &secret, "no fields under `cluster:`"),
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
