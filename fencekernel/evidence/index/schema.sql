-- Times are in milliseconds. Every row goes when the part that it came from does.
CREATE TABLE sessions (
    key TEXT PRIMARY KEY, host TEXT NOT NULL, uid INTEGER, id TEXT NOT NULL,
    user TEXT, agent TEXT, workspace TEXT, home TEXT, manifest TEXT, has_log INTEGER, first INTEGER, last INTEGER
) WITHOUT ROWID;
CREATE TABLE parts (
    id INTEGER PRIMARY KEY, folder BLOB NOT NULL, name TEXT NOT NULL, session TEXT NOT NULL,
    -- The file as it was when it had been read to its end.
    inode TEXT, changed INTEGER, size INTEGER,
    -- How far it has been read, and the last whole record there.
    position INTEGER NOT NULL DEFAULT 0, lines INTEGER NOT NULL DEFAULT 0, seq INTEGER, hash TEXT,
    broken_at INTEGER, has_ended INTEGER NOT NULL DEFAULT 0, has_run INTEGER NOT NULL DEFAULT 0,
    was_resumed INTEGER NOT NULL DEFAULT 0, events INTEGER NOT NULL DEFAULT 0,
    UNIQUE (folder, name)
);
CREATE INDEX parts_by_session ON parts (session);

CREATE TABLE texts (id INTEGER PRIMARY KEY, kind INTEGER NOT NULL, text TEXT NOT NULL, UNIQUE (kind, text));
-- An event itself is read from its part, at `position`. The other columns only narrow a search.
CREATE TABLE events (
    id INTEGER PRIMARY KEY, part INTEGER NOT NULL, position INTEGER NOT NULL, time INTEGER NOT NULL,
    kind TEXT, changes INTEGER, uid INTEGER, call INTEGER,
    -- NULL for "ok".
    outcome TEXT,
    -- In `texts`.
    program INTEGER, path INTEGER, target INTEGER, address INTEGER, host INTEGER
);
CREATE INDEX events_by_part ON events (part);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX events_by_outcome ON events (outcome) WHERE outcome IS NOT NULL;
CREATE INDEX events_by_program ON events (program) WHERE program IS NOT NULL;
CREATE INDEX events_by_path ON events (path) WHERE path IS NOT NULL;
CREATE INDEX events_by_target ON events (target) WHERE target IS NOT NULL;
CREATE INDEX events_by_address ON events (address) WHERE address IS NOT NULL;
CREATE INDEX events_by_host ON events (host) WHERE host IS NOT NULL;
CREATE TABLE commands (event INTEGER PRIMARY KEY, text TEXT NOT NULL);

CREATE TABLE calls (id INTEGER PRIMARY KEY, part INTEGER NOT NULL, name TEXT NOT NULL, UNIQUE (part, name));
CREATE TABLE findings (
    session TEXT NOT NULL, id TEXT NOT NULL, part INTEGER NOT NULL, time INTEGER, severity INTEGER,
    confidence TEXT, rule TEXT, title TEXT, action TEXT, resource TEXT, call TEXT, is_suppressed INTEGER,
    PRIMARY KEY (session, id)
) WITHOUT ROWID;
CREATE TABLE denials (
    part INTEGER NOT NULL, time INTEGER, action TEXT, resource TEXT, fix TEXT, protection TEXT, count INTEGER
);
CREATE TABLE hosts (
    part INTEGER NOT NULL, name TEXT NOT NULL, time INTEGER, is_address INTEGER, PRIMARY KEY (part, name)
) WITHOUT ROWID;
CREATE TABLE grants (part INTEGER NOT NULL, time INTEGER, id TEXT, members TEXT);
CREATE TABLE gaps (part INTEGER NOT NULL, time INTEGER, kind TEXT, message TEXT, count INTEGER);
