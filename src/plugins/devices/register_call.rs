//! The route by which most device plugins arrive: a Register call on `device-plugins/kubelet.sock`.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use super::owner::Message;
use super::{DevicePlugin, Devices};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::threads::tell;
use crate::base::timestamp::Timestamp;
use crate::plugins::instances::{Key, Protocol};
use crate::plugins::registration::HandlerError;
use crate::rpc::protos::device_plugin::{Empty, REGISTER, RegisterRequest};
use crate::rpc::{Code, Service, Status};
use crate::telemetry::metrics::{self, Sample};
use crate::views::{PluginState, PluginView, Route};

const MAX_ENDPOINT_BYTES: usize = 1024;

impl Devices {
    /// The service for the host's socket in `dir`.
    pub fn register_service(&self, dir: &Path) -> Service {
        let devices = self.clone();
        let dir = dir.to_owned();
        Service::new(&self.pool).unary(&REGISTER, move |request| devices.register(&dir, &request))
    }

    fn register(&self, dir: &Path, request: &RegisterRequest) -> Result<Empty, Status> {
        let began = Instant::now();
        let plugin_type = DevicePlugin::TYPE.to_owned();
        let route = "RegisterCall";
        metrics::record(Sample::RegisterCall { resource: clipped(&request.resource_name) });
        let endpoint =
            resolve_endpoint(dir, &request.endpoint).map_err(|Invalid(reason)| HandlerError::Refused(reason));
        let admitted = endpoint.and_then(|endpoint| {
            let key = Key { name: request.resource_name.clone(), endpoint };
            self.admitter.admit_caller(key.clone(), request.version.clone(), dir).map(|()| key)
        });
        match admitted {
            Ok(key) => {
                metrics::record(Sample::Registered { plugin_type, route, took: began.elapsed() });
                tell(&self.owner, Message::Accepted(key));
                Ok(Empty::new())
            }
            Err(error) => {
                metrics::record(Sample::RegistrationFailed { plugin_type, route, reason: "refused" });
                let socket = dir.join(clipped(&request.endpoint));
                let refused = PluginView {
                    name: clipped(&request.resource_name),
                    plugin_type: DevicePlugin::TYPE.to_owned(),
                    versions: vec![clipped(&request.version)],
                    error: Some(clipped(&error.to_string())),
                    failures: 1,
                    ..PluginView::new(&socket, Route::RegisterCall, PluginState::Refused, Timestamp::now())
                };
                tell(&self.owner, Message::Refused(Box::new(refused)));
                // kubelet refuses a call with this code too.
                Err(Status::new(Code::UNKNOWN, error))
            }
        }
    }
}

pub fn resolve_endpoint(dir: &Path, endpoint: &str) -> Result<PathBuf, Invalid> {
    let refuse = |cause: &str| {
        let endpoint = clipped(endpoint);
        let dir = dir.display();
        Err(Invalid(format!(
            "the endpoint {endpoint:?} {cause}; listen in {dir} and give the socket's file name"
        )))
    };
    if endpoint.len() > MAX_ENDPOINT_BYTES {
        return Err(Invalid(format!(
            "the endpoint is longer than {MAX_ENDPOINT_BYTES} bytes; give the socket's file name"
        )));
    }
    let mut path = dir.to_owned();
    for component in Path::new(endpoint).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir if path == dir => return refuse("leaves the directory for device plugins"),
            Component::ParentDir => drop(path.pop()),
            // Like kubelet, take "/gpu.sock" as relative.
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    if path == dir || endpoint.contains('\0') {
        return refuse("names no socket");
    }
    match (fs::canonicalize(&path), fs::canonicalize(dir)) {
        (Ok(real), Ok(real_dir)) if !real.starts_with(&real_dir) => {
            refuse("is a link that leaves the directory for device plugins")
        }
        (Err(_), _) if endpoint.starts_with('/') => refuse("is an absolute path"),
        _ => Ok(path),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn an_endpoint_stays_below_the_directory(parts in prop::collection::vec("a|b|\\.|\\.\\.|", 0..7)) {
            let dir = Path::new("/no/such/dir");
            let mut stack = Some(Vec::new());
            for part in &parts {
                stack = stack.and_then(|mut stack| match &**part {
                    "" | "." => Some(stack),
                    ".." => stack.pop().map(|_| stack),
                    name => Some([stack, vec![name]].concat()),
                });
            }
            let wanted = stack.filter(|stack| !stack.is_empty()).map(|stack| dir.join(stack.join("/")));
            prop_assert_eq!(resolve_endpoint(dir, &format!("./{}", parts.join("/"))).ok(), wanted);
        }
    }
}
