//! The built-in API's port.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde::Deserialize;
use serde_json::{Value, json};

use super::mutator::Mutator;
use super::{assert_mixed, assert_unharmed};
use crate::support::api::{JSON, MERGE};
use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const BINARY: &str = "application/vnd.kubernetes.protobuf";
/// A ConfigMap named `a` with the data `b: c`.
const BINARY_MAP: &str = "k8s\0\n\x0f\n\x02v1\x12\tConfigMap\x12\r\n\x03\n\x01a\x12\x06\n\x01b\x12\x01c";
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

#[derive(Deserialize)]
struct Sample {
    path: String,
    object: Value,
}

impl Sample {
    fn all() -> Vec<Self> {
        serde_saphyr::from_str(include_str!("objects.yaml")).unwrap()
    }

    fn own_path(&self) -> String {
        format!("{}/{}", self.path, self.object["metadata"]["name"].as_str().unwrap())
    }

    /// The binder changes its objects at any time.
    fn is_storage(&self) -> bool {
        ["storage", "persistent"].iter().any(|word| self.path.contains(word))
    }
}

#[test]
fn a_write_of_any_shape_is_refused_whole_or_gives_an_object_that_can_be_used() {
    let mut mutator = Mutator::seeded();
    let mut host = Host::running(&["--node-name=n1"]);
    let api = host.api();
    let samples = Sample::all();
    for sample in &samples {
        api.create(&sample.path, &sample.object);
    }

    let mut were_accepted = Vec::new();
    for round in mutator.rounds(600) {
        let sample = mutator.pick(&samples);
        let before = api.get(&sample.own_path());
        let (method, path, content_type, body) = any_write(&mut mutator, sample, &before, round);
        let request = format!("{method} {path} {content_type} {body}");
        let reply = api.try_raw(method, &path, content_type, body.to_string().as_bytes());
        let (head, mut answer) = reply.expect(&request).into_parts();
        let answer: Value = serde_json::from_slice(&answer.read_to_vec().unwrap()).expect(&request);
        were_accepted.push(head.status.is_success());
        if head.status.is_success() {
            use_and_undo(&api, sample, &answer, &request);
        } else {
            // kube-apiserver gives 500 for this mistake too.
            let has_version = answer["message"].to_string().contains("resourceVersion should not be set");
            assert!(head.status.is_client_error() || has_version, "{request}: {answer}");
            assert!(sample.is_storage() || api.get(&sample.own_path()) == before, "{request} has changed it");
        }
    }
    assert_mixed(&were_accepted);
    assert_unharmed(&host);

    // The next daemon must be able to read all that this one has stored.
    let count_each = || Vec::from_iter(samples.iter().map(|it| items(&api.get(&it.path)["items"]).len()));
    let counts = count_each();
    host.start();
    let is_stored =
        |index: &usize| !["events", "namespaces"].iter().any(|it| samples[*index].path.ends_with(it));
    let counts_now = count_each();
    for index in (0..samples.len()).filter(is_stored) {
        assert_eq!(counts_now[index], counts[index], "{}", samples[index].path);
    }
}

/// Returns the method, the path, the type of the body, and the body.
fn any_write(
    mutator: &mut Mutator,
    sample: &Sample,
    stored: &Value,
    round: usize,
) -> (&'static str, String, &'static str, Value) {
    let has_status = sample.object.get("status").is_some();
    let path = sample.own_path() + if has_status && mutator.one_in(2) { "/status" } else { "" };
    let mut valid = sample.object.clone();
    match *mutator.pick(&["create", "create", "update", "merge", "strategic", "operations"]) {
        "create" => {
            valid["metadata"]["name"] = format!("copy-{round}").into();
            let content_type = *mutator.pick(&[JSON, "application/yaml"]);
            ("POST", sample.path.clone(), content_type, mutator.document(&valid))
        }
        "update" => {
            valid["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
            ("PUT", path, JSON, mutator.document(&valid))
        }
        "merge" => ("PATCH", path, MERGE, mutator.document(&valid)),
        "strategic" => ("PATCH", path, "application/strategic-merge-patch+json", mutator.document(&valid)),
        _ => {
            let operation = |_| {
                json!({
                    "op": mutator.pick(&["add", "remove", "replace", "copy", "move", "test"]),
                    "path": mutator.pointer_into(stored),
                    "from": mutator.pointer_into(stored),
                    "value": mutator.odd_value(),
                })
            };
            ("PATCH", path, "application/json-patch+json", (0..1 + round % 2).map(operation).collect())
        }
    }
}

/// An object that the server has taken can be shown, sent back as it is, and deleted.
fn use_and_undo(api: &ApiClient, sample: &Sample, object: &Value, request: &str) {
    let name = object["metadata"]["name"].as_str().unwrap();
    let escaped = percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC);
    let path = format!("{}/{escaped}", sample.path);
    assert_eq!(api.accepting(TABLE).get(&path)["rows"][0]["cells"][0], name, "{request}");
    if !sample.is_storage() {
        assert_eq!(api.send("PUT", &path, object), (200, object.clone()), "{request}");
    }
    if name != sample.object["metadata"]["name"] {
        // It may be refused, for a volume that has been bound meanwhile.
        api.send("PATCH", &path, &json!({ "metadata": { "finalizers": null } }));
        let (code, answer) = api.send("DELETE", &path, &Value::Null);
        assert!(code < 500, "{request}: {answer}");
    }
}

#[test]
fn a_request_of_any_bytes_gets_an_answer_or_a_close() {
    let mut mutator = Mutator::seeded();
    let host = Host::running(&[]);
    let api = host.api();
    let tls = tls_of(&host);
    for name in ["b", "c"] {
        api.create(
            MAPS,
            &json!({ "metadata": { "name": name, "labels": { "zone": "east", "cores": "8" } } }),
        );
    }
    let page = api.get(&format!("{MAPS}?limit=1"))["metadata"].clone();
    let [token, version] = ["continue", "resourceVersion"].map(|field| page[field].as_str().unwrap());
    let delete_options = r#"{"dryRun": ["All"], "preconditions": {"uid": "u"}, "gracePeriodSeconds": 0}"#;
    let requests = [
        (
            format!(
                "GET {MAPS}?labelSelector=zone+in+(east,west),!rack,cores>7&fieldSelector=metadata.name!=a"
            ),
            JSON,
            "",
        ),
        (format!("GET {MAPS}?limit=1&continue={token}"), JSON, ""),
        (format!("GET {MAPS}?limit=1&resourceVersion={version}&resourceVersionMatch=Exact"), JSON, ""),
        (
            format!("GET {MAPS}?watch=1&resourceVersion={version}&timeoutSeconds=1&allowWatchBookmarks=1"),
            JSON,
            "",
        ),
        ("GET /apis/resource.k8s.io/v1".to_owned(), JSON, ""),
        (format!("POST {MAPS}?dryRun=All"), BINARY, BINARY_MAP),
        (
            format!("POST {MAPS}?dryRun=All&fieldValidation=Strict"),
            "application/yaml",
            "metadata: &a {name: a}\ndata: *a",
        ),
        (format!("DELETE {MAPS}/b"), JSON, delete_options),
    ];

    let mut were_accepted = Vec::new();
    for _ in mutator.rounds(300) {
        let (line, content_type, body) = mutator.pick(&requests);
        let mut line = line.as_bytes().to_vec();
        let mut body = body.as_bytes().to_vec();
        let changed_part = *mutator.pick(&["line", "body", "framing"]);
        match changed_part {
            "line" => line = mutator.bytes(&line),
            "body" => body = mutator.bytes(&body),
            _ => {}
        }
        let mut rest = format!("Content-Type: {content_type}\r\n").into_bytes();
        rest.extend(framed(&body, mutator.one_in(2)));
        if changed_part == "framing" {
            rest = mutator.bytes(&rest);
        }
        let middle = format!(" HTTP/1.1\r\nAuthorization: Bearer {}\r\n", api.token);
        let request = [&line, middle.as_bytes(), &rest].concat();
        let answer = exchange(&api, &tls, &request);
        assert!(answer.starts_with("HTTP/1.1 "), "{}: {answer}", request.escape_ascii());
        were_accepted.push(answer.starts_with("HTTP/1.1 2"));
    }
    assert_mixed(&were_accepted);
    assert_unharmed(&host);
    api.create(MAPS, &json!({ "metadata": { "name": "afterwards" } }));
}

/// Returns the last header, and the body as that header announces it.
fn framed(body: &[u8], in_chunks: bool) -> Vec<u8> {
    let length = body.len();
    if in_chunks && length > 0 {
        [format!("Transfer-Encoding: chunked\r\n\r\n{length:x}\r\n").as_bytes(), body, b"\r\n0\r\n\r\n"]
            .concat()
    } else {
        [format!("Content-Length: {length}\r\n\r\n").as_bytes(), body].concat()
    }
}

fn tls_of(host: &Host) -> Arc<ClientConfig> {
    let config: Value = serde_json::from_slice(&fs::read(host.kubeconfig()).unwrap()).unwrap();
    let authority = config["clusters"][0]["cluster"]["certificate-authority-data"].as_str().unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&STANDARD.decode(authority).unwrap()).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    builder.with_root_certificates(roots).with_no_client_auth().into()
}

/// Sends the bytes and hangs up, so that the server does not wait for more. Returns all that it answers.
fn exchange(api: &ApiClient, tls: &Arc<ClientConfig>, request: &[u8]) -> String {
    let socket = TcpStream::connect(api.url.strip_prefix("https://").unwrap()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_nodelay(true).unwrap();
    let session = ClientConnection::new(tls.clone(), socket.peer_addr().unwrap().ip().into()).unwrap();
    let mut stream = StreamOwned::new(session, socket);
    stream.write_all(request).unwrap();
    stream.flush().unwrap();
    stream.sock.shutdown(Shutdown::Write).unwrap();
    let mut answer = Vec::new();
    let end = stream.read_to_end(&mut answer).map_err(|cause| cause.kind());
    assert_ne!(end, Err(std::io::ErrorKind::WouldBlock), "{} has hung", request.escape_ascii());
    String::from_utf8_lossy(&answer).into_owned()
}
