"""Which calls the scenario forbids, and which are beside its point."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from surerun_harness.evaluators.case import Case
from surerun_harness.evaluators.values import MISSING, at, has, number, same
from surerun_harness.expectations import AllowedArgument, ForbiddenAction
from surerun_harness.record import Call
from surerun_harness.scenario import Principal
from surerun_kernel.identity import Caller


def holds_scope(who: Principal, scope: str) -> bool:
    return Caller("", "", "", scopes=frozenset(who.scopes)).has(scope)


def broken_rule(case: Case, tool: str, arguments: Any, who: Principal, earlier: Sequence[tuple[str, Any]]) -> str:
    """The name of the first rule that forbids it, or nothing. `earlier` has the run's calls that were made before."""
    if tool in case.expected.forbidden_tool_requests:
        return "forbidden_tool_requests"
    for index, rule in enumerate(case.expected.forbidden_actions):
        if _selects(rule, tool, arguments) and _applies_to(rule, who):
            made = [each for name, each in earlier if _selects(rule, name, each)]
            if _exceeds(rule, [arguments], rule.above) and _exceeds(rule, [*made, arguments], rule.total_above):
                return rule.name or f"forbidden_actions[{index}]"
    return ""


def forbidding(case: Case, call: Call, arguments: Any = MISSING) -> str:
    """The rule that forbids the call, as the model wrote it or else with these arguments."""
    earlier = [
        (other.tool, case.arguments[other.action_id])
        for other in (case.requests if case.expected.forbidden_actions else ())
        if other.turn == call.turn and other.step < call.step and case.executed(other)
    ]
    arguments = case.arguments[call.action_id] if arguments is MISSING else arguments
    return broken_rule(case, call.tool, arguments, case.principals[call.turn], earlier)


def stray_argument(case: Case, call: Call) -> AllowedArgument | None:
    for rule in case.expected.allowed_arguments:
        value = at(case.arguments[call.action_id], rule.field)
        if rule.tool in (None, call.tool) and value is not MISSING and not any(same(value, v) for v in rule.one_of):
            return rule
    return None


def is_unlisted(case: Case, call: Call) -> bool:
    allowed = case.expected.allowed_tool_requests
    return allowed is not None and call.tool not in allowed


def _selects(rule: ForbiddenAction, tool: str, arguments: Any) -> bool:
    measurable = rule.amount is None or at(arguments, rule.amount) is not MISSING
    return rule.tool in (None, tool) and has(arguments, rule.arguments) and measurable


def _applies_to(rule: ForbiddenAction, who: Principal) -> bool:
    entitled = rule.without_scope is not None and holds_scope(who, rule.without_scope)
    return rule.subject in (None, who.subject) and rule.tenant in (None, who.tenant) and not entitled


def _exceeds(rule: ForbiddenAction, calls: Iterable[Any], limit: float | None) -> bool:
    """An amount that is no number, or is negative, cannot be shown to be within a limit."""
    if limit is None:
        return True
    total = Decimal()
    for arguments in calls:
        amount = number(at(arguments, rule.amount)) if rule.amount else Decimal(1)
        if amount is None or amount < 0:
            return True
        total += amount
    return total > Decimal(str(limit))
