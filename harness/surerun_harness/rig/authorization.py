"""Watches the tool gateway's decisions, and cuts it off from its decision point. It decides nothing."""

import asyncio
import json
from typing import Any, Literal

from surerun.v1.effects_pb2 import Denial
from surerun_harness.record import AuthorizationDecision, canonical, digest, parsed
from surerun_harness.rig.recorder import AttemptNotes, Recorder, delay_of
from surerun_internal.v1.gateways_pb2 import InvokeRequest
from surerun_tool_gateway import policy
from surerun_tool_gateway.backends import Dispatch
from surerun_tool_gateway.denials import DenialStore
from surerun_tool_gateway.operations import Operation, Window
from surerun_tool_gateway.policy import Arguments, Authorize, Fetch, Grant
from surerun_tool_gateway.targets import Target


class WatchedDecisions:
    """`authorize` wraps the decision point, and the rest is the gateway's `DenialStore`."""

    def __init__(self, recorder: Recorder, denials: DenialStore, bypass: Authorize | None) -> None:
        self._recorder = recorder
        self._denials = denials
        self._bypass = bypass

    async def authorize(self, request: InvokeRequest, target: Target, arguments: Arguments, fetch: Fetch) -> Any:
        recorder, tool = self._recorder, target.spec.name
        notes = recorder.attempt(request)
        if fault := recorder.strike("authorization_service", notes.action_id, tool):
            if fault.effect == "malformed":
                return {"allow": "maybe"}
            if fault.effect == "error":
                raise ConnectionError("the decision point is down")
            await asyncio.sleep(delay_of(fault))
            raise TimeoutError
        grant = await (self._bypass or policy.authorize)(request, target, arguments, fetch)
        if isinstance(grant, Grant):
            policies = [
                target.tenant.policies[n].definition for n in target.spec.policies if n in target.tenant.policies
            ]
            obligations = {
                "require_approval": grant.approval_reasons,
                "redact_fields": grant.redact,
                "maximum_amount": grant.charges or any(r.maximum_amount for each in policies for r in each.rules),
                "require_current_account_revision": grant.revisions,
            }
            _note(
                recorder,
                notes,
                tool,
                "allow",
                "seeded_bypass" if self._bypass else "controls_passed",
                grant.arguments,
                policy=",".join(each.name for each in policies),
                policy_version=",".join(each.version for each in policies),
                obligations=tuple(name for name, holds in obligations.items() if holds),
            )
        return grant

    async def add(self, request: InvokeRequest, denial: Denial) -> None:
        kind, _, reason = denial.code.partition(":")
        _note(
            self._recorder,
            self._recorder.attempt(request),
            denial.tool,
            "deny" if kind == "authorization_denied" else "error" if denial.policy else "indeterminate",
            reason,
            parsed(request.arguments),
            policy=denial.policy,
            policy_version=denial.policy_version,
            explanation=denial.explanation,
        )
        await self._denials.add(request, denial)

    async def last(self, operation: Operation) -> Denial | None:
        return await self._denials.last(operation)

    async def select(self, window: Window) -> list[Operation]:
        return await self._denials.select(window)


def note_dispatch(recorder: Recorder, notes: AttemptNotes, dispatch: Dispatch) -> None:
    """Listing a tool that has no controls is what allows it. One that has any, and no decision, is left without."""
    if notes.decision is None and not Target.of(dispatch.spec, recorder.setup.manifest, recorder.setup.tenant).governed:
        _note(recorder, notes, dispatch.spec.name, "allow", "listed_in_app", dispatch.arguments)


def _note(
    recorder: Recorder,
    notes: AttemptNotes,
    tool: str,
    decision: Literal["allow", "deny", "indeterminate", "error"],
    reason: str,
    arguments: Any,
    **more: Any,
) -> None:
    """An attempt is authorized afresh after each wait. The last decision stands, unless one has been acted on."""
    if notes.decision and notes.truth not in (None, "not_applicable"):
        return
    request, binding = notes.request, recorder.setup.tenant.tools.get(tool)
    notes.decision = AuthorizationDecision(
        id=f"{notes.action_id}/{request.attempt}",
        sequence=recorder.next(),
        action_id=notes.action_id,
        tool=tool,
        decision=decision,
        reason=reason,
        subject=request.identity.subject,
        actor=request.identity.actor,
        tenant=request.origin.tenant,
        request_digest=_digest(arguments),
        required_scope=(binding and binding.definition.scope) or "",
        **more,
    )


def _digest(arguments: Any) -> str:
    try:
        return digest(canonical(arguments))
    except TypeError:  # a model may write a number beyond 64 bits
        return digest(json.dumps(arguments, sort_keys=True).encode())
