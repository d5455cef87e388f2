-- A store of format version 3, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 3;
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

INSERT INTO hooks VALUES ('scrub', '{"hook": "scrub", "blocking": ["first", "second"]}');

INSERT INTO grants VALUES ('job', '{
  "name": "job", "id": 1, "phase": "Released", "user": {"uid": 0, "name": "root"},
  "standing": false, "acquired": "2026-12-26T16:00:00.000Z", "boot": "earlier", "command": null,
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}}, "containers": [],
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"a": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [], "annotations": {}, "cdiNames": []}}],
  "dues": {"released": "2026-12-26T16:30:00.123456Z", "owed": [{"hook": "wipe", "binding": "gpus"}], "forced": true}
}');
INSERT INTO holds VALUES ('example.com/gpu', 'a', 'job');
INSERT INTO resources VALUES ('example.com/gpu');
