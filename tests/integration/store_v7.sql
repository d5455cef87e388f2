-- A store of format version 7, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 7;
CREATE TABLE grants (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE holds (
    resource TEXT NOT NULL,
    device TEXT NOT NULL,
    holder TEXT NOT NULL REFERENCES grants ON DELETE CASCADE,
    PRIMARY KEY (resource, device)
) STRICT, WITHOUT ROWID;
CREATE INDEX holds_by_holder ON holds (holder);
CREATE TABLE resources (name TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;
CREATE TABLE objects (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE mounts (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE hooks (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE claims (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE cluster (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE commits (latest INTEGER NOT NULL, previous INTEGER NOT NULL) STRICT;
CREATE TABLE api (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE engine_volumes (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;

INSERT INTO commits VALUES (-2, 1);

INSERT INTO grants VALUES ('container-box-9', '{
  "name": "container-box-9", "id": 1, "phase": "Held", "user": {"uid": OUR_UID, "name": "root"},
  "standing": false, "asker": "Runtime", "acquired": "2026-12-31T12:00:00.000Z",
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}},
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"a": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [], "annotations": {}, "cdiNames": []}}],
  "boot": "THIS_BOOT", "command": {"pid": 1, "started": 18446744073709551615}, "job": null,
  "containers": [{"id": "box", "process": THE_CONTAINER, "user": OUR_UID}], "dues": null
}');
INSERT INTO holds VALUES ('example.com/gpu', 'a', 'container-box-9');

INSERT INTO grants VALUES ('volume-alias-f05a02', '{
  "name": "volume-alias-f05a02", "id": 2, "phase": "Held", "user": {"uid": OUR_UID, "name": "root"},
  "standing": false, "asker": "VolumeDriver", "acquired": "2026-12-31T12:00:00.000Z",
  "wants": {"devices": {}, "claims": [], "volumes": {"group": null, "mounts": {
    "/volume": {"claim": {"kind": "PersistentVolumeClaim", "namespace": "ml", "name": "set"}, "readOnly": false}}}},
  "parts": [{"kind": "Volumes", "preparations": 1, "in_cluster": false,
    "consumer": {"uid": "u-2", "name": "volume-alias-f05a02", "user": OUR_UID, "isStanding": true, "group": null},
    "wants": {"group": null, "mounts": {
      "/volume": {"claim": {"kind": "PersistentVolumeClaim", "namespace": "ml", "name": "set"}, "readOnly": false}}},
    "mounted": {"ml/set": {"volume": "disk", "hostPath": "THE_DISK", "isDevice": false, "isPathOfDevice": false, "readOnly": false,
      "options": [], "mountPoint": null, "warning": null, "place": null}},
    "bindings": [], "read_only_mounts": "/gone/pods/u-2/volumes/nodeplug.local~read-only", "read_only_paths": {}}],
  "boot": "THIS_BOOT", "command": null, "job": null, "containers": [], "dues": null
}');

INSERT INTO engine_volumes VALUES ('alias', '{
  "name": "alias", "alias": {"kind": "PersistentVolumeClaim", "namespace": "ml", "name": "set"},
  "mounted": {"grant": "volume-alias-f05a02", "boot": "THIS_BOOT", "path": "THE_DISK", "mounts": {
    "of-docker": {"engine": "Docker", "count": 2, "is_pinned": true},
    "of-podman": {"engine": "Podman", "count": 1, "is_pinned": true}}}
}');

INSERT INTO objects VALUES ('pv disk', '{"apiVersion":"v1","kind":"PersistentVolume",
  "metadata":{"creationTimestamp":"2026-12-31T12:00:00Z","name":"disk","uid":"da16a70b-9959-4417-b258-91289053446b"},
  "spec":{"accessModes":["ReadWriteOnce"],"capacity":{"storage":"1Gi"},"hostPath":{"path":"THE_DISK"},
  "claimRef":{"apiVersion":"v1","kind":"PersistentVolumeClaim","name":"set","namespace":"ml","uid":"e84b86b9-4357-488d-be87-d2c5b9f672a3"},
  "persistentVolumeReclaimPolicy":"Retain","volumeMode":"Filesystem"},"status":{"phase":"Bound"}}');

INSERT INTO objects VALUES ('pvc ml/set', '{"apiVersion":"v1","kind":"PersistentVolumeClaim",
  "metadata":{"annotations":{"nodeplug.local/owner":"OUR_UID","pv.kubernetes.io/bind-completed":"yes"},
  "creationTimestamp":"2026-12-31T12:00:00Z","name":"set","namespace":"ml","uid":"e84b86b9-4357-488d-be87-d2c5b9f672a3"},
  "spec":{"accessModes":["ReadWriteOnce"],"resources":{"requests":{"storage":"1Gi"}},"volumeMode":"Filesystem","volumeName":"disk"},
  "status":{"accessModes":["ReadWriteOnce"],"capacity":{"storage":"1Gi"},"phase":"Bound"}}');

INSERT INTO objects VALUES ('volumesnapshotclass daily', '{"apiVersion":"snapshot.storage.k8s.io/v1","kind":"VolumeSnapshotClass",
  "metadata":{"creationTimestamp":"2026-12-31T12:00:00Z","name":"daily","uid":"f576534a-ee1e-4874-a521-9748f3aadef5"},
  "deletionPolicy":"Delete","driver":"disks.example.com","parameters":{"tier":"cold"}}');

INSERT INTO objects VALUES ('volumesnapshot before', '{"apiVersion":"snapshot.storage.k8s.io/v1","kind":"VolumeSnapshot",
  "metadata":{"annotations":{"nodeplug.local/owner":"OUR_UID"},"creationTimestamp":"2026-12-31T12:00:00Z","name":"before",
  "namespace":"default","uid":"a2dc7ee3-3d92-46a3-83b5-d7601f698dcb"},
  "spec":{"source":{"persistentVolumeClaimName":"gone"},"volumeSnapshotClassName":"daily"},
  "status":{"boundVolumeSnapshotContentName":"snapcontent-a2dc7ee3","creationTime":"2026-12-31T12:00:00Z","readyToUse":true,"restoreSize":"1Gi"}}');

INSERT INTO objects VALUES ('volumesnapshotcontent snapcontent-a2dc7ee3', '{"apiVersion":"snapshot.storage.k8s.io/v1","kind":"VolumeSnapshotContent",
  "metadata":{"creationTimestamp":"2026-12-31T12:00:00Z","name":"snapcontent-a2dc7ee3","uid":"81d09e4a-40fc-41bf-95bf-e3f3f676e6cd"},
  "spec":{"deletionPolicy":"Delete","driver":"disks.example.com","source":{"volumeHandle":"v-1"},"sourceVolumeMode":"Filesystem",
  "volumeSnapshotClassName":"daily","volumeSnapshotRef":{"apiVersion":"snapshot.storage.k8s.io/v1","kind":"VolumeSnapshot",
  "name":"before","namespace":"default","uid":"a2dc7ee3-3d92-46a3-83b5-d7601f698dcb"}},
  "status":{"creationTime":1798718400000000000,"readyToUse":true,"restoreSize":1073741824,"snapshotHandle":"s-1"}}');

INSERT INTO objects VALUES ('pvc app-old-143e19c1ac', '{"apiVersion":"v1","kind":"PersistentVolumeClaim",
  "metadata":{"annotations":{"nodeplug.local/created-by-engine":"Docker","nodeplug.local/engine-volume":"app_old","nodeplug.local/owner":"OUR_UID"},
  "creationTimestamp":"2026-12-31T12:00:00Z","name":"app-old-143e19c1ac","namespace":"default","uid":"c537daba-e411-4cea-a238-f9eee62f1913"},
  "spec":{"accessModes":["ReadWriteOnce"],"resources":{"requests":{"storage":"1Gi"}},"storageClassName":"fast","volumeMode":"Filesystem",
  "dataSourceRef":{"apiGroup":"snapshot.storage.k8s.io","kind":"VolumeSnapshot","name":"before","namespace":"default"}},
  "status":{"phase":"Pending"}}');
