-- A history of format version 1. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c68;
PRAGMA user_version = 1;
CREATE TABLE holds (
    number INTEGER PRIMARY KEY,
    grant_id INTEGER NOT NULL,
    span INTEGER NOT NULL,
    since INTEGER NOT NULL,
    until INTEGER NOT NULL,
    name TEXT NOT NULL,
    uid INTEGER NOT NULL,
    user TEXT NOT NULL,
    counts TEXT NOT NULL,
    record TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX holds_by_time ON holds (span, until, grant_id);
CREATE INDEX holds_by_group ON holds (uid, span);
CREATE TABLE groups (uid INTEGER, span INTEGER, size INTEGER NOT NULL, PRIMARY KEY (uid, span)) STRICT;
CREATE TRIGGER hold_added AFTER INSERT ON holds BEGIN
    INSERT INTO groups VALUES (new.uid, new.span, 1) ON CONFLICT DO UPDATE SET size = size + 1;
END;
CREATE TRIGGER hold_deleted AFTER DELETE ON holds BEGIN
    UPDATE groups SET size = size - 1 WHERE uid = old.uid AND span = old.span;
END;
CREATE TABLE events (number INTEGER PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE facts (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;

INSERT INTO holds VALUES (1, 4, 5, 1798689600000, 1798704000000, 'finished', 2002, 'bob', '{"example.com/gpu":1}', '{
  "number": null, "name": "finished", "user": "bob", "uid": 2002,
  "devices": [{"resource": "example.com/gpu", "id": "b"}], "counts": {"example.com/gpu": 1}, "volumeClaims": [],
  "waitedSeconds": 0.012, "since": "2026-12-31T04:00:00.000Z", "until": "2026-12-31T08:00:00.000Z", "ending": "Finished"
}');

INSERT INTO events VALUES (1,
  '{"type":"DaemonStarted","version":"0.0.9","time":"2026-12-31T03:00:00.000000Z","message":"nodeplug 0.0.9 started"}');

INSERT INTO facts VALUES ('recent-use',
  '[{"uid": 2002, "resource": "example.com/gpu", "deviceSeconds": 14400.0, "at": "2026-12-31T08:00:00.000Z"}]');
INSERT INTO facts VALUES ('last-alive', '"2026-12-31T12:31:00.000Z"');
