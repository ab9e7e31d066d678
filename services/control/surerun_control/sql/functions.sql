-- Admits runs. An envelope is sealed before its statement, on what control then knew; `stale` sends it to look again.
CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    verdicts text[] := '{}';
BEGIN
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, app text, release text, subject text, actor text, idempotency_key text,
                admitted_at bigint, tenant_version bigint, thread text, thread_key text, turn integer, forked_from text
            ),
            unnest(data)
        ) AS w (tenant, run, app, release, subject, actor, idempotency_key, admitted_at, tenant_version, thread,
                thread_key, turn, forked_from, request_hash)
    LOOP
        PERFORM FROM tenants WHERE tenant = w.tenant AND version = w.tenant_version;
        IF FOUND AND w.thread_key IS NOT NULL THEN
            INSERT INTO threads VALUES (w.tenant, w.thread_key, 0) ON CONFLICT DO NOTHING;
            PERFORM FROM threads WHERE (tenant, thread_key, turns) = (w.tenant, w.thread_key, w.turn - 1) FOR UPDATE;
        END IF;
        IF NOT FOUND THEN
            verdicts := verdicts || 'stale'::text;
            CONTINUE;
        END IF;
        INSERT INTO runs (tenant, run, app, release, subject, actor, thread, forked_from, idempotency_key,
                          request_hash, admitted_at)
        VALUES (w.tenant, w.run, w.app, w.release, w.subject, w.actor, w.thread, w.forked_from, w.idempotency_key,
                w.request_hash, w.admitted_at)
        ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            verdicts := verdicts || 'duplicate'::text;
            CONTINUE;
        END IF;
        INSERT INTO unrecorded (tenant, run, repeat_at) VALUES (w.tenant, w.run, now() + interval '8 seconds');
        IF w.thread_key IS NOT NULL THEN
            UPDATE threads SET turns = w.turn WHERE (tenant, thread_key) = (w.tenant, w.thread_key);
        END IF;
        verdicts := verdicts || 'ok'::text;
    END LOOP;
    RETURN verdicts;
END $$;
