CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    w record;
    verdicts text[] := '{}';
BEGIN
    FOR w IN
        SELECT * FROM ROWS FROM (
            jsonb_to_recordset(writes) AS (
                tenant text, run text, owner text, epoch integer, after integer, revision integer, status text,
                wake_at float8, mail_read integer, admitted_at bigint, mail_id text, mail_kind text
            ),
            unnest(data)
        ) AS w (tenant, run, owner, epoch, after, revision, status, wake_at, mail_read, admitted_at, mail_id,
                mail_kind, data)
    LOOP
        IF w.mail_id IS NOT NULL THEN
            PERFORM post_mail(w.tenant, w.run, w.mail_id, w.mail_kind, w.data);
            verdicts := verdicts || 'ok'::text;
            CONTINUE;
        ELSIF w.after = 0 THEN
            INSERT INTO runs (tenant, run, admitted_at, epoch, revision, head, ended, owner, wake_at)
            VALUES (w.tenant, w.run, w.admitted_at, w.epoch, w.revision, w.data, false,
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
                               WHEN mail > w.mail_read THEN now()
                               ELSE to_timestamp(w.wake_at) END
            WHERE (tenant, run, owner, epoch, revision) = (w.tenant, w.run, w.owner, w.epoch, w.after);
        END IF;
        IF FOUND THEN
            verdicts := verdicts || 'ok'::text;
        ELSIF EXISTS (SELECT FROM runs WHERE (tenant, run, epoch, head) = (w.tenant, w.run, w.epoch, w.data)) THEN
            verdicts := verdicts || 'repeat'::text;  -- it had committed, and the answer was lost
        ELSE
            verdicts := verdicts || 'fenced'::text;
        END IF;
    END LOOP;
    RETURN verdicts;
END $$;

CREATE OR REPLACE FUNCTION post_mail(the_tenant text, the_run text, the_id text, the_kind text, the_body bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    posted integer;
BEGIN
    SELECT mail INTO posted FROM runs WHERE (tenant, run) = (the_tenant, the_run) AND NOT ended FOR UPDATE;
    IF FOUND THEN
        INSERT INTO mailbox VALUES (the_tenant, the_run, the_id, posted + 1, the_kind, the_body) ON CONFLICT DO NOTHING;
    END IF;
    IF FOUND THEN
        UPDATE runs SET mail = posted + 1, wake_at = CASE WHEN owner IS NULL THEN least(wake_at, now()) END
        WHERE (tenant, run) = (the_tenant, the_run);
    END IF;
END $$;

-- Frees the runs of lost workers, then claims due runs. The tenant with the fewest runs under way goes first.
CREATE OR REPLACE FUNCTION claim_runs(worker text, wanted integer) RETURNS SETOF runs LANGUAGE plpgsql AS $$
DECLARE
    lost text[] := ARRAY(
        SELECT owner FROM (SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL OFFSET 0) owners
        WHERE owner <> worker AND NOT is_alive(owner)
    );
    due record;
BEGIN
    IF lost <> '{}' THEN
        UPDATE runs SET owner = NULL, wake_at = to_timestamp(admitted_at / 1e6)
        WHERE (tenant, run) IN (SELECT tenant, run FROM runs WHERE owner = ANY (lost) FOR UPDATE SKIP LOCKED);
    END IF;
    FOR due IN
        WITH RECURSIVE waiting (tenant) AS (
            SELECT min(tenant) FROM runs WHERE wake_at IS NOT NULL
            UNION ALL
            SELECT (SELECT min(tenant) FROM runs WHERE wake_at IS NOT NULL AND tenant > waiting.tenant)
            FROM waiting WHERE tenant IS NOT NULL
        ), busy AS MATERIALIZED (
            SELECT tenant, count(*) AS runs FROM runs WHERE owner IS NOT NULL GROUP BY tenant
        )
        SELECT waiting.tenant, oldest.run FROM waiting, LATERAL (
            SELECT run, wake_at, row_number() OVER (ORDER BY wake_at) AS place FROM runs
            WHERE tenant = waiting.tenant AND wake_at <= now() ORDER BY wake_at LIMIT wanted
        ) oldest
        ORDER BY place + coalesce((SELECT runs FROM busy WHERE busy.tenant = waiting.tenant), 0), oldest.wake_at
        LIMIT wanted
    LOOP
        PERFORM FROM runs WHERE (tenant, run) = (due.tenant, due.run) AND wake_at <= now() FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            RETURN QUERY UPDATE runs SET owner = worker, epoch = epoch + 1, wake_at = NULL
            WHERE (tenant, run) = (due.tenant, due.run) RETURNING *;
        END IF;
    END LOOP;
END $$;
