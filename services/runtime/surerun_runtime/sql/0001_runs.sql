-- Who may append to each run. A run that is neither owned nor due is waiting for mail, or has ended.
CREATE TABLE runs (
    admitted_at bigint NOT NULL,
    wake_at     timestamptz,
    epoch       integer NOT NULL,
    revision    integer NOT NULL,
    mail        integer NOT NULL DEFAULT 0,
    mail_read   integer NOT NULL DEFAULT 0,
    ended       boolean NOT NULL,
    tenant      text COLLATE "C",
    run         text COLLATE "C",
    owner       text COLLATE "C",
    head        bytea NOT NULL,
    thread      text COLLATE "C",
    turn        integer,
    PRIMARY KEY (tenant, run)
) WITH (fillfactor = 70);
CREATE INDEX ON runs (owner, tenant) WHERE owner IS NOT NULL;
CREATE INDEX ON runs (tenant, wake_at) WHERE wake_at IS NOT NULL;
CREATE UNIQUE INDEX ON runs (tenant, thread, turn) WHERE thread IS NOT NULL;

CREATE TABLE threads (
    tenant    text COLLATE "C",
    thread    text COLLATE "C",
    open_turn integer NOT NULL,  -- every turn before it has ended
    PRIMARY KEY (tenant, thread)
);

CREATE TABLE mailbox (
    tenant text COLLATE "C",
    run    text COLLATE "C",
    id     text,
    number integer NOT NULL,
    kind   text NOT NULL,
    step   integer NOT NULL,
    PRIMARY KEY (tenant, run, id),
    FOREIGN KEY (tenant, run) REFERENCES runs
);
