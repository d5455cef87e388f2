//! An installed CSI driver, with its controller in a Deployment.

use super::*;
use crate::guest::FLAGS;

const DRIVER_MANIFEST: &str = include_str!("storage.yaml");

#[test]
fn a_controller_is_connected_with_no_flag_and_mounts_outlast_an_upgrade() {
    let mut guest = machine();
    // The manifest names kubelet's directory, and the units must take any path.
    guest.run(&format!("printf '%s\\n' '--root-dir=/srv/the root' '--state-dir=/var/lib/100% np' >>{FLAGS}; systemctl restart nodeplug"));
    let installed = install(&guest, "disks", DRIVER_MANIFEST);
    assert_mentions(
        &installed.stderr,
        &[
            "Container provisioner: nodeplug provisions",
            "DaemonSet disks-windows",
            "Connected the controller",
        ],
    );
    assert_mentions(installed.succeeds(), &["disks.example.com  CSIPlugin", "of the class fast"]);

    guest.write("/root/claims.yaml", &claim("data", "1Mi", "storageClassName: fast"));
    guest.run("nodeplug apply -f /root/claims.yaml; nodeplug acquire db --volume data:/data --wait");
    // Podman would take a name such as `db` for the start of another container's ID, and replace that one.
    let start = format!(
        "podman run -d --replace --name=work --stop-timeout=0 --device=nodeplug.local/grant=db --entrypoint=sleep {IMAGE} inf"
    );
    guest.run(&format!("{start}; podman exec work sh -c 'echo one >/data/file'"));

    let node_plugin = || guest.property("nodeplug-install-disks.disks.driver", "InvocationID");
    let (first, second) = (node_plugin(), DRIVER_MANIFEST.replace("version-1", "version-2"));
    let on_delete =
        second.replacen("spec:\n  template:", "spec:\n  updateStrategy: {type: OnDelete}\n  template:", 1);
    install(&guest, "disks", &on_delete)
        .fails(0, &["the pod disks stays at its previous version", "Stopping the previous Deployment"]);
    assert_eq!(node_plugin(), first);
    install(&guest, "disks", &second).succeeds();
    assert_ne!(node_plugin(), first);
    guest.run("podman exec work sh -c 'echo two >>/data/file'");
    assert_eq!(guest.run("cat /srv/storage/*/file"), "one\ntwo");
    // The new controller has a new socket.
    guest.write("/root/claims.yaml", &claim("more", "1Mi", "storageClassName: fast"));
    guest.run("nodeplug apply -f /root/claims.yaml; nodeplug run --volume more:/data --wait -- true; podman stop work");

    guest.reboot();
    guest.run(&format!("nodeplug wait db; {start}; podman exec work grep two /data/file; podman stop work; nodeplug delete pvc more"));
    guest.attempt("nodeplug uninstall disks").fails(1, &["these grants depend on it: db"]);
    guest.run("nodeplug release db");
    let uninstalled = guest.attempt("nodeplug uninstall disks");
    assert_mentions(&uninstalled.stderr, &["the StorageClass fast is kept"]);
    uninstalled.succeeds();
    assert_eq!(guest.run("cat /srv/storage/*/file"), "one\ntwo");
    assert_eq!(guest.run("find '/var/lib/100% np'/{installs,controllers} -mindepth 1"), "");

    // What was kept is the install's own again.
    install(&guest, "disks", DRIVER_MANIFEST).fails(0, &["Applied the StorageClass fast"]);
    guest.run("nodeplug run --volume data:/data --wait -- sh -c 'grep two \"$NODEPLUG_VOLUME_DATA/file\"'");
}
