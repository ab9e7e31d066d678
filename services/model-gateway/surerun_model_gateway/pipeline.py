"""The one way to a provider: authenticate, resolve the Model, limit the rate, route, reserve, dispatch, settle."""

import asyncio

from surerun_kernel.accounts import day_of
from surerun_kernel.authority import Authority
from surerun_kernel.clock import Clock
from surerun_kernel.definitions.manifest import TenantView
from surerun_kernel.definitions.models import Model
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.refusals import Secrets
from surerun_kernel.identity import Caller, new_id
from surerun_model_gateway import ledger
from surerun_model_gateway.calls import Call, Receipt, Refused, Target
from surerun_model_gateway.keyring import Keyring
from surerun_model_gateway.ledger import CallKey, Charge, Ledger, OverBudget, Reservation
from surerun_model_gateway.providers.abstract import ProviderError, Tokens


class Pipeline:
    def __init__(self, authority: Authority, keyring: Keyring, book: Ledger, secrets: Secrets, clock: Clock) -> None:
        self._authority = authority
        self._keyring = keyring
        self._ledger = book
        self._secrets = secrets
        self._clock = clock

    async def authenticate(self, key: str) -> Caller:
        """Raises `Refused`. Every key of a tenant may call its models."""
        try:
            caller = await self._keyring.holder(key) if key else None
        except Unavailable as error:
            raise Refused("unavailable", str(error), 1) from None
        if caller is None:
            raise Refused(
                "unauthenticated", "Send a tenant's key that has not been revoked. `surerun key create` makes one."
            )
        return caller

    async def models(self, caller: Caller) -> list[Model]:
        """The tenant's Models, by name. Raises `Refused`."""
        tenant = await self._tenant(caller)
        return [tenant.models[binding].definition for _, binding in sorted(tenant.model_bindings.items())]

    async def serve(self, caller: Caller, model: str, call: Call, timeout: float | None = None) -> Receipt:
        """Sees a public request through, within `timeout` seconds over all its attempts.

        Raises `Refused`, or the `ProviderError` of the last attempt, which is the very one that `call` raised.
        Either may come after `call.begun`.
        """
        tenant = await self._tenant(caller)
        if (binding := tenant.models.get(tenant.model_bindings.get(model, ""))) is None:
            raise Refused("model_not_found", f"There is no Model named {model[:100]!r}. GET /v1/models lists them.")
        target = Target(binding.definition, binding.definition)
        if credential := binding.credentials.get(target.binding.api_key_env or ""):
            target.api_key = await self._secrets.reveal(caller.tenant, credential)
        demand, price = call.demand(target), target.binding.price
        limit = 4096 if demand.output_limit is None else demand.output_limit
        worst = ledger.cost(price, ledger.worst_case(demand.prompt_bytes, limit * demand.choices))
        key = CallKey(caller.tenant, new_id("req"), 0, 0)
        reservation = Reservation(key, day_of(self._clock()), "", caller.key_id, model, worst, counts_for_run=False)
        budgets = ledger.budgets_for(reservation, (budget.definition for budget in tenant.budgets.values()))
        try:
            await self._ledger.reserve(reservation, 0, {name: budget.limit_usd for name, budget in budgets.items()})
        except OverBudget:
            raise Refused("budget_exceeded", "What is left of a budget does not cover this call.") from None
        except Unavailable as error:
            raise Refused("budget_busy", str(error), 1) from None
        charge = None
        try:
            async with asyncio.timeout(timeout):
                reported = await call.attempt(target, limit if budgets else demand.output_limit)
            tokens = reported or ledger.estimate(demand.prompt_bytes, call.answer_bytes, limit)
            charge = Charge(ledger.cost(price, tokens), tokens, reported is None)
        except ProviderError as error:
            if error.tokens or not error.maybe_billed:
                tokens = error.tokens or Tokens(0, 0)
                charge = Charge(ledger.cost(price, tokens), tokens)
            raise
        except TimeoutError:
            raise Refused("deadline_exceeded", "The request's deadline passed.") from None
        finally:
            await self._ledger.settle(reservation, charge, None)
        return Receipt(target, tokens, charge.cost, charge.estimated)

    async def _tenant(self, caller: Caller) -> TenantView:
        try:
            return await self._authority.tenant(caller.tenant)
        except Unavailable as error:
            raise Refused("unavailable", str(error), 1) from None
