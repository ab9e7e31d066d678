"""What an MCP tool's definition leaves out is read from its server when it is applied, and goes in the release."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from surerun import jsonform
from surerun.v1.tools_pb2 import DiscoveredTool
from surerun_control import releasing
from surerun_control.releasing import Catalog
from surerun_control.tools import discover
from surerun_kernel.definitions.loading import Located, nearest
from surerun_kernel.definitions.tools import Tool
from surerun_kernel.errors import Invalid
from surerun_kernel.rpc.link import Link

_DISCOVERED = frozenset({"description", "parameters"})


def is_open(located: Located) -> bool:
    tool = located.definition
    return isinstance(tool, Tool) and tool.mcp is not None and not tool.model_fields_set >= _DISCOVERED


def as_stored(catalog: Catalog, incoming: Sequence[Located]) -> list[Located]:
    """A plan contacts no server, so it supposes that none has changed."""

    def filled(located: Located) -> Located:
        tool = located.definition
        if not is_open(located) or ("Tool", tool.name) not in catalog.stored:
            return located
        stored = catalog.get("Tool", tool.name)
        known = {key: getattr(stored, key) for key in _DISCOVERED - tool.model_fields_set}
        return replace(located, definition=tool.model_copy(update=known))

    return [filled(located) for located in incoming]


async def fill(
    gateway: Link, tenant: str, catalog: Catalog, incoming: Sequence[Located], given: Mapping[tuple[str, str], str]
) -> tuple[list[Located], list[str]]:
    """The definitions completed, and notes for their author. Each server is asked once. The catalog is spent."""
    # The plan says which stored secrets may still go to each server.
    steps = (await asyncio.to_thread(releasing.plan, catalog, incoming, given)).steps
    offers: dict[tuple[str, str], dict[str, DiscoveredTool]] = {}
    filled, notes = list(incoming), []
    for index, (located, step) in enumerate(zip(incoming, steps, strict=True)):
        if not (isinstance(tool := located.definition, Tool) and tool.mcp and is_open(located)):
            continue
        server, name = (tool.mcp.server, repr(step.stored.credentials)), tool.mcp.tool or tool.name
        if server not in offers:
            try:
                found = await discover(gateway, tenant, tool.mcp.server, step.stored.credentials)
            except Invalid as error:
                raise Invalid(f"{located.where('mcp')}: {error}") from None
            offers[server] = {offer.name: offer for offer in found}
        if (offer := offers[server].get(name)) is None:
            remedy = nearest(name, offers[server]) or " `surerun tools import` lists those that it has."
            raise Invalid(f"{located.where('mcp', 'tool')}: the MCP server has no tool named `{name}`.{remedy}")
        filled[index] = replace(located, definition=_completed(located, tool, offer))
        notes += _untrusted(tool, offer)
    return filled, notes


def _completed(located: Located, tool: Tool, offer: DiscoveredTool) -> Tool:
    try:
        found: dict[str, Any] = {"description": offer.description, "parameters": jsonform.parse(offer.parameters.json)}
        return Tool.model_validate(found | tool.model_dump(exclude_unset=True, by_alias=True))
    except ValueError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ") if isinstance(error, ValidationError) else error
        remedy = "Write its `parameters` in the definition."
        raise Invalid(
            f"{located.where('mcp')}: the server's schema does not do: {str(cause)[:300]}. {remedy}"
        ) from None


def _untrusted(tool: Tool, offer: DiscoveredTool) -> list[str]:
    if offer.claims_read_only and "effect" not in tool.model_fields_set:
        return [f"`{tool.name}` is a write, though its server calls it read-only. If you agree, set `effect: read`."]
    if offer.claims_idempotent and tool.effect == "write" and "idempotent" not in tool.model_fields_set:
        return [f"`{tool.name}` is not retried, though its server calls it idempotent. If you agree, set `idempotent`."]
    return []
