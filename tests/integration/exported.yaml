# In the shape that `kubectl get sc,pv,pvc,secret -A -o yaml --show-managed-fields` prints.
apiVersion: v1
items:
- apiVersion: storage.k8s.io/v1
  kind: StorageClass
  metadata:
    creationTimestamp: "2026-01-05T10:00:00Z"
    name: local
    resourceVersion: "412"
    uid: 0c1f3f0e-6f1e-4a55-9d55-6d1f0a3b7c01
  provisioner: kubernetes.io/no-provisioner
  reclaimPolicy: Delete
  volumeBindingMode: WaitForFirstConsumer
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    annotations:
      pv.kubernetes.io/bound-by-controller: "yes"
    creationTimestamp: "2026-01-05T10:00:01Z"
    finalizers:
    - kubernetes.io/pv-protection
    managedFields:
    - apiVersion: v1
      fieldsType: FieldsV1
      fieldsV1:
        f:status:
          f:phase: {}
      manager: kube-controller-manager
      operation: Update
      subresource: status
    name: orders-disk
    resourceVersion: "420"
    uid: 0c1f3f0e-6f1e-4a55-9d55-6d1f0a3b7c02
  spec:
    accessModes:
    - ReadWriteOnce
    capacity:
      storage: 10Gi
    claimRef:
      apiVersion: v1
      kind: PersistentVolumeClaim
      name: orders
      namespace: shop
      resourceVersion: "415"
      uid: 0c1f3f0e-6f1e-4a55-9d55-6d1f0a3b7c04
    hostPath:
      path: /srv/orders
      type: ""
    persistentVolumeReclaimPolicy: Retain
    storageClassName: local
    volumeMode: Filesystem
  status:
    lastPhaseTransitionTime: "2026-01-05T10:00:03Z"
    phase: Bound
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    annotations:
      pv.kubernetes.io/provisioned-by: strict.example.com
    name: left-over
    uid: 0c1f3f0e-6f1e-4a55-9d55-6d1f0a3b7c03
  spec:
    accessModes:
    - ReadWriteOnce
    capacity:
      storage: 1Gi
    claimRef:
      name: logs
      namespace: shop
      uid: 0c1f3f0e-6f1e-4a55-9d55-6d1f0a3b7c05
    csi:
      driver: strict.example.com
      volumeHandle: logs
    persistentVolumeReclaimPolicy: Delete
  status:
    phase: Bound
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata:
    annotations:
      pv.kubernetes.io/bind-completed: "yes"
      pv.kubernetes.io/bound-by-controller: "yes"
      volume.kubernetes.io/selected-node: worker-3
    creationTimestamp: "2026-01-05T10:00:02Z"
    finalizers:
    - kubernetes.io/pvc-protection
    name: orders
    namespace: shop
    resourceVersion: "422"
    uid: 0c1f3f0e-6f1e-4a55-9d55-6d1f0a3b7c04
  spec:
    accessModes:
    - ReadWriteOnce
    resources:
      requests:
        storage: 5Gi
    storageClassName: local
    volumeMode: Filesystem
    volumeName: orders-disk
  status:
    accessModes:
    - ReadWriteOnce
    capacity:
      storage: 10Gi
    fieldOfALaterVersion: true
    phase: Bound
- apiVersion: v1
  data:
    password: aHVudGVyMg==
  kind: Secret
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"Secret","metadata":{"name":"key"},"stringData":{"password":"hunter2"}}
    name: key
    namespace: shop
  type: Opaque
kind: List
metadata:
  resourceVersion: ""
