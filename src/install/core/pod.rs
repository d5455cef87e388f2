//! Plans one pod.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use super::files::{account_files, relative_path};
use super::selection::{Choice, unmet_requirements};
use super::sidecars::{DEFAULT_SOCKET, Sidecar, flag_value};
use super::workload::{self, Workload};
use super::{Planner, spec};
use crate::base::error::Invalid;
use crate::base::layout::KUBELET_ROOT;
use crate::base::text::{MAX_PLAIN_NAME, check_dns_label, clipped, given, is_dns_name};
use crate::install::plan::{Container, Content, Mount, ObjectId, PathInVolume, Pod, Propagation, Source};
use crate::install::text::{Fact, Facts, Text};
use crate::kube::items;
use crate::kube::json::text;

const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// No volume of a manifest can have this name, since it has a dot.
const ACCOUNT_VOLUME: &str = "service.account";
const DEFAULT_GRACE_SECONDS: u32 = 30;

impl Planner<'_> {
    pub(super) fn pod(
        &mut self,
        Choice { workload, registers, .. }: &Choice,
        earlier: &[Pod],
    ) -> Result<Pod, Invalid> {
        let Workload { id, spec, .. } = workload;
        self.note_unused_fields(workload);
        let mut containers = self.containers(workload)?;
        let controller = self.controller_socket(workload)?;

        let mut volumes = BTreeMap::new();
        let mounted = containers.iter().flat_map(|container| &container.mounts).map(|mount| &mount.volume);
        for name in mounted.chain(controller.iter().map(|socket| &socket.volume)) {
            if !volumes.contains_key(name) {
                let source = self.volume(workload, name);
                volumes.insert(
                    name.clone(),
                    source.map_err(|error| Invalid(format!("volume {}: {error}", clipped(name))))?,
                );
            }
        }

        let account_id = ObjectId::new("ServiceAccount", &id.namespace, workload.account_name());
        let account_object = self.usable(&account_id).unwrap_or(&Value::Null);
        self.used.insert(account_id.clone());
        let automounts =
            spec.automount_service_account_token.or(account_object["automountServiceAccountToken"].as_bool());
        if automounts != Some(false) && self.machine.has_api {
            volumes.insert(ACCOUNT_VOLUME.to_owned(), account_files(&id.namespace));
            containers.iter_mut().for_each(mount_account);
        } else if automounts != Some(false) {
            let reason = "the daemon does not serve the built-in API, so the pod gets no token";
            self.leave_out_part("Field", "serviceAccountName", &id.name, reason);
        }
        let has_account = self.machine.has_api && volumes.values().any(has_token);
        for mount in containers.iter_mut().flat_map(|container| &mut container.mounts) {
            mount.read_only |= matches!(volumes.get(&mount.volume), Some(Source::Files(_)));
        }

        let name = pod_name(&id.name, earlier);
        let hostname = given(spec.hostname.clone()).unwrap_or_else(|| name.clone());
        check_dns_label("host name", &hostname)?;
        let security = &spec.security_context;
        Ok(Pod {
            name,
            workload: id.clone(),
            registers: *registers,
            restarts_only_when_idle: workload.updates_on_delete,
            controller,
            hostname,
            host_network: spec.host_network,
            host_pid: spec.host_pid,
            host_ipc: spec.host_ipc,
            shares_processes: spec.share_process_namespace,
            published_ports: self.published_ports(workload),
            sysctls: security.sysctls.iter().map(sysctl).collect::<Result<_, _>>()?,
            host_aliases: host_aliases(&spec.host_aliases)?,
            grace_seconds: spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS),
            fs_group: security.fs_group,
            groups: security.fs_group.iter().chain(&security.supplemental_groups).copied().collect(),
            account: has_account.then(|| self.account(&account_id)).transpose()?,
            pull_credentials: self.pull_credentials(workload, account_object)?,
            volumes,
            containers,
        })
    }

    fn note_unused_fields(&mut self, workload: &Workload) {
        let name = &workload.id.name;
        self.leave_out_fields(&workload.unused_fields, name);
        if workload.replicas.is_some_and(|count| count > 1) {
            self.leave_out_part("Field", "replicas", name, "one copy runs");
        }
        if !unmet_requirements(workload, &self.machine.node).is_empty() {
            self.leave_out_part(
                "Field",
                "nodeSelector",
                name,
                "a controller runs here, whichever labels it selects",
            );
        }
    }

    fn containers(&mut self, workload: &Workload) -> Result<Vec<Container>, Invalid> {
        let mut containers = Vec::new();
        for source in &workload.containers {
            let name = &source.spec.name;
            let Some(reason) = self.reason_against_container(source) else {
                let container = self.container(workload, source);
                containers.push(container.map_err(|error| Invalid(format!("container {name}: {error}")))?);
                continue;
            };
            let reason = match flag_value(&source.spec.args, "default-fstype") {
                Some(kind) => format!(
                    "{reason}; for this default, give the daemon --default-fstype=DRIVER={}",
                    clipped(kind)
                ),
                None => reason.to_owned(),
            };
            self.leave_out_part("Container", name, &workload.id.name, &reason);
        }
        Ok(containers)
    }

    /// Finds the socket that the controller's sidecars would have called, unless the registrar announces the same.
    fn controller_socket(&self, workload: &Workload) -> Result<Option<PathInVolume>, Invalid> {
        let sidecars = workload.containers.iter().filter_map(|it| Some((Sidecar::of(&it.spec)?, it)));
        let caller =
            sidecars.clone().filter(|(kind, _)| kind.calls_controller()).min_by_key(|(kind, _)| *kind);
        let Some((_, caller)) = caller else { return Ok(None) };
        let socket = self.csi_address(workload, caller)?.ok_or_else(|| {
            let name = &caller.spec.name;
            Invalid(format!("container {name}: its --csi-address lies in none of its volumes; correct it"))
        })?;
        for (_, registrar) in sidecars.filter(|(kind, _)| *kind == Sidecar::Registrar) {
            if self.csi_address(workload, registrar)?.as_ref() == Some(&socket) {
                return Ok(None);
            }
        }
        Ok(Some(PathInVolume { path: relative_path(&socket.path.to_string_lossy())?, ..socket }))
    }

    fn csi_address(
        &self,
        workload: &Workload,
        sidecar: &workload::Container,
    ) -> Result<Option<PathInVolume>, Invalid> {
        // The path is looked for among the mounts as they are written. What only this sidecar lacks is not missing.
        let mut planner = Planner::new(self.manifests, self.machine, self.choices);
        planner.root_dir = KUBELET_ROOT.as_ref();
        let env = planner.variables(workload, sidecar)?;
        let arguments = planner.arguments(&sidecar.spec, &env)?;
        let arguments: Vec<_> = arguments.iter().map(|argument| argument.shown(&Facts::new())).collect();
        let address = flag_value(&arguments, "csi-address").unwrap_or(DEFAULT_SOCKET);
        Ok(sidecar.locate(&Path::new("/").join(address.trim_start_matches("unix:").trim_start_matches('/'))))
    }

    fn published_ports(&self, workload: &Workload) -> Vec<String> {
        let running = workload.containers.iter().filter(|it| self.reason_against_container(it).is_none());
        let ports = running.flat_map(|container| &container.spec.ports);
        let published = ports.filter(|port| port.host_port != 0 && !workload.spec.host_network).map(|port| {
            let on_host = match port.host_ip {
                Some(address) => SocketAddr::new(address, port.host_port).to_string(),
                None => port.host_port.to_string(),
            };
            let protocol: &str = port.protocol.unwrap_or(spec::Protocol::Tcp).into();
            format!("{on_host}:{}/{protocol}", port.container_port)
        });
        published.collect()
    }

    /// Of two secrets for one registry, the first counts.
    fn pull_credentials(
        &mut self,
        workload: &Workload,
        account: &Value,
    ) -> Result<Map<String, Value>, Invalid> {
        let of_pod = workload.spec.image_pull_secrets.iter().map(|secret| secret.name.as_str());
        let of_account = items(&account["imagePullSecrets"]).iter().map(|secret| text(&secret["name"]));
        let mut credentials = Map::new();
        for name in of_pod.chain(of_account) {
            let id = ObjectId::new("Secret", &workload.id.namespace, name);
            let Some(data) = self.data(&id, true)? else {
                let reason =
                    format!("there is no {}, so images are pulled without it", clipped(&id.to_string()));
                self.leave_out_part("Field", "imagePullSecrets", &workload.id.name, &reason);
                continue;
            };
            let parsed = |key: &str| serde_json::from_slice::<Value>(data.get(key)?).ok();
            let auths = parsed(".dockerconfigjson")
                .map(|config| config["auths"].clone())
                .or_else(|| parsed(".dockercfg"));
            let Some(Value::Object(auths)) = auths else {
                return Err(Invalid(format!(
                    "the {id} has no .dockerconfigjson with auths; make it with `kubectl create secret docker-registry`"
                )));
            };
            for (registry, entry) in auths {
                credentials.entry(registry).or_insert_with(|| with_auth(entry));
            }
        }
        Ok(credentials)
    }
}

/// Kubernetes also takes a user name and a password as two fields. Podman reads only `auth`.
fn with_auth(entry: Value) -> Value {
    match text(&entry["auth"]) {
        "" => {
            json!({ "auth": STANDARD.encode(format!("{}:{}", text(&entry["username"]), text(&entry["password"]))) })
        }
        _ => entry,
    }
}

fn mount_account(container: &mut Container) {
    if container.mounts.iter().all(|mount| mount.target != Path::new(ACCOUNT_DIR)) {
        container.mounts.push(Mount {
            volume: ACCOUNT_VOLUME.to_owned(),
            sub_path: Default::default(),
            target: ACCOUNT_DIR.into(),
            read_only: true,
            propagation: Propagation::None,
        });
    }
}

fn has_token(source: &Source) -> bool {
    let token = Content::Text(Text::fact(Fact::ApiToken));
    matches!(source, Source::Files(files) if files.iter().any(|file| file.content == token))
}

/// Makes a DNS label of the workload's name. Two workloads may have one name, in two namespaces or two kinds.
fn pod_name(workload: &str, earlier: &[Pod]) -> String {
    const ROOM_FOR_NUMBER: usize = 3;
    let short: String = workload.replace('.', "-").chars().take(MAX_PLAIN_NAME - ROOM_FOR_NUMBER).collect();
    let short = short.trim_end_matches('-');
    let mut name = short.to_owned();
    let mut number = 1;
    while earlier.iter().any(|pod| pod.name == name) {
        number += 1;
        name = format!("{short}-{number}");
    }
    name
}

/// Podman splits this option at commas, so one in the text would set a second parameter.
fn sysctl(spec::NameAndValue { name, value }: &spec::NameAndValue) -> Result<String, Invalid> {
    let setting = format!("{name}={value}");
    if setting.contains([',', '"', '\n']) {
        return Err(Invalid(format!(
            "the sysctl {:?} has a comma, a quote or a line break; remove it",
            clipped(&setting)
        )));
    }
    Ok(setting)
}

fn host_aliases(written: &[spec::HostAlias]) -> Result<Vec<String>, Invalid> {
    let pairs = written.iter().flat_map(|alias| alias.hostnames.iter().map(|name| (name, alias.ip)));
    let entry = |(name, address): (&String, _)| match is_dns_name(name) {
        true => Ok(format!("{name}:{address}")),
        false => {
            Err(Invalid(format!("hostAliases has {:?}, which is not a host name; correct it", clipped(name))))
        }
    };
    pairs.map(entry).collect()
}
