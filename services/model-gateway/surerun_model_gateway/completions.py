"""A model call from end to end: authorize, reserve the worst case, dispatch, settle."""

import asyncio
import logging
from collections.abc import Callable, Mapping

import orjson
from cachetools import LRUCache

from surerun_internal.v1.gateways_pb2 import CompleteRequest, CompleteResponse, Failure
from surerun_kernel.accounts import day_of
from surerun_kernel.authority import Authority
from surerun_kernel.batching import Flights
from surerun_kernel.clock import Clock
from surerun_kernel.definitions.manifest import Manifest, TenantView, binding_name
from surerun_kernel.definitions.models import Budget
from surerun_kernel.definitions.values import format_money
from surerun_kernel.gateway.refusals import Refusal, Secrets, check_key
from surerun_model_gateway import ledger
from surerun_model_gateway.ledger import CallKey, Charge, Ledger, OverBudget, Reservation
from surerun_model_gateway.providers.abstract import Prompt, Provider, ProviderError, Tokens, encode_tools

logger = logging.getLogger(__name__)

Emit = Callable[[CompleteResponse], None]

_LOST = Failure(
    code="attempt_lost",
    message="The model gateway stopped during this attempt, and its worst-case cost is pending.",
    retryable=True,
)


class Completions:
    """A call outlives its caller, so that its answer is there for whoever takes the run over."""

    def __init__(
        self, authority: Authority, book: Ledger, secrets: Secrets, providers: Mapping[str, Provider], clock: Clock
    ) -> None:
        self._authority = authority
        self._ledger = book
        self._secrets = secrets
        self._providers = providers
        self._clock = clock
        self._calls: Flights[tuple[CallKey, int], CompleteResponse] = Flights()
        self._settling: set[asyncio.Task[None]] = set()
        self._encoded_tools: LRUCache[str, bytes] = LRUCache(4096)

    async def complete(self, request: CompleteRequest, emit: Emit) -> CompleteResponse:
        origin = request.origin
        call = CallKey(origin.tenant, origin.run, request.step, request.attempt)
        return await self._calls.join((call, origin.epoch), lambda: self._complete(call, request, emit))

    async def drain(self) -> None:
        await self._calls.landed()
        await asyncio.gather(*self._settling)

    async def _complete(self, call: CallKey, request: CompleteRequest, emit: Emit) -> CompleteResponse:
        origin = request.origin
        tenant = await self._authority.tenant(call.tenant, origin.tenant_version)
        manifest = await self._authority.manifest(call.tenant, origin.release)
        try:
            check_key(origin, tenant)
            prompt = await self._prompt(request, manifest, tenant)
            limits = manifest.app.limits
            worst = ledger.worst_case(len(prompt.messages) + len(prompt.tools), limits.max_output_tokens)
            reservation = Reservation(
                call,
                day_of(self._clock()),
                manifest.app.name,
                origin.key_id,
                manifest.model.name,
                ledger.cost(prompt.binding.price, worst),
                counts_for_run=limits.cost_usd is not None,
            )
            earlier = await self._reserve(reservation, origin.epoch, manifest, tenant, prompt)
        except Refusal as refusal:
            return CompleteResponse(failure=refusal.failure)
        if earlier:
            return (
                CompleteResponse.FromString(earlier.response) if earlier.response else CompleteResponse(failure=_LOST)
            )
        started_at = self._clock()
        response, charge = await self._dispatch(prompt, emit)
        response.started_at = started_at
        settling = asyncio.create_task(self._ledger.settle(reservation, charge, response.SerializeToString()))
        self._settling.add(settling)
        settling.add_done_callback(self._settling.discard)
        return response

    async def _prompt(self, request: CompleteRequest, manifest: Manifest, tenant: TenantView) -> Prompt:
        binding = tenant.models[binding_name(manifest.model)]
        credential = binding.credentials.get(binding.definition.api_key_env or "")
        api_key = await self._secrets.reveal(request.origin.tenant, credential) if credential else None
        tools = self._tools_of(request.origin.release, manifest) if request.offer_tools else b""
        limit = manifest.app.limits.max_output_tokens
        return Prompt(manifest.model, binding.definition, api_key, request.messages, tools, limit)

    def _tools_of(self, release: str, manifest: Manifest) -> bytes:
        if (tools := self._encoded_tools.get(release)) is None:
            tools = self._encoded_tools[release] = orjson.dumps(encode_tools(list(manifest.tools.values())))
        return tools

    async def _reserve(
        self, reservation: Reservation, epoch: int, manifest: Manifest, tenant: TenantView, prompt: Prompt
    ) -> ledger.Earlier | None:
        budgets = ledger.budgets_for(reservation, (budget.definition for budget in tenant.budgets.values()))
        limits = {account: budget.limit_usd for account, budget in budgets.items()}
        if reservation.run_account and manifest.app.limits.cost_usd is not None:
            limits[reservation.run_account] = manifest.app.limits.cost_usd
        if limits and prompt.binding.price is None:
            raise Refusal(
                "model_unpriced",
                f"Model `{reservation.model}` has no price, so no budget or cost limit could bound it. Add `price`.",
            )
        try:
            return await self._ledger.reserve(reservation, epoch, limits)
        except OverBudget as over:
            raise _over_budget(reservation, budgets.get(over.account), manifest) from None

    async def _dispatch(self, prompt: Prompt, emit: Emit) -> tuple[CompleteResponse, Charge | None]:
        """The charge is None when nobody can tell what the provider will bill."""
        provider = self._providers[prompt.spec.provider]
        try:
            completion = await provider.complete(prompt, lambda text: emit(CompleteResponse(delta=text)))
        except ProviderError as error:
            failure = Failure(
                code=error.code, message=str(error), retryable=error.retryable, retry_after_seconds=error.retry_after
            )
            response = CompleteResponse(message=error.partial, failure=failure)
            if error.tokens is None and error.maybe_billed:
                return response, None
            return _charged(response, prompt, error.tokens or Tokens(0, 0), estimated=False)
        except Exception:
            logger.exception("provider %s failed unexpectedly", prompt.spec.provider)
            return CompleteResponse(failure=Failure(code="internal", message="The model gateway met an error.")), None
        tokens = completion.tokens or ledger.estimate(
            len(prompt.messages) + len(prompt.tools), len(completion.message), prompt.max_output_tokens
        )
        response = CompleteResponse(message=completion.message, finish_reason=completion.finish_reason)
        return _charged(response, prompt, tokens, estimated=completion.tokens is None)


def _charged(
    response: CompleteResponse, prompt: Prompt, tokens: Tokens, *, estimated: bool
) -> tuple[CompleteResponse, Charge]:
    cost = ledger.cost(prompt.binding.price, tokens)
    response.input_tokens, response.output_tokens, response.cost_usd = *tokens[:2], format_money(cost)
    return response, Charge(cost, tokens, estimated)


def _over_budget(reservation: Reservation, budget: Budget | None, manifest: Manifest) -> Refusal:
    if budget:
        what = f"What is left of budget `{budget.name}` (${format_money(budget.limit_usd)}, {budget.period})"
    else:
        limit = format_money(manifest.app.limits.cost_usd or ledger.FREE)
        what = f"What is left of the run's `limits.cost_usd` (${limit})"
    return Refusal(
        "budget_exceeded",
        f"{what} does not cover this model call, which could cost up to ${format_money(reservation.amount)}."
        " Raise the limit, or lower `limits.max_output_tokens`.",
    )
