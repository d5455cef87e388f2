//! Takes a plugin from a registration to its handler's owner thread. This blocks, so it runs on a pool.

use std::path::Path;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::dial::{self, DialError, Dialled, Target};
use super::instance::Arrival;
use super::monitor::Message;
use super::{Key, Protocol, Settings};
use crate::base::error::Invalid;
use crate::base::threads::{Cancel, NoAnswer, Probe, ask};
use crate::plugins::registration::{Generation, HandlerError, Plugin, PluginHandler};
use crate::views::{PluginView, Route};

/// How long to wait for the greeting of a plugin that is accepted even if its endpoint does not answer. The
/// wait is short, because such a plugin may start to serve only after it has heard from us.
const BRIEF_GREETING: Duration = Duration::from_secs(1);

pub struct Admitter<P: Protocol> {
    pub(super) monitor: Sender<Message<P::Details>>,
    pub(super) settings: Settings,
}

impl<P: Protocol> Clone for Admitter<P> {
    fn clone(&self) -> Self {
        Self { monitor: self.monitor.clone(), settings: self.settings }
    }
}

impl<P: Protocol> Admitter<P> {
    pub fn plugins(&self) -> Result<Vec<PluginView>, NoAnswer> {
        ask(P::TYPE, &self.monitor, Message::Report)
    }

    pub fn probe(&self, thread: &'static str) -> Probe {
        Probe::new(thread, &self.monitor, Message::Ping)
    }

    /// Admits a plugin that called Register. A plugin that gives an unusable answer is refused. One that cannot
    /// be reached is admitted, because it may not be listening yet.
    pub fn admit_caller(&self, key: Key, version: String, dir: &Path) -> Result<(), HandlerError> {
        let versions = vec![version];
        let version = P::negotiate(&key.name, &versions).map_err(refused)?;
        let target = Target::Awaited { path: key.endpoint.clone(), inside: dir.to_owned() };
        let dialled =
            target.dial::<P>(self.settings.connect_timeout, self.brief_greeting(), &Cancel::never());
        if let Err(DialError::Unusable(error)) = dialled {
            return Err(HandlerError::Refused(error));
        }
        let arrival = Arrival {
            key,
            route: Route::RegisterCall,
            generation: Generation::next(),
            versions,
            version,
            target,
            socket_gone: Cancel::never(),
        };
        self.admit(arrival, dialled)
    }

    fn admit(&self, arrival: Arrival, dialled: Dialled<P::Details>) -> Result<(), HandlerError> {
        ask(P::TYPE, &self.monitor, |reply| Message::Admit(Box::new(arrival), dialled, reply))
            .map_err(|silence| HandlerError::Temporary(silence.to_string()))?
    }

    fn brief_greeting(&self) -> Duration {
        self.settings.greeting_timeout.min(BRIEF_GREETING)
    }
}

impl<P: Protocol> PluginHandler for Admitter<P> {
    fn validate(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        P::negotiate(plugin.name(), plugin.versions()).map_err(refused)?;
        if plugin.endpoint().is_relative() {
            return Err(HandlerError::Refused(format!(
                "the endpoint {:?} is not an absolute path; give the socket's path on the host, with no scheme",
                plugin.endpoint()
            )));
        }
        Ok(())
    }

    fn register(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        let version = P::negotiate(plugin.name(), plugin.versions()).map_err(refused)?;
        let timeout = if P::NEEDS_ENDPOINT { self.settings.greeting_timeout } else { self.brief_greeting() };
        let (target, dialled) = if plugin.endpoint() == plugin.socket() {
            let target = Target::File(plugin.connection.file().clone());
            (target, dial::greet::<P>(plugin.connection.clone(), timeout, &plugin.cancel))
        } else {
            let target =
                Target::Advertised { path: plugin.endpoint().into(), by_uid: plugin.connection.peer().uid };
            let dialled = target.dial::<P>(self.settings.connect_timeout, timeout, &plugin.cancel);
            (target, dialled)
        };
        match &dialled {
            Err(DialError::Unusable(error)) => return Err(HandlerError::Refused(error.clone())),
            Err(error) if P::NEEDS_ENDPOINT || plugin.is_cancelled() => {
                return Err(HandlerError::Temporary(error.to_string()));
            }
            _ => {}
        }
        let arrival = Arrival {
            key: Key { name: plugin.name().to_owned(), endpoint: plugin.endpoint().to_owned() },
            route: Route::Watcher,
            generation: plugin.generation,
            versions: plugin.versions().to_vec(),
            version,
            target,
            socket_gone: plugin.cancel.clone(),
        };
        self.admit(arrival, dialled)
    }

    fn deregister(&self, name: &str, endpoint: &Path) {
        let key = Key { name: name.to_owned(), endpoint: endpoint.to_owned() };
        // An owner that is late with its answer still gets the message.
        let _ = ask(P::TYPE, &self.monitor, |done| Message::Withdraw(key, done));
    }
}

fn refused(Invalid(reason): Invalid) -> HandlerError {
    HandlerError::Refused(reason)
}
