//! CDI's `containerEdits`: what a device changes in a container.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// An unknown field is an error, as it is for runtimes, because we could not tell which CDI version it needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Edits {
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<Hook>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub additional_gids: Vec<u32>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub net_devices: Vec<Map<String, Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intel_rdt: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DeviceNode {
    pub path: String,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "String::is_empty")]
    pub host_path: String,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "String::is_empty")]
    pub permissions: String,
    #[serde(
        rename = "type",
        default,
        deserialize_with = "or_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub major: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
}

impl DeviceNode {
    pub fn on_host(&self) -> &str {
        if self.host_path.is_empty() { &self.path } else { &self.host_path }
    }
}

/// Whether a device's permissions, such as `rwm`, let a process write. An empty string stands for `rwm`.
pub fn allow_writing(permissions: &str) -> bool {
    permissions.is_empty() || permissions.contains('w')
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    pub host_path: String,
    pub container_path: String,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    #[serde(
        rename = "type",
        default,
        deserialize_with = "or_empty",
        skip_serializing_if = "String::is_empty"
    )]
    pub kind: String,
}

impl Mount {
    pub fn bind(host_path: String, container_path: String, read_only: bool) -> Self {
        // `ro` covers only the top of a recursive mount, and `rro` covers the mounts below it too. If the
        // kernel lacks `rro`, the mount is not recursive, which leaves those mounts out.
        let options: &[&str] = match read_only {
            false => &["rbind", "rprivate", "rw"],
            true if has_recursive_read_only() => &["rbind", "rprivate", "ro", "rro"],
            true => &["bind", "rprivate", "ro"],
        };
        let options = options.iter().map(ToString::to_string).collect();
        Self { host_path, container_path, options, kind: String::new() }
    }
}

/// Whether a bind mount can have this option, apart from `ro` and `rw`. Other options belong to a file system,
/// and runc refuses a container whose bind mount has such an option.
pub fn is_bind_flag(option: &str) -> bool {
    const PROPAGATIONS: [&str; 4] = ["private", "shared", "slave", "unbindable"];
    const FLAGS: [&str; 8] =
        ["atime", "dev", "diratime", "exec", "relatime", "strictatime", "suid", "symfollow"];
    let is_flag = |option: &str| FLAGS.contains(&option.strip_prefix("no").unwrap_or(option));
    let is_plain = |option: &str| is_flag(option) || PROPAGATIONS.contains(&option);
    // With an `r` in front, each covers the mounts below too.
    is_plain(option) || option.strip_prefix('r').is_some_and(is_plain) || option == "rro"
}

fn has_recursive_read_only() -> bool {
    const FIRST_KERNEL: (u32, u32) = (5, 12);
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse::<u32>().ok());
    let major = numbers.next().flatten().unwrap_or(0);
    let minor = numbers.next().flatten().unwrap_or(0);
    (major, minor) >= FIRST_KERNEL
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hook {
    pub hook_name: String,
    pub path: String,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<i64>,
}

/// Runtimes take `null`, or a key with no value, for an empty list or string.
fn or_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

impl Edits {
    /// Adds `later`, as a runtime would for a further device.
    pub fn append(&mut self, later: Self) {
        self.env.extend(later.env);
        self.device_nodes.extend(later.device_nodes);
        self.mounts.extend(later.mounts);
        self.hooks.extend(later.hooks);
        self.additional_gids.extend(later.additional_gids);
        self.net_devices.extend(later.net_devices);
        self.intel_rdt = later.intel_rdt.or(self.intel_rdt.take());
    }

    /// Drops the edits that a later edit replaces or that change nothing, so that they cannot raise the version.
    pub fn simplify(&mut self) {
        keep_last(&mut self.env, |variable| variable.split('=').next().unwrap_or_default().to_owned());
        keep_last(&mut self.device_nodes, |node| node.path.clone());
        keep_last(&mut self.mounts, |mount| mount.container_path.clone());
        keep_last(&mut self.additional_gids, |gid| *gid);
        self.additional_gids.retain(|gid| *gid != 0);
        for node in self.device_nodes.iter_mut().filter(|node| node.host_path == node.path) {
            node.host_path.clear();
        }
    }

    /// The lowest `cdiVersion` for a device with this name and these edits. Old runtimes refuse higher ones.
    pub fn version(&self, device: &str) -> &'static str {
        let has_rdt_field = |field| self.intel_rdt.as_ref().is_some_and(|rdt| rdt.contains_key(field));
        if !self.net_devices.is_empty() || has_rdt_field("schemata") || has_rdt_field("enableMonitoring") {
            "1.1.0"
        } else if self.intel_rdt.is_some() || !self.additional_gids.is_empty() {
            "0.7.0"
        } else if device.starts_with(|c: char| c.is_ascii_digit())
            || self.device_nodes.iter().any(|node| !node.host_path.is_empty())
        {
            "0.5.0"
        } else if self.mounts.iter().any(|mount| !mount.kind.is_empty()) {
            "0.4.0"
        } else {
            "0.3.0"
        }
    }
}

fn keep_last<T, Key: std::hash::Hash + Eq>(items: &mut Vec<T>, key: impl Fn(&T) -> Key) {
    let mut seen = std::collections::HashSet::new();
    items.reverse();
    items.retain(|item| seen.insert(key(item)));
    items.reverse();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_the_lowest_that_fits() {
        let cases = [
            ("a", r#"{"env": ["A=1"], "mounts": [{"hostPath": "/a", "containerPath": "/b"}]}"#, "0.3.0"),
            ("a", r#"{"deviceNodes": [{"path": "/a", "hostPath": "/a"}], "additionalGids": [0]}"#, "0.3.0"),
            ("a", r#"{"deviceNodes": [{"path": "/a", "hostPath": "/b"}, {"path": "/a"}]}"#, "0.3.0"),
            ("a", r#"{"mounts": [{"hostPath": "/a", "containerPath": "/b", "type": "tmpfs"}]}"#, "0.4.0"),
            ("a", r#"{"deviceNodes": [{"path": "/a", "hostPath": "/b"}]}"#, "0.5.0"),
            ("1a", "{}", "0.5.0"),
            ("a", r#"{"additionalGids": [44]}"#, "0.7.0"),
            ("a", r#"{"intelRdt": {"closID": "x"}}"#, "0.7.0"),
            ("a", r#"{"intelRdt": {"enableMonitoring": true}}"#, "1.1.0"),
            ("a", r#"{"netDevices": [{"hostInterfaceName": "a", "name": "b"}]}"#, "1.1.0"),
        ];
        for (device, json, version) in cases {
            let mut edits: Edits = serde_json::from_str(json).unwrap();
            edits.simplify();
            assert_eq!(edits.version(device), version, "{json}");
        }
    }
}
