//! A container's `config.json`. It is kept as JSON, so that the fields that we do not know stay as they are.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};
use serde_json::{Map, Value, json};

use crate::base::error::Invalid;
use crate::workloads::cdi::{DeviceNode, Edits, Hook, Mount, allow_writing};

/// CDI's word for a device file that the container has, and may not open. A runtime would refuse it in a rule.
const NO_PERMISSIONS: &str = "none";

pub struct Config {
    content: Value,
    /// Whether its runtime is in a user namespace.
    is_rootless: bool,
}

impl Config {
    pub fn parse(text: &str, is_rootless: bool) -> Result<Self, Invalid> {
        let content: Map<_, _> = serde_json::from_str(text).map_err(|cause| {
            Invalid(format!("config.json is not valid at line {}; correct it", cause.line()))
        })?;
        Ok(Self { content: content.into(), is_rootless })
    }

    /// Estimates the memory that [`Self::parse`] takes, which is far more than the text if that has many small values.
    pub fn bytes_to_parse(text: &str) -> usize {
        let cost = |byte| match byte {
            b'{' => 640,
            b'[' => 128,
            b',' => 64,
            _ => 0,
        };
        text.bytes().map(cost).sum()
    }

    pub fn text(&self) -> String {
        self.content.to_string()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.content["annotations"][name].as_str()
    }

    pub fn annotate(&mut self, name: &str, value: &str) -> Result<(), Invalid> {
        self.field(&["annotations", name]).map(|field| *field = value.into())
    }

    /// Applies the edits as an engine that reads CDI would.
    pub fn apply(&mut self, edits: Edits) -> Result<(), Invalid> {
        let Edits { env, device_nodes, mut mounts, hooks, additional_gids, net_devices, intel_rdt } = edits;
        for variable in env {
            let name = |variable: &str| variable.split('=').next().unwrap_or_default().to_owned();
            let list = self.list(&["process", "env"])?;
            list.retain(|other| other.as_str().map(name) != Some(name(&variable)));
            list.push(variable.into());
        }
        let has_user_namespace = self.has_user_namespace();
        for node in device_nodes {
            let needs_mount = has_user_namespace && node.on_host() != node.path;
            self.add_device(&node, needs_mount)?;
            if needs_mount {
                mounts.push(mount_of_device(node));
            }
        }
        self.add_mounts(mounts)?;
        for hook in hooks {
            self.add_hook(hook)?;
        }
        for group in additional_gids.into_iter().map(Value::from) {
            let groups = self.list(&["process", "user", "additionalGids"])?;
            if !groups.contains(&group) {
                groups.push(group);
            }
        }
        for device in net_devices {
            let on_host = device.get("hostInterfaceName").and_then(Value::as_str).unwrap_or_default();
            *self.field(&["linux", "netDevices", on_host])? = json!({ "name": device.get("name") });
        }
        if let Some(settings) = intel_rdt {
            *self.field(&["linux", "intelRdt"])? = settings.into();
        }
        Ok(())
    }

    /// In a user namespace, a runtime cannot make device files. It mounts the host's file of the same path instead.
    fn has_user_namespace(&self) -> bool {
        let namespaces = self.content["linux"]["namespaces"].as_array().into_iter().flatten();
        self.is_rootless || namespaces.into_iter().any(|namespace| namespace["type"] == "user")
    }

    /// Lets the container use the device, and gives it the file unless that `is_mounted`.
    fn add_device(&mut self, node: &DeviceNode, is_mounted: bool) -> Result<(), Invalid> {
        let (kind, major, minor) = numbers_of(node)?;
        if kind != "p" && node.permissions != NO_PERMISSIONS {
            let access = if node.permissions.is_empty() { "rwm" } else { &node.permissions };
            let rule =
                json!({ "allow": true, "type": kind, "major": major, "minor": minor, "access": access });
            self.list(&["linux", "resources", "devices"])?.push(rule);
        }
        let user = &self.content["process"]["user"];
        let owner = |given: Option<u32>, field: &str| given.map_or(user[field].clone(), Value::from);
        let mut device = json!({
            "path": node.path, "type": kind, "major": major, "minor": minor,
            "fileMode": node.file_mode, "uid": owner(node.uid, "uid"), "gid": owner(node.gid, "gid"),
        });
        if let Some(fields) = device.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let devices = self.list(&["linux", "devices"])?;
        devices.retain(|other| other["path"] != node.path);
        devices.extend((!is_mounted).then_some(device));
        Ok(())
    }

    fn add_mounts(&mut self, mounts: Vec<Mount>) -> Result<(), Invalid> {
        if mounts.is_empty() {
            return Ok(());
        }
        let list = self.list(&["mounts"])?;
        let destination = |mount: &Value| PathBuf::from(mount["destination"].as_str().unwrap_or_default());
        for Mount { host_path, container_path, options, kind } in mounts {
            list.retain(|other| destination(other) != Path::new(&container_path));
            let mut mount = json!({ "destination": container_path, "source": host_path, "options": options });
            if !kind.is_empty() {
                mount["type"] = kind.into();
            }
            list.push(mount);
        }
        // A mount would hide those below it that come before it.
        list.sort_by_cached_key(|mount| destination(mount).components().count());
        Ok(())
    }

    fn add_hook(&mut self, Hook { hook_name, path, args, env, timeout }: Hook) -> Result<(), Invalid> {
        let mut hook = json!({ "path": path, "args": args, "env": env });
        if let Some(seconds) = timeout {
            hook["timeout"] = seconds.into();
        }
        self.list(&["hooks", &hook_name])?.push(hook);
        Ok(())
    }

    /// Returns the field at this path, and adds whatever is missing on the way to it.
    fn field(&mut self, path: &[&str]) -> Result<&mut Value, Invalid> {
        let mut field = &mut self.content;
        for name in path {
            if !field.is_null() && !field.is_object() {
                return Err(Invalid(format!("config.json has no map above {name}; correct it")));
            }
            field = &mut field[name];
        }
        Ok(field)
    }

    fn list(&mut self, path: &[&str]) -> Result<&mut Vec<Value>, Invalid> {
        let field = self.field(path)?;
        if field.is_null() {
            *field = json!([]);
        }
        field
            .as_array_mut()
            .ok_or_else(|| Invalid(format!("{} in config.json is no list; correct it", path.join("."))))
    }
}

/// Returns the device's type, and its major and minor number. Those that the node leaves out are the host's file's.
fn numbers_of(node: &DeviceNode) -> Result<(&str, i64, i64), Invalid> {
    if let Some(major) = node.major.filter(|_| !node.kind.is_empty()) {
        return Ok((&node.kind, major, node.minor.unwrap_or_default()));
    }
    let path = node.on_host();
    let file = fs::metadata(path)
        .map_err(|cause| Invalid(format!("cannot look at the device {path}: {cause}; check its plugin")))?;
    let kind = match file.file_type() {
        kind if kind.is_char_device() => "c",
        kind if kind.is_block_device() => "b",
        kind if kind.is_fifo() => "p",
        _ => return Err(Invalid(format!("{path} is not a device file; check its plugin"))),
    };
    Ok((kind, major(file.rdev()).into(), minor(file.rdev()).into()))
}

fn mount_of_device(node: DeviceNode) -> Mount {
    let mode = if allow_writing(&node.permissions) { "rw" } else { "ro" };
    let options = ["bind", "nosuid", "noexec", mode].map(String::from).into();
    Mount {
        host_path: node.on_host().to_owned(),
        container_path: node.path,
        options,
        kind: "bind".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled_values;

    const CONFIG: &str = "{unknown: [1], process: {env: [A=image, AB=1, A=again], user: {uid: 7, additionalGids: [5]}},
        mounts: [{destination: /data/cache}, {destination: /data/}, {destination: /proc}],
        hooks: {createRuntime: [{path: /theirs}]},
        linux: {devices: [{path: /dev/gpu}], resources: {devices: [{allow: false}]}, namespaces: [{type: pid}]}}";

    fn edited(content: Value) -> Result<Value, Invalid> {
        let edits = json!({
            "env": ["A=ours"],
            "deviceNodes": [{ "path": "/dev/gpu", "hostPath": "/dev/zero", "permissions": "r", "gid": 44 }],
            "mounts": [{ "hostPath": "/srv", "containerPath": "/data", "options": ["rbind"] }],
            "hooks": [{ "hookName": "createRuntime", "path": "/ours", "timeout": 3 }],
            "additionalGids": [5, 44],
        });
        let mut config = Config { content, is_rootless: false };
        config.apply(serde_json::from_value(edits).unwrap()).map(|()| config.content)
    }

    fn yaml(text: &str) -> Value {
        crate::base::yaml::documents(text.as_bytes()).unwrap().remove(0)
    }

    #[test]
    fn edits_replace_what_has_their_name_and_leave_the_rest() {
        let want = "{unknown: [1], process: {env: [AB=1, A=ours], user: {uid: 7, additionalGids: [5, 44]}},
            mounts: [{destination: /proc}, {destination: /data, source: /srv, options: [rbind]}, {destination: /data/cache}],
            hooks: {createRuntime: [{path: /theirs}, {path: /ours, args: [], env: [], timeout: 3}]},
            linux: {devices: [{path: /dev/gpu, type: c, major: 1, minor: 5, uid: 7, gid: 44}], namespaces: [{type: pid}],
              resources: {devices: [{allow: false}, {allow: true, type: c, major: 1, minor: 5, access: r}]}}}";
        assert_eq!(edited(yaml(CONFIG)).unwrap(), yaml(want));
    }

    #[test]
    fn a_device_without_permissions_gets_its_file_and_no_rule() {
        let mut config = Config::parse("{}", false).unwrap();
        let edits = json!({ "deviceNodes": [{ "path": "/dev/zero", "permissions": "none" }] });
        config.apply(serde_json::from_value(edits).unwrap()).unwrap();
        assert_eq!(
            config.content,
            yaml("{linux: {devices: [{path: /dev/zero, type: c, major: 1, minor: 5}]}}")
        );
    }

    #[test]
    fn in_a_user_namespace_a_device_at_another_path_is_mounted() {
        let config = edited(yaml(&CONFIG.replace("type: pid", "type: user"))).unwrap();
        assert_eq!(config["linux"]["devices"], json!([]));
        let mount =
            "{destination: /dev/gpu, source: /dev/zero, type: bind, options: [bind, nosuid, noexec, ro]}";
        assert_eq!(config["mounts"][3], yaml(mount));
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_configuration_of_any_shape_is_refused_or_gets_the_edits(content in mangled_values(CONFIG)) {
            match edited(content) {
                Ok(config) => prop_assert!(config["process"]["env"].as_array().unwrap().ends_with(&["A=ours".into()])),
                Err(error) => prop_assert!(error.to_string().ends_with("correct it")),
            }
        }
    }
}
