"""Writes. An effect is never repeated and never guessed: its intent is journalled first, and its outcome after."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from surerun import jsonform
from surerun_internal.v1.decisions_pb2 import Conclusion, Intent
from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_NOT_STARTED,
    COMMIT_STATUS_UNKNOWN,
    InvokeRequest,
    InvokeResponse,
)
from surerun_kernel.clock import SECOND, Clock
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.refusals import Refusal, superseded
from surerun_tool_gateway.approvals import Pending
from surerun_tool_gateway.backends import Backend, failed
from surerun_tool_gateway.denials import Denials, Unauthorized
from surerun_tool_gateway.journal import Entry, Journal
from surerun_tool_gateway.operations import Operation
from surerun_tool_gateway.policy import Grant
from surerun_tool_gateway.presenting import present
from surerun_tool_gateway.targets import Target

_STALL = 2 * SECOND
"""Shorter than the silence after which a replica's lease lapses."""


@dataclass(slots=True)
class Permit:
    """A call that has passed every check but its caps."""

    grant: Grant
    note: str = ""
    verbatim: bool = False
    """Its arguments are the request's own."""


class Effects:
    def __init__(self, journal: Journal, denials: Denials, backend: Backend, clock: Clock) -> None:
        self._journal = journal
        self._denials = denials
        self._backend = backend
        self._clock = clock

    async def perform(
        self, request: InvokeRequest, target: Target, admit: Callable[[], Awaitable[Permit]]
    ) -> InvokeResponse:
        """Dispatches this attempt if `admit` permits it, unless the journal already answers it.

        What has happened outranks a refusal. So a call that could be refused, or wait, first asks the journal, and
        only the plainest goes straight to its intent.
        """
        operation = Operation.of(request)
        plain = request.attempt == 1 and not (request.approval_reason or target.governed)
        last = None if plain else await self._review(operation, request, target)
        while last is None or _may_follow(last, request, target):
            try:
                permit = await admit()
                _check_unchanged(last, permit.grant)
                intent = await self._journal.intend(
                    target.spec.name, self._intent(request, permit), permit.grant.charges, last
                )
            except Pending as pending:
                return pending.response
            except Refusal as refusal:
                return await self._refused(request, target, refusal)
            uncertain = bool(last and last.state == "unknown")
            if intent and await self._may_still_send(intent, uncertain):
                dispatch = target.dispatch(request, permit.grant.arguments, permit.grant.headers, operation.key)
                outcome = _weigh(await self._backend.call(dispatch), uncertain)
                return _answer(await self._record(intent, outcome, target), target)
            last = await self._review(operation, request, target)
        if last.outcome is None:
            raise superseded(operation.run, request.origin.epoch)
        return _answer(last, target)

    async def _may_still_send(self, intent: Entry, uncertain: bool) -> bool:
        """A replica that stalled after its intent may have been given up, and a person may since have ruled on it."""
        known_at = intent.intent.dispatched_at
        while (now := self._clock()) - known_at > _STALL:
            known_at, last = now, await self._journal.find(intent.operation)
            assert last
            if last.head == intent.head:
                continue
            if last.state == "unknown" and last.attempt == intent.attempt and not uncertain:
                message = f"The tool gateway stalled, and did not call `{intent.tool}`."
                unsent = failed(COMMIT_STATUS_NOT_COMMITTED, "attempt_lost", message, retryable=True)
                await self._journal.resolve(last, Conclusion(outcome=unsent))
            return False
        return True

    async def report(self, operation: Operation, otherwise: InvokeResponse) -> InvokeResponse:
        """For a call that will not be made again: what the journal knows, or `otherwise`."""
        last = await self.settled(operation)
        if last is None or last.outcome is None:
            return otherwise
        if last.outcome.HasField("failure"):
            last.outcome.failure.retryable = False
        return _answer(last, None)

    async def settled(self, operation: Operation) -> Entry | None:
        """The last entry, once it has an outcome. A call may run for minutes while its replica lives."""
        last = await self._journal.find(operation)
        if last and last.abandoned:
            lost = failed(
                COMMIT_STATUS_UNKNOWN, "attempt_lost", f"The tool gateway stopped while calling `{last.tool}`."
            )
            last = await self._journal.conclude(last, _weigh(lost, uncertain=True), keep=True) or last
        if last and last.state == "dispatched":
            raise Unavailable("The call is in flight.")
        return last

    async def look_up(self, entry: Entry, target: Target) -> InvokeResponse | None:
        """Proof that the write happened, if the backend has any. It is asked about exactly what was sent."""
        intent = entry.intent
        if not (target.has_lookup and intent.HasField("request")):
            return None
        dispatch = target.dispatch(intent.request, entry.arguments, dict(intent.headers), entry.operation.key)
        found = await self._backend.look_up(dispatch)
        return found if found and found.commit_status == COMMIT_STATUS_COMMITTED else None

    async def _review(self, operation: Operation, request: InvokeRequest, target: Target) -> Entry | None:
        """Each later attempt at an unknown write begins with a lookup, since the write may commit at any time."""
        last = await self.settled(operation)
        later = last and last.state == "unknown" and request.attempt > last.attempt
        if last and later and (proof := await self.look_up(last, target)):
            return await self._record(last, proof, target)
        return last

    async def _refused(self, request: InvokeRequest, target: Target, refusal: Refusal) -> InvokeResponse:
        if isinstance(refusal, Unauthorized):
            await self._denials.record(request, target.spec.name, refusal)
        last = await self.settled(Operation.of(request))
        if last is None or last.outcome is None or last.state not in ("committed", "unknown"):
            return not_started(refusal)
        answer = _answer(last, target)
        if last.state == "unknown":
            answer.failure.retryable = refusal.failure.retryable or target.has_lookup
        return answer

    async def _record(self, after: Entry, outcome: InvokeResponse, target: Target) -> Entry:
        """A replica that was thought lost may still bring proof that the effect happened, and that wakes the run."""
        keep = outcome.commit_status == COMMIT_STATUS_UNKNOWN or target.spec.compensate is not None
        recorded = await self._journal.conclude(after, outcome, keep=keep)
        while recorded is None:
            last = await self._journal.find(after.operation)
            if last is None or last.state == "committed" or outcome.commit_status != COMMIT_STATUS_COMMITTED:
                raise Unavailable("The journal has moved on.")
            recorded = await self._journal.resolve(last, Conclusion(outcome=outcome))
        return recorded

    def _intent(self, request: InvokeRequest, permit: Permit) -> Intent:
        intent = Intent(request=request, dispatched_at=self._clock())
        if not permit.verbatim:
            intent.arguments, intent.note = jsonform.dumps(permit.grant.arguments), permit.note
            intent.headers.update(permit.grant.headers)
            intent.redact.extend(permit.grant.redact)
        return intent


def not_started(refusal: Refusal) -> InvokeResponse:
    return InvokeResponse(failure=refusal.failure, commit_status=COMMIT_STATUS_NOT_STARTED)


def _may_follow(last: Entry, request: InvokeRequest, target: Target) -> bool:
    """An unknown write is sent again only to a backend that honours its key."""
    if last.outcome is None or request.attempt <= last.attempt or last.state == "committed":
        return False
    return target.idempotent if last.state == "unknown" else last.outcome.failure.retryable


def _check_unchanged(last: Entry | None, grant: Grant) -> None:
    if last and (last.arguments, dict(last.intent.headers)) != (grant.arguments, grant.headers):
        raise Unauthorized("controls_changed", "A retry keeps its key, and would not send what its first attempt did.")


def _weigh(outcome: InvokeResponse, uncertain: bool) -> InvokeResponse:
    """A later refusal says nothing about an earlier attempt."""
    if uncertain and outcome.commit_status != COMMIT_STATUS_COMMITTED:
        outcome.commit_status = COMMIT_STATUS_UNKNOWN
    if outcome.commit_status == COMMIT_STATUS_UNKNOWN:
        outcome.failure.message += " The write may or may not have happened."
    return outcome


def _answer(entry: Entry, target: Target | None) -> InvokeResponse:
    assert entry.outcome
    answer = present(entry.outcome, entry.intent.redact, entry.intent.note)
    answer.started_at = entry.intent.dispatched_at
    if target and entry.state == "unknown":
        answer.failure.retryable = target.idempotent or target.has_lookup
    return answer
