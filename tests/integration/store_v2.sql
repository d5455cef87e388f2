-- A store of format version 2, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 2;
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

INSERT INTO grants VALUES ('db', '{
  "name": "db", "id": 1, "phase": "Held", "user": {"uid": OUR_UID, "name": "root"}, "standing": false,
  "acquired": "2026-12-26T10:00:00.000Z", "boot": "earlier", "command": null, "containers": [],
  "wants": {"devices": {}, "volumes": {"group": 7,
    "mounts": {"/data": {"claim": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": "data"}, "readOnly": false}}}},
  "parts": [{"kind": "Volumes", "consumer": {"uid": "u1", "name": "db", "user": 0, "isStanding": false, "group": 7}, "preparations": 2,
    "wants": {"group": 7,
      "mounts": {"/data": {"claim": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": "data"}, "readOnly": false}}},
    "mounted": {"data": {"volume": "disk", "hostPath": "/gone/mount", "isDevice": false, "readOnly": true, "options": ["noexec"],
      "mountPoint": "/gone/mount", "warning": "it keeps its group"}}}]
}');

INSERT INTO mounts VALUES ('csi.example.com/h', '{
  "root": "/gone", "boot": "earlier", "attached": "Done", "nodeId": "n", "publishContext": {"device": "sdz"}, "staged": "Unknown",
  "stagingIsMount": true, "expandedBytes": 1024,
  "targets": {"u1": {"published": "Done", "readOnly": true}, "u2": {"published": "Refused", "readOnly": false},
    "u3": {"published": "NotDone", "readOnly": false}},
  "source": {"volume": "disk", "driver": "csi.example.com", "handle": "h", "attributes": {"share": "one"},
    "access": {"mode": "ReadWriteOnce", "isBlock": false, "fsType": "xfs", "mountOptions": ["noatime"]},
    "readOnly": true, "attachRequired": true, "wantsPodInfo": true, "allowsGroupChange": true,
    "attachSecret": {"kind": "Secret", "namespace": "default", "name": "key"},
    "stageSecret": null, "publishSecret": null, "controllerExpandSecret": null, "nodeExpandSecret": null}
}');

INSERT INTO objects VALUES ('sc fast', '{
  "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "fast", "uid": "s"},
  "provisioner": "csi.example.com", "reclaimPolicy": "Delete", "volumeBindingMode": "Immediate"
}'), ('csidriver csi.example.com', '{
  "apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": "csi.example.com", "uid": "d"},
  "spec": {"attachRequired": true, "fsGroupPolicy": "File", "volumeLifecycleModes": ["Persistent"]}
}'), ('secret key', '{
  "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key", "namespace": "default", "uid": "k"},
  "data": {"password": "YQ=="}, "type": "Opaque"
}'), ('pv disk', '{
  "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk", "uid": "v"},
  "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Ki"}, "persistentVolumeReclaimPolicy": "Retain",
    "claimRef": {"namespace": "default", "name": "data", "uid": "c"}, "storageClassName": "fast", "volumeMode": "Filesystem",
    "csi": {"driver": "csi.example.com", "volumeHandle": "h"}},
  "status": {"phase": "Bound", "lastPhaseTransitionTime": "2026-12-26T10:00:00Z"}
}'), ('pvc data', '{
  "apiVersion": "v1", "kind": "PersistentVolumeClaim",
  "metadata": {"name": "data", "namespace": "default", "uid": "c", "creationTimestamp": "2026-12-26T10:00:00Z",
    "annotations": {"nodeplug.local/owner": "0", "pv.kubernetes.io/bind-completed": "yes"}},
  "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Ki"}}, "storageClassName": "fast",
    "volumeMode": "Filesystem", "volumeName": "disk"},
  "status": {"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Ki"}}
}');
