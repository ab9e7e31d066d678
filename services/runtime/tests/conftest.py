"""The real `Execution` on an in-memory store, in virtual time, between fake gateways.

Whatever a run awaits stops at a gate, on its way out and on its way back, until the test lets it through. So a test
chooses the order of everything, and can strike at any await. The gateways check each request against the durable log.
"""

import asyncio
import json
from dataclasses import dataclass, field
from functools import lru_cache

import pytest

from surerun.jsonform import from_content, to_content
from surerun.v1.content_pb2 import Content
from surerun_internal.v1 import gateways_pb2 as pb
from surerun_internal.v1.memory_pb2 import RecallResponse, Recollection
from surerun_internal.v1.runtime_pb2 import Admission, Fork, Turn
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Manifest, TenantView
from surerun_kernel.errors import Fenced, Unavailable
from surerun_kernel.virtual_time import BEGINNING, VirtualLoop
from surerun_runtime.execution import Execution
from surerun_runtime.facts import Mail
from surerun_runtime.in_memory import MemoryStore
from surerun_runtime.ports import World
from surerun_runtime.state import RunKey

TOOLS = {
    "look": {"effect": "read"},
    "poll": {"effect": "read"},
    "peek": {"effect": "read"},
    "pay": {"compensate": {"tool": "refund", "when": ["failed", "cancelled"]}},
    "wire": {"compensate": {"tool": "refund"}},
}
NEED_APPROVAL = ("peek", "wire")
APPROVAL_SECONDS = 86400


@lru_cache
def manifest_of(options):
    app = json.loads(options)
    model = {"name": "m", "model": "m", "context_tokens": app.pop("context_tokens", None)}
    tools = {name: {"name": name, **TOOLS[name]} for name in app.pop("tools", TOOLS)}
    return Manifest(app={"name": "app", "model": "m", "prompt": "Help.", **app}, model=model, tools=tools)


def assert_valid(history):
    """What providers demand: each call is well formed, and is answered once, in order, before anything else."""
    unanswered = []
    for message in history:
        if message["role"] == "tool":
            assert message["tool_call_id"] == unanswered.pop(0)
            continue
        assert not unanswered
        unanswered = [call["id"] for call in message.get("tool_calls", ())]
        assert all(unanswered)
        assert len(set(unanswered)) == len(unanswered)
        for call in message.get("tool_calls", ()):
            assert call["function"]["name"].isidentifier()
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
    assert not unanswered
    assert history[-1]["role"] != "assistant"


@dataclass
class Asked:
    run: str
    step: int
    attempt: int
    offer_tools: bool
    history: list
    size: int
    at: float


@dataclass
class Operation:
    request: pb.InvokeRequest
    approval: str = ""
    expires_at: int = 0
    attempt: int = 0
    outcome: pb.InvokeResponse | None = None
    attempted_at: list = field(default_factory=list)

    @property
    def unknown(self):
        return bool(self.outcome) and self.outcome.commit_status == pb.COMMIT_STATUS_UNKNOWN


def failure(code, commit_status=pb.COMMIT_STATUS_NOT_STARTED, **more):
    return pb.InvokeResponse(failure=pb.Failure(code=code, message=f"{code}.", **more), commit_status=commit_status)


class GatedJournal:
    def __init__(self, simulation, journal):
        self._simulation, self._journal = simulation, journal

    def __getattr__(self, name):
        return getattr(self._journal, name)

    def commit(self):
        return self._simulation.far(self._journal.commit)

    async def take_mail(self):
        await self._simulation.gate()
        mail = await self._journal.take_mail()
        await self._simulation.gate(may_fail=False)
        return mail


class Simulation:
    """`model(asked)` gives text, a list of (tool, arguments), or a `Failure`'s fields as a dict.

    `tool(request)` gives a result, or one of `retry`, `refuse` and `unknown`.
    """

    assert_valid = staticmethod(assert_valid)

    def __init__(self):
        self.loop = VirtualLoop()
        self.store = MemoryStore(self.now)
        self.model, self.tool = (lambda asked: "Done."), (lambda request: f"result {request.step}")
        self.gates, self.workers, self.tasks, self.releases, self.fences = [], {}, [], {}, {}
        self.asked, self.answers, self.operations, self.effects, self.undelivered = [], {}, {}, [], []
        self.revoked = frozenset()

    def close(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.turn_loop()
        self.loop.close()

    def now(self):
        return BEGINNING + round(self.loop.time() * SECOND)

    # What users do

    def script(self, *turns):
        """The nth request gets the nth turn, and later ones the last."""
        before = len(self.asked)
        self.model = lambda asked: turns[min(len(self.asked) - before, len(turns)) - 1]

    def release(self, **app):
        manifest = manifest_of(json.dumps(app))
        self.releases[manifest.release] = manifest
        return manifest.release

    def submit(self, input="Hello", *, thread="", deadline=0, **app):
        admission = Admission(
            input=to_content(input), key_id="key", deadline=deadline and self.now() + deadline * SECOND
        )
        if thread:
            number = len(self.store.threads.get(("acme", thread), ())) + 1
            admission.turn.CopyFrom(Turn(thread=thread, thread_key=thread, number=number))
        return self._record(self.release(**app), admission)

    def fork(self, source, step=1, **app):
        state = self.state(source)
        state.admission.MergeFrom(Admission(fork=Fork(run=source.run, step=step)))
        state.admission.deadline = 0
        return self._record(self.release(**app) if app else state.release, state.admission)

    def _record(self, release, admission):
        self.store.record(key := RunKey("acme", f"run{len(self.store.rows) + 1}"), "app", release, admission)
        return key

    def run(self, *arguments, **options):
        key = self.submit(*arguments, **options)
        self.settle()
        return key

    def post(self, key, mail_id, mail):
        self.store.post(key, mail_id, mail)
        if key in self.workers:
            self.workers[key][0].notice_mail()

    def cancel(self, key):
        self.post(key, "cancel", Mail("cancel"))

    def questions(self):
        """The (run, step) of each call that a person could answer for."""
        return [
            place
            for place, each in self.operations.items()
            if each.approval == "pending" or (each.unknown and not each.outcome.failure.retryable)
        ]

    def answer(self, key, step, yes=True, *, deliver=True):
        operation = self.operations[key, step]
        if operation.approval == "pending":
            operation.approval = "approved" if yes else "denied"
            kind = f"approval.{operation.approval}"
        else:
            kind, done = "effect.resolved", pb.InvokeResponse(result="ok", commit_status=pb.COMMIT_STATUS_COMMITTED)
            operation.outcome = done if yes else failure("not_done", pb.COMMIT_STATUS_NOT_COMMITTED)
        letter = key, f"{kind}/{step}", Mail(kind, step)
        self.post(*letter) if deliver else self.undelivered.append(letter)

    # What they see

    def state(self, key):
        try:
            self.store.replay(key).send(None)
        except StopIteration as done:
            return done.value

    def facts(self, key, operation=""):
        return [fact for fact in self.store.rows[key].log.facts if fact.operation.startswith(operation)]

    def ending(self, key):
        return self.state(key).status, self.facts(key)[-1].code

    def output(self, key):
        return from_content(Content.FromString(self.facts(key, "run.succeeded")[0].body))

    def made(self, key=None):
        """The writes that reached a backend."""
        requests = (request for request in self.effects if key is None or request.origin.run == key.run)
        return [("undo", each.undo.step) if each.undo.step else (each.tool, each.step) for each in requests]

    # The passing of time

    async def gate(self, may_fail=True):
        self.gates.append(gate := self.loop.create_future())
        if await gate == "outage" and may_fail:
            raise Unavailable("An outage.")

    async def far(self, work):
        """A request that has been sent is carried out, whatever becomes of its sender."""

        async def carry_out():
            await self.gate()
            return await work()

        self.tasks.append(task := asyncio.create_task(carry_out()))
        result = await asyncio.shield(task)
        await self.gate()
        return result

    def turn_loop(self, times=8):
        for _ in range(times):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        self.gates = [gate for gate in self.gates if not gate.done()]
        for task in [task for task in self.tasks if task.done()]:
            self.tasks.remove(task)
            if not task.cancelled() and not isinstance(task.exception(), Fenced | Unavailable):
                task.result()

    def let_through(self, index=0, how="well", turns=8):
        """False when nothing was waiting to move."""
        claimed = [self._claim(key) for key in self.store.rows]
        if waiting := bool(self.gates):
            self.gates.pop(index % len(self.gates)).set_result(how)
        self.turn_loop(turns)
        return waiting or any(claimed) or bool(self.gates)

    def sleep(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        self.turn_loop()

    def settle(self, seconds=600, until=lambda: False):
        """Goes on until every run has ended, or waits for more than `seconds`."""
        end = self.now() + seconds * SECOND
        for _ in range(20_000):
            if until():
                return
            if not self.let_through():
                times = [row.due_at for row in self.store.rows.values() if row.due_at]
                due = min([*times, self.now() + SECOND] if self.workers else times, default=None)
                if due is None or due > end:
                    return
                self.sleep(max(due - self.now(), 0) / SECOND)
        pytest.fail("The loop is spinning.")

    # Workers

    def _claim(self, key):
        if (journal := self.store.claim(key)) is None:
            return False
        execution = Execution(self.state(key), GatedJournal(self, journal), World(self, self, self.now), lambda: None)
        execution.claim()
        execution.has_mail = self.store.rows[key].has_mail

        async def drive():
            try:
                await execution.drive()
                if self.store.rows[key].epoch == journal.epoch:
                    assert execution.state == self.state(key), "replaying the log gives the live state"
            finally:
                if self.workers.get(key, [None])[0] is execution:
                    del self.workers[key]

        self.tasks.append(task := self.loop.create_task(drive()))
        self.workers[key] = execution, task
        return True

    def lose_worker(self, key, dead=True):
        """One that is not dead was only paused past its lease, and goes on as if it owned the run."""
        _, task = self.workers.pop(key)
        self.store.lose_owner(key)
        if dead:
            task.cancel()
            self.turn_loop()

    # Control and the gateways

    async def manifest(self, tenant, release):
        return self.releases[release]

    async def tenant(self, tenant, at_least=0):
        await self.gate()
        return TenantView(revoked_keys=self.revoked)

    async def recall(self, request):
        await self.gate()
        return RecallResponse(memories=[Recollection(content="Likes tea.", trust_level="user_statement")])

    async def fence(self, request):
        async def raise_fence():
            self.fences[request.run] = max(self.fences.get(request.run, 0), request.epoch)

        await self.far(raise_fence)

    def _check_fence(self, origin):
        if origin.epoch < self.fences.get(origin.run, 0):
            assert not self._owner_state(origin) or self._owner_state(origin).stopping, "an owner fenced itself out"
            raise Fenced("Fenced.")

    def _owner_state(self, origin):
        row = self.store.rows[key := RunKey(origin.tenant, origin.run)]
        return self.state(key) if row.owned and row.epoch == origin.epoch else None

    async def complete(self, request, on_text):
        origin, history = request.origin, json.loads(request.messages)
        assert_valid(history)
        if durable := self._owner_state(origin):
            assert (request.step, request.attempt) == (durable.turn.number, durable.turn.attempts + 1)
            assert (durable.calls, durable.answer, durable.stopping) == ({}, None, None)
            assert durable.turn.retry_at <= self.now()

        async def answer():
            self._check_fence(origin)
            if (key := (origin.run, request.step, request.attempt)) not in self.answers:
                self.asked.append(Asked(*key, request.offer_tools, history, len(request.messages), self.loop.time()))
                self.answers[key] = _completion(self.model(self.asked[-1]))
            return self.answers[key]

        return await self.far(answer)

    async def invoke(self, request):
        if durable := self._owner_state(request.origin):
            call = durable.calls[request.step]
            assert (call.name, call.arguments, call.result) == (request.tool, request.arguments, None)
            assert bool(durable.stopping) == (request.closing or bool(request.undo.step))
        place = RunKey(request.origin.tenant, request.origin.run), request.step
        operation = self.operations.setdefault(place, Operation(request))
        first = operation.request
        assert (first.tool, first.arguments, first.undo.step) == (request.tool, request.arguments, request.undo.step)

        async def answer():
            if request.closing:
                operation.approval = "withdrawn"
                return operation.outcome or failure("run_stopped")
            self._check_fence(request.origin)
            return self._refusal(request, operation) or self._dispatch(request, operation)

        return await self.far(answer)

    def _refusal(self, request, operation):
        if not (request.publish or request.tool in self.releases[request.origin.release].tools):
            return failure("unknown_tool")
        if not request.arguments.endswith("}"):
            return failure("invalid_arguments")
        if request.undo.step or not (request.publish or request.approval_reason or request.tool in NEED_APPROVAL):
            return None
        if not operation.approval:
            operation.approval, operation.expires_at = "pending", self.now() + APPROVAL_SECONDS * SECOND
        if operation.approval == "pending" and self.now() >= operation.expires_at:
            operation.approval = "expired"
        if operation.approval == "pending":
            return pb.InvokeResponse(approval=pb.PendingApproval(id="apr", expires_at=operation.expires_at))
        return None if operation.approval == "approved" else failure(f"approval_{operation.approval}")

    def _dispatch(self, request, operation):
        if request.publish:
            return operation.outcome or pb.InvokeResponse(result=request.arguments)
        if operation.outcome and not (operation.outcome.failure.retryable and request.attempt > operation.attempt):
            return operation.outcome
        writes, result = TOOLS[request.tool].get("effect") != "read", self.tool(request)
        if result in ("retry", "refuse") or (result == "unknown" and not writes):
            outcome = failure(result, pb.COMMIT_STATUS_NOT_COMMITTED, retryable=result != "refuse")
        elif result == "unknown":
            outcome = failure("timeout", pb.COMMIT_STATUS_UNKNOWN)
        else:
            outcome = pb.InvokeResponse(result=result, commit_status=pb.COMMIT_STATUS_COMMITTED)
        if not writes:
            outcome.ClearField("commit_status")
        elif outcome.commit_status != pb.COMMIT_STATUS_NOT_COMMITTED:
            self.effects.append(request)
        operation.attempt, operation.outcome = request.attempt, outcome
        operation.attempted_at.append(self.loop.time())
        return outcome


def _completion(reply):
    if isinstance(reply, dict):
        return pb.CompleteResponse(failure=pb.Failure(message="No.", **reply))
    message = {"role": "assistant", "content": reply}
    if not isinstance(reply, str):
        written = [(name, given if isinstance(given, str) else json.dumps(given)) for name, given in reply]
        calls = [{"id": "same", "type": "function", "function": {"name": n, "arguments": a}} for n, a in written]
        message |= {"content": None, "tool_calls": calls}
    return pb.CompleteResponse(message=json.dumps(message).encode(), input_tokens=90, output_tokens=10, cost_usd="0.01")


@pytest.fixture(scope="session")
def new_simulation():
    return Simulation


@pytest.fixture
def sim():
    simulation = Simulation()
    yield simulation
    simulation.close()
