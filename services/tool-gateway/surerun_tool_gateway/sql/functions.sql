CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    locked text;
    new_head bytea;
    verdict text;
    verdicts text[] := '{}';
BEGIN
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, step integer, attempt integer, tool text, state text, holder text,
                revision integer, head text, epoch integer
            ),
            unnest(data)
        ) AS w (tenant, run, step, attempt, tool, state, holder, revision, head, epoch, outcome)
    LOOP
        new_head := decode(w.head, 'hex');
        verdict := NULL;
        IF w.tenant IS DISTINCT FROM locked THEN
            PERFORM lock_tenant(w.tenant);
            locked := w.tenant;
        END IF;
        -- An intent is fenced. An outcome is the truth, whoever brings it.
        IF w.epoch IS NOT NULL THEN
            SELECT 'fenced' INTO verdict FROM fences WHERE (tenant, run) = (w.tenant, w.run) AND epoch > w.epoch;
        END IF;
        IF verdict IS NULL THEN
            IF w.revision = 1 THEN
                INSERT INTO effects (tenant, run, step, attempt, revision, tool, state, holder, head)
                VALUES (w.tenant, w.run, w.step, w.attempt, 1, w.tool, w.state, w.holder, new_head)
                ON CONFLICT DO NOTHING;
            ELSE
                UPDATE effects SET attempt = w.attempt, revision = w.revision, state = w.state, holder = w.holder,
                    head = new_head, outcome = w.outcome
                WHERE (tenant, run, step, revision) = (w.tenant, w.run, w.step, w.revision - 1);
            END IF;
            verdict := CASE WHEN FOUND THEN 'ok' ELSE 'moved' END;
        END IF;
        IF verdict <> 'ok' THEN
            -- It may have committed already, and the answer been lost.
            PERFORM FROM effects WHERE (tenant, run, step, head, holder) = (w.tenant, w.run, w.step, new_head, w.holder);
            verdict := CASE WHEN FOUND THEN 'repeat' ELSE verdict END;
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    RETURN verdicts;
END $$;
