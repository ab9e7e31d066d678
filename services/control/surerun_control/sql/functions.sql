-- Admits runs.
CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    verdicts text[] := '{}';
BEGIN
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, app text, release text, subject text, idempotency_key text,
                admitted_at bigint, tenant_version bigint
            ),
            unnest(data)
        ) AS w (tenant, run, app, release, subject, idempotency_key, admitted_at, tenant_version, request_hash)
    LOOP
        -- The release came from a cache, which holds only while nothing of the tenant has changed.
        IF NOT EXISTS (SELECT FROM tenants WHERE tenant = w.tenant AND version = w.tenant_version) THEN
            verdicts := verdicts || 'stale'::text;
            CONTINUE;
        END IF;
        INSERT INTO runs (tenant, run, app, release, subject, idempotency_key, request_hash, admitted_at)
        VALUES (w.tenant, w.run, w.app, w.release, w.subject, w.idempotency_key, w.request_hash, w.admitted_at)
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            INSERT INTO unrecorded (tenant, run, repeat_at) VALUES (w.tenant, w.run, now() + interval '10 seconds');
            verdicts := verdicts || 'ok'::text;
        ELSE
            verdicts := verdicts || 'duplicate'::text;
        END IF;
    END LOOP;
    RETURN verdicts;
END $$;
