CREATE TABLE tenants (
    tenant        text COLLATE "C" PRIMARY KEY,
    version       bigint NOT NULL DEFAULT 1,  -- rises with every change that other services must respect
    restricted_at timestamptz NOT NULL DEFAULT 'epoch',  -- when a right was last taken away
    created_at    timestamptz NOT NULL DEFAULT now(),
    max_concurrent_runs integer NOT NULL DEFAULT 0
);

CREATE TABLE keys (
    tenant     text COLLATE "C" REFERENCES tenants,
    id         text,
    digest     bytea NOT NULL UNIQUE,
    subject    text NOT NULL,
    groups     text[] NOT NULL,
    scopes     text[] NOT NULL,
    revoked    boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, id)
);

-- JSON is kept as bytes here: jsonb would reorder a schema's properties and refuse a NUL in a prompt.
CREATE TABLE definitions (
    tenant      text COLLATE "C" REFERENCES tenants,
    kind        text,
    name        text,
    spec        bytea NOT NULL,
    credentials jsonb NOT NULL,  -- ids in a gateway's vault, by environment variable
    key_id      text NOT NULL,   -- the key that last changed it
    PRIMARY KEY (tenant, kind, name)
);

-- Definitions as the other services see them, with those of every model and tool that a release has ever pinned.
CREATE TABLE bindings (
    tenant  text COLLATE "C" REFERENCES tenants,
    kind    text,
    name    text,
    binding bytea NOT NULL,
    PRIMARY KEY (tenant, kind, name)
);

CREATE TABLE releases (
    tenant     text COLLATE "C" REFERENCES tenants,
    id         text,
    app        text NOT NULL,
    manifest   bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, id)
);

CREATE TABLE active_releases (
    tenant  text COLLATE "C",
    app     text,
    release text NOT NULL,
    PRIMARY KEY (tenant, app),
    FOREIGN KEY (tenant, release) REFERENCES releases
);

CREATE TABLE runs (
    admitted_at     bigint NOT NULL,
    tenant          text COLLATE "C",
    run             text COLLATE "C",
    app             text COLLATE "C" NOT NULL,
    release         text NOT NULL,
    subject         text COLLATE "C" NOT NULL,
    actor           text COLLATE "C" NOT NULL,  -- differs from the subject when the key acted on its behalf
    thread          text COLLATE "C",
    forked_from     text,
    idempotency_key text COLLATE "C",
    request_hash    bytea,
    PRIMARY KEY (tenant, run)
);
CREATE UNIQUE INDEX ON runs (tenant, app, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX ON runs (tenant, subject, run);
CREATE INDEX ON runs (tenant, actor, run) WHERE actor <> subject;
CREATE INDEX ON runs (tenant, thread, run) WHERE thread IS NOT NULL;

CREATE TABLE threads (
    tenant     text COLLATE "C",
    thread_key text COLLATE "C",
    turns      integer NOT NULL,
    PRIMARY KEY (tenant, thread_key)
);

-- Admitted runs of which no event has come back from the runtime yet.
CREATE TABLE unrecorded (
    repeat_at timestamptz NOT NULL,
    repeats   integer NOT NULL DEFAULT 0,
    tenant    text COLLATE "C",
    run       text COLLATE "C",
    PRIMARY KEY (tenant, run)
) WITH (autovacuum_vacuum_scale_factor = 0);

-- A read model of the run-events topic.
CREATE TABLE run_states (
    updated_at    bigint NOT NULL,
    input_tokens  bigint NOT NULL,
    output_tokens bigint NOT NULL,
    revision      integer NOT NULL,
    next_step     integer NOT NULL,
    tenant        text COLLATE "C",
    run           text COLLATE "C",
    status        text NOT NULL,
    code          text NOT NULL,
    cost_usd      text NOT NULL,
    pending_usd   text NOT NULL,
    seen          int4multirange NOT NULL,  -- the revisions that have arrived
    PRIMARY KEY (tenant, run)
) WITH (fillfactor = 80);
