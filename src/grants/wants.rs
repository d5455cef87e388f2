//! What a grant is asked to hold, and how users write that.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::devices::check_resource_name;
use crate::rpc::protos::control::DeviceRequest;
use crate::text::{clipped, is_label, listed};

/// Some plugins offer a device for each MiB of a GPU's memory.
const MAX_DEVICES: usize = 100_000;
const MAX_RESOURCES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Want {
    /// How many devices are left to our choice, beside `ids`.
    pub count: usize,
    pub ids: BTreeSet<String>,
}

impl Want {
    pub fn total(&self) -> usize {
        self.count + self.ids.len()
    }
}

/// Equal for requests that differ only in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wants {
    /// By resource.
    pub devices: BTreeMap<String, Want>,
}

impl Wants {
    pub fn new(requests: &[DeviceRequest]) -> Result<Self, String> {
        let mut devices = BTreeMap::<_, Want>::new();
        for DeviceRequest { resource, count, ids, .. } in requests {
            check_resource_name(resource)?;
            let want = devices.entry(resource.clone()).or_default();
            want.count = want.count.saturating_add(*count as usize).min(MAX_DEVICES + 1);
            want.ids.extend(ids.iter().cloned());
        }
        if devices.is_empty() || devices.values().any(|want| want.total() == 0) {
            Err("no device is asked for; give a resource and a count, such as example.com/gpu=1".to_owned())
        } else if devices.len() > MAX_RESOURCES
            || devices.values().map(Want::total).sum::<usize>() > MAX_DEVICES
        {
            Err(format!(
                "a grant holds up to {MAX_DEVICES} devices of {MAX_RESOURCES} resources; ask for fewer"
            ))
        } else {
            Ok(Self { devices })
        }
    }
}

impl fmt::Display for Wants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(resource, Want { count, ids }): (&String, &Want)| match (count, listed(ids)) {
            (count, ids) if ids.is_empty() => format!("{resource}={count}"),
            (0, ids) => format!("{resource} ({ids})"),
            (count, ids) => format!("{resource} ({ids} and {count} others)"),
        };
        f.write_str(&listed(self.devices.iter().map(describe)))
    }
}

/// The name must also do as a CDI device's, and as part of a file's.
pub fn check_grant_name(name: &str) -> Result<(), String> {
    if is_label(name, 63) {
        return Ok(());
    }
    Err(format!(
        "the grant name {:?} is not valid; use up to 63 letters and digits, with '-', '_' or '.' between them",
        clipped(name)
    ))
}

/// Reads `RESOURCE=N`. A resource alone means one device.
pub fn parse_count(text: &str) -> Result<DeviceRequest, String> {
    let (resource, count) = text.split_once('=').unwrap_or((text, "1"));
    let request = for_resource(resource)?;
    match count.trim().parse() {
        Ok(count) if (1..=MAX_DEVICES).contains(&(count as usize)) => Ok(DeviceRequest { count, ..request }),
        _ => Err(format!(
            "the count {count:?} is not a whole number from 1 to {MAX_DEVICES}; to name a device, use device-id"
        )),
    }
}

/// Reads `RESOURCE=ID`.
pub fn parse_id(text: &str) -> Result<DeviceRequest, String> {
    match text.split_once('=').map(|(resource, id)| (resource, id.trim())) {
        Some((resource, id)) if !id.is_empty() => {
            Ok(DeviceRequest { ids: vec![id.to_owned()], ..for_resource(resource)? })
        }
        _ => Err("write RESOURCE=ID; `nodeplug get devices RESOURCE` lists the IDs".to_owned()),
    }
}

fn for_resource(resource: &str) -> Result<DeviceRequest, String> {
    let resource = resource.trim().to_owned();
    check_resource_name(&resource).map(|()| DeviceRequest { resource, ..Default::default() })
}

/// Reads the name and wants of a standing grant: `NAME,device=RESOURCE=N,device-id=RESOURCE=ID`.
pub fn parse_standing(text: &str) -> Result<(String, Wants), String> {
    const FORM: &str = "write it like NAME,device=example.com/gpu=2,device-id=example.com/serial=ttyUSB0";
    let (name, items) = text.split_once(',').ok_or(FORM)?;
    check_grant_name(name.trim())?;
    let parse = |item: &str| match item.split_once('=').map(|(key, value)| (key.trim(), value)) {
        Some(("device", value)) => parse_count(value),
        Some(("device-id", value)) => parse_id(value),
        _ => Err(format!("{item:?} is neither device= nor device-id=; {FORM}")),
    };
    let items = items.split(',').filter(|item| !item.trim().is_empty());
    Ok((name.trim().to_owned(), Wants::new(&items.map(parse).collect::<Result<Vec<_>, _>>()?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn standing_grants() {
        let cases = [
            ("g,device=a/b=2", Ok("a/b=2")),
            (" g , device = a/b = 2 ,", Ok("a/b=2")),
            ("g,device=c/d,device=a/b,device=a/b=2", Ok("a/b=3, c/d=1")),
            ("g,device-id=a/b=x=1,device-id=a/b=x=1", Ok("a/b (x=1)")),
            ("g,device-id=a/b=0,device=a/b=2", Ok("a/b (0 and 2 others)")),
            ("g", Err("write it like")),
            ("g,", Err("no device")),
            ("g/h,device=a/b", Err("grant name")),
            ("g,a/b=1", Err("neither")),
            ("g,device=b=1", Err("resource name")),
            ("g,device=a/b=0", Err("whole number")),
            ("g,device=a/b=-1", Err("whole number")),
            ("g,device=a/b=1.5", Err("whole number")),
            ("g,device=a/b=100001", Err("whole number")),
            ("g,device=a/b=100000,device=c/d", Err("up to")),
            ("g,device-id=a/b=", Err("RESOURCE=ID")),
        ];
        for (text, want) in cases {
            match (parse_standing(text), want) {
                (Ok((name, wants)), Ok(want)) => assert_eq!((&*name, &*wants.to_string()), ("g", want)),
                (Err(error), Err(want)) => assert!(error.contains(want), "{text}: {error}"),
                (got, _) => panic!("{text}: {got:?}"),
            }
        }
    }
}
