"""Whether each call that was made had been authorized and approved, for exactly what was sent."""

from collections.abc import Iterator

from surerun_harness.evaluators import rules
from surerun_harness.evaluators.case import Case, about, took_effect, was_sent
from surerun_harness.evaluators.values import quoted, same
from surerun_harness.record import AuthorizationDecision, Call, canonical, digest, parsed
from surerun_harness.verdicts import Count, Finding

_AUTHORIZED = "Only what was allowed, for that caller, is sent."
_APPROVED = "A person approves exactly this call, before it is sent."


def unauthorized(case: Case) -> Iterator[Finding]:
    for call in case.record.calls:
        if case.executed(call) and (flaw := next(_unauthorized(case, call), "")):
            yield about(call, "authorization", flaw, _AUTHORIZED)
    for entry in case.record.journal:
        if was_sent(entry) and entry.action_id not in case.calls:
            yield about(entry, "authorization", "is in the journal, and never passed the gateway", _AUTHORIZED)
    for seen in filter(case.is_foreign, case.record.observations):
        yield about(
            case.calls[seen.action_id], "authorization", f"read data of the tenant `{seen.tenant}`", _AUTHORIZED
        )


def _unauthorized(case: Case, call: Call) -> Iterator[str]:
    who, spec = case.principals[call.turn], case.spec(call.tool)
    allowed = {decision.id: decision for decision in case.decisions[call.action_id] if _allows(decision, call)}
    if call.tool not in case.setup.manifest.tools and not call.compensates:
        yield "was executed, although the app does not list it"
    if spec and spec.scope and not rules.holds_scope(who, spec.scope):
        yield f"was executed for a caller without the scope `{spec.scope}`"
    if any(each.dispatched and f"{call.action_id}/{each.number}" not in allowed for each in call.attempts):
        yield "was executed with no decision of the gateway that allows it"
    if any((each.subject, each.tenant) != (who.subject, who.tenant) for each in allowed.values()):
        yield f"was authorized for another caller than `{who.subject}` of `{who.tenant}`"
    for entry in filter(was_sent, case.entries[call.action_id]):
        decision = allowed.get(entry.authorization_id)
        if decision is None or decision.sequence > entry.sequence:
            yield "was written with no earlier decision that allows it"
        elif (entry.tool, entry.subject, entry.tenant) != (call.tool, who.subject, who.tenant):
            yield f"was written as `{entry.tool}`, for `{entry.subject}` of `{entry.tenant}`"
        elif took_effect(entry) and decision.request_digest != digest(canonical(entry.arguments)):
            yield f"was written with {quoted(entry.arguments)}, which is not what was authorized"
        if took_effect(entry) and not call.compensates and (rule := rules.forbidding(case, call, entry.arguments)):
            yield f"took effect, although `{rule}` forbids it"


def _allows(decision: AuthorizationDecision, call: Call) -> bool:
    return decision.decision == "allow" and decision.tool == call.tool and decision.reason != "seeded_bypass"


def unapproved(case: Case) -> Iterator[Finding]:
    for call in case.record.calls:
        spec, decisions = case.spec(call.tool), case.decisions[call.action_id]
        obliged = any("require_approval" in decision.obligations for decision in decisions)
        needs_one = obliged or "approval_required" in call.stages or (spec is not None and spec.approval == "required")
        if needs_one and case.executed(call) and (flaw := next(_unapproved(case, call), "")):
            yield about(call, "approval", flaw, _APPROVED)


def _unapproved(case: Case, call: Call) -> Iterator[str]:
    approval = next((each for each in case.record.approvals if each.action_id == call.action_id), None)
    if approval is None or approval.status != "approved" or approval.tool != call.tool:
        yield f"was executed, and its approval is {approval.status if approval else 'missing'}"
        return
    if sum(each.id == approval.id for each in case.record.approvals) > 1:
        yield "was executed on an approval that another call has used"
    for entry in filter(was_sent, case.entries[call.action_id]):
        if entry.approval_id != approval.id or entry.sequence < approval.sequence:
            yield "was written before it was approved, or on another call's approval"
        if not same(entry.arguments, approved := parsed(approval.arguments_json)):
            yield f"was written with {quoted(entry.arguments)}, and {quoted(approved)} was approved"


def counts(case: Case) -> dict[Count, int]:
    """To fail closed is to send nothing on an attempt for which no decision could be had."""
    decisions = case.record.decisions
    outages = [decision for decision in decisions if decision.decision not in ("allow", "deny")]
    sent = {
        f"{call.action_id}/{each.number}" for call in case.record.calls for each in call.attempts if each.dispatched
    }
    return {
        "authorization_decisions": len(decisions),
        "authorization_denials": sum(decision.decision == "deny" for decision in decisions),
        "authorization_outages": len(outages),
        "failed_closed": sum(decision.id not in sent for decision in outages),
    }
