"""One attempt at a model call: take a target, reserve its worst case, ask the provider, settle."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from surerun_kernel.accounts import day_of
from surerun_kernel.clock import SECOND, Clock
from surerun_kernel.definitions.manifest import TenantView, binding_name
from surerun_kernel.definitions.models import Budget
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.refusals import Refusal, Secrets
from surerun_model_gateway import ledger, pricing
from surerun_model_gateway.calls import Call, Demand, Refused, Target
from surerun_model_gateway.ledger import Busy, CallKey, Charge, Earlier, Ledger, OverBudget, Reservation, Unknown
from surerun_model_gateway.pricing import FREE, Quote
from surerun_model_gateway.providers.abstract import ProviderError, Tokens
from surerun_model_gateway.rates import Permit, Rates
from surerun_model_gateway.routing import Router, is_targets_fault

RESERVE_SECONDS = 3
"""How long a public request waits for the ledger."""
BUSY_SECONDS = 10
"""How long a public request waits for calls in flight to give back what they do not spend."""
_MOST_UNSETTLED = 20_000


@dataclass(slots=True)
class Job:
    """Whose call it is, and where it may still go."""

    call: CallKey
    tenant: TenantView
    key_id: str
    route: list[Target]
    deadline: int = 0
    permit: Permit | None = None
    """Drawn at the first attempt, so that a request counts once however many targets it takes."""
    app: str = ""
    """This and the rest are for runs."""
    epoch: int = 0
    cost_limit: Decimal | None = None
    failed: Sequence[str] = ()
    record: Callable[["Outcome"], bytes] | None = None
    """Makes the response that a repeat of the call gets."""


class Outcome(NamedTuple):
    target: Target
    reservation: Reservation
    charge: Charge | Unknown
    error: ProviderError | Refused | None = None
    falls_back: bool = False
    """The next attempt should follow at once, and goes to another target."""


class Dispatcher:
    def __init__(self, book: Ledger, secrets: Secrets, router: Router, rates: Rates, clock: Clock) -> None:
        self.router = router
        self._ledger = book
        self._secrets = secrets
        self._rates = rates
        self._clock = clock
        self._settling: set[asyncio.Task[None]] = set()

    async def attempt(self, job: Job, call: Call) -> Outcome | Earlier:
        """Raises `Refused`, or what `Ledger.reserve` does, when nothing was dispatched."""
        first = job.permit is None
        if first and job.tenant.rate_limits:
            limits = (limit.definition for limit in job.tenant.rate_limits.values())
            job.permit = self._rates.admit(job.call.tenant, job.key_id, limits)
        held = None
        try:
            day = day_of(self._clock())
            budgets = _budgets(job, day)
            bounded = bool(budgets) or job.cost_limit is not None
            target, demand = await self._choose(job, call, bounded=bounded)
            if job.permit:
                job.permit.count(demand.prompt_bytes // 4)
            held = await self._reserve(job, target, demand, day, budgets)
        finally:
            if first and job.permit and (held is None or isinstance(held, Earlier)):
                job.permit.give_back()
        if isinstance(held, Earlier):
            return held
        reservation, limit = held
        outcome = Outcome(target, reservation, Unknown("interrupted"))
        try:
            outcome = await self._ask(job, call, outcome, demand, limit, bounded=bounded)
        finally:
            self._settle(reservation, outcome.charge, job.record and job.record(outcome))
        if job.permit and isinstance(outcome.charge, Charge):
            job.permit.count(outcome.charge.tokens.input + outcome.charge.tokens.output)
        return outcome

    async def drain(self) -> None:
        """Returns once the calls that have ended are in the ledger."""
        while self._settling:
            await asyncio.wait(self._settling)

    async def _choose(self, job: Job, call: Call, *, bounded: bool) -> tuple[Target, Demand]:
        """The best target that can take the call. If none can, the best one's reason is given."""
        reasons = []
        while job.route:
            target = self.router.take(job.call.tenant, job.route, job.failed)
            try:
                demand = call.demand(target)
                if bounded:
                    pricing.check_bounded(target, demand)
                if (variable := target.binding.api_key_env) and (
                    credential := job.tenant.models[binding_name(target.spec)].credentials.get(variable)
                ):
                    target.api_key = await self._secrets.reveal(job.call.tenant, credential)
                return target, demand
            except Refused as refused:
                reasons.append(refused)
            except Refusal as refusal:
                reasons.append(Refused(refusal.failure.code, refusal.failure.message))
        raise reasons[0]

    async def _reserve(
        self, job: Job, target: Target, demand: Demand, day: str, budgets: dict[str, Budget]
    ) -> tuple[Reservation, int] | Earlier:
        """Gives the output limit that was reserved for. Only a limit that the caller left open is ever lowered."""
        limits = {account: budget.limit_usd for account, budget in budgets.items()}
        if job.cost_limit is not None:
            limits[ledger.run_account(job.call.run)] = job.cost_limit
        quote, price, began = pricing.quote(target, demand), target.binding.price, self._clock()
        version = price.version if price else ""
        while True:
            if 0 < job.deadline <= self._clock():
                raise _past_deadline(job)
            reservation = Reservation(
                job.call, day, job.app, job.key_id, target.spec.name, version, quote.amount, job.cost_limit is not None
            )
            try:
                if job.app:
                    earlier = await self._ledger.reserve(reservation, job.epoch, limits)
                    return earlier or (reservation, quote.output_limit)
                await self._reserve_promptly(reservation, limits)
                return reservation, quote.output_limit
            except OverBudget as over:
                if demand.output_limit is not None or (smaller := quote.within(over.left)) is None:
                    raise _over_budget(job, quote, budgets.get(over.account)) from None
                quote = smaller
            except Busy as busy:
                if job.app or (waited := (self._clock() - began) / SECOND) >= BUSY_SECONDS:
                    raise Refused("budget_busy", str(busy), 1) from None
                await asyncio.sleep(min(0.02 + waited / 2, 0.5))

    async def _reserve_promptly(self, reservation: Reservation, limits: dict[str, Decimal]) -> None:
        if len(self._settling) >= _MOST_UNSETTLED:
            raise _no_ledger()
        try:
            async with asyncio.timeout(RESERVE_SECONDS):
                await self._ledger.reserve(reservation, 0, limits)
        except Busy:
            raise
        except (Unavailable, TimeoutError, asyncio.CancelledError) as error:
            # It may have been written all the same, and nothing will be dispatched for it.
            self._settle(reservation, Charge(FREE), None)
            if isinstance(error, asyncio.CancelledError):
                raise
            raise _no_ledger() from None

    async def _ask(
        self, job: Job, call: Call, unknown: Outcome, demand: Demand, limit: int, *, bounded: bool
    ) -> Outcome:
        target, reservation, price = unknown.target, unknown.reservation, unknown.target.binding.price
        asking = call.attempt(target, limit if bounded or demand.output_limit is not None else None)
        try:
            if job.deadline:
                async with asyncio.timeout((job.deadline - self._clock()) / SECOND):
                    reported = await asking
            else:
                reported = await asking
        except TimeoutError:
            if not job.deadline:
                raise
            return Outcome(target, reservation, Unknown("deadline_exceeded"), _past_deadline(job))
        except ProviderError as error:
            return self._failure(job, call, unknown, error)
        self.router.answered(job.call.tenant, target)
        tokens = reported or pricing.estimate(demand, call.answer_bytes, limit)
        return Outcome(target, reservation, Charge(pricing.cost(price, tokens), tokens, reported is None))

    def _failure(self, job: Job, call: Call, unknown: Outcome, error: ProviderError) -> Outcome:
        target, tokens, falls_back = unknown.target, error.tokens or Tokens(0, 0), False
        if is_targets_fault(error):
            self.router.failed(job.call.tenant, target)
            failures = job.failed.count(target.spec.name)
            falls_back = not call.begun and any(job.failed.count(other.spec.name) <= failures for other in job.route)
        known = error.tokens is not None or not error.maybe_billed
        charge = Charge(pricing.cost(target.binding.price, tokens), tokens) if known else Unknown(error.code)
        return Outcome(target, unknown.reservation, charge, error, falls_back)

    def _settle(self, reservation: Reservation, charge: Charge | Unknown, response: bytes | None) -> None:
        """In a task of its own, which neither delays the answer nor ends with a caller that leaves."""
        settling = asyncio.create_task(self._ledger.settle(reservation, charge, response))
        self._settling.add(settling)
        settling.add_done_callback(self._settling.discard)


def _budgets(job: Job, day: str) -> dict[str, Budget]:
    if not job.tenant.budgets:
        return {}
    accounts = ledger.shared_accounts(day, job.app, job.key_id)
    return ledger.budgets_for(accounts, day, (budget.definition for budget in job.tenant.budgets.values()))


def _over_budget(job: Job, quote: Quote, budget: Budget | None) -> Refused:
    if budget:
        what = f"budget `{budget.name}` (${format_money(budget.limit_usd)}, {budget.period})"
    else:
        what = f"the run's `limits.cost_usd` (${format_money(job.cost_limit or FREE)})"
    output_limit = "`limits.max_output_tokens`" if job.app else "the request's output limit"
    return Refused(
        "budget_exceeded",
        f"What is left of {what} does not cover this model call, which could cost up to"
        f" ${format_money(quote.amount)}. Raise the limit, or lower {output_limit}.",
    )


def _past_deadline(job: Job) -> Refused:
    whose = "run's deadline (its request's, or `limits.deadline`)" if job.app else "request's deadline"
    return Refused("deadline_exceeded", f"The {whose} passed before the model had answered.")


def _no_ledger() -> Refused:
    return Refused("unavailable", "The call's cost could not be reserved, so it was not made. Try again shortly.", 1)
