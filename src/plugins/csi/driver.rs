//! Calls to one driver's node and controller services. They block, so they run on a pool.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use protobuf::Message;

use super::NodeInfo;
use super::capabilities::{self, Can};
use crate::base::secrets::{hide, in_mount_options};
use crate::base::text::clipped;
use crate::base::threads::Cancel;
use crate::plugins::instances::Settings;
use crate::rpc::protos::csi::{
    CONTROLLER_GET_CAPABILITIES, GET_PLUGIN_CAPABILITIES, GET_PLUGIN_INFO, NODE_GET_CAPABILITIES, Nothing,
};
use crate::rpc::{CallError, Code, Connection, Failure, Method, Outcome};

pub type SecretValues = HashMap<String, String>;

pub fn no_driver(name: &str) -> String {
    format!(
        "the CSI driver {name} is not running; start it and its registrar, and see `nodeplug get plugins`"
    )
}

/// The node service or the controller service of a driver.
#[derive(Clone)]
pub struct ServiceClient {
    driver: String,
    connection: Connection,
    timeout: Duration,
    capabilities: Vec<Can>,
    /// These are kept out of every error, beside a call's own secrets.
    credentials: Vec<String>,
}

impl ServiceClient {
    pub fn can(&self, capability: Can) -> bool {
        self.capabilities.contains(&capability)
    }

    pub fn within(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(self.timeout), ..self.clone() }
    }

    /// For the calls that carry these options, which may hold a password.
    pub fn with_mount_options(&self, options: &[String]) -> Self {
        Self { credentials: in_mount_options(options), ..self.clone() }
    }

    /// It is never cancelled, since the driver would carry on unseen. `secrets` are kept out of the error.
    pub fn call<Request: Message, Reply: Message>(
        &self,
        method: &Method<Request, Reply>,
        request: &Request,
        secrets: &SecretValues,
    ) -> Result<Reply, Failure> {
        self.connection.call(method, request, self.timeout, &Cancel::never()).map_err(|mut error| {
            if let CallError::Status { message, .. } = &mut error {
                *message = hide(secrets.values().chain(&self.credentials), message);
            }
            Failure::of_call(&self.driver, &error, "--csi-timeout")
        })
    }

    /// `None` means that the driver lacks the method. A failure leaves every volume as it was.
    fn query<Reply: Message>(&self, method: &Method<Nothing, Reply>) -> Result<Option<Reply>, Failure> {
        match self.call(method, &Nothing::new(), &SecretValues::new()) {
            Err(Failure { outcome: Outcome::Failed(Code::UNIMPLEMENTED), .. }) => Ok(None),
            reply => reply.map(Some).map_err(Failure::postponed),
        }
    }
}

/// One connected plugin. It asks for each service's capabilities once, when they are first needed.
pub struct Driver {
    pub info: NodeInfo,
    /// The plugin's own socket, with no capabilities.
    plugin: ServiceClient,
    node: OnceLock<ServiceClient>,
    controller: OnceLock<Option<ServiceClient>>,
    controller_endpoint: Option<PathBuf>,
    connect_timeout: Duration,
    /// Runs when the connection to `controller_endpoint` closes.
    on_loss: Arc<dyn Fn() + Send + Sync>,
}

impl Driver {
    pub(super) fn new(
        name: &str,
        (connection, info): (Connection, NodeInfo),
        controller_endpoint: Option<PathBuf>,
        settings: &Settings,
        on_loss: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let timeout = settings.greeting_timeout;
        let plugin = ServiceClient {
            driver: name.to_owned(),
            connection,
            timeout,
            capabilities: Vec::new(),
            credentials: Vec::new(),
        };
        let (node, controller, connect_timeout) =
            (OnceLock::new(), OnceLock::new(), settings.connect_timeout);
        Self { info, plugin, node, controller, controller_endpoint, connect_timeout, on_loss }
    }

    pub fn node(&self) -> Result<&ServiceClient, Failure> {
        if let Some(node) = self.node.get() {
            return Ok(node);
        }
        let capabilities =
            capabilities::of_node(&self.plugin.query(&NODE_GET_CAPABILITIES)?.unwrap_or_default());
        Ok(self.node.get_or_init(|| ServiceClient { capabilities, ..self.plugin.clone() }))
    }

    pub fn controller(&self) -> Result<&ServiceClient, Failure> {
        self.controller_if_any()?.ok_or_else(|| {
            let name = &self.plugin.driver;
            Failure::lasting(format!(
                "the driver {name} has no controller service at its socket; if another process serves that, \
                 give the daemon --controller-endpoint={name}=SOCKET"
            ))
        })
    }

    pub fn controller_if_any(&self) -> Result<Option<&ServiceClient>, Failure> {
        if self.controller.get().is_none() {
            let server =
                self.controller_endpoint.as_deref().map_or(Ok(self.plugin.clone()), |it| self.dial(it))?;
            let mut capabilities =
                capabilities::of_plugin(&server.query(&GET_PLUGIN_CAPABILITIES)?.unwrap_or_default());
            // A node plugin may announce the service, though only the driver's other process has it.
            let is_announced = capabilities.contains(&Can::ServeController);
            let reply = if is_announced { server.query(&CONTROLLER_GET_CAPABILITIES)? } else { None };
            capabilities.extend(reply.iter().flat_map(capabilities::of_controller));
            if reply.is_none() && self.controller_endpoint.is_some() {
                return Err(self.wrong_endpoint("it has no controller service"));
            }
            let (connection, on_loss) = (server.connection.clone(), self.on_loss.clone());
            let is_first =
                self.controller.set(reply.map(|_| ServiceClient { capabilities, ..server })).is_ok();
            if is_first
                && self.controller_endpoint.is_some()
                && connection.on_close(move || on_loss()).is_err()
            {
                (self.on_loss)();
            }
        }
        Ok(self.controller.get().and_then(Option::as_ref))
    }

    fn dial(&self, endpoint: &Path) -> Result<ServiceClient, Failure> {
        let connection = Connection::to_path(endpoint, self.connect_timeout, &Cancel::never());
        let server = ServiceClient {
            connection: connection.map_err(|error| self.wrong_endpoint(error))?,
            ..self.plugin.clone()
        };
        match server.query(&GET_PLUGIN_INFO)?.unwrap_or_default().name {
            name if name == self.plugin.driver => Ok(server),
            other => Err(self.wrong_endpoint(format!("it calls itself {:?}", clipped(&other)))),
        }
    }

    fn wrong_endpoint(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::postponed(format!(
            "the controller of {}: {cause}; check that it runs, and check --controller-endpoint",
            self.plugin.driver
        ))
    }
}
