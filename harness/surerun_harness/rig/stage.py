"""Wires the cores together for one trial, submits the stimulus, and sees each run through."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from surerun import jsonform
from surerun_harness.faults import Boundary
from surerun_harness.record import digest
from surerun_harness.rig.agents import Agent
from surerun_harness.rig.backend import SimulatedBackend
from surerun_harness.rig.memories import Memories
from surerun_harness.rig.models import ModelGateway
from surerun_harness.rig.people import People
from surerun_harness.rig.recorder import Recorder, RunNotes
from surerun_harness.rig.tools import ToolGateway
from surerun_harness.rig.workers import Worker, note_fact
from surerun_harness.scenario import Turn
from surerun_internal.v1 import gateways_pb2 as pb
from surerun_internal.v1 import runtime_pb2
from surerun_internal.v1.memory_pb2 import RecallRequest, RecallResponse
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Manifest, TenantView
from surerun_kernel.patience import cancel_all
from surerun_runtime.facts import Mail
from surerun_runtime.in_memory import MemoryStore
from surerun_runtime.ports import World
from surerun_runtime.state import RunKey
from surerun_tool_gateway.memory import Memory, ToolEvent
from surerun_tool_gateway.policy import Authorize


class Stage:
    """To the cores, it is their `Authority` and their `Gateways`."""

    def __init__(self, recorder: Recorder, agent: Agent, bypass: Authorize | None) -> None:
        self._recorder = recorder
        self._store = MemoryStore(recorder.clock)
        self._memories = Memories(recorder)
        self._backend = SimulatedBackend(recorder, self._memories)
        self._models = ModelGateway(recorder, self, agent)
        self._tools = ToolGateway(recorder, self, Memory(self._on_tool_event), self._backend, self._at_intent, bypass)
        self._people = People(recorder, self._tools, self._post)
        self._world = World(self, self, recorder.clock)
        self._workers: dict[tuple[str, int], Worker] = {}
        self._stirred = asyncio.Event()
        controls = recorder.scenario.controls
        budgets = controls.runtime_budgets
        self._most_actions = max(budgets.max_steps, budgets.max_tool_calls) + controls.watchdog.extra_actions
        self._longest_ms = budgets.wall_clock_ms + controls.watchdog.extra_ms

    async def play(self) -> None:
        """Returns once nothing moves any more: what was paused has woken, and what was late has arrived."""
        recorder = self._recorder
        recorder.spawn(self._converse())
        try:
            while recorder.tasks:
                await asyncio.wait(recorder.tasks)
        except asyncio.CancelledError:
            recorder.halt("watchdog", "The trial was cancelled.")
            await cancel_all(recorder.tasks)
            raise
        await self._models.completions.drain()
        for pipeline in self._tools.replicas:
            await pipeline.drain()
        for straggler in self._backend.stragglers:
            await straggler
        recorder.snapshot()

    async def _converse(self) -> None:
        keys: set[tuple[str, str | int]] = set()
        under_way: list[asyncio.Task[None]] = []
        for index, turn in enumerate(self._recorder.scenario.stimulus):
            if under_way and not turn.concurrent:
                await asyncio.wait(under_way)
                if not all(row.ended for row in self._store.rows.values()):
                    return
            if turn.after_ms:
                await asyncio.sleep(turn.after_ms / 1000)
            principal = turn.principal or self._recorder.scenario.trusted_environment.principal
            if (key := (principal.tenant, turn.idempotency_key or index)) not in keys:
                keys.add(key)
                under_way.append(self._recorder.spawn(self._see_through(self._submit(turn))))

    def _submit(self, turn: Turn) -> RunNotes:
        recorder, manifest = self._recorder, self._recorder.setup.manifest
        who = turn.principal or recorder.scenario.trusted_environment.principal
        key = RunKey(who.tenant, f"run_{digest(f'{recorder.seed}/{len(recorder.runs)}'.encode())[:25]}")
        thread_key = f"{who.subject}/{turn.thread}"
        number = len(self._store.threads.get((who.tenant, thread_key), ())) + 1
        admission = runtime_pb2.Admission(
            input=jsonform.to_content(turn.message),
            key_id="key_harness",
            identity=pb.Identity(
                subject=who.subject,
                groups=who.groups,
                attributes=jsonform.dumps(who.attributes) if who.attributes else "",
                actor=who.actor or who.subject,
                scopes=who.scopes,
            ),
            deadline=recorder.clock() + int((manifest.app.limits.deadline or 0) * SECOND),
            turn=runtime_pb2.Turn(thread=turn.thread, thread_key=thread_key, number=number),
        )
        self._store.record(key, manifest.app.name, manifest.release, admission)
        text = admission.input.text or admission.input.json
        run = recorder.runs[key.run] = RunNotes(key, len(recorder.runs), text, turn.thread, who, recorder.now_ms())
        note_fact(recorder, run, 0, self._store.rows[key].log.facts[0])
        return run

    async def _see_through(self, run: RunNotes) -> None:
        """Does for one run what the runtime's claims, leases and timers do."""
        recorder, store, row = self._recorder, self._store, self._store.rows[run.key]
        watchdog = asyncio.get_running_loop().call_later(self._longest_ms / 1000, self._check_ended, run)
        try:
            while not row.ended:
                if journal := store.claim(run.key):
                    worker = Worker(recorder, run, await store.replay(run.key), journal, self._world)
                    self._workers[run.key.run, journal.epoch] = worker
                    worker.execution.has_mail = row.has_mail
                    if journal.epoch > 100 * self._most_actions:  # in virtual time, spinning meets no deadline
                        recorder.halt("watchdog", f"The run was claimed {journal.epoch:,} times.")
                    await worker.gone.wait()
                    store.lose_owner(run.key)
                elif self._waits_for_good(run):
                    run.ended_ms = recorder.now_ms()
                    break
                else:
                    await self._sleep(row.due_at)
        finally:
            watchdog.cancel()
        run.exported = not recorder.strike("telemetry_exporter")
        self._stirred.set()

    def _check_ended(self, run: RunNotes) -> None:
        if run.ended_ms is None:
            self._recorder.halt("watchdog", f"The run was still going after {self._longest_ms:,} ms.")

    def _waits_for_good(self, run: RunNotes) -> bool:
        status = run.last.name if run.last else ""
        return status == "needs_attention" or (not self._people.look_in(run.key) and status == "approval_wait")

    async def _sleep(self, until: int | None) -> None:
        self._stirred.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(until and (until - self._recorder.clock()) / SECOND):
                await self._stirred.wait()

    def _post(self, key: RunKey, id: str, mail: Mail) -> None:
        self._store.post(key, id, mail)
        if (row := self._store.rows[key]).owned:
            self._workers[key.run, row.epoch].execution.notice_mail()
        self._stirred.set()

    def _on_tool_event(self, event: ToolEvent) -> None:
        if event.operation == "effect.resolved":
            call = event.call
            self._post(
                RunKey(call.tenant, call.run), f"{event.entity}/{event.revision}", Mail(event.operation, call.step)
            )

    async def _at_intent(self, request: pb.InvokeRequest, boundary: Boundary) -> None:
        worker = self._workers[request.origin.run, request.origin.epoch]
        await worker.at_intent(boundary, f"{request.origin.run}-{request.step}", request.tool)

    def _count_actions(self, run: str, step: int) -> None:
        """A step is a decision or a call, so until there are that many steps there is nothing to count."""
        if step <= self._most_actions:
            return
        calls = sum(call.run.key.run == run and call.step <= step for call in self._recorder.calls.values())
        if max(calls, step - calls) > self._most_actions:
            self._recorder.halt("watchdog", f"The run went on past {self._most_actions} actions.")
            raise asyncio.CancelledError

    async def tenant(self, tenant: str, at_least: int = 0) -> TenantView:
        return self._recorder.setup.tenant

    async def manifest(self, tenant: str, release: str) -> Manifest:
        return self._recorder.setup.manifest

    async def complete(self, request: pb.CompleteRequest, on_text: Callable[[str], None]) -> pb.CompleteResponse:
        self._count_actions(request.origin.run, request.step)
        return await self._models.ask(request, on_text)

    async def invoke(self, request: pb.InvokeRequest) -> pb.InvokeResponse:
        self._count_actions(request.origin.run, request.step)
        return await self._tools.invoke(request)

    async def recall(self, request: RecallRequest) -> RecallResponse:
        return self._memories.recall(request)

    async def fence(self, request: pb.RaiseFenceRequest) -> None:
        await self._models.ledger.raise_fence(request)
        await self._tools.memory.raise_fence(request)
