-- The lowest epoch under which a run may still make calls. Only runs that were taken over or stopped have a row.
CREATE TABLE fences (
    tenant text COLLATE "C",
    run    text COLLATE "C",
    epoch  integer NOT NULL,
    PRIMARY KEY (tenant, run)
);

CREATE TABLE credentials (
    tenant     text,
    id         text,
    sealed     bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, id)
);
