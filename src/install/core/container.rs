//! Plans one container.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::files::{absolute_path, relative_path};
use super::variables::{Variables, quantity};
use super::workload::{self, Workload};
use super::{Planner, spec};
use crate::base::error::Invalid;
use crate::base::text::{clipped, given};
use crate::install::plan::{Action, Container, Mount, Probe, Propagation, PullPolicy, Security};
use crate::install::text::{Fact, Facts, Text};

const MAX_IMAGE_BYTES: usize = 512;
const BILLIONTHS_PER_MILLI: u128 = 1_000_000;
const UNCONFINED: &str = "unconfined";

impl Planner<'_> {
    pub(super) fn container(
        &mut self,
        workload: &Workload,
        source: &workload::Container,
    ) -> Result<Container, Invalid> {
        let spec = &source.spec;
        self.leave_out_fields(&source.unused_fields, &spec.name);
        let env = self.variables(workload, source)?;
        let mut security = self.security(&spec.security_context, &workload.spec.security_context)?;
        security.app_armor = security.app_armor.or_else(|| annotated_app_armor(workload, &spec.name));
        let mut mounts = Vec::new();
        for mount in &spec.volume_mounts {
            if mount.mount_propagation == Propagation::Bidirectional && !security.privileged {
                return Err(Invalid(
                    "only a privileged container may have Bidirectional propagation; change one of the two"
                        .into(),
                ));
            }
            mounts.extend(self.mounts_for(mount, &env)?);
        }
        let image = spec.image.trim();
        check_image(image)?;
        let limits = &spec.resources.limits;
        let millicores =
            quantity(&limits.cpu)?.map(|cores| cores.billionths().div_ceil(BILLIONTHS_PER_MILLI));
        Ok(Container {
            name: spec.name.clone(),
            role: source.role,
            image: image.to_owned(),
            pull_policy: spec.image_pull_policy.unwrap_or_else(|| default_pull_policy(image)),
            names_program: !spec.command.is_empty(),
            arguments: self.arguments(spec, &env)?,
            working_dir: given(spec.working_dir.clone()).map(|dir| absolute_path(&dir)).transpose()?,
            mounts,
            security,
            memory_bytes: quantity(&limits.memory)?.map(|size| size.bytes()),
            millicores: millicores.and_then(|count| count.try_into().ok()),
            startup_probe: self.probe("startupProbe", spec.startup_probe.as_ref(), spec, &env)?,
            liveness_probe: self.probe("livenessProbe", spec.liveness_probe.as_ref(), spec, &env)?,
            post_start: spec.lifecycle.post_start.as_ref().map(|hook| action(hook, spec)).transpose()?,
            pre_stop: spec.lifecycle.pre_stop.as_ref().map(|hook| action(hook, spec)).transpose()?,
            env,
        })
    }

    pub(super) fn arguments(
        &mut self,
        spec: &spec::Container,
        env: &Variables,
    ) -> Result<Vec<Text>, Invalid> {
        spec.command.iter().chain(&spec.args).map(|argument| self.expand(argument, env)).collect()
    }

    fn mounts_for(&mut self, written: &spec::VolumeMount, env: &Variables) -> Result<Vec<Mount>, Invalid> {
        let sub_path = match written.sub_path_expr.as_str() {
            "" => written.sub_path.clone(),
            expression => {
                let facts = Facts::from([(Fact::NodeName, self.machine.node.name.clone())]);
                let path = self.expand(expression, env)?;
                if path.shown(&facts) != path.filled(&facts) {
                    return Err(Invalid("subPathExpr has a secret, an address or a UID; use subPath".into()));
                }
                path.filled(&facts)
            }
        };
        let mount = Mount {
            volume: written.name.clone(),
            sub_path: relative_path(&sub_path)?,
            target: absolute_path(&written.mount_path)?,
            read_only: written.read_only,
            propagation: written.mount_propagation,
        };
        // A plugin may have kubelet's directory built in, and the daemon sends it paths in its own. So it gets both.
        let rerooted = absolute_path(&self.rerooted(&written.mount_path))?;
        let second = (rerooted != mount.target).then(|| Mount { target: rerooted, ..mount.clone() });
        Ok([mount].into_iter().chain(second).collect())
    }

    fn security(&self, own: &spec::ContainerSecurity, pod: &spec::PodSecurity) -> Result<Security, Invalid> {
        let dropped_capabilities = capabilities(&own.capabilities.drop)?;
        let mut added_capabilities = capabilities(&own.capabilities.add)?;
        // In Kubernetes a capability that is in both lists is dropped. Podman would refuse it.
        added_capabilities.retain(|capability| !dropped_capabilities.contains(capability));
        let seccomp = match own.seccomp_profile.as_ref().or(pod.seccomp_profile.as_ref()) {
            // Kubernetes filters no system calls unless it is asked to.
            None | Some(spec::Profile { kind: spec::ProfileKind::Unconfined, .. }) => {
                Some(UNCONFINED.to_owned())
            }
            Some(spec::Profile { kind: spec::ProfileKind::RuntimeDefault, .. }) => None,
            Some(spec::Profile { localhost_profile, .. }) => {
                let file = self.root_dir.join("seccomp").join(relative_path(localhost_profile)?);
                Some(file.display().to_string())
            }
        };
        let app_armor = own.app_armor_profile.as_ref().or(pod.app_armor_profile.as_ref());
        let app_armor = app_armor.and_then(|profile| match profile.kind {
            spec::ProfileKind::RuntimeDefault => None,
            spec::ProfileKind::Unconfined => Some(UNCONFINED.to_owned()),
            spec::ProfileKind::Localhost => Some(profile.localhost_profile.clone()),
        });
        Ok(Security {
            privileged: own.privileged,
            added_capabilities,
            dropped_capabilities,
            no_new_privileges: own.allow_privilege_escalation == Some(false),
            read_only_root: own.read_only_root_filesystem,
            user: own.run_as_user.or(pod.run_as_user),
            group: own.run_as_group.or(pod.run_as_group),
            must_not_be_root: own.run_as_non_root.or(pod.run_as_non_root) == Some(true),
            seccomp,
            app_armor,
        })
    }

    fn probe(
        &mut self,
        field: &str,
        written: Option<&spec::Probe>,
        container: &spec::Container,
        env: &Variables,
    ) -> Result<Option<Probe>, Invalid> {
        let Some(written) = written else { return Ok(None) };
        // kubelet fills in the variables of a probe's command, but not those of a lifecycle hook.
        let action = match &written.exec {
            Some(exec) => Action::Exec(
                exec.command.iter().map(|word| self.expand(word, env)).collect::<Result<_, _>>()?,
            ),
            // kubelet accepts such a probe, and never acts on it.
            None if names_missing_port(written, container) => {
                self.leave_out_part(
                    "Field",
                    field,
                    &container.name,
                    "it names a port that its container lacks",
                );
                return Ok(None);
            }
            None => action(written, container)?,
        };
        let or_default = |number, default| if number == 0 { default } else { number };
        Ok(Some(Probe {
            action,
            delay_seconds: written.initial_delay_seconds,
            period_seconds: or_default(written.period_seconds, 10),
            timeout_seconds: or_default(written.timeout_seconds, 1),
            failures: or_default(written.failure_threshold, 3),
        }))
    }
}

fn action(written: &spec::Probe, container: &spec::Container) -> Result<Action, Invalid> {
    Ok(match written {
        spec::Probe { exec: Some(exec), .. } => {
            Action::Exec(exec.command.iter().map(|word| Text::plain(word)).collect())
        }
        spec::Probe { http_get: Some(get), .. } => Action::Http {
            uses_tls: get.scheme == "HTTPS",
            host: given(get.host.clone()),
            port: port_number(&get.port, container)?,
            path: format!("/{}", get.path.strip_prefix('/').unwrap_or(&get.path)),
            headers: get
                .http_headers
                .iter()
                .map(|header| (header.name.clone(), header.value.clone()))
                .collect(),
        },
        spec::Probe { tcp_socket: Some(socket), .. } => {
            Action::Tcp { host: given(socket.host.clone()), port: port_number(&socket.port, container)? }
        }
        spec::Probe { grpc: Some(grpc), .. } => {
            Action::Grpc { port: grpc.port, service: grpc.service.clone() }
        }
        spec::Probe { sleep: Some(sleep), .. } => Action::Sleep { seconds: sleep.seconds },
        _ => {
            return Err(Invalid("a probe or a hook has no exec, httpGet, tcpSocket or grpc; add one".into()));
        }
    })
}

fn names_missing_port(probe: &spec::Probe, container: &spec::Container) -> bool {
    let port =
        probe.http_get.as_ref().map(|get| &get.port).or(probe.tcp_socket.as_ref().map(|socket| &socket.port));
    port.is_some_and(|port| port_number(port, container).is_err())
}

fn port_number(port: &IntOrString, container: &spec::Container) -> Result<u16, Invalid> {
    let written = match port {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(name) => name.clone(),
    };
    let named = container.ports.iter().find(|port| port.name == written).map(|port| port.container_port);
    named.or(written.parse().ok()).filter(|number| *number != 0).ok_or_else(|| {
        Invalid(format!(
            "a lifecycle hook names the port {:?}, which the container lacks; correct it",
            clipped(&written)
        ))
    })
}

/// Before Kubernetes 1.30, only an annotation could name a container's profile.
fn annotated_app_armor(workload: &Workload, container: &str) -> Option<String> {
    let profile = workload
        .metadata
        .annotations
        .get(&format!("container.apparmor.security.beta.kubernetes.io/{container}"))?;
    profile.strip_prefix("localhost/").or((profile == UNCONFINED).then_some(UNCONFINED)).map(str::to_owned)
}

fn capabilities(written: &[String]) -> Result<Vec<String>, Invalid> {
    let name = |written: &String| {
        let name = written.to_uppercase().trim_start_matches("CAP_").to_owned();
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_uppercase() || c == '_') {
            return Err(Invalid(format!(
                "{:?} is not a capability; write it like SYS_ADMIN",
                clipped(written)
            )));
        }
        Ok(name)
    };
    written.iter().map(name).collect()
}

fn check_image(image: &str) -> Result<(), Invalid> {
    let is_valid = image.len() <= MAX_IMAGE_BYTES
        && image.starts_with(|c: char| c.is_ascii_alphanumeric())
        && image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
        && !image.contains(":/");
    if is_valid {
        return Ok(());
    }
    Err(Invalid(format!("the image {:?} is not valid; write it like example.com/plugin:1.0", clipped(image))))
}

/// Kubernetes pulls an image anew unless it has a digest, or a tag other than `latest`.
fn default_pull_policy(image: &str) -> PullPolicy {
    let last_part = image.rsplit('/').next().unwrap_or_default();
    if last_part.contains(':') && !last_part.ends_with(":latest") {
        PullPolicy::IfNotPresent
    } else {
        PullPolicy::Always
    }
}
