"""Approvals. A call has at most one, which is kept here, bound to all that the call would do, and decided once."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from surerun import jsonform
from surerun.v1 import approvals_pb2 as public
from surerun.v1.approvals_pb2 import (
    APPROVAL_STATUS_APPROVED,
    APPROVAL_STATUS_DENIED,
    APPROVAL_STATUS_EXPIRED,
    APPROVAL_STATUS_PENDING,
    APPROVAL_STATUS_WITHDRAWN,
    Approval,
    ApprovalStatus,
)
from surerun_internal.v1 import decisions_pb2 as pb
from surerun_internal.v1.gateways_pb2 import InvokeRequest, InvokeResponse, PendingApproval
from surerun_kernel.clock import SECOND, Clock
from surerun_kernel.errors import Conflict, Invalid, NotFound
from surerun_kernel.events.head import Head
from surerun_kernel.gateway.refusals import Refusal
from surerun_kernel.mail import mail_id
from surerun_tool_gateway import operations
from surerun_tool_gateway.operations import Operation, Window

Arguments = dict[str, Any]
CheckEdit = Callable[[InvokeRequest, Arguments], Awaitable[Arguments]]
"""Gives the arguments as they would be sent, or raises `Invalid`."""

SUFFIX = "/approval"
"""After a call's key, it names the entity of the approval's events."""
_LONGEST_REASON = 4000


class Kept(NamedTuple):
    record: pb.ApprovalRecord
    head: Head


class ApprovalStore(Protocol):
    async def find(self, operation: Operation) -> Kept | None: ...

    async def save(self, operation: Operation, record: pb.ApprovalRecord, after: Head) -> Kept | None:
        """None unless `after` is the approval's head. Its first save raises `Fenced` for a run's former owner."""

    async def select(self, window: Window, status: ApprovalStatus.ValueType, now: int) -> list[Operation]:
        """Of any status, if it is unspecified. One that is pending past its expiry counts as expired."""

    async def pending_in(self, runs: Sequence[tuple[str, str]]) -> list[Operation]:
        """`runs` are tenants and ids."""


class Question(NamedTuple):
    """What a person is asked to approve."""

    app: str
    tool: str
    arguments: Arguments
    reason: str
    seconds: float
    headers: dict[str, str]
    revisions: list[str]


class Pending(Exception):
    """The call goes no further until a person has decided."""

    def __init__(self, approval: Approval) -> None:
        pending = PendingApproval(id=approval.id, expires_at=approval.expires_at.ToMicroseconds())
        self.response = InvokeResponse(approval=pending)


class Approvals:
    def __init__(self, store: ApprovalStore, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def require(self, request: InvokeRequest, question: Question) -> Arguments | None:
        """Returns once approved, with the arguments if they were edited. Raises `Pending` or `Refusal` otherwise."""
        operation, digest = Operation.of(request), _digest(request, question)
        while (kept := await self._current(operation)) is None:
            if kept := await self._store.save(operation, self._new(request, question, digest), Head()):
                break
        approval = kept.record.approval
        if approval.status == APPROVAL_STATUS_PENDING:
            raise Pending(approval)
        what = "this call" if question.tool else "the result"
        if approval.status == APPROVAL_STATUS_DENIED:
            reason = f": {approval.decision_reason}" if approval.decision_reason else "."
            raise Refusal("approval_denied", f"A person denied {what}{reason}")
        if approval.status != APPROVAL_STATUS_APPROVED:
            raise Refusal("approval_expired", f"Nobody approved {what} in time.")
        if request.attempt == 1 and self._clock() > approval.decided_at.ToMicroseconds() + question.seconds * SECOND:
            raise Refusal("approval_expired", f"The approval of {what} expired before it could be used.")
        if kept.record.digest != digest:
            raise Refusal("approval_mismatch", f"What was approved is not {what} as it now stands.")
        if not set(kept.record.revisions) <= set(question.revisions):
            raise Refusal("stale_revision", "The record changed while this call waited for approval. Read it again.")
        edited: Arguments | None = jsonform.from_content(approval.edited_arguments)
        return edited

    async def withdraw(self, operation: Operation) -> None:
        while (kept := await self._current(operation)) and kept.record.approval.status == APPROVAL_STATUS_PENDING:
            kept.record.approval.status = APPROVAL_STATUS_WITHDRAWN
            if await self._store.save(operation, *kept):
                return

    async def on_runs_ended(self, runs: Sequence[tuple[str, str]]) -> None:
        await asyncio.gather(*map(self.withdraw, await self._store.pending_in(runs)))

    async def get(self, tenant: str, id: str) -> tuple[Operation, Kept]:
        operation = Operation.parse(tenant, id.replace("apr_", "run_", 1))
        if operation is None or id != approval_id(operation) or (kept := await self._current(operation)) is None:
            raise NotFound(f"There is no approval `{id[:100]}`. `surerun approvals list` shows the pending ones.")
        return operation, kept

    async def page(self, tenant: str, query: public.ListApprovalsRequest) -> public.ListApprovalsResponse:
        if query.status not in ApprovalStatus.values():
            raise Invalid(f"{query.status} is not an approval's status.")
        status = query.status if query.status or query.run else APPROVAL_STATUS_PENDING
        found, token = await operations.page(tenant, query, lambda w: self._store.select(w, status, self._clock()))
        approvals = [kept.record.approval for kept in await asyncio.gather(*map(self._current, found)) if kept]
        return public.ListApprovalsResponse(approvals=approvals, next_page_token=token)

    async def decide(self, request: pb.DecideApprovalRequest, check_edit: CheckEdit) -> pb.DecideApprovalResponse:
        check_reason(request.reason)
        status = APPROVAL_STATUS_APPROVED if request.approve else APPROVAL_STATUS_DENIED
        given = _given(request)
        digest = _hash([status, given])
        while True:
            operation, kept = await self.get(request.decider.tenant, request.id)
            record, approval = kept.record, kept.record.approval
            if approval.status != APPROVAL_STATUS_PENDING:
                break
            if given is not None:
                edited = await check_edit(record.request, given)
                if _hash(edited) != _hash(jsonform.from_content(approval.arguments)):
                    approval.edited_arguments.CopyFrom(jsonform.to_content(edited))
            approval.status, approval.decision_reason = status, request.reason
            approval.decided_by, record.decided_with_key = request.decider.subject, request.decider.key_id
            approval.decided_at.FromMicroseconds(self._clock())
            record.decision_digest = digest
            if saved := await self._store.save(operation, *kept):
                kept = saved
                break
        if record.decision_digest != digest:
            by = f" by {approval.decided_by}" if approval.decided_by else ""
            raise Conflict(f"This approval is already {_word(approval.status)}{by}, and takes no other decision.")
        mail = mail_id(operation.key + SUFFIX, kept.head.revision)
        wake = pb.Wake(run=operation.run, step=operation.step, id=mail, kind=event_name(status))
        return pb.DecideApprovalResponse(approval=approval, wake=wake)

    async def _current(self, operation: Operation) -> Kept | None:
        """Expiry is written by whoever first sees it, so it needs no timer, and it cannot cross a decision."""
        while kept := await self._store.find(operation):
            approval = kept.record.approval
            if approval.status != APPROVAL_STATUS_PENDING or approval.expires_at.ToMicroseconds() > self._clock():
                return kept
            approval.status = APPROVAL_STATUS_EXPIRED
            if expired := await self._store.save(operation, *kept):
                return expired
        return None

    def _new(self, request: InvokeRequest, question: Question, digest: bytes) -> pb.ApprovalRecord:
        approval = Approval(
            id=approval_id(Operation.of(request)),
            tool=question.tool,
            arguments=jsonform.to_content(question.arguments),
            status=APPROVAL_STATUS_PENDING,
            run=request.origin.run,
            step=request.step,
            app=question.app,
            subject=request.identity.subject,
            actor=request.identity.actor,
            request_reason=question.reason,
        )
        approval.created_at.FromMicroseconds(now := self._clock())
        approval.expires_at.FromMicroseconds(now + int(question.seconds * SECOND))
        record = pb.ApprovalRecord(approval=approval, request=request, digest=digest, revisions=question.revisions)
        record.request.ClearField("arguments")
        return record


def check_reason(reason: str) -> None:
    if len(reason) > _LONGEST_REASON:
        raise Invalid(f"`reason` has at most {_LONGEST_REASON:,} characters.")


def approval_id(operation: Operation) -> str:
    return operation.key.replace("run_", "apr_", 1)


def event_name(status: ApprovalStatus.ValueType) -> str:
    return "approval.requested" if status == APPROVAL_STATUS_PENDING else f"approval.{_word(status)}"


def _word(status: ApprovalStatus.ValueType) -> str:
    return jsonform.enum_names(ApprovalStatus.DESCRIPTOR)[status]


def _given(request: pb.DecideApprovalRequest) -> Arguments | None:
    if not request.HasField("arguments"):
        return None
    try:
        arguments = jsonform.from_content(request.arguments)
    except ValueError as error:
        raise Invalid(f"`arguments`: {error}.") from None
    if not isinstance(arguments, dict):
        raise Invalid("`arguments` must be a JSON object. Leave it out to approve them as they are.")
    return arguments


def _hash(value: Any) -> bytes:
    """The same for the same JSON, however it was spaced and ordered."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _digest(request: InvokeRequest, question: Question) -> bytes:
    """The release stands for the tool's version."""
    who = request.identity
    identity = [who.subject, who.actor, list(who.groups), who.attributes, list(who.scopes)]
    call = [*Operation.of(request), request.origin.release, question.tool, question.arguments, question.headers]
    return _hash([identity, call])
