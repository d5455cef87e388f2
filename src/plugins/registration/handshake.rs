//! The two halves of a handshake. Both block, so they run on pools.

use super::core::{Failure, FailureKind};
use super::{HandlerError, Identity, Options, Plugin, PluginHandler};
use crate::base::files::advice;
use crate::base::text::clipped;
use crate::base::threads::{Cancel, catch_panic};
use crate::rpc::protos::plugin_registration::{
    GET_INFO, InfoRequest, NOTIFY_REGISTRATION_STATUS, PluginInfo, RegistrationStatus,
};
use crate::rpc::{CallError, Connection, SocketFile};

const MAX_INFO_BYTES: usize = 16 << 10;

pub fn get_info(
    file: &SocketFile,
    options: &Options,
    cancel: &Cancel,
) -> Result<(Identity, Connection), Failure> {
    let connection = Connection::to_file(file, options.connect_timeout, cancel).map_err(|error| {
        broken(if error.nobody_listens() || error.is_busy() {
            format!("{error}; restart the plugin, or delete the socket if the plugin was uninstalled")
        } else {
            format!("{error}; {}", advice(&error.cause, "check that the daemon's user may open it"))
        })
    })?;
    let PluginInfo { type_, name, endpoint, supported_versions, .. } = connection
        .call_with_limit(&GET_INFO, &InfoRequest::new(), options.get_info_timeout, cancel, MAX_INFO_BYTES)
        .map_err(|error| {
            broken(format!(
                "{error}; check that a running plugin serves the gRPC registration API on this socket"
            ))
        })?;
    let endpoint = if endpoint.is_empty() { file.path().to_owned() } else { endpoint.into() };
    Ok((Identity { plugin_type: type_, name, endpoint, versions: supported_versions }, connection))
}

/// Validates and registers the plugin, and tells it the result. After a failure, the handler does not have the
/// plugin.
pub fn register(
    handler: &dyn PluginHandler,
    plugin: &Plugin,
    last_chance: bool,
    options: &Options,
) -> Result<(), Failure> {
    if plugin.is_cancelled() {
        return Err(broken("the socket is gone".to_owned()));
    }
    let attempt = || handler.validate(plugin).and_then(|()| handler.register(plugin));
    let panicked =
        |_| Err(HandlerError::Temporary("the handler panicked; the host's log has the details".into()));
    match catch_panic(attempt).unwrap_or_else(panicked) {
        Ok(()) => notify(plugin, None, options).map_err(|error| {
            handler.deregister(plugin.name(), plugin.endpoint());
            broken(format!("{error}, so the registration was undone; check the plugin's log"))
        }),
        Err(HandlerError::Temporary(error)) if !last_chance => {
            Err(Failure { kind: FailureKind::Temporary, error: clipped(&error) })
        }
        Err(error) => Err(refuse(plugin, &error.to_string(), options)),
    }
}

pub fn refuse(plugin: &Plugin, reason: &str, options: &Options) -> Failure {
    let error = clipped(reason);
    // The result is ignored: some plugins exit during this call and others answer it with an error, and neither
    // changes why the plugin was refused.
    let _ = notify(plugin, Some(&error), options);
    Failure { kind: FailureKind::Refused, error }
}

fn notify(plugin: &Plugin, refusal: Option<&str>, options: &Options) -> Result<(), CallError> {
    let status = RegistrationStatus {
        plugin_registered: refusal.is_none(),
        error: refusal.unwrap_or_default().to_owned(),
        ..Default::default()
    };
    plugin
        .connection
        .call(&NOTIFY_REGISTRATION_STATUS, &status, options.notify_timeout, &plugin.cancel)
        .map(drop)
}

pub fn broken(error: String) -> Failure {
    Failure { kind: FailureKind::Handshake, error }
}
