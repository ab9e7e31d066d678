"""The runtime's gRPC edge: reading runs, and posting to their mailboxes."""

import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from google.protobuf.message import Message

from surerun.v1.runs_pb2 import RUN_STATUS_QUEUED, RUN_STATUS_RUNNING, Run
from surerun_internal.v1.runtime_pb2 import (
    LiveCursor,
    PostRequest,
    PostResponse,
    ReadEventsRequest,
    ReadEventsResponse,
    ReadRunRequest,
    ReadRunResponse,
)
from surerun_kernel.errors import NotFound, Unavailable
from surerun_kernel.events.chain import Event
from surerun_kernel.rpc.link import Link
from surerun_kernel.statuses import ENDED, STATUS_NAMES, WAITING_ON_A_PERSON
from surerun_runtime.facts import Mail
from surerun_runtime.intake import Intake
from surerun_runtime.state import RunKey
from surerun_runtime.store import Snapshot, Store
from surerun_runtime.views import event_view, run_view
from surerun_runtime.worker import Worker

Response = TypeVar("Response", bound=Message)

_POLL_SECONDS = 0.5
"""How often a run that is not here is looked at, and how long its owner may hold a forwarded request."""
_OWNER_POLL_SECONDS = 2.0
"""An owner that has been replaced may not know it yet."""
_PAGE_EVENTS = 100
_PAGE_BYTES = 4 * 1024 * 1024


class RuntimeApi:
    def __init__(self, worker: Worker, intake: Intake, store: Store, connect: Callable[[str], Link]) -> None:
        self._worker = worker
        self._intake = intake
        self._store = store
        self._peer = cache(connect)

    async def read_run(self, request: ReadRunRequest) -> ReadRunResponse:
        key, until = await self._intake.on_ticket(request.ticket), time.monotonic() + request.wait_seconds
        while True:
            left = until - time.monotonic()
            if left > 0 and (owned := self._worker.owned.get(key)):
                await self._worker.releases.wait(key, min(left, _OWNER_POLL_SECONDS))
                if owned.execution and (last := owned.journal.last) and _status(last) in ENDED:
                    return ReadRunResponse(run=run_view(last, owned.execution.state.admitted_at))
            snapshot = await self._snapshot(key)
            run = _current(snapshot)
            status = STATUS_NAMES[run.status]
            if (
                status in ENDED
                or (status in WAITING_ON_A_PERSON and not request.until_ended)
                or time.monotonic() >= until
            ):
                return ReadRunResponse(run=run)
            if key not in self._worker.owned and not await self._forward(request, ReadRunResponse, snapshot):
                await self._worker.releases.wait(key, min(left, _POLL_SECONDS))

    async def read_events(self, request: ReadEventsRequest) -> ReadEventsResponse:
        key, until = await self._intake.on_ticket(request.ticket), time.monotonic() + request.wait_seconds
        while True:
            if tokens := self._new_tokens(key, request):
                return tokens
            if events := await self._store.events(key, request.after, _PAGE_EVENTS):
                return _page(events, request.live)
            owned = self._worker.owned.get(key)
            if owned is None:
                snapshot = await self._snapshot(key)
                if snapshot.last.envelope["revision"] > request.after:
                    continue
                if _status(snapshot.last) in ENDED:
                    return ReadEventsResponse(ended=True)
                if forwarded := await self._forward(request, ReadEventsResponse, snapshot):
                    return forwarded
            elif owned.journal.revision > request.after:
                continue
            elif tokens := self._new_tokens(key, request):
                return tokens
            if (left := until - time.monotonic()) <= 0:
                return ReadEventsResponse(live=request.live)
            await self._worker.changes.wait(key, min(left, _OWNER_POLL_SECONDS if owned else _POLL_SECONDS))

    def _new_tokens(self, key: RunKey, request: ReadEventsRequest) -> ReadEventsResponse | None:
        """Tokens are shown only to a viewer that has every durable event before them."""
        owned = self._worker.owned.get(key)
        if not (owned and request.HasField("live") and owned.journal.revision == request.after):
            return None
        if not (owned.execution and (live := owned.execution.live)):
            return None
        cursor = LiveCursor(epoch=owned.journal.epoch, step=live.step, attempt=live.attempt, pieces=len(live.pieces))
        seen = request.live
        same_attempt = (seen.epoch, seen.step, seen.attempt) == (cursor.epoch, cursor.step, cursor.attempt)
        if not (text := "".join(live.pieces[seen.pieces if same_attempt else 0 :])):
            return None
        response = ReadEventsResponse(live=cursor)
        response.events.add(
            type="token", status=RUN_STATUS_RUNNING, step=live.step, attempt=live.attempt, epoch=cursor.epoch
        ).content.text = text
        return response

    async def post(self, request: PostRequest) -> PostResponse:
        key = await self._intake.on_ticket(request.ticket)
        await self._intake.post(key, request.id, Mail(request.kind, request.step))
        return PostResponse()

    async def _snapshot(self, key: RunKey) -> Snapshot:
        if (snapshot := await self._store.snapshot(key)) is None:
            raise NotFound(f"There is no run {key.run}.")
        return snapshot

    async def _forward(
        self, request: ReadRunRequest | ReadEventsRequest, response_type: type[Response], snapshot: Snapshot
    ) -> Response | None:
        """Only a run's owner has its live tokens, and hears at once of its end."""
        if not snapshot.owner_address or request.ticket.forwarded:
            return None
        onward = type(request).FromString(request.SerializeToString())
        onward.ticket.forwarded, onward.wait_seconds = True, min(request.wait_seconds, _POLL_SECONDS)
        try:
            return await self._peer(snapshot.owner_address).ask(onward, response_type, 2 * _POLL_SECONDS)
        except Unavailable:
            return None


def _current(snapshot: Snapshot) -> Run:
    """Once a person has answered, the run no longer waits on them, though no worker has picked it up yet."""
    run = run_view(snapshot.last, snapshot.admitted_at)
    if snapshot.in_motion and _status(snapshot.last) in WAITING_ON_A_PERSON:
        run.status = RUN_STATUS_QUEUED
        run.ClearField("error")
    return run


def _status(event: Event) -> str:
    return str(event.envelope["payload"]["status"])


def _page(events: list[Event], live: LiveCursor) -> ReadEventsResponse:
    response, size = ReadEventsResponse(live=live), 0
    for event in events:
        response.events.append(event_view(event))
        size += len(event.body or b"")
        response.ended = _status(event) in ENDED
        if size > _PAGE_BYTES:
            break
    response.more = not response.ended and (size > _PAGE_BYTES or len(events) == _PAGE_EVENTS)
    return response
