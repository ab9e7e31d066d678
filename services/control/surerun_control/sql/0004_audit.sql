CREATE INDEX ON events (tenant, position) WHERE topic = 'audit';

-- When the next periodic head is to be signed. NULL for one period after the tenant was created.
ALTER TABLE tenants ADD head_due_at timestamptz;
