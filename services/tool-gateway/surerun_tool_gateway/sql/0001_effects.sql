-- The last journal entry of each write.
CREATE TABLE effects (
    step     integer,
    attempt  integer NOT NULL,
    revision integer NOT NULL,
    tenant   text COLLATE "C",
    run      text COLLATE "C",
    tool     text NOT NULL,
    state    text NOT NULL,  -- dispatched, committed, not_committed or unknown
    holder   text NOT NULL,  -- the replica that wrote the entry
    head     bytea NOT NULL,
    outcome  bytea,          -- kept until the run has recorded it
    PRIMARY KEY (tenant, run, step)
) WITH (fillfactor = 70, toast_tuple_target = 8160);
