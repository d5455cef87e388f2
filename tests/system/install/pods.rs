//! What an install carries over from a pod's manifest.

use super::*;

const POD: &str = "nodeplug-install-cards.cards";

#[test]
fn a_pod_gets_what_its_manifest_asks_for() {
    let mut guest = machine();
    let installed = install(&guest, "cards", include_str!("pod.yaml")).succeeds();
    assert_mentions(installed, &["cards.example.com  DRAPlugin  2", "nodeplug run --device cards=1"]);
    guest.run(&format!(
        "nodeplug run --device cards=1 -- podman run --rm --device {{cdi}} --entrypoint=true {IMAGE}"
    ));
    let inside = |script: &str| {
        guest.write("/root/script", script);
        guest.run(&format!("podman exec -i {POD}.tools sh -e </root/script"))
    };

    let cases = [
        ("cat /shared/prepared", "from the sidecar"),
        ("cat /shared/arguments", "a b|%i $HOME $(MODE) `id`;|fast\n--privileged||$(UNKNOWN)|"),
        ("echo \"$PASSWORD\"; cat /login/password", "hunter2\nsecond line\nhunter2\nsecond line"),
        ("cat /login/pod/labels /etc/mode; stat -c ' %a %g' /login/password", "app=\"cards\"fast 440 77"),
        ("pwd; echo \"[$PLAIN]\"", "/not/in/the/image\n[ \"swordfish\" # $HOME ]"),
        ("id -u; id -G | grep -ow 77; hostname", "1000\n77\ncards"),
        ("grep -E 'CapBnd|NoNewPrivs' /proc/1/status | cut -f2", "0000000000001000\n1"),
        ("grep -E ' (/|/login|/in:side,ro=false) ' /proc/mounts | cut -d' ' -f4 | cut -c1-2", "ro\nro\nro"),
        (
            "ip -o address show eth0 | grep -c \"inet $POD_IP/\"; grep -c '192.0.2.7.array.example.com' /etc/hosts",
            "1\n1",
        ),
    ];
    for (script, want) in cases {
        assert_eq!(inside(script), want, "{script}");
    }
    guest.run("test -d '/srv/0000:01,\"source=/etc'");
    let exposed = "cat /proc/[0-9]*/cmdline /etc/systemd/system/nodeplug-install-*; journalctl --all; podman inspect --format '{{.Config.CreateCommand}}' $(podman ps -q)";
    let exposed = guest.run(&format!("set +e; {exposed}"));
    assert!(!exposed.contains("hunter2") && !exposed.contains("swordfish"));

    let requests = [
        ("GET /apis/resource.k8s.io/v1", "200"),
        ("GET /api/v1/namespaces/vendor/configmaps/settings", "200"),
        ("DELETE /api/v1/namespaces/vendor/configmaps/settings", "403"),
        ("GET /api/v1/namespaces/default/configmaps/settings", "403"),
        ("GET /api/v1/namespaces/vendor/secrets/login", "403"),
    ];
    for (request, code) in requests {
        assert_eq!(inside(&format!("specimen / ask {request}")), code, "{request}");
    }
    assert_mentions(guest.run("nodeplug status"), &["get v1 secrets, which its roles forbid"]);
    // The API's port is open on no address but the loopback, of the machine and of the pod.
    let port = inside("echo $KUBERNETES_SERVICE_PORT");
    for address in [inside("echo $POD_IP"), inside("ip route | awk '/^default/ {print $3}'")] {
        guest.attempt(&format!("echo >/dev/tcp/{address}/{port}")).fails(1, &["refused"]);
    }

    // Each kind of probe has passed so far, and each ends its own container once it fails.
    let restarts = |container: &str| guest.property(&format!("{POD}.{container}"), "NRestarts");
    assert_eq!(["sidecar", "driver", "tools"].map(restarts), ["0", "0", "0"]);
    guest.run(&format!(
        "podman exec {POD}.sidecar rm /www/index.html; podman exec {POD}.driver touch /unwell-cards"
    ));
    inside("touch /shared/unwell");
    eventually(|| ["sidecar", "driver", "tools"].map(restarts), |counts| *counts == ["1", "1", "1"]);
    guest
        .awaits(&format!("[[ $(podman exec {POD}.tools cat /shared/hooks | xargs) == 'start stop start' ]]"));
    assert_mentions(
        guest.run("nodeplug logs cards"),
        &["liveness probe of sidecar", "404", "NOT_SERVING", "probe of tools"],
    );

    // The driver's CDI spec is gone after a reboot, and its checkpoint is not.
    guest.run("nodeplug acquire held --device cards=1 --wait=30s");
    guest.reboot();
    guest.run(&format!("nodeplug wait held --timeout=30s; podman run --rm --device nodeplug.local/grant=held --entrypoint=true {IMAGE}"));
    guest.attempt("nodeplug uninstall cards").fails(1, &["these grants depend on it: held"]);
    guest.run("nodeplug release held; nodeplug uninstall cards");
    has_no_trace(&guest);
    assert_eq!(guest.run("nodeplug get secret; nodeplug get deviceclasses"), "");
}

#[test]
fn host_namespaces_a_failing_init_container_and_nvidias_driver() {
    let guest = machine();
    let with = |fields: &str| {
        device_plugin("").replace("      containers:", &format!("{fields}\n      containers:"))
    };
    let init = format!(
        "      initContainers: [{{name: load, image: '{IMAGE}', command: [sh, -c, 'echo no module; exit 3']}}]"
    );
    install(&guest, "gpu", &with(&init))
        .fails(1, &["no module", "the init container load has failed (exit status: 3)"]);
    has_no_trace(&guest);

    // Podman 4 cannot read a spec of this version.
    let spec = "{cdiVersion: 0.7.0, kind: nvidia.com/gpu, devices: [{name: all, containerEdits: {additionalGids: [44],
        deviceNodes: [{path: /dev/nvidia0, hostPath: /dev/zero, gid: 44, fileMode: 0660}]}}]}";
    guest.write("/etc/cdi/nvidia.yaml", spec);
    guest.run(&format!(
        "tar -C /image -c . | podman import --quiet --change ENV=NVIDIA_VISIBLE_DEVICES=all - {IMAGE}"
    ));
    let manifest = with("      hostNetwork: true\n      hostPID: true\n      hostIPC: true")
        .replace("        command:", "        securityContext: {privileged: true}\n        command:");
    install(&guest, "gpu", &manifest).succeeds();
    let exec = "podman exec nodeplug-install-gpu.gpu-plugin.plugin";
    let namespaces = "sh -c 'for kind in net pid ipc uts cgroup; do readlink /proc/self/ns/$kind; done'";
    assert_eq!(guest.run(&format!("{exec} {namespaces}")), guest.run(namespaces));
    guest.run(&format!("{exec} sh -c 'test -c /dev/nvidia0 && id -G | grep -w 44'"));
    assert_eq!(guest.run(&format!("{exec} specimen / ask GET /api/v1/nodes")), "403");
    guest.run("nodeplug uninstall gpu; ! ls /run/cdi/*plugin*");
}

#[test]
fn an_image_is_pulled_with_its_secret() {
    let guest = machine();
    // Files under a web server are all that a pull needs of a registry.
    let serve = format!(
        "podman push --quiet {IMAGE} dir:/pushed; podman rmi {IMAGE}
        mkdir -p /registry/v2/private/{{blobs,manifests}}; cd /registry/v2
        touch index.oci; digest=sha256:$(sha256sum </pushed/manifest.json | cut -c-64)
        install -D /pushed/manifest.json private/manifests/$digest/index.oci; rm /pushed/{{version,manifest.json}}
        for blob in /pushed/*; do mv $blob private/blobs/sha256:${{blob##*/}}; done
        printf '%s\\n' /:user:hunter2 I:index.oci .oci:application/vnd.oci.image.manifest.v1+json >/registry.conf
        systemd-run --service-type=forking busybox httpd -p 127.0.0.1:5000 -h /registry -c /registry.conf"
    );
    guest.run(&serve);
    guest.write(
        "/etc/containers/registries.conf.d/test.conf",
        "[[registry]]\nlocation = \"localhost:5000\"\ninsecure = true\n",
    );
    // Many charts give both a tag and a digest.
    let digest = guest.run("cd /registry/v2/private/manifests; echo sha256:*");
    let manifest = device_plugin("")
        .replace(IMAGE, &format!("localhost:5000/private:1@{digest}"))
        .replace("      containers:", "      imagePullSecrets: [{name: login}]\n      containers:");
    install(&guest, "gpu", &manifest).fails(1, &["there is no Secret kube-system/login", "cannot pull"]);

    // A secret that was applied beforehand counts, as in a cluster.
    let config = r#"{"auths": {"localhost:5000": {"username": "user", "password": "hunter2"}}}"#;
    let secret = format!(
        "{{apiVersion: v1, kind: Secret, type: kubernetes.io/dockerconfigjson, metadata: {{name: login, namespace: kube-system}},
          stringData: {{.dockerconfigjson: '{config}'}}}}"
    );
    guest.write("/root/secret.yaml", &secret);
    guest.run("nodeplug apply -f /root/secret.yaml");
    install(&guest, "gpu", &manifest).succeeds();
}
