-- The last journal entry of each write.
CREATE TABLE effects (
    step     integer,
    attempt  integer NOT NULL,
    revision integer NOT NULL,
    doubtful boolean NOT NULL DEFAULT false,  -- apart from `state`, so that an ordinary outcome touches no index
    tenant   text COLLATE "C",
    run      text COLLATE "C",
    tool     text NOT NULL,
    state    text NOT NULL,  -- dispatched, committed, not_committed or unknown
    holder   text NOT NULL,  -- the replica that wrote the entry
    head     bytea NOT NULL,
    outcome  bytea,          -- kept until the run has recorded it
    PRIMARY KEY (tenant, run, step)
) WITH (fillfactor = 70, toast_tuple_target = 8160);
CREATE INDEX ON effects (tenant, run, step) WHERE doubtful;

-- What each call has added to its run's caps.
CREATE TABLE charges (
    step   integer,
    tenant text COLLATE "C",
    run    text COLLATE "C",
    cap    text COLLATE "C",
    amount numeric NOT NULL,
    PRIMARY KEY (tenant, run, cap, step)
);

-- Finds the calls that were not authorized.
CREATE TABLE denials (
    step     integer,
    revision integer NOT NULL,
    tenant   text COLLATE "C",
    run      text COLLATE "C",
    PRIMARY KEY (tenant, run, step)
);
