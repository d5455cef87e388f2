apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: disks.example.com}
spec: {attachRequired: false}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fast}
provisioner: disks.example.com
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: disks}
spec:
  template:
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      containers:
      - name: driver
        image: example.com/specimen:1
        args: [/var/lib/kubelet, csi, disks.example.com, mounts, version-1]
        securityContext: {privileged: true}
        volumeMounts:
        - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
        - {name: storage, mountPath: /storage}
      volumes:
      - {name: kubelet, hostPath: {path: /var/lib/kubelet, type: Directory}}
      - {name: storage, hostPath: {path: /srv/storage, type: DirectoryOrCreate}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: disks-windows}
spec:
  template:
    spec:
      nodeSelector: {kubernetes.io/os: windows}
      containers:
      - {name: driver, image: example.com/absent:1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: disks-controller}
spec:
  replicas: 2
  template:
    spec:
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      containers:
      - name: provisioner
        image: example.com/csi-provisioner:1
        args: [--csi-address=$(ADDRESS)]
        env: [{name: ADDRESS, value: "unix:///sidecar/csi.sock"}]
        volumeMounts: [{name: socket, mountPath: /sidecar}]
      - name: controller
        image: example.com/specimen:1
        args: [/driver, controller, disks.example.com, version-1]
        volumeMounts:
        - {name: socket, mountPath: /driver}
        - {name: storage, mountPath: /storage}
      volumes:
      - {name: socket, emptyDir: {}}
      - {name: storage, hostPath: {path: /srv/storage, type: DirectoryOrCreate}}
