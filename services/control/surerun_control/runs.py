"""The public API of runs. One run is always read from the runtime, so it is never stale."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from google.protobuf.message import Message

from surerun.v1 import runs_pb2 as pb
from surerun_control import traces
from surerun_control.admission import Admissions
from surerun_control.keys import Keys
from surerun_control.run_list import RunList
from surerun_internal.v1.runtime_pb2 import (
    LiveCursor,
    PostRequest,
    PostResponse,
    ReadEventsRequest,
    ReadEventsResponse,
    ReadRunRequest,
    ReadRunResponse,
    Ticket,
)
from surerun_kernel import clock
from surerun_kernel.errors import Invalid, Unavailable
from surerun_kernel.identity import Caller, trace_id
from surerun_kernel.patience import persist
from surerun_kernel.rpc.link import Link

Response = TypeVar("Response", bound=Message)

_LONGEST_WAIT_SECONDS = 300
_CANCEL_WAIT_SECONDS = 5
_WATCH_WAIT_SECONDS = 10
_RESTART_SECONDS = 10
"""How long a request waits for a runtime that is being restarted."""


class Runs:
    def __init__(self, admissions: Admissions, run_list: RunList, keys: Keys, runtime: Link) -> None:
        self.list_runs = run_list.list_runs
        self._admissions = admissions
        self._run_list = run_list
        self._keys = keys
        self._runtime = runtime

    async def submit_run(self, request: pb.SubmitRunRequest, caller: Caller) -> pb.SubmitRunResponse:
        run, new = await self._admissions.admit(request, caller)
        status = pb.RUN_STATUS_QUEUED if new else await self._run_list.status(caller.tenant, run)
        return pb.SubmitRunResponse(id=run, status=status)

    async def get_run(self, request: pb.GetRunRequest, caller: Caller) -> pb.GetRunResponse:
        if not request.wait >= 0:
            raise Invalid("`wait` is a number of seconds, from 0.")
        ticket = await self._admissions.ticket(caller, request.id)
        return pb.GetRunResponse(run=await self._read(ticket, caller, min(request.wait, _LONGEST_WAIT_SECONDS)))

    async def cancel_run(self, request: pb.CancelRunRequest, caller: Caller) -> pb.CancelRunResponse:
        ticket = await self._admissions.ticket(caller, request.id)
        await self._ask(lambda _: PostRequest(ticket=ticket, id="cancel", kind="cancel"), PostResponse)
        return pb.CancelRunResponse(run=await self._read(ticket, caller, _CANCEL_WAIT_SECONDS, until_ended=True))

    async def watch_run(self, request: pb.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.WatchRunResponse]:
        """The viewer pulls page after page, so a slow one holds nothing up and nothing piles up for it."""
        ticket = await self._admissions.ticket(caller, request.id)
        page = ReadEventsRequest(
            ticket=ticket, after=request.after, live=LiveCursor(), wait_seconds=_WATCH_WAIT_SECONDS
        )
        while True:
            response = await self._ask(lambda _: page, ReadEventsResponse, _WATCH_WAIT_SECONDS)
            await self._keys.confirm(caller)
            for event in response.events:
                page.after = event.sequence or page.after
                yield pb.WatchRunResponse(event=event)
            if response.ended:
                return
            page.live.CopyFrom(response.live)

    async def get_trace(self, request: pb.GetTraceRequest, caller: Caller) -> pb.GetTraceResponse:
        ticket = await self._admissions.ticket(caller, request.id)
        run = await self._read(ticket, caller, 0)
        events: list[pb.RunEvent] = []
        more = True
        while more:
            page = await self._ask(lambda _: ReadEventsRequest(ticket=ticket, after=len(events)), ReadEventsResponse)
            events.extend(page.events)
            more = page.more
        trace = trace_id(caller.tenant, run.id)
        return pb.GetTraceResponse(trace_id=trace, spans=traces.spans(run, events, clock.now()))

    async def _read(self, ticket: Ticket, caller: Caller, wait: float, *, until_ended: bool = False) -> pb.Run:
        response = await self._ask(
            lambda left: ReadRunRequest(ticket=ticket, wait_seconds=left, until_ended=until_ended),
            ReadRunResponse,
            wait,
        )
        if wait:
            await self._keys.confirm(caller)
        return response.run

    async def _ask(
        self, request: Callable[[float], Message], response_type: type[Response], wait: float = 0
    ) -> Response:
        """`request` is given the seconds that are left of `wait`."""
        until = time.monotonic() + wait
        try:
            async with asyncio.timeout(wait + _RESTART_SECONDS):
                return await persist(
                    lambda: self._runtime.call(request(max(0, until - time.monotonic())), response_type)
                )
        except TimeoutError:
            raise Unavailable("The runtime does not answer. The run is safe; check `surerun status`.") from None
