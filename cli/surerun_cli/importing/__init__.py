"""Tool definitions made from an OpenAPI file, or from the tools of an MCP server."""
