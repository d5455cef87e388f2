//! The certificates that kubectl takes, and those that nobody should, shown by a real TLS server.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use crossbeam_channel::{Receiver, unbounded};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::support::*;

/// `openssl req -x509` says CA:TRUE unless it is told otherwise, and `openssl x509 -req` makes version 1.
const MAKE_KEYS: &str = "new() { name=$1 curve=$2; shift 2
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:$curve -nodes -keyout $name.key -out $name.crt -subj /CN=$name $@; }
    here='-addext subjectAltName=IP:127.0.0.1' by_ca='-CA ca.crt -CAkey ca.key' leaf='-addext basicConstraints=CA:FALSE'
    new ca P-521
    new stranger P-256 $here
    new plain P-256 $here $by_ca $leaf
    new p521 P-521 $here $by_ca $leaf
    new named P-256 -addext subjectAltName=DNS:api.example $by_ca $leaf
    new self P-256 $here
    new self-named P-256 -addext subjectAltName=DNS:api.example
    new sub-ca P-256 $here $by_ca
    openssl req -new -key plain.key -subj /CN=old | openssl x509 -req $by_ca -out version-1.crt";

/// Returns its URL, and the name that each client that sends a request has asked for.
fn serve(dir: &Path, name: &str) -> (String, Receiver<Option<String>>) {
    let certificate = CertificateDer::from_pem_file(dir.join(format!("{name}.crt"))).unwrap();
    let key = PrivateKeyDer::from_pem_file(dir.join(format!("{name}.key"))).unwrap();
    let builder =
        ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let config =
        Arc::new(builder.unwrap().with_no_client_auth().with_single_cert(vec![certificate], key).unwrap());
    let (listener, (sender, callers)) = (TcpListener::bind("127.0.0.1:0").unwrap(), unbounded());
    let url = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            if stream.read_exact(&mut [0]).is_ok()
                && sender.send(stream.conn.server_name().map(String::from)).is_err()
            {
                return;
            }
        }
    });
    (url, callers)
}

fn host_with_keys() -> Host {
    let host = Host::stopped(&[]);
    Run::of(command("sh", &["-ec", MAKE_KEYS]).current_dir(host.scratch(""))).succeeds();
    write_expired_certificate(&host);
    host
}

/// OpenSSL has no flag for a past date that all its versions take.
fn write_expired_certificate(host: &Host) {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    certificate.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    certificate.not_after = rcgen::date_time_ymd(2020, 1, 1);
    fs::write(host.scratch("expired.crt"), certificate.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(host.scratch("expired.key"), key.serialize_pem()).unwrap();
}

fn connect(host: &mut Host, server: &str, authority: &str, name: Option<&str>) -> Receiver<Option<String>> {
    let (url, callers) = serve(&host.scratch(""), server);
    let cluster = json!({ "server": url, "certificate-authority": format!("{authority}.crt"), "tls-server-name": name });
    host.start_with(&[&write_kubeconfig(&host.scratch("config"), cluster, json!({ "token": "t" }))]);
    callers
}

#[test]
fn a_server_is_trusted_as_kubectl_trusts_it() {
    let mut host = host_with_keys();
    for (server, authority, name) in [
        ("plain", "ca", None),
        ("p521", "ca", None),
        ("named", "ca", Some("api.example")),
        ("self", "self", None),
        ("plain", "plain", None),
        ("sub-ca", "sub-ca", None),
    ] {
        let callers = connect(&mut host, server, authority, name);
        assert_eq!(callers.recv_timeout(PATIENCE), Ok(name.map(String::from)), "{server}");
    }
}

#[test]
fn a_server_that_is_not_trusted_gets_no_request() {
    let mut host = host_with_keys();
    for (server, authority, name, cause) in [
        ("plain", "stranger", None, "this cluster's own certificate-authority"),
        ("stranger", "self", None, "CA:TRUE"),
        ("sub-ca", "ca", None, "CA:TRUE"),
        ("named", "ca", None, "tls-server-name"),
        ("plain", "ca", Some("api.example"), "not valid for name"),
        ("self-named", "self-named", None, "not valid for name"),
        ("expired", "expired", None, "clock"),
    ] {
        let callers = connect(&mut host, server, authority, name);
        eventually(|| host.text(&["status"]), |status| status.contains(cause));
        assert!(callers.is_empty(), "{server}");
    }
}

#[test]
fn a_client_may_have_any_certificate_that_fits_its_key() {
    let host = host_with_keys();
    let validate = |certificate: &str, key: &str| {
        let user: Value = json!({ "client-certificate": certificate, "client-key": key });
        host.cli(&["validate", &write_kubeconfig(&host.scratch("config"), absent_cluster(), user)])
    };
    validate("p521.crt", "p521.key").succeeds();
    validate("version-1.crt", "plain.key").succeeds();
    validate("p521.crt", "plain.key").fails(1, &["client-key is another's"]);
}
