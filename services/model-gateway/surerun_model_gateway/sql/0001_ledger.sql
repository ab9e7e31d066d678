-- All three amounts count against a budget.
CREATE TABLE accounts (
    tenant   text COLLATE "C",
    name     text COLLATE "C",
    spent    numeric NOT NULL,
    pending  numeric NOT NULL,
    reserved numeric NOT NULL,
    PRIMARY KEY (tenant, name)
) WITH (fillfactor = 20);

-- A call from its reservation until it is settled and its run has recorded the response.
CREATE TABLE calls (
    created_at     timestamptz NOT NULL DEFAULT now(),
    step           integer,
    attempt        integer,
    counts_for_run boolean NOT NULL,
    tenant         text COLLATE "C",
    run            text COLLATE "C",
    state          text NOT NULL,  -- reserved, then settled, with pending between them if the cost was unknown
    holder         text NOT NULL,  -- the replica that dispatches it
    claim          text NOT NULL,  -- tells the holder's own repeated statement from a second caller's
    day            text NOT NULL,
    app            text NOT NULL,
    key_id         text NOT NULL,
    model          text NOT NULL,
    amount         numeric NOT NULL,
    response       bytea,
    PRIMARY KEY (tenant, run, step, attempt)
) WITH (fillfactor = 50, toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0);
