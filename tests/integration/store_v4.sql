-- A store of format version 4, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 4;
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

INSERT INTO cluster VALUES ('member', '{"node": "n1", "holder": "nodeplug-1"}');

INSERT INTO claims VALUES ('ml/gpu', '{
  "claim": {"key": {"namespace": "ml", "name": "gpu"}, "uid": "c-1",
    "devices": [{"driver": "gpu.example.com", "pool": "rack", "device": "g0"}]},
  "users": ["u-1"], "boot": "THIS_BOOT",
  "prepared": {"gpu.example.com": [{"id": {"driver": "gpu.example.com", "pool": "rack", "device": "g0"},
    "cdiNames": ["example.com/gpu=0"], "shareId": "s"}]}
}');

INSERT INTO grants VALUES ('job', '{
  "name": "job", "id": 1, "phase": "Held", "user": {"uid": OUR_UID, "name": "root"},
  "standing": false, "acquired": "2026-12-26T23:00:00.000Z", "boot": "THIS_BOOT", "command": null, "containers": [],
  "wants": {"devices": {}, "claims": [{"namespace": "ml", "name": "gpu"}]},
  "parts": [{"kind": "Claims", "consumer": {"uid": "u-1", "name": "job"}, "wants": [{"namespace": "ml", "name": "gpu"}],
    "reserved": [{"key": {"namespace": "ml", "name": "gpu"}, "uid": "c-1",
      "devices": [{"driver": "gpu.example.com", "pool": "rack", "device": "g0"}]}],
    "prepared": [[{"id": {"driver": "gpu.example.com", "pool": "rack", "device": "g0"},
      "cdiNames": ["example.com/gpu=0"], "shareId": "s"}]]}]
}');

INSERT INTO grants VALUES ('db', '{
  "name": "db", "id": 2, "phase": "Held", "user": {"uid": OUR_UID, "name": "root"},
  "standing": false, "acquired": "2026-12-26T23:00:00.000Z", "boot": "earlier", "command": null, "containers": [],
  "wants": {"devices": {}, "volumes": {"group": null, "mounts": {"/data": {"readOnly": false,
    "claim": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": "data"}}}}},
  "parts": [{"kind": "Volumes", "in_cluster": true, "preparations": 1, "mounted": {},
    "consumer": {"uid": "u-2", "name": "db", "user": 0, "isStanding": false, "group": null},
    "wants": {"group": null, "mounts": {"/data": {"readOnly": false,
      "claim": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": "data"}}}}}]
}');
