CREATE OR REPLACE FUNCTION add_to_accounts(the_tenant text, names text[], s numeric, p numeric, r numeric)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (s, p, r) <> (0, 0, 0) THEN
        INSERT INTO accounts AS a SELECT the_tenant, name, s, p, r FROM unnest(names) name
        ON CONFLICT (tenant, name) DO UPDATE SET spent = a.spent + s, pending = a.pending + p, reserved = a.reserved + r;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION close_stretch(line totals, accounts text[], reserved numeric)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM add_to_accounts(line.tenant, accounts, line.spent, line.pending, reserved);
    IF (line.calls, line.estimated_calls, line.input_tokens, line.spent, line.pending) <> (0, 0, 0, 0, 0) THEN
        INSERT INTO totals AS t SELECT line.* ON CONFLICT ON CONSTRAINT totals_pkey DO UPDATE SET
            calls = t.calls + line.calls, estimated_calls = t.estimated_calls + line.estimated_calls,
            input_tokens = t.input_tokens + line.input_tokens, output_tokens = t.output_tokens + line.output_tokens,
            cached_tokens = t.cached_tokens + line.cached_tokens,
            cache_write_tokens = t.cache_write_tokens + line.cache_write_tokens,
            spent = t.spent + line.spent, pending = t.pending + line.pending;
    END IF;
END $$;

-- Writes come sorted by tenant, app, key and model, so neighbours share their accounts and their line of `totals`.
-- Such a stretch keeps running sums, admits each reservation against them, and updates those rows once.
CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    verdict text;
    verdicts text[] := '{}';
    line totals;
    stretch_accounts text[];
    add_reserved numeric := 0;
    s numeric;
    p numeric;
    r numeric;
BEGIN
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, step integer, attempt integer, day text, app text, key_id text, model text,
                price_version text, accounts text, run_account text, amount numeric, was text, state text,
                cost numeric, input bigint, output bigint, cached bigint, cache_write bigint, estimated boolean,
                cause text, entity text, epoch integer, limits jsonb, holder text, claim text
            ),
            unnest(data)
        ) AS w (tenant, run, step, attempt, day, app, key_id, model, price_version, accounts, run_account, amount, was,
                state, cost, input, output, cached, cache_write, estimated, cause, entity, epoch, limits, holder, claim,
                response)
    LOOP
        IF (w.tenant, w.day, w.app, w.key_id, w.model, w.price_version)
            IS DISTINCT FROM (line.tenant, line.day, line.app, line.key_id, line.model, line.price_version)
        THEN
            IF line.tenant IS NOT NULL THEN
                PERFORM close_stretch(line, stretch_accounts, add_reserved);
            END IF;
            PERFORM lock_tenant(w.tenant);
            line := (0, 0, 0, 0, 0, 0, w.tenant, w.day, w.app, w.key_id, w.model, w.price_version, 0, 0);
            stretch_accounts := string_to_array(w.accounts, ' ');  -- an array in every write costs more to parse
            add_reserved := 0;
        END IF;

        IF w.state = 'reserved' THEN
            verdict := NULL;
            IF w.app <> '' THEN
                SELECT CASE
                    WHEN c.claim = w.claim AND c.state = 'reserved' THEN 'repeat'
                    WHEN EXISTS (SELECT FROM fences WHERE (tenant, run) = (w.tenant, w.run) AND epoch > w.epoch)
                        THEN 'fenced'
                    WHEN c.claim IS NOT NULL OR EXISTS (SELECT FROM events WHERE (tenant, entity) = (w.tenant, w.entity))
                        THEN 'earlier'
                END INTO verdict
                FROM (SELECT) one
                LEFT JOIN calls c ON (c.tenant, c.run, c.step, c.attempt) = (w.tenant, w.run, w.step, w.attempt);
            END IF;
            IF verdict IS NULL AND w.limits <> '{}' THEN
                SELECT CASE WHEN w.amount > room THEN format('over %s %s', name, room) ELSE 'busy' END INTO verdict
                FROM (
                    SELECT name,
                        most::numeric - coalesce(a.spent + a.pending, 0) - shared * (line.spent + line.pending) AS room,
                        coalesce(a.reserved, 0) + shared * add_reserved AS held
                    FROM jsonb_each_text(w.limits) AS l (name, most)
                    CROSS JOIN LATERAL (SELECT (name IS DISTINCT FROM w.run_account)::integer AS shared) kind
                    LEFT JOIN LATERAL (
                        SELECT spent, pending, reserved FROM accounts
                        WHERE (accounts.tenant, accounts.name) = (w.tenant, l.name) LIMIT 1
                    ) a ON true
                ) limited
                WHERE held + w.amount > room ORDER BY room LIMIT 1;
            END IF;
            IF verdict IS NULL THEN
                verdict := 'ok';
                INSERT INTO calls (tenant, run, step, attempt, counts_for_run, state, holder, claim, day, app, key_id,
                                   model, price_version, amount)
                VALUES (w.tenant, w.run, w.step, w.attempt, w.run_account IS NOT NULL, w.state, w.holder, w.claim,
                        w.day, w.app, w.key_id, w.model, w.price_version, w.amount);
            END IF;
        ELSE
            IF w.state = 'reconciled' OR w.state = 'settled' AND w.app = '' THEN
                DELETE FROM calls WHERE (tenant, run, step, attempt, state) = (w.tenant, w.run, w.step, w.attempt, w.was);
            ELSE
                UPDATE calls SET state = w.state, cause = w.cause, response = w.response
                WHERE (tenant, run, step, attempt, state) = (w.tenant, w.run, w.step, w.attempt, w.was);
            END IF;
            verdict := CASE WHEN FOUND THEN 'ok' ELSE 'moved' END;
        END IF;

        IF verdict = 'ok' THEN
            s := coalesce(w.cost, 0);
            p := CASE WHEN w.state = 'pending' THEN w.amount WHEN w.was = 'pending' THEN -w.amount ELSE 0 END;
            r := CASE WHEN w.state = 'reserved' THEN w.amount WHEN w.was = 'reserved' THEN -w.amount ELSE 0 END;
            line.spent := line.spent + s;
            line.pending := line.pending + p;
            add_reserved := add_reserved + r;
            IF w.was = 'reserved' THEN
                line.calls := line.calls + 1;
            END IF;
            IF w.cost IS NOT NULL THEN
                line.estimated_calls := line.estimated_calls + w.estimated::integer;
                line.input_tokens := line.input_tokens + w.input;
                line.output_tokens := line.output_tokens + w.output;
                line.cached_tokens := line.cached_tokens + w.cached;
                line.cache_write_tokens := line.cache_write_tokens + w.cache_write;
            END IF;
            IF w.run_account IS NOT NULL THEN
                PERFORM add_to_accounts(w.tenant, ARRAY[w.run_account], s, p, r);
            END IF;
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    PERFORM close_stretch(line, stretch_accounts, add_reserved);
    RETURN verdicts;
END $$;
