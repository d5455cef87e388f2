-- A store of format version 1, with every field in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 1;
CREATE TABLE grants (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE holds (
    resource TEXT NOT NULL,
    device TEXT NOT NULL,
    holder TEXT NOT NULL REFERENCES grants ON DELETE CASCADE,
    PRIMARY KEY (resource, device)
) STRICT, WITHOUT ROWID;
CREATE INDEX holds_by_holder ON holds (holder);
CREATE TABLE resources (name TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

INSERT INTO grants VALUES ('job', '{
  "name": "job", "id": 18446744073709551615, "phase": "Held", "user": {"uid": 34, "name": "backup"},
  "standing": false, "acquired": "2026-12-26T04:00:00.000Z", "boot": "THIS_BOOT", "command": null,
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": ["b"]}}},
  "containers": [{"id": "ended", "process": {"pid": 1, "started": 999999999999}}],
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"a": [], "b": [1]}, "preStart": true,
    "allocation": {"env": {"IDS": "a,b"}, "annotations": {}, "cdiNames": [],
      "devices": [{"host": "/dev/null", "container": "/dev/gpu", "access": "rw"}],
      "mounts": [{"host": "/usr", "container": "/opt", "access": true}]}}]
}'), ('web', '{
  "name": "web", "id": 2, "phase": "Held", "user": {"uid": 0, "name": "root"},
  "standing": true, "acquired": "2026-12-26T04:00:01.000Z", "boot": "THIS_BOOT", "command": null,
  "wants": {"devices": {"example.com/gpu": {"count": 0, "ids": ["c"]}}}, "containers": [],
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"c": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [],
      "annotations": {"cdi.k8s.io/a": "vendor.com/gpu=1"}, "cdiNames": ["vendor.com/gpu=0"]}}]
}'), ('intent', '{
  "name": "intent", "id": 3, "phase": "Acquiring", "user": {"uid": 0, "name": "root"},
  "standing": false, "acquired": "2026-12-26T03:00:00.000Z", "boot": "THIS_BOOT", "command": null,
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}}, "containers": [],
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"a": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [], "annotations": {}, "cdiNames": []}}]
}'), ('released', '{
  "name": "released", "id": 4, "phase": "Released", "user": {"uid": 0, "name": "root"},
  "standing": false, "acquired": "2026-12-26T04:00:02.000Z", "boot": "THIS_BOOT",
  "command": {"pid": 1, "started": 999999999999},
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}}, "containers": [],
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"d": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [], "annotations": {}, "cdiNames": []}}]
}');
INSERT INTO holds VALUES
  ('example.com/gpu', 'a', 'job'), ('example.com/gpu', 'b', 'job'),
  ('example.com/gpu', 'c', 'web'), ('example.com/gpu', 'd', 'released');
INSERT INTO resources VALUES ('example.com/gpu'), ('example.com/nic');
