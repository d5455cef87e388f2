//! Plans and installs, for people. Every string that comes from a manifest passes through `printable`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::{Width, table};
use crate::base::text::printable;
use crate::base::timestamp::brief;
use crate::install::views::{ContainerView, HostPathView, Installed, Offer, PlanView, describe_rule};
use crate::install::{InstallView, LeftOut, Propagation};
use crate::plugins::devices::DevicePlugin;
use crate::plugins::instances::Protocol;

pub fn plan(out: &mut impl Write, plan: &PlanView) -> io::Result<()> {
    for pod in &plan.pods {
        let role = if pod.is_controller { ", with a CSI controller" } else { "" };
        writeln!(out, "{}{role}", printable(&pod.workload.to_string()))?;
        for container in plan.containers.iter().filter(|container| container.pod == pod.name) {
            planned_container(out, container)?;
        }
        if let Some(account) = pod.service_account {
            let mut rules: Vec<_> = account.rules.iter().filter_map(describe_rule).collect();
            if rules.is_empty() {
                rules.push("nothing".to_owned());
            }
            writeln!(out, "  Service account {}", printable(&account.name))?;
            field(out, "May do:", rules)?;
        }
        writeln!(out)?;
    }
    if !plan.objects.is_empty() {
        writeln!(out, "Applied, unless it exists already:")?;
        plan.objects.iter().try_for_each(|id| writeln!(out, "  {}", printable(&id.to_string())))?;
        writeln!(out)?;
    }
    left_out(out, plan.left_out)
}

fn planned_container(out: &mut impl Write, container: &ContainerView) -> io::Result<()> {
    writeln!(out, "  {} {}", if container.init { "Init container" } else { "Container" }, container.name)?;
    field(out, "Image:", [container.image.to_owned()])?;
    let entrypoint = container.uses_image_entrypoint.then(|| "<the image's own>".to_owned());
    field(out, "Command:", entrypoint.into_iter().chain(container.command.iter().cloned()))?;
    field(out, "Variables:", container.env.iter().map(|(name, value)| format!("{name}={value}")))?;
    let privileges = Some(container.privileges.join(", ")).filter(|list| !list.is_empty());
    field(out, "Privileges:", [privileges.unwrap_or_else(|| "none".to_owned())])?;
    field(out, "Host paths:", container.host_paths.iter().map(describe_host_path))
}

fn describe_host_path(path: &HostPathView) -> String {
    let place =
        if path.mount_path == path.host_path { String::new() } else { format!(" at {}", path.mount_path) };
    let access = if path.read_only { ", read-only" } else { "" };
    let propagation =
        if path.mount_propagation == Propagation::Bidirectional { ", and may mount there" } else { "" };
    format!("{}{place}{access}{propagation}", path.host_path)
}

/// Writes each value on a line of its own, with the label before the first.
fn field(out: &mut impl Write, label: &str, values: impl IntoIterator<Item = String>) -> io::Result<()> {
    let labels = [label].into_iter().chain(std::iter::repeat(""));
    labels.zip(values).try_for_each(|(label, value)| writeln!(out, "    {label:<12} {}", printable(&value)))
}

/// Writes a line for each reason.
pub fn left_out(out: &mut impl Write, entries: &[LeftOut]) -> io::Result<()> {
    let mut by_reason = BTreeMap::<_, Vec<String>>::new();
    for LeftOut { name, kind, reason, .. } in entries {
        let is_field = kind == "Field";
        by_reason.entry((is_field, reason)).or_default().push(if is_field {
            name.clone()
        } else {
            format!("{kind} {name}")
        });
    }
    if !by_reason.is_empty() {
        writeln!(out, "Left out:")?;
    }
    for ((_, reason), mut names) in by_reason {
        names.sort();
        names.dedup();
        writeln!(out, "  {}: {}", printable(&names.join(", ")), printable(reason))?;
    }
    Ok(())
}

pub fn installed(out: &mut impl Write, installed: &Installed) -> io::Result<()> {
    writeln!(out, "\n{} is {}. It offers:\n", installed.name, installed.outcome)?;
    let row = |offer: &Offer| {
        [
            offer.name.clone(),
            offer.plugin_type.clone(),
            offer.devices.map(|it| it.to_string()).unwrap_or_default(),
        ]
    };
    table(
        out,
        [["NAME", "TYPE", "DEVICES"].map(String::from)].into_iter().chain(installed.offers.iter().map(row)),
    )?;
    writeln!(out, "\nNext:")?;
    next_steps(installed).iter().try_for_each(|step| writeln!(out, "  {}", printable(step)))
}

fn next_steps(installed: &Installed) -> Vec<String> {
    const CONTAINER: &str = "-- podman run --rm --device {cdi} IMAGE";
    let Installed { name, offers, storage_classes, device_classes, .. } = installed;
    let mut steps = Vec::new();
    if let Some(offer) = offers.iter().find(|offer| offer.devices.is_some_and(|count| count > 0)) {
        let is_named_directly =
            offer.plugin_type == DevicePlugin::TYPE || device_classes.contains(&offer.name);
        match if is_named_directly { Some(&offer.name) } else { device_classes.first() } {
            Some(resource) => steps.push(format!("nodeplug run --device {resource}=1 {CONTAINER}")),
            None => steps.push(format!(
                "nodeplug apply -f CLASS.yaml    # a DeviceClass for the driver {}",
                offer.name
            )),
        }
    }
    if let Some(offer) = offers.iter().find(|offer| offer.devices.is_none()) {
        steps.push(match storage_classes.first() {
            Some(class) => {
                format!("nodeplug apply -f CLAIM.yaml    # a PersistentVolumeClaim of the class {class}")
            }
            None => format!(
                "nodeplug apply -f CLAIM.yaml    # a StorageClass for {}, and a claim of it",
                offer.name
            ),
        });
        steps.push(format!("nodeplug run --volume CLAIM:/data {CONTAINER}"));
    }
    if steps.is_empty() {
        steps.push(format!("nodeplug logs {name}    # it has found no healthy device"));
    }
    steps
}

/// What is wrong with an install goes below the table.
pub fn installs(out: &mut impl Write, installs: &[InstallView], width: Width) -> io::Result<()> {
    let row = |install: &InstallView| {
        [
            install.name.clone(),
            format!("{:?}", install.state),
            install.revision.map(|number| number.to_string()).unwrap_or_default(),
            install.containers.iter().map(|container| u64::from(container.restarts)).sum::<u64>().to_string(),
            install.since.map(|since| brief(since.age())).unwrap_or_default(),
            width.list(install.provides.iter().cloned()),
            width.list(install.containers.iter().map(|container| container.image.clone())),
        ]
    };
    let heading = ["NAME", "STATE", "REVISION", "RESTARTS", "AGE", "PROVIDES", "IMAGES"];
    width.table(out, heading, 1, installs.iter().map(row))?;
    for install in installs {
        if let Some(error) = &install.error {
            writeln!(out, "\n{}:\n  {}", printable(&install.name), printable(error))?;
        }
    }
    Ok(())
}

pub fn containers(out: &mut impl Write, views: &[InstallView]) -> io::Result<()> {
    installs(out, views, Width::Usual)?;
    writeln!(out)?;
    let rows = views.iter().flat_map(|install| &install.containers).map(|it| {
        [
            it.pod.clone(),
            it.name.clone(),
            format!("{:?}", it.state),
            it.restarts.to_string(),
            it.image.clone(),
        ]
    });
    table(out, [["POD", "CONTAINER", "STATE", "RESTARTS", "IMAGE"].map(String::from)].into_iter().chain(rows))
}
