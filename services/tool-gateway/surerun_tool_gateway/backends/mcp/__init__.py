"""Tools on MCP servers. Only `commands` and `lazy` can be imported without the MCP SDK, which is slow to load."""
