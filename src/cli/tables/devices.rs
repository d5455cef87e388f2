//! The devices of one resource, DRA driver or DeviceClass.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::Value;

use super::{describe_cordon, numbers, remark, table};
use crate::base::text::listed;
use crate::views::{DeviceView, Health, HolderView, ResourceView, TaintView};

/// More columns of attributes would fit no terminal.
const MAX_COLUMNS: usize = 8;

/// One row for each device.
pub fn each_device(out: &mut impl Write, resources: &[ResourceView]) -> io::Result<()> {
    let rows = resources.iter().flat_map(|resource| {
        resource.devices.iter().map(|device| {
            let health = device.health.unwrap_or(Health::of_report(Some(device.healthy)));
            let health = format!("{health:?}{}", if device.cordon.is_some() { ", cordoned" } else { "" });
            let numa_nodes = numbers(&device.numa_nodes);
            [resource.name.clone(), device.id.clone(), health, numa_nodes, holders(device)]
        })
    });
    let heading = ["RESOURCE", "DEVICE", "HEALTH", "NUMA", "GRANT"].map(String::from);
    table(out, [heading].into_iter().chain(rows))
}

pub fn devices(out: &mut impl Write, resources: &[ResourceView]) -> io::Result<()> {
    each_device(out, resources)?;
    let devices: Vec<_> = resources.iter().flat_map(|resource| &resource.devices).collect();
    properties(out, &devices)?;
    for device in devices {
        let taints = device.taints.iter().map(|TaintView { key, value, effect }| {
            format!("{key}{}:{effect}", value.as_ref().map(|value| format!("={value}")).unwrap_or_default())
        });
        let taints = (!device.taints.is_empty()).then(|| format!("tainted with {}", listed(taints)));
        let mut remarks: Vec<_> =
            device.message.clone().filter(|_| !device.healthy).into_iter().chain(taints).collect();
        remarks.extend(device.cordon.iter().map(|cordon| format!("cordoned {}", describe_cordon(cordon))));
        remarks.extend(device.outsiders.iter().map(|it| format!("used without a grant by {}", it.process())));
        if !remarks.is_empty() {
            remark(out, &device.id, &remarks.join("; "))?;
        }
    }
    Ok(())
}

fn holders(device: &DeviceView) -> String {
    let describe = |HolderView { claim, grants, admin_access }: &HolderView| {
        let access = if *admin_access { ", admin access" } else { "" };
        format!("{} (claim {claim}{access})", listed(grants)).trim_start().to_owned()
    };
    match device.holders.as_slice() {
        [] => device.grant.clone().unwrap_or_default(),
        holders => listed(holders.iter().map(describe)),
    }
}

/// Prints the attributes and capacities. Those that differ among the devices get columns, and the rest a line each.
fn properties(out: &mut impl Write, devices: &[&DeviceView]) -> io::Result<()> {
    // By name, the value of each device that has one, by the device's position.
    let mut values = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (position, device) in devices.iter().enumerate() {
        let attributes = device.attributes.iter().map(|(name, value)| (name.clone(), shown(value)));
        let capacity = device.capacity.iter().map(|(name, it)| (format!("{name} (capacity)"), it.clone()));
        for (name, value) in attributes.chain(capacity) {
            values.entry(name).or_default().insert(position, value);
        }
    }
    let is_common = |(_, values): &(String, BTreeMap<usize, String>)| {
        values.len() == devices.len() && values.values().all(|value| *value == values[&0])
    };
    let (common, mut differing): (Vec<_>, Vec<_>) = values.into_iter().partition(is_common);

    let left_out = differing.split_off(differing.len().min(MAX_COLUMNS));
    if !differing.is_empty() {
        let heading = differing.iter().map(|(name, _)| name.clone());
        let mut rows = vec![Vec::from_iter(["DEVICE".to_owned()].into_iter().chain(heading))];
        for (position, device) in devices.iter().enumerate() {
            let cells =
                differing.iter().map(|(_, values)| values.get(&position).cloned().unwrap_or_default());
            rows.push([device.id.clone()].into_iter().chain(cells).collect());
        }
        writeln!(out)?;
        table(out, rows)?;
    }
    if !left_out.is_empty() {
        remark(out, "Only in -o json", &listed(left_out.iter().map(|(name, _)| name)))?;
    }
    if !common.is_empty() {
        writeln!(out, "\nEvery device has:")?;
        table(out, common.iter().map(|(name, values)| [format!("  {name}"), values[&0].clone()]))?;
    }
    Ok(())
}

fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
