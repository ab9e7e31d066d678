"""Writes. An effect is never repeated and never guessed: its intent is journalled first, and its outcome after."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_STARTED,
    COMMIT_STATUS_UNKNOWN,
    InvokeRequest,
    InvokeResponse,
)
from surerun_kernel.definitions.tools import ToolSpec
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.chain import Head
from surerun_kernel.gateway.fences import superseded
from surerun_tool_gateway.backends import failed


class Operation(NamedTuple):
    tenant: str
    run: str
    step: int

    @property
    def key(self) -> str:
        return f"{self.run}-{self.step}"


@dataclass(slots=True)
class Entry:
    """The journal's last word on one operation."""

    operation: Operation
    tool: str
    head: Head
    attempt: int
    dispatched: bool
    """The attempt has no outcome yet."""
    abandoned: bool = False
    """It was dispatched by a replica that has since been lost."""
    outcome: InvokeResponse | None = None
    """None again once the run has recorded it."""


class Journal(Protocol):
    """Each change names the entry it follows, and gives None if that is no longer the last one."""

    async def find(self, operation: Operation) -> Entry | None: ...

    async def intend(self, request: InvokeRequest, after: Entry | None) -> Entry | None:
        """Whoever gets an entry, and nobody else, may dispatch. Raises `Fenced`."""

    async def conclude(self, after: Entry, outcome: InvokeResponse) -> Entry | None: ...


class Effects:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def perform(
        self,
        operation: Operation,
        request: InvokeRequest,
        spec: ToolSpec,
        send: Callable[[], Awaitable[InvokeResponse]],
    ) -> InvokeResponse:
        """Dispatches this attempt unless the journal already answers it."""
        last = None
        while (intent := await self._journal.intend(request, last)) is None:
            last = await self._settled(operation, spec)
            if last is None or last.outcome is None:
                raise superseded(operation.run, request.origin.epoch)
            if not (last.outcome.failure.retryable and request.attempt > last.attempt):
                return last.outcome
        uncertain = bool(last and last.outcome and last.outcome.commit_status == COMMIT_STATUS_UNKNOWN)
        outcome = _weigh(await send(), spec, uncertain)
        return await self._record(intent, outcome)

    async def report(self, operation: Operation, spec: ToolSpec, otherwise: InvokeResponse) -> InvokeResponse:
        """For a call that will not be dispatched (again): what the journal knows, or `otherwise`."""
        last = await self._settled(operation, spec)
        if last is None or last.outcome is None:
            return otherwise
        if last.outcome.HasField("failure"):
            last.outcome.failure.retryable = False
        return last.outcome

    async def _settled(self, operation: Operation, spec: ToolSpec) -> Entry | None:
        """The last entry, once it has an outcome. A call may run for minutes while its replica lives."""
        last = await self._journal.find(operation)
        if last and last.abandoned:
            message = f"The tool gateway stopped while calling `{spec.name}`."
            lost = failed(COMMIT_STATUS_UNKNOWN, "attempt_lost", message, retryable=True)
            last = await self._journal.conclude(last, _weigh(lost, spec, uncertain=True)) or last
        if last and last.dispatched:
            raise Unavailable("The call is in flight.")
        return last

    async def _record(self, intent: Entry, outcome: InvokeResponse) -> InvokeResponse:
        """A replica that was thought lost may still bring proof that the effect happened."""
        last: Entry | None = intent
        while last and not await self._journal.conclude(last, outcome):
            last = await self._journal.find(intent.operation)
            proven = last and last.outcome and last.outcome.commit_status == COMMIT_STATUS_COMMITTED
            if proven or outcome.commit_status != COMMIT_STATUS_COMMITTED:
                raise Unavailable("The journal has moved on.")
        return outcome


def not_started(code: str, message: str) -> InvokeResponse:
    return failed(COMMIT_STATUS_NOT_STARTED, code, message)


def _weigh(outcome: InvokeResponse, spec: ToolSpec, uncertain: bool) -> InvokeResponse:
    """A later refusal says nothing about an earlier attempt, and an unknown write is retried only under its key."""
    if uncertain and outcome.commit_status != COMMIT_STATUS_COMMITTED:
        outcome.commit_status = COMMIT_STATUS_UNKNOWN
    if outcome.commit_status == COMMIT_STATUS_UNKNOWN:
        outcome.failure.retryable = spec.idempotent
        outcome.failure.message += " The write may or may not have happened."
    return outcome
