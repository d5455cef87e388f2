//! Stops an install, and removes what it has made. Volumes, the plugin's files on the host and its images stay.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::changeover::remove_dead_sockets;
use super::list::no_such_install;
use super::registration::plugins_of;
use super::session::Session;
use super::systemd::{self, Unit};
use crate::base::text::listed;

pub fn uninstall(session: &Session) -> Result<()> {
    let install = &session.install;
    ensure!(install.exists(), no_such_install(&install.name));
    session.recover()?;
    let Some(revision) = install.current()? else {
        systemd::stop_all(&install.name)?;
        session.keep_only(None)?;
        return install.remove();
    };
    // A plugin may have registered more since it was installed.
    let units = Unit::all_of(&install.name, &revision.plan);
    let mut plugins = plugins_of(session, &units, &systemd::states(&units)?)?;
    plugins.extend(revision.plugins.iter().cloned());
    let names: BTreeSet<_> =
        plugins.iter().map(|plugin| &plugin.name).chain(revision.controllers.keys()).collect();

    check_unused(session, &names)?;
    session.stop_pods(&revision, None)?;
    // A grant may have been made while the plugin was stopping.
    if let Err(refusal) = check_unused(session, &names) {
        session.start_pods(&revision)?;
        return Err(refusal);
    }
    session.keep_only(None)?;
    remove_dead_sockets(plugins.iter().map(|plugin| plugin.socket.clone()))?;
    session.with_objects(|objects| objects.delete_obsolete(&revision, None))?;
    install.remove()
}

fn check_unused(session: &Session, names: &BTreeSet<&String>) -> Result<()> {
    let dependents = session.dependents()?;
    let grants: BTreeSet<_> = names.iter().filter_map(|name| dependents.get(*name)).flatten().collect();
    ensure!(
        grants.is_empty(),
        "these grants depend on it: {}; release them, or remove a standing one from the flag file",
        listed(grants)
    );
    Ok(())
}
