#!/usr/bin/env bash
# Gives a guest the daemon, four devices, a CSI driver with the class `fast`, and its containers' program.
set -euo pipefail

dpkg -i /srv/packages/*-1_*.deb
cat >>/etc/nodeplug/nodeplug.flags <<'END'
--controller-endpoint=disks.example.com=/run/csi.sock
--engine-grace-period=2s
END

# No driver has this major number, so opening a device that is allowed gives ENXIO, and any other EPERM.
for number in 0 1 2 3; do
  echo "c /dev/gpu$number 0666 - - - 240:$number"
done >/etc/tmpfiles.d/gpus.conf
systemd-tmpfiles --create gpus.conf
printf '%s\n' --resource=example.com/gpu '--path=/dev/gpu*' >/etc/nodeplug/share/gpu.flags

unit() {
  printf '[Service]\nExecStart=%s\n[Install]\nWantedBy=multi-user.target\n' "$2" >"/etc/systemd/system/$1.service"
}
unit disks '/srv/specimen /var/lib/kubelet csi disks.example.com mounts same-socket'
unit disks-controller '/srv/specimen /run controller disks.example.com'
# The pauses before a restart would only make the tests slow.
for name in nodeplug docker; do
  mkdir -p "/etc/systemd/system/$name.service.d"
  printf '[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestartSec=300ms\n' >"/etc/systemd/system/$name.service.d/test.conf"
done
systemctl daemon-reload
systemctl restart nodeplug
systemctl enable --now nodeplug-share@gpu disks-controller disks
nodeplug apply -f - <<<'{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: fast}, provisioner: disks.example.com}'

# make-image.sh runs next, and packs this program into the image.
install -D /dev/stdin /image/bin/work <<'END'
#!/bin/sh
trap exit TERM
sleep inf & wait
END

# The guest has no cgroup controllers.
mkdir -p /etc/containers/containers.conf.d
printf '[containers]\npids_limit = 0\n' >/etc/containers/containers.conf
