-- Where each Schedule stands. Which ticks have had their run is told by `runs`, through their idempotency keys.
CREATE TABLE schedules (
    due_at     timestamptz,  -- the earliest tick that has not been dealt with; NULL while paused
    look_at    timestamptz,  -- `due_at`, or later while a replica is dealing with it
    last_tick  timestamptz,
    tenant     text COLLATE "C",
    kind       text NOT NULL DEFAULT 'Schedule',
    name       text,
    salt       uuid NOT NULL DEFAULT gen_random_uuid(),  -- so that no caller can take a tick's idempotency key
    timing     text NOT NULL,  -- the app, expression and time zone from which `due_at` follows
    last_run   text NOT NULL DEFAULT '',
    last_error text NOT NULL DEFAULT '',
    PRIMARY KEY (tenant, name),
    FOREIGN KEY (tenant, kind, name) REFERENCES definitions ON DELETE CASCADE
);
CREATE INDEX ON schedules (look_at);
