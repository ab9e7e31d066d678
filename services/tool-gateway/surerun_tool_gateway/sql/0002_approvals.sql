-- Finds approvals. One that waits is a row and nothing else: no timer and no sweep looks at it.
CREATE TABLE approvals (
    expires_at bigint NOT NULL,  -- microseconds since 1970
    step       integer,
    revision   integer NOT NULL,
    tenant     text COLLATE "C",
    run        text COLLATE "C",
    state      text NOT NULL,    -- the operation of its last event
    PRIMARY KEY (tenant, run, step)
);
CREATE INDEX ON approvals (tenant, run, step) WHERE state = 'approval.requested';
