//! `nodeplug share`: a device plugin that offers the host's device files. Any host can run it, kubelet too.

mod offer;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Sender, select, tick, unbounded};
use glob::Pattern;
use log::Level;

use crate::base::threads::{Cancel, Pool, ask, tell};
use crate::rpc::protos::device_plugin::{
    ALLOCATE, AllocateRequest, AllocateResponse, DevicePluginOptions, GET_DEVICE_PLUGIN_OPTIONS,
    LIST_AND_WATCH, REGISTER, RegisterRequest,
};
use crate::rpc::{Code, Connection, Feed, Server, Service, SocketFile, Status, sockets_in};
use offer::Offer;

/// This is longer than the 10 s that kubelet gives itself to connect back.
const REGISTER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_THREADS: u32 = 16;

pub struct Config {
    pub resource: String,
    pub globs: Vec<Pattern>,
    pub count: u32,
    pub device_plugins_dir: PathBuf,
    pub host_socket: PathBuf,
    pub period: Duration,
}

impl Config {
    /// Describes what the plugin would offer at this moment.
    pub fn describe(&self) -> String {
        self.describe_offer(&Offer::scan(&self.globs, self.count, &Offer::default()).unwrap_or_default())
    }

    fn describe_offer(&self, offer: &Offer) -> String {
        let globs: Vec<_> = self.globs.iter().map(Pattern::as_str).collect();
        match &offer.paths()[..] {
            [] => format!(
                "no device file matches {}; {} is empty until one does",
                globs.join(" or "),
                self.resource
            ),
            paths => format!("offering {} as {}", paths.join(", "), self.resource),
        }
    }
}

enum Message {
    Watch(Feed),
    Offer(Sender<Offer>),
    /// The result of a Register call. It holds the host's socket if the host accepted us.
    Registered(Result<Option<SocketFile>>),
}

enum Registration {
    Due,
    UnderWay,
    With(SocketFile),
}

struct Share<'a> {
    config: &'a Config,
    socket_name: String,
    offer: Offer,
    feeds: Vec<Feed>,
    server: Option<Server>,
    registration: Registration,
    last_problem: String,
    inbox: Sender<Message>,
    pool: Pool,
}

/// Runs until `stop` is cancelled, and then removes its socket. It calls `has_tried` once its first attempt to
/// register has ended, in whatever way.
pub fn run(config: &Config, stop: &Cancel, has_tried: fn()) {
    let (inbox, messages) = unbounded();
    let prefix = socket_prefix(&config.resource);
    remove_dead_sockets(&config.device_plugins_dir, &prefix);
    let mut share = Share {
        config,
        // The name is random, so that two instances can overlap even when both are PID 1 of a container.
        socket_name: format!("{prefix}{:08x}.sock", fastrand::u32(..)),
        // No scan gives the default's count of zero, so the first scan is announced even if it finds nothing.
        offer: Offer::default(),
        feeds: Vec::new(),
        server: None,
        registration: Registration::Due,
        last_problem: String::new(),
        inbox,
        pool: Pool::new("share", MAX_THREADS),
    };
    // Polling suits /dev: inotify would wake us whenever anything opens a file there.
    let ticks = tick(config.period);
    share.refresh();
    let mut has_tried = Some(has_tried);
    loop {
        if let Some(report) = has_tried.take_if(|_| !matches!(share.registration, Registration::UnderWay)) {
            report();
        }
        select! {
            recv(ticks) -> _ => share.refresh(),
            recv(messages) -> message => {
                if let Ok(message) = message {
                    share.handle(message);
                }
            }
            recv(stop.signal()) -> _ => return,
        }
    }
}

impl Share<'_> {
    fn handle(&mut self, message: Message) {
        match message {
            Message::Watch(mut feed) => {
                if feed.send(&self.offer.list()) {
                    self.feeds.push(feed);
                }
            }
            Message::Offer(reply) => tell(&reply, self.offer.clone()),
            Message::Registered(Ok(Some(host))) => {
                log::info!("registered {} with {}", self.config.resource, host.path().display());
                self.last_problem.clear();
                self.registration = Registration::With(host);
            }
            Message::Registered(Ok(None)) => self.registration = Registration::Due,
            Message::Registered(Err(error)) => {
                self.complain(&error);
                self.registration = Registration::Due;
            }
        }
    }

    fn refresh(&mut self) {
        let was_watched = !self.feeds.is_empty();
        self.feeds.retain(Feed::is_open);
        if let Some(offer) = Offer::scan(&self.config.globs, self.config.count, &self.offer)
            .filter(|offer| *offer != self.offer)
        {
            // The host reports the changes, and knows how to keep a flapping device from flooding its log.
            let level = match (self.offer == Offer::default(), offer.paths().is_empty()) {
                (true, true) => Level::Warn,
                (true, false) => Level::Info,
                (false, _) => Level::Debug,
            };
            log::log!(level, "{}", self.config.describe_offer(&offer));
            let list = offer.list();
            self.feeds.retain_mut(|feed| feed.send(&list));
            self.offer = offer;
        }
        // kubelet never reopens a stream that it has lost.
        if was_watched && self.feeds.is_empty() && matches!(self.registration, Registration::With(_)) {
            self.registration = Registration::Due;
        }
        if let Err(error) = self.keep_registered() {
            self.complain(&error);
        }
    }

    /// Listens and registers again if the host has restarted. A host that restarts unlinks our socket and replaces
    /// its own, and either sign is enough.
    fn keep_registered(&mut self) -> Result<()> {
        let listening = self.server.as_ref().is_some_and(|server| server.file().is_in_place());
        match &self.registration {
            Registration::UnderWay => return Ok(()),
            Registration::With(host) if listening && host.is_in_place() => return Ok(()),
            _ => self.registration = Registration::Due,
        }
        let ours = match &self.server {
            Some(server) if listening => server.file().clone(),
            _ => self.listen()?,
        };
        let request = RegisterRequest {
            version: "v1beta1".to_owned(),
            endpoint: self.socket_name.clone(),
            resource_name: self.config.resource.clone(),
            ..Default::default()
        };
        let host = self.config.host_socket.clone();
        let inbox = self.inbox.clone();
        self.registration = Registration::UnderWay;
        self.pool.run(
            move || register(&host, &ours, &request),
            move |result| tell(&inbox, Message::Registered(result.unwrap_or_else(|cause| Err(cause.into())))),
        );
        Ok(())
    }

    fn listen(&mut self) -> Result<SocketFile> {
        self.feeds.clear();
        self.server = None;
        let socket = self.config.device_plugins_dir.join(&self.socket_name);
        let server = self.service().serve(&socket, 0o777);
        let server = server.with_context(|| format!("cannot listen on {}", socket.display()))?;
        Ok(self.server.insert(server).file().clone())
    }

    fn service(&self) -> Service {
        let watchers = self.inbox.clone();
        let allocations = self.inbox.clone();
        let resource = self.config.resource.clone();
        Service::new(&self.pool)
            .unary(&GET_DEVICE_PLUGIN_OPTIONS, |_| Ok(DevicePluginOptions::new()))
            .stream(&LIST_AND_WATCH, move |feed| tell(&watchers, Message::Watch(feed)))
            .unary(&ALLOCATE, move |request| {
                allocate(&ask("share", &allocations, Message::Offer)?, &resource, &request)
            })
    }

    fn complain(&mut self, error: &anyhow::Error) {
        let problem = format!("{error:#}");
        if problem != self.last_problem {
            log::warn!(
                "{problem}; check that the host runs with this --root-dir, and that we may write there (retrying)"
            );
            self.last_problem = problem;
        }
    }
}

/// Returns the host's socket, or `None` if we must first listen again.
fn register(host: &Path, ours: &SocketFile, request: &RegisterRequest) -> Result<Option<SocketFile>> {
    let connection = Connection::to_path(host, Duration::ZERO, &Cancel::never())?;
    // A host that has only just started may have unlinked our socket since we looked, and would wait 10 s for it.
    if !ours.is_in_place() {
        return Ok(None);
    }
    connection.call(&REGISTER, request, REGISTER_TIMEOUT, &Cancel::never())?;
    Ok(Some(connection.file().clone()))
}

fn allocate(offer: &Offer, resource: &str, request: &AllocateRequest) -> Result<AllocateResponse, Status> {
    let responses =
        request.container_requests.iter().map(|container| offer.allocate(resource, &container.device_ids));
    let container_responses =
        responses.collect::<Result<_, _>>().map_err(|error| Status::new(Code::NOT_FOUND, error))?;
    Ok(AllocateResponse { container_responses, ..Default::default() })
}

/// The start of our socket's name. It is short, because kubelet cannot reach a socket whose path exceeds 107 bytes.
fn socket_prefix(resource: &str) -> String {
    format!("share-{:.20}-", resource.rsplit('/').next().unwrap_or_default())
}

/// Removes the sockets that killed instances have left, which would otherwise pile up until the host restarts.
fn remove_dead_sockets(dir: &Path, prefix: &str) {
    for (socket, _) in sockets_in(dir).unwrap_or_default() {
        let ours = socket.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
        if ours && SocketFile::listener_at(&socket).is_err_and(|error| error.nobody_listens()) {
            let _ = fs::remove_file(socket);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rpc::protos::device_plugin::Empty;

    #[test]
    fn a_socket_that_the_host_has_removed_is_not_registered() {
        let dir = tempfile::tempdir().unwrap();
        let pool = Pool::new("test", 1);
        let host = Service::new(&pool).unary(&REGISTER, |_| Ok(Empty::new()));
        let host = host.serve(&dir.path().join("host"), 0o700).unwrap();
        let ours = Service::new(&pool).serve(&dir.path().join("ours"), 0o700).unwrap();
        let attempt = || register(host.file().path(), ours.file(), &RegisterRequest::new());

        assert_eq!(attempt().unwrap().unwrap().id(), host.file().id());
        fs::remove_file(ours.file().path()).unwrap();
        assert!(attempt().unwrap().is_none());
    }
}
