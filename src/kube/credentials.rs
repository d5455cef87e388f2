//! The thread that keeps the credentials current, so that one run of an exec plugin serves every request.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, SocksConnector, TcpConnector};
use ureq::{Agent, Proxy};

use super::connector::TlsConnector;
use super::exec::Credential;
use super::kubeconfig::{Identity, Kubeconfig, Server};
use super::trust::client_config;
use crate::base::threads::{spawn_named, tell};

/// As often as client-go reads a token file.
const REREAD_PERIOD: Duration = Duration::from_secs(60);
const SHORTEST_RENEWAL: Duration = Duration::from_secs(1);
/// The size of a connection's buffers. Each watch keeps two buffers for as long as it lasts.
const BUFFER_BYTES: usize = 16 << 10;

pub struct Session {
    pub agent: Agent,
    pub identity: Identity,
}

/// There are no credentials to send. A later request tries again.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoginFailed(String);

/// A request for a session: the session that the server has refused, if any, and where to send the answer.
type Question = (Option<Arc<Session>>, Sender<Result<Arc<Session>, LoginFailed>>);

#[derive(Clone)]
pub struct Credentials(Sender<Question>);

struct Renewer {
    file: PathBuf,
    config: Kubeconfig,
    timeout: Duration,
    session: Result<Arc<Session>, LoginFailed>,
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
        let renewer = Renewer {
            file,
            config,
            timeout,
            session: Err(LoginFailed(String::new())),
            expires: None,
            renewed: None,
        };
        let (inbox, questions) = unbounded();
        spawn_named("credentials", move || renewer.run(&questions))?;
        Ok(Self(inbox))
    }

    /// Returns the current session. Blocks while an exec plugin runs.
    pub fn session(&self, refused: Option<Arc<Session>>) -> Result<Arc<Session>, LoginFailed> {
        let (reply, answer) = bounded(1);
        tell(&self.0, (refused, reply));
        answer.recv().map_err(|_| LoginFailed("the daemon is stopping".to_owned()))?
    }
}

impl Renewer {
    fn run(mut self, questions: &Receiver<Question>) {
        for (refused, reply) in questions {
            let needs_login = match &self.session {
                Ok(session) => {
                    refused.is_some_and(|refused| Arc::ptr_eq(&refused, session))
                        || self.expires.is_some_and(|expires| expires <= jiff::Timestamp::now())
                }
                Err(_) => true,
            };
            let period = if needs_login { SHORTEST_RENEWAL } else { REREAD_PERIOD };
            if self.renewed.is_none_or(|at| at.elapsed() >= period) {
                if self.reread() || needs_login {
                    self.session = self.log_in().map_err(|error| LoginFailed(format!("{error:#}")));
                }
                self.renewed = Some(Instant::now());
            }
            tell(&reply, self.session.clone());
        }
    }

    /// Reads the kubeconfig again, and returns whether it has changed. An unusable file is ignored, since a file that
    /// is half written must not lock the daemon out.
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
            Some(plugin) => plugin.run(server)?,
            None => Credential { identity: identity.clone(), expires: None },
        };
        self.expires = expires;
        Ok(Arc::new(Session { agent: agent(server, &identity, self.timeout)?, identity }))
    }
}

fn agent(server: &Server, identity: &Identity, timeout: Duration) -> Result<Agent> {
    let tls = TlsConnector {
        config: client_config(server, identity)?.into(),
        server: server.url.parse()?,
        server_name: server.name.clone(),
    };
    let config = Agent::config_builder()
        .proxy(server.proxy.as_deref().map(proxy).transpose()?)
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("nodeplug/", env!("CARGO_PKG_VERSION")))
        .accept("application/json")
        .timeout_global(Some(timeout))
        .input_buffer_size(BUFFER_BYTES)
        .output_buffer_size(BUFFER_BYTES)
        .max_response_header_size(BUFFER_BYTES);
    let connector =
        ().chain(SocksConnector::default())
            .chain(ConnectProxyConnector::default())
            .chain(TcpConnector::default())
            .chain(tls);
    Ok(Agent::with_parts(config.build(), connector, DefaultResolver::default()))
}

fn proxy(url: &str) -> Result<Proxy> {
    let proxy = match url.split_once("://") {
        Some(("http" | "https", _)) => Proxy::new(url).ok(),
        // kubectl leaves it to the proxy to look up the server's name.
        Some(("socks5" | "socks5h", rest)) => Proxy::new(&format!("socks5h://{rest}")).ok(),
        _ => None,
    };
    proxy.context("proxy-url is not an http://, https:// or socks5:// URL; use one")
}
