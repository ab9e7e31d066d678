"""The event log: sealed envelopes, erasable bodies and group commit."""
