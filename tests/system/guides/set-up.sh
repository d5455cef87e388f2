#!/usr/bin/env bash
# Gives a guest what the guides' reader already has. It neither installs nor configures nodeplug.
set -euo pipefail

hostname lab-1
echo 127.0.0.1 localhost lab-1 >/etc/hosts
useradd --create-home alice
useradd --create-home bob
cd /home/alice
install -D -t target/dist /srv/packages/*-1_*.deb

# The guest has no sudo. With this one, a command that lacks its `sudo` still fails.
install -m 4750 -g alice /usr/bin/setpriv /usr/local/bin/setpriv-as-root
install /dev/stdin /usr/local/bin/sudo <<'END'
#!/bin/sh
exec setpriv-as-root --reuid=0 --regid=0 --init-groups --reset-env "$@"
END

# The guest has no cgroup controllers.
printf '[containers]\npids_limit = 0\n' >/etc/containers/containers.conf
# Docker's unit reloads it with this program.
ln -s busybox /usr/bin/kill
systemctl start docker
mknod /dev/fuse c 10 229

# The image from make-image.sh serves as `busybox`, and as each vendor's.
docker import --change 'ENV PATH=/bin' /srv/image.tar busybox
podman import --change 'ENV PATH=/bin' /srv/image.tar busybox

# These files stand for four GPUs, with the CDI spec that NVIDIA's toolkit writes. No driver has this major number.
uuids=(
  GPU-1b7e40c2-93d5-4f6a-8c21-5e0d7a9b3f14
  GPU-5f0c2a9e-71b8-4d03-a6e4-c98f12d7b560
  GPU-a83d6e15-0c4f-4b97-9d28-37f5e1c0a6b2
  GPU-e2961f7b-d84a-45c0-b3f9-608a4c5d21e7
)
for number in "${!uuids[@]}"; do
  mknod -m 666 "/dev/nvidia$number" c 240 "$number"
done
mkdir -p /etc/cdi
jq --null-input --args '{cdiVersion: "0.5.0", kind: "nvidia.com/gpu", devices: [
  $ARGS.positional | to_entries[] | {name: .value, containerEdits: {deviceNodes: [{path: "/dev/nvidia\(.key)"}]}}
]}' "${uuids[@]}" >/etc/cdi/nvidia.json

# Prints a DaemonSet that runs the specimen as a plugin of this kind and name.
daemon_set() {
  cat <<END
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: $1}
spec:
  template:
    spec:
      containers:
      - name: plugin
        image: localhost/busybox:latest
        imagePullPolicy: Never
        command: [specimen, /var/lib/kubelet, $1, $2, same-socket]
        env:
        - {name: UUIDS, value: ${uuids[*]}}
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        securityContext: {privileged: true}
        volumeMounts:
        - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
        - {name: cdi, mountPath: /var/run/cdi}
        - {name: storage, mountPath: /storage}
      volumes:
      - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
      - {name: cdi, hostPath: {path: /var/run/cdi}}
      - {name: storage, hostPath: {path: /srv/storage, type: DirectoryOrCreate}}
END
}
daemon_set nvidia nvidia.com/gpu >nvidia-device-plugin.yml
daemon_set caller example.com/card >my-plugin.yaml
daemon_set hostpath hostpath.csi.k8s.io |
  install -D -m 644 /dev/stdin csi-driver-host-path/deploy/kubernetes-latest/hostpath/plugin.yaml
cat >dra.yaml <<END
$(daemon_set example-dra gpu.example.com)
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: plugin}
roleRef: {kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: default, namespace: default}]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.example.com}
spec: {selectors: [{cel: {expression: "device.driver == 'gpu.example.com'"}}]}
END

# Writes the reader's own plugin under this name, with these faults.
own_plugin() {
  install /dev/stdin "$1" <<END
#!/bin/sh
flag=\${1-/var/lib/kubelet}
exec /srv/specimen "\${flag#--kubelet-dir=}" caller example.com/card ${*:2}
END
}
own_plugin my-plugin takes-any-id
own_plugin my-fixed-plugin
chown -R alice: .
