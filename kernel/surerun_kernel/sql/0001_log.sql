CREATE SEQUENCE positions;

-- The service's log and its outbox. Only `position`, `topic`, `key` and `envelope` are ever published.
CREATE TABLE events (
    position  bigint NOT NULL DEFAULT nextval('positions'),  -- drawn under the entity's lock
    xid       xid8 NOT NULL DEFAULT pg_current_xact_id(),
    revision  integer NOT NULL,
    tenant    text COLLATE "C" NOT NULL,
    topic     text COLLATE "C" NOT NULL,
    entity    text COLLATE "C" NOT NULL,
    key       text NOT NULL,
    envelope  bytea NOT NULL,
    body      bytea,   -- NULL once erased, or when `blob` holds it
    blob      text,
    subject   text,    -- whom the body derives from
    documents text[],  -- which documents it derives from
    PRIMARY KEY (tenant, entity, topic, revision)
) WITH (toast_tuple_target = 8160);
CREATE INDEX ON events (xid);

-- Envelopes that are published once more. A row has done its work when it has been read.
CREATE TABLE repeats (
    position   bigint PRIMARY KEY DEFAULT nextval('positions'),
    xid        xid8 NOT NULL DEFAULT pg_current_xact_id(),
    topic      text COLLATE "C" NOT NULL,
    key        text NOT NULL,
    envelope   bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON repeats (xid);

-- All that another service can read of this one, and only in the embedded profile.
CREATE VIEW outbox AS
    SELECT position, xid, topic, key, envelope FROM events
    UNION ALL
    SELECT position, xid, topic, key, envelope FROM repeats;

-- How far each of this service's consumers has read the embedded bus.
CREATE TABLE cursors (
    consumer text,
    topic    text,
    snapshot pg_snapshot NOT NULL,
    PRIMARY KEY (consumer, topic)
);

-- Records that a consumer could not read.
CREATE TABLE quarantine (
    consumer   text,
    digest     bytea,
    topic      text NOT NULL,
    key        text COLLATE "C" NOT NULL,
    value      bytea NOT NULL,
    reason     text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, digest)
);
CREATE INDEX ON quarantine (key);

-- The replicas of this service that are alive.
CREATE TABLE leases (
    holder     text PRIMARY KEY,
    address    text NOT NULL,
    expires_at timestamptz NOT NULL
);
