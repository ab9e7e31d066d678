"""Authorization. It fails closed: a call goes on only if every control was evaluated, and allows it."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from surerun import jsonform
from surerun_internal.v1.gateways_pb2 import InvokeRequest, InvokeResponse
from surerun_kernel import expressions
from surerun_kernel.definitions.policies import Cap, Policy, Rule
from surerun_kernel.definitions.tools import Read
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import SurerunError
from surerun_kernel.expressions import ExpressionError
from surerun_kernel.gateway.refusals import Refusal
from surerun_kernel.identity import Caller
from surerun_tool_gateway.denials import Unauthorized
from surerun_tool_gateway.targets import Target

logger = logging.getLogger(__name__)

Arguments = dict[str, Any]
Fetch = Callable[[Target, Arguments, dict[str, str]], Awaitable[InvokeResponse]]
"""Calls a read tool with these arguments and headers."""
Value = TypeVar("Value")

_DECIMAL = re.compile(r"\d{1,30}(\.\d{1,30})?", re.ASCII)
_STALE = "The record has changed since it was read. Read it again before you go on."


class Charge(NamedTuple):
    """What a call adds to a cap of its run. Only the journal can say whether it fits."""

    policy: Policy
    cap: Cap
    amount: Decimal

    @property
    def key(self) -> str:
        return f"{self.policy.name}/{self.cap.name}"

    def refusal(self) -> Unauthorized:
        cause = f"Adding {self.amount:f} would pass this run's cap of {format_money(self.cap.limit)}."
        return Unauthorized(self.cap.name, cause, message=self.cap.message, policy=self.policy)


@dataclass(slots=True)
class Grant:
    """Exactly what may be sent, and the obligations that come with it."""

    arguments: Arguments
    headers: dict[str, str] = field(default_factory=dict)
    approval_reasons: list[str] = field(default_factory=list)
    redact: list[str] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)
    revisions: list[str] = field(default_factory=list)
    answer: InvokeResponse | None = None
    """The call is a read that was itself one of its `reads`, and this is the answer that the rules saw."""


Authorize = Callable[[InvokeRequest, Target, Arguments, Fetch], Awaitable[Grant]]
"""A decision point, such as `authorize`."""


def without(arguments: Arguments, names: Iterable[str]) -> Arguments:
    """Whatever their case, since some backends read JSON that way."""
    dropped = {name.casefold() for name in names}
    return {name: value for name, value in arguments.items() if name.casefold() not in dropped}


def unbound(arguments: Arguments, target: Target) -> Arguments:
    return without(
        arguments, (name for spec in (target.spec, target.live) if spec.bind for name in spec.bind.arguments)
    )


def context(request: InvokeRequest, target: Target) -> dict[str, Any]:
    """The variables `caller` and `run`, which no model has a say in."""
    who, origin = request.identity, request.origin
    caller = {
        "subject": who.subject,
        "groups": list(who.groups),
        "attributes": jsonform.loads(who.attributes or "{}"),
        "actor": who.actor,
        "scopes": list(who.scopes),
    }
    run = {"tenant": origin.tenant, "app": target.manifest.app.name, "id": origin.run, "thread": request.thread}
    return {"caller": caller, "run": run}


def mapped(arguments: Mapping[str, str], variables: Mapping[str, Any]) -> Arguments:
    """Raises `ExpressionError`."""
    values = {name: expressions.evaluate(text, variables) for name, text in arguments.items()}
    try:
        jsonform.dumps(values)
    except ValueError as error:
        raise ExpressionError(f"the result is not JSON ({error})") from None
    return values


def parsed(result: str) -> Any:
    """A tool's result as expressions see it: its JSON, or else its text."""
    with suppress(ValueError):
        return jsonform.parse(result)
    return result


def readable(value: Value) -> Value:
    try:
        expressions.check_data(value)
    except ExpressionError as error:
        raise Unauthorized("unreadable_data", f"No rule can be evaluated: {error}.", decided=False) from None
    return value


async def failing_closed(deciding: Awaitable[object]) -> Grant:
    """A decision point that breaks has not decided. That refuses the call, where an error would stall its run."""
    try:
        grant = await deciding
    except (Refusal, SurerunError):
        raise
    except TimeoutError:
        raise Unauthorized("timeout", "No decision came in time.", decided=False) from None
    except Exception as error:
        if not isinstance(error, ConnectionError):
            logger.exception("authorization failed unexpectedly")
        raise Unauthorized("error", f"Deciding failed with {type(error).__name__}.", decided=False) from None
    if not isinstance(grant, Grant):
        raise Unauthorized("malformed", "The answer was no decision.", decided=False)
    return grant


async def authorize(request: InvokeRequest, target: Target, arguments: Arguments, fetch: Fetch) -> Grant:
    """Raises `Unauthorized`."""
    holder = Caller("", "", "", scopes=frozenset(request.identity.scopes))
    for scope in (target.spec.scope, target.live.scope):
        if scope and not holder.has(scope):
            raise Unauthorized("insufficient_scope", f"The key that started the run lacks the scope `{scope}`.")
    policies = [_policy(name, target) for name in dict.fromkeys(target.spec.policies + target.live.policies)]
    variables = readable(context(request, target))
    grant = _bind(target, arguments, variables)
    if "required" in (target.spec.approval, target.live.approval):
        grant.approval_reasons.append("The tool requires approval.")
    if policies:
        variables = {**variables, "tool": target.spec.name, "args": readable(grant.arguments)}
        reads = target.spec.reads | target.live.reads  # the policies are live, and so written for the live ones
        variables["reads"] = {name: await _read(read, target, variables, grant, fetch) for name, read in reads.items()}
    for policy in policies:
        parts: list[Rule | Cap] = [*policy.rules, *policy.caps]
        for part in parts:
            _apply(policy, part, variables, grant)
    return grant


def _policy(name: str, target: Target) -> Policy:
    if (binding := target.tenant.policies.get(name)) is None:
        raise Unauthorized("no_policy_for_tool", f"The tool names the policy `{name}`, which does not exist.")
    return binding.definition


def _merged(pinned: dict[str, Value], live: dict[str, Value]) -> dict[str, Value]:
    """Both must hold. Where they differ, neither is the stricter, and so the call is refused."""
    if differing := [name for name in pinned if live.get(name, pinned[name]) != pinned[name]]:
        cause = f"The tool's `bind` gives another `{differing[0]}` than when this run's release was made."
        raise Unauthorized("controls_changed", cause)
    return pinned | live


def _bind(target: Target, arguments: Arguments, variables: Mapping[str, Any]) -> Grant:
    values: Arguments = {}
    headers: dict[str, str] = {}
    pinned, live = target.spec.bind, target.live.bind
    for bind in filter(None, [pinned] if pinned == live else [pinned, live]):
        values = _merged(values, {name: _of_caller(text, variables) for name, text in bind.arguments.items()})
        headers = _merged(headers, {name: _header(text, variables) for name, text in bind.headers.items()})
    return Grant(unbound(arguments, target) | values, headers)


def _of_caller(text: str, variables: Mapping[str, Any]) -> Any:
    """An empty value is as bad as none, since many backends take it to mean everyone."""
    try:
        value = mapped({"": text}, {"caller": variables["caller"], "run": variables["run"]})[""]
    except ExpressionError as error:
        raise Unauthorized("identity_missing", f"`{text}` cannot be bound: {error}.") from None
    if value in (None, "", [], {}):
        raise Unauthorized("identity_missing", f"`{text}` cannot be bound: it is empty for this caller.")
    return value


def _header(text: str, variables: Mapping[str, Any]) -> str:
    value = _of_caller(text, variables)
    header = value if isinstance(value, str) else jsonform.dumps(value)
    if not header.isprintable() or header != header.strip():
        raise Unauthorized("identity_missing", f"`{text}` cannot be bound: a header could not carry it as it is.")
    return header


async def _read(read: Read, target: Target, variables: Mapping[str, Any], grant: Grant, fetch: Fetch) -> Any:
    """It is the gateway's own call, so the tool's `bind` holds, and its policies do not."""
    source = target.supporting(read.tool)
    if source is None or source.writes:
        raise Unauthorized("read_invalid", f"`reads` needs `{read.tool}` to have `effect: read`.", decided=False)
    try:
        asked = _bind(source, mapped(read.arguments, variables), variables)
    except ExpressionError as error:
        raise Unauthorized("read_invalid", f"The arguments for `{read.tool}`: {error}.", decided=False) from None
    response = await fetch(source, asked.arguments, asked.headers)
    if response.HasField("failure"):
        # To the model, a record that does not exist must look like one that is somebody else's.
        failure = response.failure
        refusal = Unauthorized("read_failed", failure.message, decided=not failure.retryable)
        refusal.failure.retryable, refusal.failure.retry_after_seconds = failure.retryable, failure.retry_after_seconds
        raise refusal
    if (read.tool, jsonform.dumps(asked.arguments)) == (target.spec.name, jsonform.dumps(grant.arguments)):
        grant.answer = response
    return readable(parsed(response.result))


def _apply(policy: Policy, part: Rule | Cap, variables: Mapping[str, Any], grant: Grant) -> None:
    try:
        if part.when and not _holds(part.when, variables):
            return
        if isinstance(part, Rule):
            _apply_rule(policy, part, variables, grant)
        else:
            grant.charges.append(Charge(policy, part, _amount(part.total, variables) if part.total else Decimal(1)))
    except ExpressionError as error:
        cause = f"`{part.name}` cannot be evaluated: {error}."
        raise Unauthorized(part.name, cause, decided=False, policy=policy) from None


def _apply_rule(policy: Policy, rule: Rule, variables: Mapping[str, Any], grant: Grant) -> None:
    def denial(cause: str, otherwise: str = "") -> Unauthorized:
        return Unauthorized(rule.name, cause, message=rule.message or otherwise, policy=policy)

    if rule.require and not _holds(rule.require, variables):
        raise denial(f"`{rule.require}` is false.")
    if (most := rule.maximum_amount) and (amount := _amount(most.of, variables)) > most.limit:
        raise denial(f"`{most.of}` is {amount:f}, and may be at most {format_money(most.limit)}.")
    if revision := rule.current_revision:
        now = _revision(revision.now, variables)
        if revision.seen and (seen := _revision(revision.seen, variables)) != now:
            raise denial(f"The call is based on revision {seen[:100]}, and the current one is {now[:100]}.", _STALE)
        grant.revisions.append(f"{policy.name}/{rule.name}={now}")
    if rule.approval == "required":
        grant.approval_reasons.append(rule.message or f"Rule `{rule.name}` of policy `{policy.name}` requires it.")
    grant.redact += rule.redact


def _holds(text: str, variables: Mapping[str, Any]) -> bool:
    if not isinstance(value := expressions.evaluate(text, variables), bool):
        raise ExpressionError(f"`{text}` is neither true nor false")
    return value


def _amount(text: str, variables: Mapping[str, Any]) -> Decimal:
    """A number counts as the decimal that is sent for it. A negative one would make room under a cap."""
    value = expressions.evaluate(text, variables)
    if type(value) in (int, float) or (isinstance(value, str) and _DECIMAL.fullmatch(value)):
        amount = Decimal(str(value))
        if amount.is_finite() and amount >= 0:
            return amount
    raise ExpressionError(f"`{text}` is not an amount of zero or more")


def _revision(text: str, variables: Mapping[str, Any]) -> str:
    if type(value := expressions.evaluate(text, variables)) not in (int, float, str) or value == "":
        raise ExpressionError(f"`{text}` is not a revision, which is a number or text")
    return str(value)
