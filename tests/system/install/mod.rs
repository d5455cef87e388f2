//! `nodeplug install`, under a real systemd and Podman, with an image of our own plugins.

mod check;
mod life_cycle;
mod pods;
mod storage;

use serde_json::Value;

use crate::deb::INSTALL;
use crate::guest::{Guest, PODMAN_SETTINGS};
use crate::support::*;

const IMAGE: &str = "example.com/specimen:1";
const IMPORT_IMAGE: &str =
    r#"podman import --quiet --change 'ENTRYPOINT=["specimen"]' --change ENV=PATH=/bin /srv/image.tar"#;

/// It has the daemon, Podman and [`IMAGE`].
pub fn machine() -> Guest {
    let guest = Guest::for_podman();
    guest.write("/etc/containers/containers.conf", PODMAN_SETTINGS);
    guest.copy(specimen().as_ref(), "/srv/specimen");
    guest.run(include_str!("../make-image.sh"));
    guest.run(&format!("{INSTALL}; {IMPORT_IMAGE} {IMAGE}"));
    guest
}

/// A DaemonSet with the specimen as a device plugin of [`GPU`]. `extra` are more of its arguments.
pub fn device_plugin(extra: &str) -> String {
    format!(
        "apiVersion: apps/v1
kind: DaemonSet
metadata: {{name: gpu-plugin, namespace: kube-system}}
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 2
      containers:
      - name: plugin
        image: {IMAGE}
        command: [specimen, /var/lib/kubelet, caller, {GPU}, {extra}]
        volumeMounts: [{{name: sockets, mountPath: /var/lib/kubelet/device-plugins}}]
      volumes: [{{name: sockets, hostPath: {{path: /var/lib/kubelet/device-plugins}}}}]
"
    )
}

/// `arguments` begin with the install's name.
fn install(guest: &Guest, arguments: &str, manifest: &str) -> Run {
    guest.write("/root/manifest.yaml", manifest);
    guest.attempt(&format!("nodeplug install {arguments} -f - </root/manifest.yaml"))
}

fn view(guest: &Guest, name: &str) -> Value {
    serde_json::from_str::<Value>(&guest.run(&format!("nodeplug get installs {name} -o json"))).unwrap()["items"][0].take()
}

/// Checks that no install has left a unit, a container, a file or a socket.
#[track_caller]
pub fn has_no_trace(guest: &Guest) {
    let look = "systemctl list-units --all --no-legend 'nodeplug-install-*'
        find /etc/systemd/system -name 'nodeplug-install-*'
        find /var/lib/kubelet/{device-plugins,plugins_registry} -type s ! -name kubelet.sock
        find /{run,var/lib}/nodeplug/{installs,accounts,controllers} -mindepth 1 ! -name '*.lock' 2>/dev/null || true
        podman ps --all --quiet --filter name=nodeplug-; podman volume ls --quiet; podman secret ls --quiet";
    assert_eq!(guest.run(look), "");
}
