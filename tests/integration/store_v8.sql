-- A store of format version 8, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 8;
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
CREATE TABLE queue (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE cordons (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE ended (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT, WITHOUT ROWID;

INSERT INTO commits VALUES (-2, 1);

INSERT INTO grants VALUES ('timed', '{
  "name": "timed", "id": 1, "phase": "Held", "user": {"uid": 2001, "name": "alice", "groups": [100]},
  "standing": false, "asker": "User", "acquired": "2026-12-31T12:00:00.000Z",
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}},
  "parts": [{"kind": "Devices", "resource": "example.com/gpu", "held": {"a": []}, "preStart": false,
    "allocation": {"env": {}, "devices": [], "mounts": [], "annotations": {}, "cdiNames": []}}],
  "boot": "THIS_BOOT", "command": null, "job": null, "containers": [], "dues": null,
  "timing": {"asked": {"secs": 31536000, "nanos": 0}, "longest": {"secs": 31536000, "nanos": 0},
    "waited": {"secs": 90, "nanos": 0}, "beganMillis": 1}
}');
INSERT INTO holds VALUES ('example.com/gpu', 'a', 'timed');

INSERT INTO grants VALUES ('expired', '{
  "name": "expired", "id": 2, "phase": "Released", "user": {"uid": 2002, "name": "bob"},
  "standing": false, "asker": "User", "acquired": "2026-12-31T10:00:00.000Z",
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}}, "parts": [],
  "boot": "THIS_BOOT", "command": null, "job": null, "containers": [],
  "dues": {"released": "2026-12-31T11:00:00.000000Z", "owed": []}, "timing": {}, "ending": "TimeLimit",
  "hold": {"number": null, "name": "expired", "user": "bob", "uid": 2002,
    "devices": [{"resource": "example.com/gpu", "id": "b"}], "counts": {"example.com/gpu": 1}, "volumeClaims": [],
    "waitedSeconds": 0.0, "since": "2026-12-31T10:00:00.000Z", "until": "2026-12-31T11:00:00.000Z", "ending": "TimeLimit"}
}');

INSERT INTO ended VALUES ('3', '{"id": 3, "hold": {"number": null, "name": "killed", "user": "bob", "uid": 2002,
  "devices": [{"resource": "example.com/gpu", "id": "b"}], "counts": {"example.com/gpu": 1}, "volumeClaims": ["data"],
  "waitedSeconds": 1.5, "since": "2026-12-31T08:00:00.000Z", "until": "2026-12-31T10:00:00.000Z", "ending": "Killed"}}');

INSERT INTO queue VALUES ('next', '{
  "name": "next", "user": {"uid": 2003, "name": "carol", "groups": [100]},
  "wants": {"devices": {"example.com/gpu": {"count": 1, "ids": []}}}, "time": {"secs": 14400, "nanos": 0},
  "asker": "User", "pid": null, "cgroup": "/gone/nodeplug-next-7-7", "boot": "THIS_BOOT", "since": "2026-12-31T12:30:00.000Z", "arrival": 3,
  "moved": {"ToFront": 4}, "queuedMillis": 2, "firstSinceMillis": 2
}');

INSERT INTO cordons VALUES ('example.com/gpu=b',
  '{"resource": "example.com/gpu", "id": "b", "reason": "ECC errors", "since": "2026-12-31T11:30:00.000Z"}');

INSERT INTO hooks VALUES ('policy', '{"hook": "policy", "blocking": [], "judging": ["requests"]}');
