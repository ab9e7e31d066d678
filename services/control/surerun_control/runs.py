"""The public API of runs. One run is always read from the runtime, so it is never stale."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from google.protobuf.message import Message

from surerun.v1 import runs_pb2 as pb
from surerun_control import traces
from surerun_control.admission import Admissions, Admitted
from surerun_control.keys import Keys
from surerun_control.manifests import Manifests
from surerun_control.run_list import RunList
from surerun_control.tickets import Issued, Tickets
from surerun_internal.v1.runtime_pb2 import (
    LiveCursor,
    PostRequest,
    PostResponse,
    ReadEventsRequest,
    ReadEventsResponse,
    ReadRunRequest,
    ReadRunResponse,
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
_MISFIT = "output_invalid"
"""The message of this error quotes the answer."""
_WITHHELD = "The answer does not fit `output_schema`. A key with the scope `approve` can see how."


class Runs:
    def __init__(
        self,
        admissions: Admissions,
        tickets: Tickets,
        manifests: Manifests,
        run_list: RunList,
        keys: Keys,
        runtime: Link,
    ) -> None:
        self.list_runs = run_list.list_runs
        self._admissions = admissions
        self._tickets = tickets
        self._manifests = manifests
        self._run_list = run_list
        self._keys = keys
        self._runtime = runtime

    async def submit_run(self, request: pb.SubmitRunRequest, caller: Caller) -> pb.SubmitRunResponse:
        admitted = await self._admissions.submit(request, caller)
        return pb.SubmitRunResponse(id=admitted.run, status=await self._status(admitted, caller))

    async def fork_run(self, request: pb.ForkRunRequest, caller: Caller) -> pb.ForkRunResponse:
        source = await self._read(await self._tickets.of(caller, request.id), caller, 0)
        admitted = await self._admissions.fork(request, source, caller)
        return pb.ForkRunResponse(id=admitted.run, status=await self._status(admitted, caller))

    async def _status(self, admitted: Admitted, caller: Caller) -> pb.RunStatus.ValueType:
        return pb.RUN_STATUS_QUEUED if admitted.new else await self._run_list.status(caller.tenant, admitted.run)

    async def get_run(self, request: pb.GetRunRequest, caller: Caller) -> pb.GetRunResponse:
        if not request.wait >= 0:
            raise Invalid("`wait` is a number of seconds, from 0.")
        issued = await self._tickets.of(caller, request.id)
        return pb.GetRunResponse(run=await self._read(issued, caller, min(request.wait, _LONGEST_WAIT_SECONDS)))

    async def cancel_run(self, request: pb.CancelRunRequest, caller: Caller) -> pb.CancelRunResponse:
        issued = await self._tickets.of(caller, request.id)
        await self.post(issued, "cancel", "cancel")
        return pb.CancelRunResponse(run=await self._read(issued, caller, _CANCEL_WAIT_SECONDS, until_ended=True))

    async def post(self, issued: Issued, mail_id: str, kind: str, step: int = 0) -> None:
        await self._ask(lambda _: PostRequest(ticket=issued.ticket, id=mail_id, kind=kind, step=step), PostResponse)

    async def watch_run(self, request: pb.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.WatchRunResponse]:
        """The viewer pulls page after page, so a slow one holds nothing up and nothing piles up for it."""
        issued = await self._tickets.of(caller, request.id)
        withhold = await self._withholds(issued, caller)
        page = ReadEventsRequest(ticket=issued.ticket, after=request.after, wait_seconds=_WATCH_WAIT_SECONDS)
        live = LiveCursor()
        while True:
            if not withhold:
                page.live.CopyFrom(live)
            response = await self._ask(lambda _: page, ReadEventsResponse, _WATCH_WAIT_SECONDS)
            await self._keys.confirm(caller)
            if withhold:
                _hide_answers(response.events)
            for event in response.events:
                page.after = event.sequence or page.after
                yield pb.WatchRunResponse(event=event)
            if response.ended:
                return
            live = response.live

    async def get_trace(self, request: pb.GetTraceRequest, caller: Caller) -> pb.GetTraceResponse:
        issued = await self._tickets.of(caller, request.id)
        run = await self._read(issued, caller, 0)
        events: list[pb.RunEvent] = []
        more = True
        while more:
            page = await self._ask(
                lambda _: ReadEventsRequest(ticket=issued.ticket, after=len(events)), ReadEventsResponse
            )
            events.extend(page.events)
            more = page.more
        if await self._withholds(issued, caller):
            _hide_answers(events)
        return pb.GetTraceResponse(
            trace_id=trace_id(caller.tenant, run.id), spans=traces.spans(run, events, clock.now())
        )

    async def _withholds(self, issued: Issued, caller: Caller) -> bool:
        """Where a result needs approval, only those who may give it see what the model wrote."""
        if caller.has("approve"):
            return False
        return (await self._manifests.get(caller.tenant, issued.release)).app.approval == "required"

    async def _read(self, issued: Issued, caller: Caller, wait: float, *, until_ended: bool = False) -> pb.Run:
        response = await self._ask(
            lambda left: ReadRunRequest(ticket=issued.ticket, wait_seconds=left, until_ended=until_ended),
            ReadRunResponse,
            wait,
        )
        if wait:
            await self._keys.confirm(caller)
        run = response.run
        if run.error.code == _MISFIT and await self._withholds(issued, caller):
            run.error.message = _WITHHELD
        run.subject, run.actor, run.thread, run.forked_from = (
            issued.subject,
            issued.actor,
            issued.thread,
            issued.forked_from,
        )
        return run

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


def _hide_answers(events: Iterable[pb.RunEvent]) -> None:
    for event in events:
        if event.type.startswith("model."):
            event.ClearField("content")
        elif event.type == "output.rejected":
            event.error.ClearField("message")
        elif event.error.code == _MISFIT:
            event.error.message = _WITHHELD
