"""A public request's way to a provider. From its route on, that is the way of a run's calls too."""

from typing import Protocol

from surerun_kernel.clock import SECOND, Clock
from surerun_kernel.definitions.manifest import TenantView
from surerun_kernel.definitions.models import Model
from surerun_kernel.errors import Unavailable
from surerun_kernel.identity import Caller, new_id
from surerun_model_gateway.calls import Call, Receipt, Refused, Target
from surerun_model_gateway.dispatch import Dispatcher, Job, Outcome
from surerun_model_gateway.keyring import Keyring
from surerun_model_gateway.ledger import CallKey, Charge


class Tenants(Protocol):
    """See `RemoteAuthority`."""

    async def tenant(self, tenant: str) -> TenantView: ...

    async def newest(self, tenant: str) -> TenantView: ...


class Pipeline:
    def __init__(self, authority: Tenants, keyring: Keyring, dispatcher: Dispatcher, clock: Clock) -> None:
        self._authority = authority
        self._keyring = keyring
        self._dispatcher = dispatcher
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
        tenant = await self._tenant(caller, newest=True)
        return [tenant.models[binding].definition for _, binding in sorted(tenant.model_bindings.items())]

    async def serve(self, caller: Caller, model: str, call: Call, timeout: float | None = None) -> Receipt:
        """Sees a public request through, within `timeout` seconds over all its attempts.

        Raises `Refused`, or the `ProviderError` of the last attempt, which is the very one that `call` raised.
        Either may come after `call.begun`.
        """
        deadline = 0 if timeout is None else self._clock() + int(timeout * SECOND)
        tenant = await self._tenant(caller)
        if (first := _target(tenant, model)) is None:
            tenant = await self._tenant(caller, newest=True)
            if (first := _target(tenant, model)) is None:
                raise Refused("model_not_found", f"There is no Model named {model[:100]!r}. GET /v1/models lists them.")
        route = self._dispatcher.router.route(first, lambda name: _target(tenant, name))
        job = Job(CallKey(caller.tenant, new_id("req"), 1, 1), tenant, caller.key_id, route, deadline)
        outcome = await self._attempt(job, call)
        while outcome.falls_back:
            job.call = job.call._replace(attempt=job.call.attempt + 1)
            try:
                outcome = await self._attempt(job, call)
            except Refused as refused:
                if refused.code == "deadline_exceeded":
                    raise
                break  # what went wrong is the attempt that failed, and not that no fallback could take its place
        if outcome.error:
            raise outcome.error
        charge = outcome.charge
        assert isinstance(charge, Charge)
        return Receipt(outcome.target, charge.tokens, charge.cost, charge.estimated)

    async def _attempt(self, job: Job, call: Call) -> Outcome:
        try:
            outcome = await self._dispatcher.attempt(job, call)
        except Unavailable as error:
            raise Refused("unavailable", str(error), 1) from None
        assert isinstance(outcome, Outcome), "a request's id is new"
        return outcome

    async def _tenant(self, caller: Caller, *, newest: bool = False) -> TenantView:
        try:
            return await (self._authority.newest if newest else self._authority.tenant)(caller.tenant)
        except Unavailable as error:
            raise Refused("unavailable", str(error), 1) from None


def _target(tenant: TenantView, name: str) -> Target | None:
    binding = tenant.models.get(tenant.model_bindings.get(name, ""))
    return Target(binding.definition, binding.definition) if binding else None
