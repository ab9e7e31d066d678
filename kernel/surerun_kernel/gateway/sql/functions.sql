-- Held until the commit. Checking a fence without it would be no fence: the write could commit after the raise.
CREATE OR REPLACE FUNCTION lock_tenant(tenant text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext(current_schema()), hashtext(tenant))
$$;

CREATE OR REPLACE FUNCTION raise_fence(the_tenant text, the_run text, the_epoch integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM lock_tenant(the_tenant);
    INSERT INTO fences VALUES (the_tenant, the_run, the_epoch)
    ON CONFLICT (tenant, run) DO UPDATE SET epoch = greatest(fences.epoch, excluded.epoch);
END $$;
