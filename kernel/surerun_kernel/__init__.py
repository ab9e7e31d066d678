"""What the services share: event log, bus, RPC plumbing, definitions, settings and telemetry."""
