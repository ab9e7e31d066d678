"""Control: tenants, keys, definitions, releases, admission, read models, and the public API."""
