-- A write's `state` says what it is: an approval's event, `denied`, `charged` for a read, or else an effect's state.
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
                revision integer, head text, epoch integer, extra jsonb
            ),
            unnest(data)
        ) AS w (tenant, run, step, attempt, tool, state, holder, revision, head, epoch, extra, outcome)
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
        IF new_head IS NULL THEN
            verdicts := verdicts || coalesce(verdict, apply_other(w.tenant, w.run, w.step, w.state, w.revision, w.extra));
            CONTINUE;
        END IF;
        IF verdict IS NULL AND w.extra IS NOT NULL THEN
            -- An intent that has lost its place charges nothing.
            verdict := CASE
                WHEN w.revision - 1 = coalesce(
                    (SELECT revision FROM effects WHERE (tenant, run, step) = (w.tenant, w.run, w.step)), 0
                ) THEN nullif(charge(w.tenant, w.run, w.step, w.extra), 'ok')
                ELSE 'moved'
            END;
        END IF;
        IF verdict IS NULL THEN
            IF w.revision = 1 THEN
                INSERT INTO effects (tenant, run, step, attempt, revision, tool, state, holder, head)
                VALUES (w.tenant, w.run, w.step, w.attempt, 1, w.tool, w.state, w.holder, new_head)
                ON CONFLICT DO NOTHING;
            ELSE
                UPDATE effects SET attempt = w.attempt, revision = w.revision, state = w.state, holder = w.holder,
                    head = new_head, outcome = w.outcome,
                    doubtful = w.state = 'unknown' OR (doubtful AND w.state = 'dispatched')
                WHERE (tenant, run, step, revision) = (w.tenant, w.run, w.step, w.revision - 1);
            END IF;
            verdict := CASE WHEN FOUND THEN 'ok' ELSE 'moved' END;
        END IF;
        IF verdict <> 'ok' THEN
            -- It may have committed already, and the answer been lost.
            PERFORM FROM effects WHERE (tenant, run, step, head, holder) = (w.tenant, w.run, w.step, new_head, w.holder);
            verdict := CASE WHEN FOUND THEN 'repeat' ELSE verdict END;
        ELSIF w.state IN ('not_committed', 'not_started') THEN
            DELETE FROM charges WHERE (tenant, run, step) = (w.tenant, w.run, w.step);
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    RETURN verdicts;
END $$;

CREATE OR REPLACE FUNCTION apply_other(
    the_tenant text, the_run text, the_step integer, the_state text, the_revision integer, extra jsonb
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF the_state = 'charged' THEN
        RETURN charge(the_tenant, the_run, the_step, extra);
    ELSIF the_state = 'denied' THEN
        INSERT INTO denials VALUES (the_step, the_revision, the_tenant, the_run)
        ON CONFLICT (tenant, run, step) DO UPDATE SET revision = the_revision WHERE denials.revision = the_revision - 1;
    ELSIF the_revision = 1 THEN
        INSERT INTO approvals VALUES ((extra->'expires_at')::bigint, the_step, 1, the_tenant, the_run, the_state)
        ON CONFLICT DO NOTHING;
    ELSE
        UPDATE approvals SET revision = the_revision, state = the_state
        WHERE (tenant, run, step, revision) = (the_tenant, the_run, the_step, the_revision - 1);
    END IF;
    RETURN CASE WHEN FOUND THEN 'ok' ELSE 'moved' END;
END $$;

-- Adds all of a call's charges, or names the cap that one would pass. The tenant's lock makes the sums exact.
CREATE OR REPLACE FUNCTION charge(the_tenant text, the_run text, the_step integer, asked jsonb)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    passed text;
BEGIN
    SELECT a.cap INTO passed FROM jsonb_to_recordset(asked) AS a (cap text, amount numeric, most numeric)
    WHERE a.most < a.amount + (
        SELECT coalesce(sum(c.amount), 0) FROM charges c
        WHERE (c.tenant, c.run, c.cap) = (the_tenant, the_run, a.cap) AND c.step <> the_step
    ) LIMIT 1;
    IF FOUND THEN
        RETURN 'capped:' || passed;
    END IF;
    INSERT INTO charges SELECT the_step, the_tenant, the_run, a.cap, a.amount
    FROM jsonb_to_recordset(asked) AS a (cap text, amount numeric)
    ON CONFLICT (tenant, run, cap, step) DO UPDATE SET amount = excluded.amount;
    RETURN 'ok';
END $$;
