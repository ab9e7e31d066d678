-- One row for each notification. It is also the inbox that keeps a repeated event from being sent again.
CREATE TABLE deliveries (
    number      bigint GENERATED ALWAYS AS IDENTITY,
    occurred_at timestamptz NOT NULL,
    due_at      timestamptz DEFAULT now(),  -- the next attempt, or the end of a replica's claim; NULL unless pending
    attempts    integer NOT NULL DEFAULT 0,
    tenant      text COLLATE "C",
    id          text COLLATE "C",
    app         text COLLATE "C" NOT NULL,
    run         text COLLATE "C" NOT NULL,
    facts       jsonb NOT NULL,             -- from the envelope, so no user content
    state       text NOT NULL DEFAULT 'pending',
    error       text NOT NULL DEFAULT '',
    PRIMARY KEY (tenant, id)
);
CREATE INDEX ON deliveries (tenant, app, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ON deliveries (tenant, number);
CREATE INDEX ON deliveries (occurred_at);
