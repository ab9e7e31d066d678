"""Drives one run, under one epoch, until it ends or waits."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from surerun_internal.v1.gateways_pb2 import RaiseFenceRequest
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.patience import persist
from surerun_runtime import facts, loop
from surerun_runtime.actions import AskModel, CallTool, Work
from surerun_runtime.facts import Fact
from surerun_runtime.folding import fold
from surerun_runtime.ports import Journal, World
from surerun_runtime.state import RunState
from surerun_runtime.steps import Steps


@dataclass(slots=True)
class LiveText:
    """What the model has written so far in the turn that is under way. It is not durable."""

    step: int
    attempt: int
    pieces: list[str] = field(default_factory=list)


class Execution:
    """No call starts before the facts that lead to it are durable. `on_change` follows each commit and live token."""

    def __init__(self, state: RunState, journal: Journal, world: World, on_change: Callable[[], None]) -> None:
        self.state = state
        self.live: LiveText | None = None
        self._journal = journal
        self._world = world
        self._on_change = on_change
        self._under_way: dict[int, asyncio.Task[Fact]] = {}
        self._stirred = asyncio.Event()
        self.has_mail = False
        self._unfenced_epoch = 0
        self._draining = False

    def record(self, fact: Fact) -> None:
        fold(self.state, fact)
        self._journal.stage(fact, self.state, self._world.clock())

    def claim(self) -> None:
        """A run that is found running has lost its owner, whose calls may still be on their way."""
        reason = "takeover" if self.state.status == "running" else "resumed" if self.state.claims else "started"
        if reason == "takeover":
            self._unfenced_epoch = self._journal.epoch
        self.record(Fact(facts.CLAIMED, code=reason))

    def notice_mail(self) -> None:
        self.has_mail = True
        self._stirred.set()

    def drain(self) -> None:
        """Starts nothing more, and hands the run over once what is under way has ended."""
        self._draining = True
        self._stirred.set()

    async def drive(self) -> None:
        """Returns when the run has ended or waits. Raises `Fenced` if another worker has taken it over."""
        state, world = self.state, self._world
        manifest = await persist(lambda: world.authority.manifest(state.tenant, state.release))
        steps = Steps(state, manifest, self._journal, world)
        try:
            while work := await self._advance(manifest):
                await self._commit()
                if self._unfenced_epoch:
                    await self._fence()
                if not self._draining:
                    self._start(work, steps)
                await self._sleep(0 if self._draining else work.wake_at)
            if self._unfenced_epoch:
                await self._fence()
            await self._commit()
        finally:
            self._abandon()

    async def _advance(self, manifest: Manifest) -> Work | None:
        """Records what has happened and all that follows from it. None when the run is to be let go."""
        state, clock = self.state, self._world.clock
        self._stirred.clear()
        self._collect()
        if self.has_mail:
            await self._read_mail()
        while state.status == "running":
            decision = loop.decide(state, manifest, clock())
            if isinstance(decision, Fact):
                await self._conclude(decision)
            elif self._draining and not self._under_way:
                self.record(loop.hand_over(clock()))
            else:
                return decision
        return None

    def _collect(self) -> None:
        for step in [step for step, task in self._under_way.items() if task.done()]:
            self.record(self._under_way.pop(step).result())

    async def _read_mail(self) -> None:
        self.has_mail = False
        for mail in await persist(self._journal.take_mail):
            if fact := loop.react(self.state, mail):
                await self._conclude(fact)

    async def _conclude(self, fact: Fact) -> None:
        state = self.state
        if fact.operation == facts.SUCCEEDED:
            tenant = await persist(lambda: self._world.authority.tenant(state.tenant))
            if state.admission.key_id in tenant.revoked_keys:
                fact = facts.stop("key_revoked", "The key that started this run has been revoked.")
        if fact.operation != facts.STOPPING:
            self.record(fact)
            return
        self._collect()
        self.record(fact)
        if self._under_way:
            # The stop is made durable first: the fence shuts this owner out too, and the next must not resume.
            self._abandon()
            await self._commit()
            self._unfenced_epoch = self._journal.epoch + 1

    async def _commit(self) -> None:
        await persist(self._journal.commit)
        if self.live and self.live.step not in self._under_way:
            self.live = None
        self._on_change()

    async def _fence(self) -> None:
        request = RaiseFenceRequest(tenant=self.state.tenant, run=self.state.id, epoch=self._unfenced_epoch)
        await persist(lambda: self._world.gateways.fence(request))
        self._unfenced_epoch = 0

    def _start(self, work: Work, steps: Steps) -> None:
        for action in work.actions:
            if action.step in self._under_way or len(self._under_way) >= loop.MOST_CALLS_AT_ONCE:
                continue
            if isinstance(action, CallTool):
                task = asyncio.create_task(steps.call_tool(action))
            elif isinstance(action, AskModel):
                task = asyncio.create_task(steps.ask_model(action, self._go_live(action)))
            else:
                task = asyncio.create_task(steps.recall())
            task.add_done_callback(self._stir)
            self._under_way[action.step] = task

    def _go_live(self, ask: AskModel) -> Callable[[str], None]:
        live = self.live = LiveText(ask.step, ask.attempt)

        def on_text(text: str) -> None:
            live.pieces.append(text)
            self._on_change()

        return on_text

    def _stir(self, _: object = None) -> None:
        self._stirred.set()

    async def _sleep(self, until: int) -> None:
        seconds = (until - self._world.clock()) / SECOND
        timer = asyncio.get_running_loop().call_later(seconds, self._stir) if until else None
        try:
            await self._stirred.wait()
        finally:
            if timer:
                timer.cancel()

    def _abandon(self) -> None:
        for task in self._under_way.values():
            if not task.cancel() and not task.cancelled():
                task.exception()  # retrieved, since the run has gone another way
        self._under_way.clear()
