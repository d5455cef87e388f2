-- A store of format version 5, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 5;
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

INSERT INTO commits VALUES (-2, 1);

INSERT INTO grants VALUES ('marked', '{
  "name": "marked", "id": 1, "phase": "Held", "user": {"uid": OUR_UID, "name": "root"},
  "standing": false, "acquired": "2026-12-29T12:00:00.000Z",
  "wants": {"devices": {}, "claims": [], "volumes": {"group": null, "mounts": {
    "/data": {"claim": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": "data"}, "readOnly": true}}}},
  "parts": [{"kind": "Volumes", "preparations": 1, "in_cluster": false,
    "consumer": {"uid": "u-1", "name": "marked", "user": OUR_UID, "isStanding": false, "group": null},
    "wants": {"group": null, "mounts": {
      "/data": {"claim": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": "data"}, "readOnly": true}}},
    "mounted": {"data": {"volume": "disk", "hostPath": "/", "isDevice": false, "readOnly": true, "options": [],
      "mountPoint": null, "warning": null, "place": {"real": "/", "inodes": [[2049, 2]], "isForOneGrant": true}}},
    "bindings": [[
      {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "default"}},
      {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}]],
    "read_only_mounts": "/gone/pods/u-1/volumes/nodeplug.local~read-only",
    "read_only_paths": {"data": "/gone/pods/u-1/volumes/nodeplug.local~read-only/disk"}}],
  "boot": "THIS_BOOT", "command": {"pid": 1, "started": 18446744073709551615},
  "job": {"marked": {"mark": 4611686022722355200, "user": OUR_UID}},
  "containers": [{"id": "box", "process": {"pid": 1, "started": 18446744073709551615}, "user": 1000}],
  "dues": null
}');

INSERT INTO grants VALUES ('ended', '{
  "name": "ended", "id": 2, "phase": "Released", "user": {"uid": OUR_UID, "name": "root"},
  "standing": false, "acquired": "2026-12-29T12:00:00.000Z",
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}},
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"a": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [], "annotations": {}, "cdiNames": []}}],
  "boot": "THIS_BOOT", "command": {"pid": 1, "started": 18446744073709551615},
  "job": {"cgroup": "/gone/nodeplug-0000000000000002"}, "containers": [],
  "dues": {"released": "2026-12-29T12:00:01.000000Z", "owed": [{"hook": "was-loading", "binding": ""}]}
}');
INSERT INTO holds VALUES ('example.com/gpu', 'a', 'ended');
