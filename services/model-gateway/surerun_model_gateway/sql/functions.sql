CREATE OR REPLACE FUNCTION add_to_accounts(the_tenant text, names text[], s numeric, p numeric, r numeric)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (s, p, r) <> (0, 0, 0) THEN
        INSERT INTO accounts AS a SELECT the_tenant, name, s, p, r FROM unnest(names) name
        ON CONFLICT (tenant, name) DO UPDATE SET spent = a.spent + s, pending = a.pending + p, reserved = a.reserved + r;
    END IF;
END $$;

-- Writes come sorted by tenant, app and key, so neighbours share their accounts. Such a stretch keeps running totals,
-- admits each reservation against them, and updates the accounts once.
CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    verdict text;
    verdicts text[] := '{}';
    stretch_tenant text;
    stretch_accounts text[];
    add_spent numeric := 0;
    add_pending numeric := 0;
    add_reserved numeric := 0;
    s numeric;
    p numeric;
    r numeric;
BEGIN
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, step integer, attempt integer, accounts text[], run_account text,
                amount numeric, was text, state text, cost numeric, entity text, epoch integer, limits jsonb,
                holder text, claim text, day text, app text, key_id text, model text
            ),
            unnest(data)
        ) AS w (tenant, run, step, attempt, accounts, run_account, amount, was, state, cost, entity, epoch, limits,
                holder, claim, day, app, key_id, model, response)
    LOOP
        IF (w.tenant, w.accounts) IS DISTINCT FROM (stretch_tenant, stretch_accounts) THEN
            PERFORM add_to_accounts(stretch_tenant, stretch_accounts, add_spent, add_pending, add_reserved),
                    lock_tenant(w.tenant);
            stretch_tenant := w.tenant;
            stretch_accounts := w.accounts;
            add_spent := 0;
            add_pending := 0;
            add_reserved := 0;
        END IF;

        IF w.state = 'reserved' THEN
            verdict := coalesce(
                (SELECT CASE WHEN claim = w.claim AND state = 'reserved' THEN 'repeat' END FROM calls
                 WHERE (tenant, run, step, attempt) = (w.tenant, w.run, w.step, w.attempt)),
                (SELECT 'fenced' FROM fences WHERE (tenant, run) = (w.tenant, w.run) AND epoch > w.epoch),
                (SELECT 'earlier' FROM calls WHERE (tenant, run, step, attempt) = (w.tenant, w.run, w.step, w.attempt)),
                (SELECT 'earlier' FROM events WHERE (tenant, entity) = (w.tenant, w.entity) LIMIT 1),
                (SELECT CASE WHEN gone + w.amount > most THEN 'over:' || name ELSE 'busy' END
                 FROM (
                     SELECT name, most::numeric,
                         coalesce(a.spent + a.pending, 0) + shared * (add_spent + add_pending) AS gone,
                         coalesce(a.reserved, 0) + shared * add_reserved AS held
                     FROM jsonb_each_text(w.limits) AS l (name, most)
                     CROSS JOIN LATERAL (SELECT (name IS DISTINCT FROM w.run_account)::integer AS shared) kind
                     LEFT JOIN LATERAL (
                         SELECT spent, pending, reserved FROM accounts
                         WHERE (accounts.tenant, accounts.name) = (w.tenant, l.name) LIMIT 1
                     ) a ON true
                 ) limited
                 WHERE gone + held + w.amount > most ORDER BY 1 DESC LIMIT 1),
                'ok'
            );
            IF verdict = 'ok' THEN
                INSERT INTO calls (tenant, run, step, attempt, counts_for_run, state, holder, claim, day, app, key_id,
                                   model, amount)
                VALUES (w.tenant, w.run, w.step, w.attempt, w.run_account IS NOT NULL, w.state, w.holder, w.claim,
                        w.day, w.app, w.key_id, w.model, w.amount);
            END IF;
        ELSE
            UPDATE calls SET state = w.state, response = w.response
            WHERE (tenant, run, step, attempt, state) = (w.tenant, w.run, w.step, w.attempt, w.was);
            verdict := CASE WHEN FOUND THEN 'ok' ELSE 'moved' END;
        END IF;

        IF verdict = 'ok' THEN
            s := coalesce(w.cost, 0);
            p := CASE WHEN w.state = 'pending' THEN w.amount WHEN w.was = 'pending' THEN -w.amount ELSE 0 END;
            r := CASE WHEN w.state = 'reserved' THEN w.amount WHEN w.was = 'reserved' THEN -w.amount ELSE 0 END;
            add_spent := add_spent + s;
            add_pending := add_pending + p;
            add_reserved := add_reserved + r;
            IF w.run_account IS NOT NULL THEN
                PERFORM add_to_accounts(w.tenant, ARRAY[w.run_account], s, p, r);
            END IF;
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    PERFORM add_to_accounts(stretch_tenant, stretch_accounts, add_spent, add_pending, add_reserved);
    RETURN verdicts;
END $$;
