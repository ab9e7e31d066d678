"""The tool gateway: the only route from a run to a tool, and the journal of what was done."""
