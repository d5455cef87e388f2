//! Connecting to a plugin's endpoint and greeting it. This blocks, so it runs on a pool.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Protocol;
use crate::base::files::advice;
use crate::base::linux::users::is_admin;
use crate::base::threads::Cancel;
use crate::rpc::{CallError, Code, ConnectError, Connection, SocketFile};

#[derive(Clone, Debug, thiserror::Error)]
pub enum DialError {
    /// No process listens at the endpoint.
    #[error("{0}")]
    Absent(String),
    /// The plugin is silent or not ready.
    #[error("{0}")]
    Unanswered(String),
    /// The plugin answered with an error that may pass.
    #[error("{0}")]
    Failed(String),
    /// The plugin's answer shows that it cannot work.
    #[error("{0}")]
    Unusable(String),
    #[error("its socket was removed or replaced")]
    Gone,
    #[error("no other socket has taken its place")]
    NoSuccessor,
}

impl DialError {
    pub fn unanswered(error: CallError) -> Self {
        Self::Unanswered(format!("{error}; check that the plugin is running and serves gRPC at its endpoint"))
    }
}

impl From<ConnectError> for DialError {
    fn from(error: ConnectError) -> Self {
        let message = format!(
            "{error}; {}",
            advice(&error.cause, "check that the plugin is running and listens there")
        );
        if error.nobody_listens() { Self::Absent(message) } else { Self::Unanswered(message) }
    }
}

impl From<CallError> for DialError {
    fn from(error: CallError) -> Self {
        if error.is_unanswered() {
            Self::unanswered(error)
        } else if error.has_code(Code::UNIMPLEMENTED) || matches!(error, CallError::Malformed { .. }) {
            Self::Unusable(format!("{error}; check that the endpoint serves the API of the plugin's type"))
        } else {
            Self::Failed(format!("{error}; check the plugin's log"))
        }
    }
}

/// Which socket counts as the plugin's.
#[derive(Clone)]
pub enum Target {
    /// Only this file. A later file at the same path is another plugin, which has to register for itself.
    File(SocketFile),
    /// Whichever socket is at the path, since a driver can restart while its registrar keeps running.
    Advertised { path: PathBuf, by_uid: u32 },
    /// The first socket that listens at the path. The path must not lead out of the directory `inside`.
    Awaited { path: PathBuf, inside: PathBuf },
}

/// A connection whose plugin has answered the greeting.
pub struct Greeted<D> {
    pub connection: Connection,
    pub details: D,
}

pub type Dialled<D> = Result<Greeted<D>, DialError>;

impl Target {
    pub fn dial<P: Protocol>(
        &self,
        connect_timeout: Duration,
        greeting_timeout: Duration,
        cancel: &Cancel,
    ) -> Dialled<P::Details> {
        let connection = match self {
            Self::File(file) if !file.is_in_place() => return Err(DialError::Gone),
            Self::File(file) => Connection::to_file(file, connect_timeout, cancel)?,
            Self::Awaited { path, inside } => {
                let connection = Connection::to_path(path, connect_timeout, cancel)?;
                check_inside(connection.file(), inside)?;
                connection
            }
            Self::Advertised { path, by_uid } => {
                let connection = Connection::to_path(path, connect_timeout, cancel)?;
                check_owner(path, *by_uid, connection.peer().uid)?;
                connection
            }
        };
        greet::<P>(connection, greeting_timeout, cancel)
    }
}

pub fn greet<P: Protocol>(connection: Connection, timeout: Duration, cancel: &Cancel) -> Dialled<P::Details> {
    P::greet(&connection, timeout, cancel).map(|details| Greeted { connection, details })
}

/// Checks that the socket really is inside `dir`. A link may appear at the endpoint after the Register call was
/// checked.
fn check_inside(socket: &SocketFile, dir: &Path) -> Result<(), DialError> {
    match (socket.real_path(), dir.canonicalize()) {
        (Ok(real), Ok(real_dir)) if real.starts_with(&real_dir) => Ok(()),
        (Err(cause), _) | (_, Err(cause)) => {
            Err(DialError::Failed(format!("cannot resolve {}: {cause}", socket.path().display())))
        }
        _ => Err(DialError::Unusable(format!(
            "the endpoint {} is a link that leaves {}; listen there, and give the socket's file name",
            socket.path().display(),
            dir.display()
        ))),
    }
}

/// Keeps an unprivileged plugin from having us call a socket that it could not call itself.
fn check_owner(endpoint: &Path, registrar: u32, listener: u32) -> Result<(), DialError> {
    if is_admin(registrar) || registrar == listener {
        return Ok(());
    }
    Err(DialError::Unusable(format!(
        "user {registrar} registers the endpoint {}, which user {listener} serves; \
         run both as one user, or register as root",
        endpoint.display()
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_privileged_registrar_may_name_another_users_endpoint() {
        let daemon = rustix::process::geteuid().as_raw();
        let user = 4_000_001;
        let other = 4_000_002;
        let cases = [
            (0, user, true),
            (daemon, user, true),
            (user, user, true),
            (user, 0, false),
            (user, other, false),
        ];
        for (registrar, listener, allowed) in cases {
            let verdict = check_owner(Path::new("/csi.sock"), registrar, listener);
            assert_eq!(verdict.is_ok(), allowed, "registrar {registrar}, listener {listener}");
        }
    }
}
