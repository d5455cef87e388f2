//! Runs the program that a kubeconfig names to get credentials.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::{Value, json};

use super::kubeconfig::{Identity, Server, checked_token};
use super::text;
use super::tls::MAX_FILE_BYTES;
use crate::base::files::advice;
use crate::base::text::clipped;
use crate::base::yaml;

const VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];
const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_PERIOD: Duration = Duration::from_millis(10);

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecPlugin {
    api_version: String,
    command: PathBuf,
    args: Option<Vec<Option<String>>>,
    env: Option<Vec<Variable>>,
    install_hint: Option<String>,
    interactive_mode: Option<String>,
    provide_cluster_info: Option<bool>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Variable {
    name: String,
    value: Option<String>,
}

pub struct Credential {
    pub identity: Identity,
    /// If this is unset, the credential lasts until the server refuses it.
    pub expires: Option<jiff::Timestamp>,
}

impl ExecPlugin {
    /// `dir` holds the kubeconfig.
    pub fn checked(mut self, dir: &Path) -> Result<Self> {
        ensure!(
            VERSIONS.contains(&&*self.api_version),
            "exec.apiVersion is not supported; use {}",
            VERSIONS[0]
        );
        ensure!(
            self.interactive_mode.as_deref() != Some("Always"),
            "exec.interactiveMode is Always, and the daemon has no terminal; use Never"
        );
        if self.command.components().count() > 1 {
            self.command = dir.join(&self.command);
        }
        Ok(self)
    }

    pub fn run(&self, server: &Server) -> Result<Credential> {
        let credential = self.output(server).and_then(|output| read_credential(&output, &self.api_version));
        credential.with_context(|| format!("the exec plugin {}", self.command.display()))
    }

    fn request(&self, server: &Server) -> Value {
        let mut spec = json!({ "interactive": false });
        if self.provide_cluster_info == Some(true) {
            spec["cluster"] = json!({
                "server": server.url,
                "tls-server-name": server.name.as_ref().map(|name| name.to_str()),
                "certificate-authority-data": server.authority.as_ref().map(|pem| STANDARD.encode(pem)),
                "insecure-skip-tls-verify": server.skips_verification,
                "proxy-url": server.proxy,
                "config": server.exec_config,
            });
        }
        json!({ "apiVersion": self.api_version, "kind": "ExecCredential", "spec": spec })
    }

    fn output(&self, server: &Server) -> Result<Vec<u8>> {
        // The output goes to a file, since a pipe would stay open for as long as any child that the plugin leaves
        // behind.
        let output = File::from(memfd_create("credential", MemfdFlags::CLOEXEC)?);
        let mut child = Command::new(&self.command)
            .args(self.args.iter().flatten().map(text))
            .env_remove("NOTIFY_SOCKET")
            .envs(self.env.iter().flatten().map(|variable| (&variable.name, text(&variable.value))))
            .env("KUBERNETES_EXEC_INFO", self.request(server).to_string())
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .process_group(0)
            .spawn()
            .map_err(|cause| {
                anyhow!(
                    "cannot start it: {cause}; {}",
                    clipped(advice(&cause, self.install_hint.as_deref().unwrap_or("install it")))
                )
            })?;
        let deadline = Instant::now() + TIMEOUT;
        let is_small = || output.metadata().is_ok_and(|it| it.len() <= MAX_FILE_BYTES);
        loop {
            match child.try_wait()? {
                Some(status) if !status.success() => bail!("it ended with {status}; see the daemon's log"),
                Some(_) if is_small() => break,
                None if is_small() && Instant::now() < deadline => std::thread::sleep(POLL_PERIOD),
                status => {
                    if status.is_none() {
                        kill_process_group(Pid::from_child(&child), Signal::KILL)?;
                        child.wait()?;
                    }
                    let seconds = TIMEOUT.as_secs();
                    let size = MAX_FILE_BYTES >> 20;
                    bail!(
                        "it ran for over {seconds}s, or printed over {size} MiB; run it yourself to see why"
                    );
                }
            }
        }
        let mut bytes = vec![0; output.metadata()?.len().min(MAX_FILE_BYTES).try_into()?];
        output.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }
}

/// No error quotes the output, which holds a secret.
fn read_credential(output: &[u8], version: &str) -> Result<Credential> {
    let reply = yaml::documents(output).unwrap_or_default().into_iter().next().unwrap_or_default();
    ensure!(
        reply["kind"].as_str().is_none_or(|kind| kind == "ExecCredential") && reply["apiVersion"] == version,
        "it printed no ExecCredential of {version}; run it yourself, and compare"
    );
    let field = |name| reply["status"][name].as_str().filter(|text| !text.is_empty());
    let certificate = field("clientCertificateData").zip(field("clientKeyData"));
    let identity = Identity {
        token: field("token").map(checked_token).transpose()?,
        certificate: certificate.map(|(chain, key)| (chain.into(), key.into())),
    };
    ensure!(
        identity != Identity::default(),
        "it gave neither a token nor a certificate with its key; check it"
    );
    // The last days of the year 9999, which stand for "never", are beyond what a `Timestamp` holds.
    let expires = field("expirationTimestamp").filter(|time| !time.starts_with("9999-"));
    let expires = expires.map(str::parse).transpose();
    Ok(Credential {
        identity,
        expires: expires.context("its expirationTimestamp is not RFC 3339; check it")?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn no_error_shows_the_token(output in mangled(r#"{"kind":"ExecCredential","apiVersion":"v1","status":{"token":"hunter2","expirationTimestamp":"2030-01-01T00:00:00Z"}}"#)) {
            match read_credential(&output, "v1") {
                Ok(credential) => prop_assert!(credential.identity.token.unwrap().bytes().all(|it| it.is_ascii_graphic())),
                Err(error) => prop_assert!(!error.to_string().contains("hunter2")),
            }
        }
    }
}
