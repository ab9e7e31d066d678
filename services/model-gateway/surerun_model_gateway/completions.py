"""A run's model calls. Each attempt goes to one Model, so the run's log shows every fallback and its cost."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import orjson
from cachetools import LRUCache

from surerun_internal.v1.gateways_pb2 import CompleteRequest, CompleteResponse, Failure
from surerun_kernel.authority import Authority
from surerun_kernel.batching import Flights
from surerun_kernel.clock import Clock
from surerun_kernel.definitions.manifest import Manifest, TenantView, binding_name
from surerun_kernel.definitions.models import ModelSpec
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.refusals import Refusal, check_key
from surerun_model_gateway.calls import Call, Demand, Refused, Target
from surerun_model_gateway.dispatch import Dispatcher, Job, Outcome
from surerun_model_gateway.ledger import CallKey, Charge, Earlier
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
        self, authority: Authority, dispatcher: Dispatcher, providers: Mapping[str, Provider], clock: Clock
    ) -> None:
        self._authority = authority
        self._dispatcher = dispatcher
        self._providers = providers
        self._clock = clock
        self._calls: Flights[tuple[CallKey, int], CompleteResponse] = Flights()
        self._encoded_tools: LRUCache[str, bytes] = LRUCache(4096)

    async def complete(self, request: CompleteRequest, emit: Emit) -> CompleteResponse:
        origin = request.origin
        call = CallKey(origin.tenant, origin.run, request.step, request.attempt)
        return await self._calls.join((call, origin.epoch), lambda: self._complete(call, request, emit))

    async def drain(self) -> None:
        await self._calls.landed()
        await self._dispatcher.drain()

    async def _complete(self, call: CallKey, request: CompleteRequest, emit: Emit) -> CompleteResponse:
        origin = request.origin
        tenant = await self._authority.tenant(call.tenant, origin.tenant_version)
        manifest = await self._authority.manifest(call.tenant, origin.release)
        app = manifest.app
        tools = self._tools_of(origin.release, manifest) if request.offer_tools else b""
        turn = _Turn(self._providers, self._clock, emit, request.messages, tools, app.limits.max_output_tokens)
        route = self._dispatcher.router.route(
            _target(tenant, manifest.model), lambda name: _target(tenant, manifest.alternates[name])
        )
        job = Job(
            call,
            tenant,
            origin.key_id,
            route,
            request.deadline,
            app=app.name,
            epoch=origin.epoch,
            cost_limit=app.limits.cost_usd,
            failed=request.failed_models[:],
            record=turn.record,
        )
        try:
            check_key(origin, tenant)
            outcome = await self._dispatcher.attempt(job, turn)
        except Refusal as refusal:
            return CompleteResponse(failure=refusal.failure)
        except Refused as refused:
            if refused.retry_after:  # waiting for its turn costs a run no attempt
                raise Unavailable(str(refused)) from None
            return CompleteResponse(failure=Failure(code=refused.code, message=str(refused)))
        return _repeat(outcome) if isinstance(outcome, Earlier) else turn.response

    def _tools_of(self, release: str, manifest: Manifest) -> bytes:
        if (tools := self._encoded_tools.get(release)) is None:
            tools = self._encoded_tools[release] = orjson.dumps(encode_tools(list(manifest.tools.values())))
        return tools


@dataclass
class _Turn(Call):
    providers: Mapping[str, Provider]
    clock: Clock
    emit: Emit
    messages: bytes
    tools: bytes
    output_limit: int
    response: CompleteResponse = field(default_factory=CompleteResponse)

    def demand(self, target: Target) -> Demand:
        size = len(self.messages) + len(self.tools)
        return Demand(size, self.output_limit, writes_cache=target.spec.provider == "anthropic")

    async def attempt(self, target: Target, output_limit: int | None) -> Tokens | None:
        limit, provider = output_limit or self.output_limit, target.spec.provider
        prompt = Prompt(target.spec, target.binding, target.api_key, self.messages, self.tools, limit)
        self.response.started_at = self.clock()
        try:
            completion = await self.providers[provider].complete(prompt, self._show)
        except ProviderError:
            raise
        except Exception:
            logger.exception("provider %s failed unexpectedly", provider)
            raise ProviderError("internal", "The model gateway met an error.", maybe_billed=True) from None
        self.response.message, self.response.finish_reason = completion.message, completion.finish_reason
        self.answer_bytes = len(completion.message)
        return completion.tokens

    def _show(self, text: str) -> None:
        self.begun = True
        self.emit(CompleteResponse(delta=text))

    def record(self, outcome: Outcome) -> bytes:
        """Completes the response. An attempt that was interrupted has none."""
        response, charge, error = self.response, outcome.charge, outcome.error
        response.model, response.falls_back = outcome.target.spec.name, outcome.falls_back
        if isinstance(charge, Charge):
            response.input_tokens, response.output_tokens = charge.tokens.input, charge.tokens.output
            response.cost_usd = format_money(charge.cost)
        elif error is None:
            return b""
        else:
            response.pending_usd = format_money(outcome.reservation.amount)
        if error:
            response.failure.code, response.failure.message = error.code, str(error)
        if isinstance(error, ProviderError):
            response.message = error.partial
            response.failure.retryable, response.failure.retry_after_seconds = error.retryable, error.retry_after
        return response.SerializeToString()


def _target(tenant: TenantView, spec: ModelSpec) -> Target:
    return Target(spec, tenant.models[binding_name(spec)].definition)


def _repeat(earlier: Earlier) -> CompleteResponse:
    if earlier.response:
        return CompleteResponse.FromString(earlier.response)
    if lost := earlier.pending:
        return CompleteResponse(failure=_LOST, model=lost.model, pending_usd=format_money(lost.amount))
    return CompleteResponse(failure=_LOST)
