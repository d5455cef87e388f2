//! The options with which Podman runs a pod and its containers. No shell reads them.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::plan::{Container, Mount, Pod, Security};
use super::program::{command, output_of};

pub fn podman(arguments: &[&str]) -> Command {
    command("podman", arguments)
}

/// Removes a container, with those that have joined its namespaces. It is safe to repeat.
pub fn remove(container: &str, grace_seconds: u32) -> Result<()> {
    let grace = format!("--time={grace_seconds}");
    let attempt =
        || output_of(&mut podman(&["rm", "--force", "--ignore", "--depend", "--volumes", &grace, container]));
    // Podman fails once for a container whose monitor has been killed, since it cannot learn the exit status.
    attempt().or_else(|_| attempt()).map(drop)
}

/// For the container that holds the pod's namespaces.
pub fn holder_options(pod: &Pod) -> Vec<String> {
    let mut options = vec![match pod.host_network {
        true => "--network=host".to_owned(),
        false => format!("--hostname={}", pod.hostname),
    }];
    options.extend(pod.host_ipc.then(|| "--ipc=host".to_owned()));
    options.extend(pod.published_ports.iter().map(|port| format!("--publish={port}")));
    options.extend(pod.sysctls.iter().map(|setting| format!("--sysctl={setting}")));
    options.extend(pod.host_aliases.iter().map(|alias| format!("--add-host={alias}")));
    options
}

/// The options that depend on nothing but the plan.
pub fn container_options(pod: &Pod, container: &Container, holder: &str) -> Vec<String> {
    // The first three turn off what Podman adds by itself, and Kubernetes does not. With an SELinux label, a plugin
    // could not reach the daemon's sockets.
    let fixed = ["--systemd=false", "--no-healthcheck", "--http-proxy=false", "--security-opt=label=disable"];
    let Security { privileged, no_new_privileges, read_only_root, .. } = container.security;
    let switches = [
        ("--privileged", privileged),
        // In a cluster, a privileged container sees the machine's cgroups, as a plugin that looks at workloads must.
        ("--cgroupns=host", privileged),
        ("--security-opt=no-new-privileges", no_new_privileges),
        ("--read-only", read_only_root),
    ];
    let switches = switches.into_iter().filter_map(|(option, is_on)| is_on.then_some(option));
    let mut options: Vec<_> = fixed.into_iter().chain(switches).map(str::to_owned).collect();
    let of_pod = format!("container:{holder}");
    let namespace = |is_of_host| if is_of_host { "host" } else { &of_pod };
    options.push(format!("--network={of_pod}"));
    options.push(format!("--uts={}", namespace(pod.host_network)));
    options.push(format!("--ipc={}", namespace(pod.host_ipc)));
    options
        .extend((pod.host_pid || pod.shares_processes).then(|| format!("--pid={}", namespace(pod.host_pid))));
    options.extend(pod.groups.iter().map(|group| format!("--group-add={group}")));
    options.extend(container.working_dir.iter().map(|dir| format!("--workdir={}", dir.display())));
    // A privileged container has every capability and no profile, whatever else its manifest says.
    if !privileged {
        let Security { added_capabilities, dropped_capabilities, seccomp, app_armor, .. } =
            &container.security;
        options.extend(added_capabilities.iter().map(|name| format!("--cap-add={name}")));
        options.extend(dropped_capabilities.iter().map(|name| format!("--cap-drop={name}")));
        options.extend(seccomp.iter().map(|profile| format!("--security-opt=seccomp={profile}")));
        options.extend(app_armor.iter().map(|profile| format!("--security-opt=apparmor={profile}")));
    }
    options
}

/// `controllers` are those of the machine's cgroup v2, or `None` with cgroup v1. A runtime refuses a limit that the
/// machine's cgroups cannot hold. With cgroup v1, Podman leaves it out itself.
pub fn limit_options(
    memory_bytes: Option<i64>,
    millicores: Option<u64>,
    controllers: Option<&str>,
) -> Vec<String> {
    let has_controller =
        |wanted| controllers.is_none_or(|list| list.split_whitespace().any(|name| name == wanted));
    let memory = memory_bytes.map(|bytes| ("memory", format!("--memory={bytes}")));
    // Linux takes no smaller share of a CPU than a hundredth.
    let cpu = millicores.map(|count| ("cpu", format!("--cpus={}", count.max(10) as f64 / 1000.0)));
    let mut options = Vec::new();
    for (controller, option) in memory.into_iter().chain(cpu) {
        if has_controller(controller) {
            options.push(option);
        } else {
            log::warn!(
                "its limit on {controller} is left out, since the machine's cgroups lack that controller"
            );
        }
    }
    // Podman allows 2,048 threads by default, and Kubernetes any number. A storage driver may need many for each volume.
    options.extend(has_controller("pids").then(|| "--pids-limit=-1".to_owned()));
    options
}

/// With no-new-privileges, crun adds its own AppArmor profile to the container's, if it has one. The container's
/// processes then cannot signal each other. runc does not do that. `profiles` is the kernel's list of those loaded.
pub fn app_armor_option(security: &Security, profiles: &str, has_runc: bool) -> Option<&'static str> {
    let crun_has_profile = profiles.lines().any(|line| line.starts_with("crun ("));
    if !crun_has_profile || !security.no_new_privileges || security.privileged {
        return None;
    }
    if !has_runc {
        // It stays confined, since its manifest has asked for more protection and not for less.
        log::warn!("under crun, AppArmor keeps its processes from signalling each other; install runc");
    }
    has_runc.then_some("--runtime=runc")
}

/// `image_user` is the image's own `USER`.
pub fn user_option(security: &Security, image_user: &str) -> Option<String> {
    let own = image_user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
    match (security.user, security.group) {
        (Some(user), Some(group)) => Some(format!("--user={user}:{group}")),
        (Some(user), None) => Some(format!("--user={user}")),
        (None, Some(group)) => Some(format!("--user={own}:{group}")),
        (None, None) => None,
    }
}

pub fn entrypoint_option(program: &str) -> String {
    format!("--entrypoint={}", json!([program]))
}

/// An empty directory that goes with the container.
pub fn scratch_dir_option(target: &Path) -> String {
    format!("--mount=type=volume,{}", field("destination", target))
}

pub fn mount_option(source: &Path, mount: &Mount) -> String {
    format!(
        "--mount=type=bind,{},{},bind-propagation={}{}",
        field("source", source),
        field("destination", &mount.target),
        mount.propagation.option(),
        if mount.read_only { ",ro=true" } else { "" }
    )
}

/// Podman reads `--mount` as a line of CSV. Its `--volume` cannot take a path with a colon.
fn field(name: &str, path: &Path) -> String {
    format!("\"{name}={}\"", path.to_string_lossy().replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_avoids_cruns_profile_if_it_can_and_always_stays_confined() {
        const WITH_CRUN: &str = "runc (unconfined)\ncrun (unconfined)\n";
        let strict = Security { no_new_privileges: true, ..Security::default() };
        let cases = [
            (&strict, WITH_CRUN, true, Some("--runtime=runc")),
            (&strict, WITH_CRUN, false, None),
            (&strict, "containers-default-0.50.1 (enforce)\n", true, None),
            (&Security::default(), WITH_CRUN, true, None),
        ];
        for (security, profiles, has_runc, want) in cases {
            assert_eq!(app_armor_option(security, profiles, has_runc), want, "{profiles} {has_runc}");
        }
    }

    #[test]
    fn the_limits_are_the_manifests_as_far_as_the_machine_has_their_controllers() {
        let cases = [
            (Some("cpuset cpu io memory pids\n"), "--memory=4096 --cpus=0.01 --pids-limit=-1"),
            (None, "--memory=4096 --cpus=0.01 --pids-limit=-1"),
            (Some("cpuset memory\n"), "--memory=4096"),
        ];
        for (controllers, want) in cases {
            assert_eq!(limit_options(Some(4096), Some(1), controllers).join(" "), want);
        }
    }
}
