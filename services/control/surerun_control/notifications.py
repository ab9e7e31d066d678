"""Control's part in notifications, which the tool gateway sends."""

import orjson

from surerun.v1.notifications_pb2 import ListNotificationsRequest, ListNotificationsResponse
from surerun.v1.runs_pb2 import GetRunRequest
from surerun_control import submissions
from surerun_control.changes import TenantChange
from surerun_control.manifests import Manifests
from surerun_control.runs import Runs
from surerun_internal.v1.notifications_pb2 import (
    GetOutcomeRequest,
    GetOutcomeResponse,
    ListDeliveriesRequest,
    ListDeliveriesResponse,
)
from surerun_kernel import clock
from surerun_kernel.definitions.notify import Notify
from surerun_kernel.errors import Invalid
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.link import Link

_STATES = ("pending", "delivered", "failed")
_QUOTED_CHARACTERS = 2500


async def notifying_since(change: TenantChange, app: str, notify: Notify) -> dict[str, int]:
    """When each occasion was asked for. Editing the app does not move that, so no event falls between two edits."""
    query = "SELECT binding FROM bindings WHERE (tenant, kind, name) = (%s, 'App', %s)"
    rows = await change.fetch(query, (change.tenant, app))
    earlier = orjson.loads(rows[0].binding).get("notifying_since", {}) if rows else {}
    return {occasion: earlier.get(occasion) or clock.now() for occasion in notify.on}


class Notifications:
    def __init__(self, runs: Runs, manifests: Manifests, tool_gateway: Link) -> None:
        self._runs = runs
        self._manifests = manifests
        self._tool_gateway = tool_gateway

    async def list_notifications(self, request: ListNotificationsRequest, caller: Caller) -> ListNotificationsResponse:
        caller.require("apply")
        if request.state not in ("", *_STATES):
            raise Invalid(f"`state` is one of: {', '.join(_STATES)}.")
        limit, before = submissions.page(request.limit, request.page_token)
        asked = ListDeliveriesRequest(
            tenant=caller.tenant, app=request.app, run=request.run, state=request.state, limit=limit, before=before
        )
        return (await self._tool_gateway.ask(asked, ListDeliveriesResponse)).page

    async def get_outcome(self, request: GetOutcomeRequest) -> GetOutcomeResponse:
        """A run has an output only once that is approved. An error's message may quote an answer that was not."""
        reader = Caller(request.tenant, "", "", scopes=frozenset({"runs"}))
        run = (await self._runs.get_run(GetRunRequest(id=request.run), reader)).run
        held = (await self._manifests.get(request.tenant, run.release)).app.approval == "required"
        return GetOutcomeResponse(
            output=_start_of(run.output.text or run.output.json), error="" if held else _start_of(run.error.message)
        )


def _start_of(text: str) -> str:
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[: _QUOTED_CHARACTERS - 1]}…"
