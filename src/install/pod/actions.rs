//! Carries out what a probe or a lifecycle hook asks for.

use std::net::{TcpStream, ToSocketAddrs};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ureq::Agent;
use ureq::tls::TlsConfig;

use super::container::ContainerRunner;
use super::sandbox::Started;
use crate::base::threads::Cancel;
use crate::install::plan::Action;
use crate::install::podman::podman;
use crate::install::program::{spawn, wait_for};
use crate::kube::tls::cryptography;
use crate::rpc::check_health;

/// The time that Podman takes to enter a container does not count against the command.
const EXEC_ALLOWANCE: Duration = Duration::from_secs(5);

impl ContainerRunner<'_> {
    pub(super) fn perform(&self, action: &Action, timeout: Duration, cancel: &Cancel) -> Result<()> {
        let Started { facts, network, .. } = self.pod.started()?;
        let own_address = network.address.to_string();
        let host = |given: &Option<String>| given.clone().unwrap_or_else(|| own_address.clone());
        match action {
            Action::Exec(words) => {
                let mut command = podman(&["exec", &self.name()]);
                // kubelet logs no command's output either. It may hold secrets.
                command
                    .args(words.iter().map(|word| word.filled(&facts)))
                    .stdout(Stdio::null())
                    .stderr(Stdio::null());
                let status =
                    wait_for(spawn(&mut command)?, Some(Instant::now() + timeout + EXEC_ALLOWANCE), cancel)?;
                let status = status.context("the command has not ended in time")?;
                ensure!(status.success(), "the command has failed ({status})");
                Ok(())
            }
            Action::Http { uses_tls, host: given, port, path, headers } => {
                let scheme = if *uses_tls { "https" } else { "http" };
                let url = match host(given) {
                    ipv6 if ipv6.contains(':') => format!("{scheme}://[{ipv6}]:{port}{path}"),
                    host => format!("{scheme}://{host}:{port}{path}"),
                };
                network.enter(|| get(&url, headers, timeout))
            }
            Action::Tcp { host: given, port } => {
                network.enter(|| connect(&host(given), *port, timeout)).map(drop)
            }
            Action::Grpc { port, service } => {
                check_health(network.enter(|| connect(&own_address, *port, timeout))?, service, timeout)
            }
            Action::Sleep { seconds } => {
                cancel.sleep(Duration::from_secs((*seconds).into()).min(timeout));
                Ok(())
            }
        }
    }
}

fn connect(host: &str, port: u16, timeout: Duration) -> Result<TcpStream> {
    let mut outcome = Err(std::io::ErrorKind::NotFound.into());
    for address in (host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    outcome.with_context(|| format!("cannot connect to the port {port} of {host}"))
}

/// As with kubelet, any status below 400 is a success, and the server's certificate is not checked.
fn get(url: &str, headers: &[(String, String)], timeout: Duration) -> Result<()> {
    let tls = TlsConfig::builder()
        .disable_verification(true)
        .unversioned_rustls_crypto_provider(cryptography().into());
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .timeout_global(Some(timeout));
    let request = Agent::from(config.build()).get(url);
    headers
        .iter()
        .fold(request, |request, (name, value)| request.header(name, value))
        .call()
        .with_context(|| format!("GET {url}"))?;
    Ok(())
}
