CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    verdicts text[] := '{}';
BEGIN
    -- The end of a turn locks the next turn's row, out of the batch's order. So threads are locked before any row.
    IF writes @? '$[*].thread' THEN
        PERFORM pg_advisory_xact_lock(hashtext(current_schema() || ' threads'), thread) FROM (
            SELECT DISTINCT hashtext(tenant || thread) AS thread
            FROM jsonb_to_recordset(writes) AS (tenant text, thread text) WHERE thread IS NOT NULL ORDER BY 1
        ) threads;
    END IF;
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, owner text, epoch integer, after integer, revision integer, status text,
                wake_at float8, mail_read integer, admitted_at bigint, mail_id text, mail_kind text, step integer,
                thread text, turn integer
            ),
            unnest(data)
        ) AS w (tenant, run, owner, epoch, after, revision, status, wake_at, mail_read, admitted_at, mail_id,
                mail_kind, step, thread, turn, data)
    LOOP
        IF w.mail_id IS NOT NULL THEN
            PERFORM post_mail(w.tenant, w.run, w.mail_id, w.mail_kind, w.step);
            verdicts := verdicts || 'ok'::text;
            CONTINUE;
        ELSIF w.after = 0 THEN
            INSERT INTO runs (tenant, run, admitted_at, epoch, revision, head, ended, thread, turn, owner, wake_at)
            VALUES (w.tenant, w.run, w.admitted_at, w.epoch, w.revision, w.data, false, w.thread, w.turn,
                    CASE WHEN w.status = 'running' THEN w.owner END, CASE WHEN w.status = 'queued' THEN now() END)
            ON CONFLICT DO NOTHING;
        ELSIF w.status = 'running' THEN
            -- Updating the row is the fence: a claim cannot slip between the check and the commit.
            UPDATE runs SET revision = w.revision, head = w.data, mail_read = w.mail_read
            WHERE (tenant, run, owner, epoch, revision) = (w.tenant, w.run, w.owner, w.epoch, w.after);
        ELSE
            -- Mail that arrived meanwhile is seen here, under the row's lock, and makes the run due at once.
            UPDATE runs SET revision = w.revision, head = w.data, mail_read = w.mail_read, owner = NULL,
                ended = w.status = 'ended',
                wake_at = CASE WHEN w.status = 'ended' THEN NULL
                               WHEN mail > w.mail_read THEN '-infinity'
                               ELSE to_timestamp(w.wake_at) END
            WHERE (tenant, run, owner, epoch, revision) = (w.tenant, w.run, w.owner, w.epoch, w.after);
        END IF;
        IF FOUND THEN
            verdicts := verdicts || 'ok'::text;
            IF w.thread IS NOT NULL AND (w.after = 0 OR w.status = 'ended') THEN
                PERFORM advance_thread(w.tenant, w.thread);
            END IF;
        ELSIF EXISTS (SELECT FROM runs WHERE (tenant, run, epoch, head) = (w.tenant, w.run, w.epoch, w.data)) THEN
            verdicts := verdicts || 'repeat'::text;  -- it had committed, and the answer was lost
        ELSE
            verdicts := verdicts || 'fenced'::text;
        END IF;
    END LOOP;
    RETURN verdicts;
END $$;

CREATE OR REPLACE FUNCTION post_mail(the_tenant text, the_run text, the_id text, the_kind text, the_step integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    posted integer;
BEGIN
    SELECT mail INTO posted FROM runs WHERE (tenant, run) = (the_tenant, the_run) AND NOT ended FOR UPDATE;
    IF FOUND THEN
        INSERT INTO mailbox VALUES (the_tenant, the_run, the_id, posted + 1, the_kind, the_step) ON CONFLICT DO NOTHING;
    END IF;
    IF FOUND THEN
        -- A run that resumes goes before those admitted after it. A cancel does not even wait for the quota.
        UPDATE runs SET mail = posted + 1,
            wake_at = CASE WHEN owner IS NOT NULL THEN NULL
                           WHEN the_kind = 'cancel' THEN '-infinity'
                           ELSE least(wake_at, now(), to_timestamp(admitted_at / 1e6)) END
        WHERE (tenant, run) = (the_tenant, the_run);
    END IF;
END $$;

-- Tells the first turn of the thread that has not ended that it may begin.
CREATE OR REPLACE FUNCTION advance_thread(the_tenant text, the_thread text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    the_turn integer;
    next record;
BEGIN
    INSERT INTO threads VALUES (the_tenant, the_thread, 1)
    ON CONFLICT (tenant, thread) DO UPDATE SET open_turn = threads.open_turn RETURNING open_turn INTO the_turn;
    LOOP
        SELECT run, ended INTO next FROM runs WHERE (tenant, thread, turn) = (the_tenant, the_thread, the_turn);
        EXIT WHEN NOT FOUND OR NOT next.ended;
        the_turn := the_turn + 1;
    END LOOP;
    UPDATE threads SET open_turn = the_turn WHERE (tenant, thread) = (the_tenant, the_thread);
    IF next.run IS NOT NULL AND the_turn > 1 THEN
        PERFORM post_mail(the_tenant, next.run, 'turn', 'turn', 0);
    END IF;
END $$;

-- Frees the runs of lost workers, and names the tenants that have runs due.
CREATE OR REPLACE FUNCTION tenants_due(worker text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    lost text[] := '{}';
    name text := '';
    soonest timestamptz;
BEGIN
    -- Both loops hop through an index from one value to the next, however many runs each value has.
    LOOP
        SELECT min(owner) INTO name FROM runs WHERE owner > name;
        EXIT WHEN name IS NULL;
        IF name <> worker AND NOT is_alive(name) THEN
            lost := lost || name;
        END IF;
    END LOOP;
    IF lost <> '{}' THEN
        UPDATE runs SET owner = NULL, wake_at = least(now(), to_timestamp(admitted_at / 1e6))
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM runs WHERE owner = ANY (lost) FOR UPDATE SKIP LOCKED));
    END IF;
    name := '';
    LOOP
        SELECT tenant, wake_at INTO name, soonest FROM runs WHERE tenant > name AND wake_at IS NOT NULL
        ORDER BY tenant, wake_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF soonest <= now() THEN
            RETURN NEXT name;
        END IF;
    END LOOP;
END $$;

-- Claims due runs of the tenants in `quotas`. The tenant with the fewest runs under way goes first.
CREATE OR REPLACE FUNCTION claim_runs(worker text, wanted integer, quotas jsonb) RETURNS SETOF runs LANGUAGE plpgsql AS $$
DECLARE
    due record;
BEGIN
    -- One claim at a time, so that a quota holds across replicas.
    PERFORM pg_advisory_xact_lock(hashtext(current_schema()), 0);
    FOR due IN
        WITH busy AS MATERIALIZED (
            SELECT tenant, count(*) AS runs FROM runs WHERE owner IS NOT NULL GROUP BY tenant
        ), asking AS MATERIALIZED (
            SELECT key AS tenant, value::integer AS quota, coalesce((SELECT runs FROM busy WHERE tenant = key), 0) AS busy
            FROM jsonb_each(quotas)
        )
        SELECT asking.tenant, oldest.run FROM asking, LATERAL (
            SELECT run, wake_at, row_number() OVER (ORDER BY wake_at) AS place FROM runs
            WHERE tenant = asking.tenant AND wake_at <= now() ORDER BY wake_at LIMIT wanted
        ) oldest
        WHERE busy + place <= quota OR wake_at = '-infinity'
        ORDER BY busy + place, wake_at LIMIT wanted
    LOOP
        PERFORM FROM runs WHERE (tenant, run) = (due.tenant, due.run) AND wake_at <= now() FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            RETURN QUERY UPDATE runs SET owner = worker, epoch = epoch + 1, wake_at = NULL
            WHERE (tenant, run) = (due.tenant, due.run) RETURNING *;
        END IF;
    END LOOP;
END $$;
