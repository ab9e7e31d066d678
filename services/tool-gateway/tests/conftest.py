"""`world` is the gateway's core on in-memory stores, with a clock that the test moves, and backends that keep count."""

import inspect
import json
from collections import defaultdict

import pytest

from surerun import jsonform
from surerun.v1.approvals_pb2 import ListApprovalsRequest
from surerun.v1.effects_pb2 import ListDenialsRequest, ListEffectsRequest, Resolution, ResolveEffectRequest
from surerun_internal.v1 import decisions_pb2 as desk
from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_COMMITTED, Identity, InvokeRequest, InvokeResponse, Origin
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.apps import AppSpec
from surerun_kernel.definitions.loading import load
from surerun_kernel.definitions.manifest import Binding, Manifest, TenantView
from surerun_kernel.definitions.models import ModelSpec
from surerun_tool_gateway.memory import Memory
from surerun_tool_gateway.pipeline import Pipeline

APPROVER = desk.Decider(tenant="acme", subject="bo", key_id="key_bo")


class World:
    def __init__(self):
        self.now = 1000 * SECOND
        self.memory = Memory()
        self.pipeline = self.replica("first")
        self.sent = defaultdict(list)
        """The dispatches that reached each tool."""
        self.answers = {}
        """By tool: JSON, a response, or a function of the dispatch that gives either."""
        self.proof = None
        self.looked_up = []
        self.identity = Identity(subject="ana", actor="shop", groups=["buyers"], attributes='{"customer": "A"}')
        self.view = TenantView()
        self.pinned = None

    def replica(self, name):
        return Pipeline(self, self.memory.stores(name), self, lambda: self.now)

    def pass_time(self, seconds):
        self.now += seconds * SECOND

    def apply(self, source, *, unlisted=(), **app):
        """Replaces the tenant's definitions. The first call also makes the release, which lists the tools."""
        bindings = {"Tool": {}, "Policy": {}}
        for located in load(source.replace("kind: Tool,", "kind: Tool, http: {url: 'http://tool.test'},")):
            bindings[located.definition.kind][located.definition.name] = Binding(definition=located.definition)
        self.view = TenantView.model_construct(tools=bindings["Tool"], policies=bindings["Policy"])
        tools = {name: binding.definition for name, binding in self.view.tools.items()}
        self.pinned = self.pinned or Manifest.model_construct(
            app=AppSpec(name="shop", model="m", **app),
            model=ModelSpec(name="m", model="m"),
            tools={name: tool for name, tool in tools.items() if name not in unlisted},
            support=tools,
        )

    async def invoke(self, tool, arguments=None, *, step=2, attempt=1, run="run_1", epoch=1, on=None, **fields):
        origin = Origin(tenant="acme", run=run, epoch=epoch, release="rel", key_id="key", subject=self.identity.subject)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        request = InvokeRequest(
            origin=origin, step=step, attempt=attempt, tool=tool, arguments=text, identity=self.identity, **fields
        )
        return await (on or self.pipeline).invoke(request)

    def arguments(self, tool):
        return [dispatch.arguments for dispatch in self.sent[tool]]

    async def decide(self, pending, *, approve=True, arguments=None, reason=""):
        edit = None if arguments is None else jsonform.to_content(arguments)
        return await self.pipeline.desk.decide_approval(
            desk.DecideApprovalRequest(
                decider=APPROVER, id=pending.approval.id, approve=approve, arguments=edit, reason=reason
            )
        )

    async def resolve(self, resolution, id="run_1-2", result=None, reason=""):
        request = ResolveEffectRequest(
            id=id,
            resolution=Resolution.Value(f"RESOLUTION_{resolution.upper()}"),
            result=result and jsonform.to_content(result),
            reason=reason,
        )
        return await self.pipeline.desk.decide_effect(desk.DecideEffectRequest(decider=APPROVER, resolution=request))

    async def approvals(self, **query):
        request = desk.PageApprovalsRequest(tenant="acme", query=ListApprovalsRequest(**query))
        return jsonform.to_json((await self.pipeline.desk.page_approvals(request)).page)

    async def unknown(self):
        request = desk.PageEffectsRequest(tenant="acme", query=ListEffectsRequest())
        return jsonform.to_json((await self.pipeline.desk.page_effects(request)).page)["effects"]

    async def denials(self):
        request = desk.PageDenialsRequest(tenant="acme", query=ListDenialsRequest())
        return list((await self.pipeline.desk.page_denials(request)).page.denials)

    # The gateway's authority and backend.

    async def tenant(self, tenant, at_least=0):
        return self.view

    async def manifest(self, tenant, release):
        return self.pinned

    async def call(self, dispatch):
        self.sent[dispatch.spec.name].append(dispatch)
        answer = self.answers.get(dispatch.spec.name, "ok")
        answer = answer(dispatch) if callable(answer) else answer
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, InvokeResponse):
            return InvokeResponse.FromString(answer.SerializeToString())
        result = answer if isinstance(answer, str) else json.dumps(answer)
        return InvokeResponse(result=result, commit_status=COMMIT_STATUS_COMMITTED)

    async def look_up(self, dispatch):
        self.looked_up.append(dispatch)
        return self.proof and InvokeResponse(result=self.proof, commit_status=COMMIT_STATUS_COMMITTED)


@pytest.fixture
def world():
    return World()
