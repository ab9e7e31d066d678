"""An MCP server's tools as definitions."""

from collections.abc import Iterator, Sequence
from functools import partial

from surerun import Record
from surerun_cli.importing.candidates import Candidate, Fields


def candidates(server: Fields, tools: Sequence[Record]) -> Iterator[Candidate]:
    return (Candidate(tool.name, tool.name, (), partial(_tool, server, tool)) for tool in tools)


def untrusted(tools: Sequence[Record], definitions: Sequence[Fields]) -> list[str]:
    """The server's claims that the definitions do not share."""
    offered = {tool.name: tool for tool in tools}
    writes = [(d, offered.get(d.get("mcp", {}).get("tool"))) for d in definitions if d.get("effect") != "read"]
    claims = {
        "effect: read": [d["name"] for d, tool in writes if tool and tool.claims_read_only],
        "idempotent: true": [
            d["name"] for d, tool in writes if tool and tool.claims_idempotent and not d.get("idempotent")
        ],
    }
    return [
        f"The server claims `{claim}` for {', '.join(names)}. That is not trusted: set it yourself if you agree."
        for claim, names in claims.items()
        if names
    ]


def _tool(server: Fields, tool: Record) -> tuple[Fields, Fields]:
    endpoint = {**server, "tool": tool.name}
    return {"description": tool.description, "effect": "write", "parameters": tool.parameters, "mcp": endpoint}, {}
