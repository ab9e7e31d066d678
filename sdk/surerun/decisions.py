"""The client's methods for what waits on a person: approvals, and writes whose outcome is unknown."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from google.protobuf.descriptor import EnumDescriptor

from surerun import jsonform
from surerun.errors import Invalid
from surerun.records import Record
from surerun.transport import Transport
from surerun.v1 import approvals_pb2 as approvals
from surerun.v1 import effects_pb2 as effects
from surerun.v1.content_pb2 import Content


class DecisionMethods:
    _transport: Transport

    async def approvals(self, run: str | None = None, status: str | None = None) -> AsyncGenerator[Record]:
        """All of a run's approvals, or without `run` the tenant's pending ones, oldest run first."""
        number = (
            _number(approvals.ApprovalStatus.DESCRIPTOR, status) if status else approvals.APPROVAL_STATUS_UNSPECIFIED
        )
        request = approvals.ListApprovalsRequest(run=run or "", status=number)
        async for approval in self._pages(request, approvals.ListApprovalsResponse, "approvals"):
            yield approval

    async def approval(self, id: str) -> Record:
        response = await self._transport.call(approvals.GetApprovalRequest(id=id), approvals.GetApprovalResponse)
        return Record(response.approval)

    async def approve(self, id: str, *, arguments: Mapping[str, Any] | None = None, reason: str = "") -> Record:
        """Lets the call go on, with `arguments` in place of its own if they are given. Needs the scope `approve`."""
        edited = None if arguments is None else _content("arguments", dict(arguments))
        request = approvals.ApproveRequest(id=id, arguments=edited, reason=reason)
        return Record((await self._transport.call(request, approvals.ApproveResponse)).approval)

    async def deny(self, id: str, reason: str = "") -> Record:
        """The model gets `reason` as the call's result. Needs the scope `approve`."""
        response = await self._transport.call(approvals.DenyRequest(id=id, reason=reason), approvals.DenyResponse)
        return Record(response.approval)

    async def effects(self, run: str | None = None) -> AsyncGenerator[Record]:
        """The writes whose outcome is unknown, oldest run first. Needs the scope `approve`."""
        request = effects.ListEffectsRequest(run=run or "")
        async for effect in self._pages(request, effects.ListEffectsResponse, "effects"):
            yield effect

    async def resolve(self, id: str, resolution: str, *, result: Any = None, reason: str = "") -> Record:
        """Says what became of a write: `committed` (with its `result`), `not_committed`, `retry` or `look_up`.

        It is not repeated during an outage, since a second `retry` could speak for an attempt that nobody checked.
        """
        request = effects.ResolveEffectRequest(
            id=id,
            resolution=_number(effects.Resolution.DESCRIPTOR, resolution),
            result=None if result is None else _content("result", result),
            reason=reason,
        )
        return Record((await self._transport.call_once(request, effects.ResolveEffectResponse)).effect)

    async def denials(self, run: str | None = None) -> AsyncGenerator[Record]:
        """The calls that were not authorized, and why, oldest run first. Needs the scope `apply`."""
        request = effects.ListDenialsRequest(run=run or "")
        async for denial in self._pages(request, effects.ListDenialsResponse, "denials"):
            yield denial

    async def _pages(self, request: Any, response_type: Any, field: str) -> AsyncGenerator[Record]:
        while True:
            page = await self._transport.call(request, response_type)
            for item in getattr(page, field):
                yield Record(item)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _number(enum: EnumDescriptor, word: str) -> Any:
    numbers = {name: number for number, name in jsonform.enum_names(enum).items()}
    if word not in numbers:
        raise Invalid(f"`{word}` is not one of: {', '.join(numbers)}.")
    return numbers[word]


def _content(name: str, value: Any) -> Content:
    try:
        return jsonform.to_content(value)
    except ValueError as error:
        raise Invalid(f"`{name}` must be JSON: {error}.") from None
