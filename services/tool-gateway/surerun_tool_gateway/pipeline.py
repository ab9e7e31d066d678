"""A tool call from end to end: resolve, validate, authorize, check approval, and dispatch."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count

from surerun import jsonform
from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_UNKNOWN, InvokeRequest, InvokeResponse, Origin
from surerun_kernel import json_schemas
from surerun_kernel.authority import Authority
from surerun_kernel.batching import Flights
from surerun_kernel.clock import Clock
from surerun_kernel.definitions.manifest import Manifest, TenantView
from surerun_kernel.errors import Invalid, Unavailable
from surerun_kernel.expressions import ExpressionError
from surerun_kernel.gateway.refusals import Refusal, check_key
from surerun_kernel.patience import persist
from surerun_tool_gateway import policy, targets
from surerun_tool_gateway.approvals import Approvals, ApprovalStore, Pending, Question
from surerun_tool_gateway.backends import Backend, Dispatch, failed
from surerun_tool_gateway.denials import Denials, DenialStore, Unauthorized
from surerun_tool_gateway.desk import Desk
from surerun_tool_gateway.effects import Effects, Permit, not_started
from surerun_tool_gateway.journal import Journal
from surerun_tool_gateway.operations import Operation
from surerun_tool_gateway.policy import Arguments, Grant
from surerun_tool_gateway.presenting import present
from surerun_tool_gateway.resolutions import Resolutions
from surerun_tool_gateway.targets import Target

_CLOSING_SECONDS = 1


@dataclass(frozen=True, slots=True)
class Stores:
    journal: Journal
    approvals: ApprovalStore
    denials: DenialStore
    check_fence: Callable[[Origin], Awaitable[None]]


class Pipeline:
    """`invoke` serves the runtime, and `desk` serves control."""

    def __init__(
        self,
        authority: Authority,
        stores: Stores,
        backend: Backend,
        clock: Clock,
        decide: policy.Authorize = policy.authorize,
    ) -> None:
        self._decide = decide
        self._authority = authority
        self._stores = stores
        self._backend = backend
        self._clock = clock
        self._reads = count()
        self._denials = Denials(stores.denials, clock)
        self._effects = Effects(stores.journal, self._denials, backend, clock)
        self._writes: Flights[tuple[Operation, int, int], InvokeResponse] = Flights()
        self.approvals = Approvals(stores.approvals, clock)
        resolutions = Resolutions(authority, stores.journal, self._effects)
        self.desk = Desk(self.approvals, self._check_edit, resolutions, self._denials)

    async def invoke(self, request: InvokeRequest) -> InvokeResponse:
        if request.closing:
            return await self._close(Operation.of(request))
        origin = request.origin
        manifest = await self._authority.manifest(origin.tenant, origin.release)
        tenant = await self._authority.tenant(origin.tenant, origin.tenant_version)
        try:
            if request.publish:
                return await self._publish(request, manifest, tenant)
            if (spec := targets.called(request, manifest)) is None:
                return await self._no_such_tool(request, manifest, tenant)
            target = Target.of(spec, manifest, tenant)
            if not target.writes:
                return await self._read(request, target)
            # A write outlives its caller, so that its outcome is journalled for whoever takes the run over.
            return await self._writes.join(
                (Operation.of(request), origin.epoch, request.attempt),
                lambda: self._effects.perform(request, target, lambda: self._admit(request, target)),
            )
        except Pending as pending:
            return pending.response
        except Refusal as refusal:
            if isinstance(refusal, Unauthorized):
                await self._denials.record(request, request.tool, refusal)
            return not_started(refusal)

    async def drain(self) -> None:
        await self._writes.landed()

    async def _no_such_tool(self, request: InvokeRequest, manifest: Manifest, tenant: TenantView) -> InvokeResponse:
        """Asking for a tool that the app does not list is a denial, but the model does not learn that it exists."""
        if request.tool in tenant.tools:
            denial = Unauthorized("no_policy_for_tool", "The app does not list this tool.")
            await self._denials.record(request, request.tool, denial)
        message = f"There is no tool named {request.tool[:64]!r}. The tools are: {', '.join(manifest.tools) or 'none'}."
        return not_started(Refusal("unknown_tool", message))

    async def _read(self, request: InvokeRequest, target: Target) -> InvokeResponse:
        permit = await self._admit(request, target)
        grant = permit.grant
        if grant.charges:
            await self._stores.journal.charge(request, grant.charges)
        dispatch = target.dispatch(request, grant.arguments, grant.headers, Operation.of(request).key)
        return present(grant.answer or await self._fetch(dispatch), grant.redact, permit.note)

    async def _fetch(self, dispatch: Dispatch) -> InvokeResponse:
        await self._stores.check_fence(dispatch.request.origin)
        response = await self._backend.call(dispatch)
        response.ClearField("commit_status")
        return response

    async def _admit(self, request: InvokeRequest, target: Target) -> Permit:
        """Runs whole on every attempt and after every wait, so an approval never overrides a denial."""
        undoes = request.HasField("undo")
        arguments = await self._undoing(request, target) if undoes else _parse(request.arguments)
        if not (undoes or request.approval_reason or target.governed):
            _validate(arguments, target)
            check_key(request.origin, target.tenant)
            return Permit(Grant(arguments), verbatim=True)
        grant = await self._authorize(request, target, arguments)
        if reasons := grant.approval_reasons + ([request.approval_reason] if request.approval_reason else []):
            app, seconds = target.manifest.app.name, _approval_seconds(target.manifest, target.tenant)
            question = Question(
                app, target.spec.name, grant.arguments, " ".join(reasons), seconds, grant.headers, grant.revisions
            )
            if (edited := await self.approvals.require(request, question)) is not None:
                shown = jsonform.dumps(policy.unbound(edited, target))
                note = f"[A person changed the arguments before approving this call. It was made with {shown}.]\n"
                return Permit(await self._authorize(request, target, edited), note)
        return Permit(grant)

    async def _authorize(self, request: InvokeRequest, target: Target, arguments: Arguments) -> Grant:
        _validate(arguments, target)
        check_key(request.origin, target.tenant)

        def fetch(source: Target, arguments: Arguments, headers: dict[str, str]) -> Awaitable[InvokeResponse]:
            # Under a key that it has seen, a backend might give an earlier answer, and not the current one.
            key = f"{Operation.of(request).key}-read-{self._clock()}-{next(self._reads)}"
            return self._fetch(source.dispatch(request, arguments, headers, key))

        return await policy.failing_closed(self._decide(request, target, arguments, fetch))

    async def _undoing(self, request: InvokeRequest, target: Target) -> Arguments:
        """From what the write really sent and got, and not from what the model wrote or was shown."""
        write = await self._stores.journal.find(Operation.of(request)._replace(step=request.undo.step))
        if not (write and write.state == "committed" and write.outcome and write.intent.HasField("request")):
            raise Refusal("nothing_to_undo", f"The journal has no committed write at step {request.undo.step}.")
        compensation = target.manifest.tools[request.tool].compensate
        if compensation is None or compensation.arguments is None:
            return write.arguments
        variables = {"args": write.arguments, "result": policy.parsed(write.outcome.result)}
        try:
            return policy.mapped(compensation.arguments, policy.readable(policy.context(request, target) | variables))
        except ExpressionError as error:
            raise Refusal("invalid_arguments", f"`compensate.arguments` cannot be evaluated: {error}.") from None

    async def _publish(self, request: InvokeRequest, manifest: Manifest, tenant: TenantView) -> InvokeResponse:
        check_key(request.origin, tenant)
        held, reason = jsonform.loads(request.arguments), "The app requires approval of its result."
        question = Question(manifest.app.name, "", held, reason, _approval_seconds(manifest, tenant), {}, [])
        return InvokeResponse(result=jsonform.dumps(await self.approvals.require(request, question) or held))

    async def _check_edit(self, request: InvokeRequest, edited: Arguments) -> Arguments:
        """So that the person hears of a bad edit, and can mend it. The call checks it again."""
        origin = request.origin
        manifest = await self._authority.manifest(origin.tenant, origin.release)
        if (spec := targets.called(request, manifest)) is None:
            return _checked_result(edited, manifest)
        target = Target.of(spec, manifest, await self._authority.tenant(origin.tenant, origin.tenant_version))
        request = InvokeRequest.FromString(request.SerializeToString())
        request.origin.epoch = 2**31 - 1  # a person is not one of the run's former owners
        try:
            arguments = (await self._authorize(request, target, edited)).arguments
        except Refusal as refusal:
            if refusal.failure.retryable:
                raise Unavailable("The edit cannot be authorized just now. Try again shortly.") from None
            cause = (
                f"They are not authorized ({refusal.failure.code})." if isinstance(refusal, Unauthorized) else refusal
            )
            raise Invalid(f"These arguments cannot be approved. {cause}") from None
        if changed := [name for name in edited if name not in arguments or edited[name] != arguments[name]]:
            raise Invalid(f"`{changed[0]}` is bound to the caller's identity, and cannot be edited.")
        return arguments

    async def _close(self, operation: Operation) -> InvokeResponse:
        """A run that is stopping does not wait out a slow write. The journal still gets its outcome."""
        await self.approvals.withdraw(operation)
        stopped = not_started(Refusal("run_stopped", "The run stopped before this call was sent."))
        try:
            async with asyncio.timeout(_CLOSING_SECONDS):
                return await persist(lambda: self._effects.report(operation, stopped))
        except TimeoutError:
            message = "The run stopped while this call was in flight. The write may or may not have happened."
            return failed(COMMIT_STATUS_UNKNOWN, "run_stopped", message)


def _parse(text: str) -> Arguments:
    try:
        arguments = jsonform.parse(text) if text.strip() else {}
    except ValueError as error:
        raise Refusal("invalid_arguments", f"The arguments cannot be read: {error}.") from None
    if not isinstance(arguments, dict):
        raise Refusal("invalid_arguments", "The arguments must be a JSON object.")
    return arguments


def _validate(arguments: Arguments, target: Target) -> None:
    spec = target.spec
    own = policy.without(arguments, spec.bind.arguments) if spec.bind else arguments
    if problems := json_schemas.misfit(spec.validator, own):
        raise Refusal("invalid_arguments", f"The arguments do not fit the tool's schema: {problems}.")


def _checked_result(edited: Arguments, manifest: Manifest) -> Arguments:
    if list(edited) != ["output"]:
        raise Invalid('Give an edited result as {"output": ...}.')
    if manifest.output_validator is None:
        if not isinstance(edited["output"], str):
            raise Invalid("`output` must be text, because the app has no `output_schema`.")
    elif problems := json_schemas.misfit(manifest.output_validator, edited["output"]):
        raise Invalid(f"`output` does not fit the app's `output_schema`: {problems}.")
    return edited


def _approval_seconds(manifest: Manifest, tenant: TenantView) -> float:
    live = tenant.apps.get(manifest.app.name)
    return min(manifest.app.approval_timeout, (live.definition if live else manifest.app).approval_timeout)
