"""A model provider and tool backends that follow a script, and keep their own count of what reached them.

with Backends() as backends:
    ticket = backends.tool("ticket")
    model = backends.model(call("ticket", account="a1"), "Done.")
    await client.apply(definitions(app(model, ticket), model, ticket))

    hold = model.hold(turn=2)
    run = await client.submit("app", "Help")
    await hold.reached()
    ...
    hold.release()
    assert len(ticket.effects) == 1
"""

from surerun_harness.scripted.definitions import app, budget, definitions
from surerun_harness.scripted.endpoint import Hold
from surerun_harness.scripted.model import Call, ModelRequest, ScriptedModel, call
from surerun_harness.scripted.server import Backends
from surerun_harness.scripted.tool import LOOKUP, ScriptedTool, ToolRequest

__all__ = [
    "LOOKUP",
    "Backends",
    "Call",
    "Hold",
    "ModelRequest",
    "ScriptedModel",
    "ScriptedTool",
    "ToolRequest",
    "app",
    "budget",
    "call",
    "definitions",
]
