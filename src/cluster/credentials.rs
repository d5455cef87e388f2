//! The thread that keeps the credentials current, so that one run of an exec plugin serves every request.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use super::exec::Credential;
use super::kubeconfig::{Identity, Kubeconfig, Server};
use crate::threads::{spawn_owner, tell};
use crate::tls::{certificates, cryptography};

/// As often as client-go reads a token file.
const REREAD_PERIOD: Duration = Duration::from_secs(60);
const SHORTEST_RENEWAL: Duration = Duration::from_secs(1);
/// Each watch keeps two of these for as long as it lasts.
const BUFFER_BYTES: usize = 16 << 10;

pub struct Session {
    pub agent: Agent,
    pub identity: Identity,
}

/// With the session that the server has refused, if any.
type Question = (Option<Arc<Session>>, Sender<Result<Arc<Session>, String>>);

#[derive(Clone)]
pub struct Credentials(Sender<Question>);

struct Keeper {
    file: PathBuf,
    config: Kubeconfig,
    timeout: Duration,
    session: Result<Arc<Session>, String>,
    expires: Option<jiff::Timestamp>,
    renewed: Option<Instant>,
}

/// Checks all that can be checked without the server and the exec plugin.
pub fn read_kubeconfig(file: &Path) -> Result<Kubeconfig> {
    let usable = |config: Kubeconfig| agent(&config.server, &config.identity, Duration::MAX).map(|_| config);
    Kubeconfig::read(file).and_then(usable).with_context(|| format!("the kubeconfig {}", file.display()))
}

impl Credentials {
    pub fn start(file: PathBuf, config: Kubeconfig, timeout: Duration) -> std::io::Result<Self> {
        let keeper =
            Keeper { file, config, timeout, session: Err(String::new()), expires: None, renewed: None };
        let (inbox, questions) = unbounded();
        spawn_owner("credentials", move || keeper.run(&questions))?;
        Ok(Self(inbox))
    }

    /// It blocks while an exec plugin runs.
    pub fn session(&self, refused: Option<Arc<Session>>) -> Result<Arc<Session>, String> {
        let (reply, answer) = bounded(1);
        tell(&self.0, (refused, reply));
        answer.recv().map_err(|_| "the daemon is stopping")?
    }
}

impl Keeper {
    fn run(mut self, questions: &Receiver<Question>) {
        for (refused, reply) in questions {
            let is_spent = match &self.session {
                Ok(session) => {
                    refused.is_some_and(|refused| Arc::ptr_eq(&refused, session))
                        || self.expires.is_some_and(|expires| expires <= jiff::Timestamp::now())
                }
                Err(_) => true,
            };
            let period = if is_spent { SHORTEST_RENEWAL } else { REREAD_PERIOD };
            if self.renewed.is_none_or(|at| at.elapsed() >= period) {
                if self.reread() || is_spent {
                    self.session = self.log_in().map_err(|error| format!("{error:#}"));
                }
                self.renewed = Some(Instant::now());
            }
            tell(&reply, self.session.clone());
        }
    }

    /// Returns whether anything has changed. A file that is half written must not lock the daemon out.
    fn reread(&mut self) -> bool {
        let config = read_kubeconfig(&self.file).and_then(|config| {
            let file = self.file.display();
            ensure!(
                config.server.url == self.config.server.url,
                "{file} names another server; restart the daemon"
            );
            Ok(config)
        });
        match config {
            Ok(config) => std::mem::replace(&mut self.config, config) != self.config,
            Err(error) => {
                log::warn!("the earlier credentials stay in use: {error:#}");
                false
            }
        }
    }

    fn log_in(&mut self) -> Result<Arc<Session>> {
        let Kubeconfig { server, identity, exec } = &self.config;
        let Credential { identity, expires } = match exec {
            Some(plugin) if *identity == Identity::default() => plugin.run(server)?,
            _ => Credential { identity: identity.clone(), expires: None },
        };
        self.expires = expires;
        Ok(Arc::new(Session { agent: agent(server, &identity, self.timeout)?, identity }))
    }
}

fn agent(server: &Server, identity: &Identity, timeout: Duration) -> Result<Agent> {
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(cryptography()))
        .root_certs(RootCerts::new_with_certs(&for_ureq(&authorities(server)?)))
        .disable_verification(server.skips_verification)
        .client_cert(
            identity.certificate.as_ref().map(|(chain, key)| client_certificate(chain, key)).transpose()?,
        );
    let proxy = server.proxy.as_deref().map(|url| Proxy::new(url).ok().filter(|_| url.starts_with("http")));
    let proxy = proxy.map(|proxy| proxy.context("proxy-url is not an http:// or https:// URL; use one"));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy.transpose()?)
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("nodeplug/", env!("CARGO_PKG_VERSION")))
        .accept("application/json")
        .timeout_global(Some(timeout))
        .input_buffer_size(BUFFER_BYTES)
        .output_buffer_size(BUFFER_BYTES)
        .max_response_header_size(BUFFER_BYTES);
    Ok(config.build().new_agent())
}

fn authorities(server: &Server) -> Result<Vec<CertificateDer<'static>>> {
    let uses_tls = [&server.url].into_iter().chain(&server.proxy).any(|url| url.starts_with("https:"));
    match &server.authority {
        Some(pem) => certificates("certificate-authority", pem),
        None if server.skips_verification || !uses_tls => Ok(Vec::new()),
        None => {
            let found = rustls_native_certs::load_native_certs();
            let cause = found.errors.first().map_or("there are none".to_owned(), ToString::to_string);
            ensure!(
                !found.certs.is_empty(),
                "cannot read the system's certificate authorities: {cause}; install them, or set certificate-authority"
            );
            Ok(found.certs)
        }
    }
}

fn for_ureq(certificates: &[CertificateDer]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}

fn client_certificate(chain: &[u8], key: &[u8]) -> Result<ClientCert> {
    const NO_KEY: &str = "client-key holds no private key in PEM, or an encrypted one; check it";
    let chain = certificates("client-certificate", chain)?;
    let der = PrivateKeyDer::from_pem_slice(key).map_err(|_| anyhow!(NO_KEY))?;
    // ureq would panic at the first connection.
    CertifiedKey::from_der(chain.clone(), der, &cryptography()).map_err(|cause| {
        anyhow!("client-certificate cannot be used: {cause}; give an X.509 v3 certificate, with its own key")
    })?;
    Ok(ClientCert::new_with_certs(&for_ureq(&chain), PrivateKey::from_pem(key).map_err(|_| anyhow!(NO_KEY))?))
}
