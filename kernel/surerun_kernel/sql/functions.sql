-- Appends the events of each write whose verdict is 'ok'.
CREATE OR REPLACE FUNCTION append_events(verdicts text[], headers jsonb, envelopes bytea[], bodies bytea[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO events (tenant, topic, entity, revision, key, envelope, body, blob, subject, documents)
    SELECT tenant, topic, entity, revision, key, envelope, body, blob, subject, documents
    FROM ROWS FROM (
        jsonb_to_recordset(headers) AS (
            write integer, tenant text, topic text, entity text, revision integer, key text, blob text,
            subject text, documents text[]
        ),
        unnest(envelopes),
        unnest(bodies)
    ) AS e (write, tenant, topic, entity, revision, key, blob, subject, documents, envelope, body)
    WHERE verdicts[write] = 'ok';
END $$;

-- One group commit. Each service defines `apply_writes`, which updates its own tables and gives each write a verdict.
-- It is a single statement, so a process that is paused never holds a lock.
CREATE OR REPLACE FUNCTION commit_writes(writes jsonb, data bytea[], headers jsonb, envelopes bytea[], bodies bytea[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    verdicts text[] := apply_writes(writes, data);
BEGIN
    IF headers <> '[]' THEN
        PERFORM append_events(verdicts, headers, envelopes, bodies);
    END IF;
    RETURN verdicts;
END $$;

CREATE OR REPLACE FUNCTION is_alive(replica text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM leases WHERE holder = replica AND expires_at > now())
$$;
