-- All three amounts count against a budget.
CREATE TABLE accounts (
    tenant   text COLLATE "C",
    name     text COLLATE "C",
    spent    numeric NOT NULL,
    pending  numeric NOT NULL,
    reserved numeric NOT NULL,
    PRIMARY KEY (tenant, name)
) WITH (fillfactor = 20);

-- A call from its reservation until it is settled and its run, if it has one, has recorded the response.
CREATE TABLE calls (
    created_at     timestamptz NOT NULL DEFAULT now(),
    step           integer,
    attempt        integer,
    counts_for_run boolean NOT NULL,
    tenant         text COLLATE "C",
    run            text COLLATE "C",
    state          text NOT NULL,  -- reserved, then settled, with pending between them if the cost was unknown
    cause          text,           -- why it is pending
    holder         text NOT NULL,  -- the replica that dispatches it
    claim          text NOT NULL,  -- tells the holder's own repeated statement from a second caller's
    day            text NOT NULL,
    app            text NOT NULL,  -- empty for a public request
    key_id         text NOT NULL,
    model          text NOT NULL,
    price_version  text NOT NULL,
    amount         numeric NOT NULL,
    response       bytea,
    PRIMARY KEY (tenant, run, step, attempt)
) WITH (fillfactor = 50, toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0);

-- What reports are made of. It changes in the same statement as the accounts, so the two always agree.
CREATE TABLE totals (
    calls              bigint NOT NULL,
    estimated_calls    bigint NOT NULL,
    input_tokens       bigint NOT NULL,
    output_tokens      bigint NOT NULL,
    cached_tokens      bigint NOT NULL,
    cache_write_tokens bigint NOT NULL,
    tenant             text COLLATE "C",
    day                text COLLATE "C",
    app                text COLLATE "C",
    key_id             text COLLATE "C",
    model              text COLLATE "C",
    price_version      text COLLATE "C",
    spent              numeric NOT NULL,
    pending            numeric NOT NULL,
    PRIMARY KEY (tenant, day, app, key_id, model, price_version)
) WITH (fillfactor = 50);
