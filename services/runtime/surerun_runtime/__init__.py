"""The runtime: the durable agent loop, and who owns each run."""
