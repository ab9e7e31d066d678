-- Whom and what each memory is for. Its content is only in the body of its event, so erasing that leaves no copy.
CREATE TABLE memories (
    number      bigint GENERATED ALWAYS AS IDENTITY,
    created_at  timestamptz NOT NULL DEFAULT now(),
    expires_at  timestamptz,
    revision    integer NOT NULL,
    size        integer NOT NULL,           -- of the content, in bytes
    tenant      text COLLATE "C" REFERENCES tenants,
    id          text COLLATE "C",
    subject     text COLLATE "C" NOT NULL,  -- this and the next two are empty for "any"
    app         text COLLATE "C" NOT NULL,
    thread      text COLLATE "C" NOT NULL,
    trust_level text NOT NULL CHECK (trust_level <> 'security_decision'),
    PRIMARY KEY (tenant, id)
);
CREATE INDEX ON memories (tenant, subject, number);
CREATE INDEX ON memories (tenant, number);
CREATE INDEX ON memories (expires_at) WHERE expires_at IS NOT NULL;
