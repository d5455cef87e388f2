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
use crate::plugins::NOT_RUNNING;
use crate::plugins::instances::Settings;
use crate::rpc::protos::csi::{
    CONTROLLER_GET_CAPABILITIES, GET_PLUGIN_CAPABILITIES, GET_PLUGIN_INFO, NODE_GET_CAPABILITIES, Nothing,
};
use crate::rpc::{CallError, Code, Connection, Failure, Method, Outcome};

pub type SecretValues = HashMap<String, String>;

pub fn no_driver(name: &str) -> String {
    format!("the CSI driver {name} {NOT_RUNNING} and its registrar, and see `nodeplug get plugins`")
}

/// The node service or the controller service of a driver.
#[derive(Clone)]
pub struct ServiceClient {
    driver: String,
    connection: Connection,
    timeout: Duration,
    capabilities: Vec<Can>,
    /// Values that are hidden in every error, in addition to the call's own secrets.
    credentials: Vec<String>,
}

impl ServiceClient {
    pub fn can(&self, capability: Can) -> bool {
        self.capabilities.contains(&capability)
    }

    pub fn within(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(self.timeout), ..self.clone() }
    }

    /// Returns a client that hides the credentials in these mount options from its errors.
    pub fn with_mount_options(&self, options: &[String]) -> Self {
        Self { credentials: in_mount_options(options), ..self.clone() }
    }

    /// Makes a call, and hides `secrets` in its error. The call is never cancelled, because the driver would
    /// carry on with the work and we would not learn the result.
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

    /// Returns a client for the controller service at the same socket, if there is one.
    fn as_controller(&self) -> Result<Option<Self>, Failure> {
        let mut capabilities =
            capabilities::of_plugin(&self.query(&GET_PLUGIN_CAPABILITIES)?.unwrap_or_default());
        // A node plugin may announce the controller service even though only another process of the driver
        // serves it.
        let is_announced = capabilities.contains(&Can::ServeController);
        let reply = if is_announced { self.query(&CONTROLLER_GET_CAPABILITIES)? } else { None };
        capabilities.extend(reply.iter().flat_map(capabilities::of_controller));
        Ok(reply.map(|_| Self { capabilities, ..self.clone() }))
    }

    /// Asks the driver about itself. `None` means that it lacks the method. A failure counts as postponed,
    /// because a query changes no volume.
    fn query<Reply: Message>(&self, method: &Method<Nothing, Reply>) -> Result<Option<Reply>, Failure> {
        match self.call(method, &Nothing::new(), &SecretValues::new()) {
            Err(Failure { outcome: Outcome::Failed(Code::UNIMPLEMENTED), .. }) => Ok(None),
            reply => reply.map(Some).map_err(Failure::postponed),
        }
    }
}

/// Where to look for a controller service that another process serves.
pub(super) enum ControllerEndpoint {
    Given(PathBuf),
    /// The path of a link to the socket. While there is no such link, the plugin's own socket is used.
    IfInstalled(PathBuf),
}

/// One connected plugin. It asks for each service's capabilities once, when they are first needed.
pub struct Driver {
    pub info: NodeInfo,
    /// A client for the plugin's own socket. Its list of capabilities is empty.
    plugin: ServiceClient,
    node: OnceLock<ServiceClient>,
    own_controller: OnceLock<Option<ServiceClient>>,
    separate_controller: OnceLock<ServiceClient>,
    controller_endpoint: ControllerEndpoint,
    connect_timeout: Duration,
    /// Runs when the connection to `controller_endpoint` closes.
    on_loss: Arc<dyn Fn() + Send + Sync>,
}

impl Driver {
    pub(super) fn new(
        name: &str,
        connection: Connection,
        info: NodeInfo,
        controller_endpoint: ControllerEndpoint,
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
        Self {
            info,
            plugin,
            node: OnceLock::new(),
            own_controller: OnceLock::new(),
            separate_controller: OnceLock::new(),
            controller_endpoint,
            connect_timeout: settings.connect_timeout,
            on_loss,
        }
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
                 install its manifest too, or give the daemon --controller-endpoint={name}=SOCKET"
            ))
        })
    }

    pub fn controller_if_any(&self) -> Result<Option<&ServiceClient>, Failure> {
        match &self.controller_endpoint {
            ControllerEndpoint::Given(socket) => self.separate_controller(socket).map(Some),
            // The link is looked for at each call, since a controller can be installed after its node plugin.
            ControllerEndpoint::IfInstalled(link) if link.is_symlink() => {
                self.separate_controller(link).map(Some)
            }
            ControllerEndpoint::IfInstalled(_) => self.own_controller(),
        }
    }

    fn own_controller(&self) -> Result<Option<&ServiceClient>, Failure> {
        if let Some(controller) = self.own_controller.get() {
            return Ok(controller.as_ref());
        }
        let controller = self.plugin.as_controller()?;
        Ok(self.own_controller.get_or_init(|| controller).as_ref())
    }

    fn separate_controller(&self, endpoint: &Path) -> Result<&ServiceClient, Failure> {
        if let Some(controller) = self.separate_controller.get() {
            return Ok(controller);
        }
        let controller = self.dial(endpoint)?.as_controller()?;
        let controller = controller.ok_or_else(|| self.wrong_endpoint("it has no controller service"))?;
        Ok(self.separate_controller.get_or_init(|| {
            let on_loss = self.on_loss.clone();
            if controller.connection.on_close(move || on_loss()).is_err() {
                (self.on_loss)();
            }
            controller
        }))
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
        let advice = match self.controller_endpoint {
            ControllerEndpoint::Given(_) => "check that it runs, and check --controller-endpoint",
            ControllerEndpoint::IfInstalled(_) => "see `nodeplug get installs`",
        };
        Failure::postponed(format!("the controller of {}: {cause}; {advice}", self.plugin.driver))
    }
}
