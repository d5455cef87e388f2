//! The links by which the daemon finds the controller of each installed CSI driver.
//!
//! A link in the state directory has the driver's name, and leads to one that the controller's pod makes at each start.
//! So the daemon knows of a controller that has not started yet, and waits for it.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::pod::controller_link;
use super::record::{Install, remove_file, replace_link};
use crate::base::installs::controllers_dir;
use crate::base::text::check_name;
use crate::base::threads::Cancel;
use crate::rpc::Connection;
use crate::rpc::protos::csi::{GET_PLUGIN_INFO, Nothing};

const TIMEOUT: Duration = Duration::from_secs(2);

/// Returns `None` until the pod's controller answers.
pub fn driver_name(install: &Install, pod: &str) -> Option<String> {
    let connection =
        Connection::to_path(&controller_link(install, pod), Duration::ZERO, &Cancel::never()).ok()?;
    Some(connection.call(&GET_PLUGIN_INFO, &Nothing::new(), TIMEOUT, &Cancel::never()).ok()?.name)
}

pub fn link(install: &Install, driver: &str, pod: &str) -> Result<()> {
    check_name("driver", driver)?;
    let link = controllers_dir(&install.state_dir).join(driver);
    ensure!(
        !fs::read_link(&link).is_ok_and(|target| !target.starts_with(install.volatile_dir())),
        "another install has the controller of {driver}; see `nodeplug get installs`, and upgrade or uninstall that one"
    );
    replace_link(&controller_link(install, pod), &link)
}

/// Leaves the install with just these links. `controllers` has the pod of each driver.
pub fn keep_only(install: &Install, controllers: &BTreeMap<String, String>) -> Result<()> {
    for entry in fs::read_dir(controllers_dir(&install.state_dir)).into_iter().flatten().flatten() {
        let is_ours =
            fs::read_link(entry.path()).is_ok_and(|target| target.starts_with(install.volatile_dir()));
        if is_ours && !controllers.contains_key(&*entry.file_name().to_string_lossy()) {
            remove_file(&entry.path())?;
        }
    }
    controllers.iter().try_for_each(|(driver, pod)| link(install, driver, pod))
}
