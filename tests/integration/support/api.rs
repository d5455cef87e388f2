//! A client of a Kubernetes API server, be it the daemon's own or a real one.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use ureq::Body;
use ureq::http::{Request, Response};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// It bounds a whole watch too.
const PATIENCE: Duration = Duration::from_secs(600);
pub const DRA_API: &str = "/apis/resource.k8s.io/v1";
pub const JSON: &str = "application/json";
pub const MERGE: &str = "application/merge-patch+json";

#[derive(Clone)]
pub struct ApiClient {
    pub url: String,
    pub token: String,
    accept: &'static str,
    agent: ureq::Agent,
}

impl ApiClient {
    pub fn from_kubeconfig(file: &Path) -> Self {
        let config: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let text = |pointer| config.pointer(pointer).unwrap().as_str().unwrap();
        let authority = STANDARD.decode(text("/clusters/0/cluster/certificate-authority-data")).unwrap();
        Self::new(text("/clusters/0/cluster/server"), &authority, text("/users/0/user/token"))
    }

    /// `authority` is in PEM.
    pub fn new(url: &str, authority: &[u8], token: &str) -> Self {
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .root_certs(RootCerts::new_with_certs(&[Certificate::from_pem(authority).unwrap()]));
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .tls_config(tls.build())
            .http_status_as_error(false)
            .user_agent("tester/1.0")
            .timeout_global(Some(PATIENCE));
        Self { url: url.to_owned(), token: token.to_owned(), accept: JSON, agent: config.build().new_agent() }
    }

    pub fn accepting(&self, accept: &'static str) -> Self {
        Self { accept, ..self.clone() }
    }

    pub fn try_raw(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &[u8],
    ) -> Result<Response<Body>, ureq::Error> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Accept", self.accept)
            .header("Content-Type", content_type);
        self.agent.run(request.body(body).unwrap())
    }

    /// Returns the status code and the body.
    #[track_caller]
    pub fn raw(&self, method: &str, path: &str, content_type: &str, body: &[u8]) -> (u16, Value) {
        let (head, mut body) = self.try_raw(method, path, content_type, body).unwrap().into_parts();
        let bytes = body.with_config().limit(u64::MAX).read_to_vec().unwrap();
        let text = || String::from_utf8_lossy(&bytes).into();
        (head.status.as_u16(), serde_json::from_slice(&bytes).unwrap_or_else(|_| text()))
    }

    /// A PATCH is a merge patch. Null stands for no body.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.raw(method, path, if method == "PATCH" { MERGE } else { JSON }, body.as_bytes())
    }

    #[track_caller]
    pub fn succeeds(&self, method: &str, path: &str, body: &Value) -> Value {
        let (code, answer) = self.send(method, path, body);
        assert!(code < 300, "{method} {path}: {answer}");
        answer
    }

    /// Null if there is no such object.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        match self.send("GET", path, &Value::Null) {
            (200, answer) => answer,
            (404, _) => Value::Null,
            (_, refusal) => panic!("GET {path}: {refusal}"),
        }
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.succeeds("POST", path, object)
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.succeeds("PATCH", path, &patch)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Value {
        self.succeeds("DELETE", path, &Value::Null)
    }

    /// Returns once the watch is open. `path` has its query.
    #[track_caller]
    pub fn watch(&self, path: &str) -> impl Iterator<Item = Value> + Send + use<> {
        let response = self.try_raw("GET", &format!("{path}&watch=true"), JSON, &[]).unwrap();
        assert_eq!(response.status(), 200, "{path}");
        let lines = BufReader::new(response.into_body().into_reader()).lines();
        lines.map_while(Result::ok).map(|line| serde_json::from_str(&line).unwrap())
    }
}

pub fn version_of(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap()
}
