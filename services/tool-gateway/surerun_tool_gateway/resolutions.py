"""Writes whose outcome is unknown, and what a person says became of them."""

import asyncio

from surerun import jsonform
from surerun.v1 import effects_pb2 as public
from surerun_internal.v1.decisions_pb2 import Conclusion, DecideEffectResponse, Decider, Wake
from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_COMMITTED, COMMIT_STATUS_NOT_COMMITTED, InvokeResponse
from surerun_kernel.authority import Authority
from surerun_kernel.errors import Conflict, Invalid, NotFound, Unavailable
from surerun_kernel.mail import mail_id
from surerun_tool_gateway import operations, targets
from surerun_tool_gateway.approvals import check_reason
from surerun_tool_gateway.backends import failed
from surerun_tool_gateway.effects import Effects
from surerun_tool_gateway.journal import Entry, Journal
from surerun_tool_gateway.operations import Operation
from surerun_tool_gateway.targets import Target

_LARGEST_RESULT = 1024 * 1024


class Resolutions:
    def __init__(self, authority: Authority, journal: Journal, effects: Effects) -> None:
        self._authority = authority
        self._journal = journal
        self._effects = effects

    async def page(self, tenant: str, query: public.ListEffectsRequest) -> public.ListEffectsResponse:
        found, token = await operations.page(tenant, query, self._journal.doubtful)
        entries = await asyncio.gather(*map(self._journal.find, found))
        effects = [_view(entry) for entry in entries if entry and (entry.state == "unknown" or entry.abandoned)]
        return public.ListEffectsResponse(effects=effects, next_page_token=token)

    async def decide(self, decider: Decider, request: public.ResolveEffectRequest) -> DecideEffectResponse:
        check_reason(request.reason)
        outcome = _stated(request)
        entry = await self._unknown(decider.tenant, request.id)
        if (outcome := outcome or await self._look_up(entry)) is None:
            return DecideEffectResponse(effect=_view(entry))
        resolved = await self._journal.resolve(
            entry, Conclusion(outcome=outcome, decider=decider, reason=request.reason)
        )
        if resolved is None:
            raise Conflict("The write has just been tried again or resolved. See `surerun effects list`.")
        _, run, step = entry.operation
        wake = Wake(run=run, step=step, id=mail_id(entry.operation.key, resolved.head.revision), kind="effect.resolved")
        return DecideEffectResponse(effect=_view(resolved), wake=wake)

    async def _unknown(self, tenant: str, id: str) -> Entry:
        operation = Operation.parse(tenant, id)
        if operation is None or (entry := await self._journal.find(operation)) is None:
            raise NotFound(f"There is no effect `{id[:100]}`. `surerun effects list` shows those that are unknown.")
        if entry.abandoned and (entry := await self._effects.settled(operation)) is None:
            raise Unavailable("The journal has moved on.")
        if entry.state == "dispatched":
            raise Conflict("This write is in flight. Wait for its outcome.")
        if entry.state != "unknown":
            raise Conflict(f"The outcome of this write is already known: it is {entry.state}.")
        return entry

    async def _look_up(self, entry: Entry) -> InvokeResponse | None:
        if entry.intent.HasField("request"):
            origin = entry.intent.request.origin
            manifest = await self._authority.manifest(origin.tenant, origin.release)
            spec = targets.called(entry.intent.request, manifest)
            target = spec and Target.of(spec, manifest, await self._authority.tenant(origin.tenant))
            if target and target.has_lookup:
                return await self._effects.look_up(entry, target)
        raise Invalid(f"Tool `{entry.tool}` has no lookup for this write. Check its backend, and say what you find.")


def _stated(request: public.ResolveEffectRequest) -> InvokeResponse | None:
    """None asks for a lookup."""
    if request.HasField("result") and request.resolution != public.RESOLUTION_COMMITTED:
        raise Invalid("Only a write that is `committed` has a `result`.")
    match request.resolution:
        case public.RESOLUTION_COMMITTED:
            if request.result.ByteSize() > _LARGEST_RESULT:
                raise Invalid("`result` holds at most 1 MiB.")
            result = request.result.text or request.result.json or "A person confirmed that this write happened."
            return InvokeResponse(result=result, commit_status=COMMIT_STATUS_COMMITTED)
        case public.RESOLUTION_NOT_COMMITTED | public.RESOLUTION_RETRY:
            message = f"A person found that this write did not happen. {request.reason}".rstrip()
            retry = request.resolution == public.RESOLUTION_RETRY
            return failed(COMMIT_STATUS_NOT_COMMITTED, "not_committed", message, retryable=retry)
        case public.RESOLUTION_LOOK_UP:
            return None
    raise Invalid("`resolution` is one of committed, not_committed, retry and look_up.")


def _view(entry: Entry) -> public.Effect:
    effect = public.Effect(
        id=entry.operation.key,
        run=entry.operation.run,
        step=entry.operation.step,
        tool=entry.tool,
        commit_status="unknown" if entry.abandoned else entry.state,
        message=entry.outcome.failure.message if entry.outcome else "",
        subject=entry.intent.request.origin.subject,
    )
    if entry.intent.HasField("request"):
        effect.arguments.CopyFrom(jsonform.to_content(entry.arguments))
        effect.dispatched_at.FromMicroseconds(entry.intent.dispatched_at)
    return effect
