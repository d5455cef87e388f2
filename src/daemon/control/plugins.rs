//! Joins what the watcher, the reconciler and the handlers each know into one list of plugins.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Control;
use crate::base::files::advice;
use crate::base::layout::HOST_SOCKET;
use crate::base::threads::NoAnswer;
use crate::base::timestamp::Timestamp;
use crate::plugins::registration::{Progress, SocketReport};
use crate::rpc::{SocketFile, sockets_in};
use crate::views::{PluginState, PluginView, Route};

impl Control {
    pub(super) fn plugins(&self, ignored: Vec<(PathBuf, String)>) -> Result<Vec<PluginView>, NoAnswer> {
        // The sockets are fetched first, because a handler holds a plugin before its socket counts as registered.
        let sockets = self.manager.sockets()?;
        let held =
            [self.devices.admitter.plugins()?, self.csi.plugins()?, self.claims.admitter.plugins()?].concat();
        let by_identity: HashMap<_, _> = held.iter().map(|plugin| (identity(plugin), plugin)).collect();

        let mut plugins: Vec<_> = sockets.into_iter().map(socket_view).collect();
        for plugin in plugins.iter_mut().filter(|plugin| plugin.state == PluginState::Registered) {
            if let Some(&held) = by_identity.get(&identity(plugin)) {
                *plugin = PluginView { route: Route::Watcher, socket: plugin.socket.clone(), ..held.clone() };
            }
        }
        let listed: HashSet<_> =
            plugins.iter().filter(|plugin| plugin.version.is_some()).map(identity).collect();
        let callers = held.iter().filter(|plugin| plugin.route == Route::RegisterCall);
        plugins.extend(callers.filter(|plugin| !listed.contains(&identity(plugin))).cloned());

        let (superseded, standing): (Vec<_>, Vec<_>) =
            self.devices.refused_calls()?.into_iter().partition(|refusal| refusal.superseded);
        plugins.extend(standing.into_iter().map(|refusal| refusal.call));
        for stray in strays(&self.layout.device_plugins, &plugins) {
            // A refusal is still shown while its socket is there, since the plugin that was accepted is then
            // another one.
            let refusal = superseded.iter().find(|refusal| refusal.call.endpoint == stray.endpoint);
            plugins.push(refusal.map_or(stray, |refusal| refusal.call.clone()));
        }
        plugins.extend(ignored.into_iter().map(|(path, reason)| {
            let since = modified(fs::symlink_metadata(&path).and_then(|metadata| metadata.modified()));
            PluginView {
                error: Some(reason),
                ..PluginView::new(&path, Route::Watcher, PluginState::Ignored, since)
            }
        }));
        plugins.sort_by_cached_key(|plugin| {
            (plugin.name.is_empty(), plugin.name.clone(), plugin.socket.clone())
        });
        Ok(plugins)
    }
}

fn identity(plugin: &PluginView) -> [String; 3] {
    [&plugin.plugin_type, &plugin.name, &plugin.endpoint].map(String::clone)
}

fn socket_view(SocketReport { path, identity, found_at, progress }: SocketReport) -> PluginView {
    let since = Timestamp::from(SystemTime::now() - found_at.elapsed());
    let mut view = PluginView::new(&path, Route::Watcher, PluginState::Registering, since);
    if let Some(identity) = identity {
        view.endpoint = identity.endpoint.display().to_string();
        view.plugin_type = identity.plugin_type;
        view.name = identity.name;
        view.versions = identity.versions;
    }
    match progress {
        Progress::Registering => {}
        Progress::Registered => view.state = PluginState::Registered,
        Progress::Failing { refused, error, failures, retry_at } => {
            view.state = if refused { PluginState::Refused } else { PluginState::Failed };
            view.error = Some(error);
            view.failures = failures;
            view.next_retry = Some(Timestamp::of_deadline(retry_at));
        }
    }
    view
}

/// The sockets in `dir` that none of the `known` plugins accounts for.
fn strays(dir: &Path, known: &[PluginView]) -> Vec<PluginView> {
    let accounted: HashSet<_> = known.iter().map(|plugin| plugin.endpoint.as_str()).collect();
    let is_stray =
        |path: &Path| !path.ends_with(HOST_SOCKET) && !accounted.contains(&*path.to_string_lossy());
    // A directory that is lost is ignored here. `status` reports it, along with the host's socket in it.
    let sockets = sockets_in(dir).unwrap_or_default().into_iter().filter(|(path, _)| is_stray(path));
    let view = |(path, metadata): (PathBuf, fs::Metadata)| {
        let listener = SocketFile::listener_at(&path);
        let error = match &listener {
            Ok(_) => format!(
                "its plugin has not called Register; check the plugin's log, and that it calls {}",
                dir.join(HOST_SOCKET).display()
            ),
            Err(error) => {
                format!("{error}; {}", advice(&error.cause, "restart its plugin, or delete the socket"))
            }
        };
        PluginView {
            pid: listener.ok().and_then(|peer| peer.pid),
            error: Some(error),
            ..PluginView::new(
                &path,
                Route::RegisterCall,
                PluginState::Unregistered,
                modified(metadata.modified()),
            )
        }
    };
    sockets.map(view).collect()
}

fn modified(time: std::io::Result<SystemTime>) -> Timestamp {
    time.map_or_else(|_| Timestamp::now(), Timestamp::from)
}
