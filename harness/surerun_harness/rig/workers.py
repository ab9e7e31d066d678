"""One worker's hold on one run: the production `Execution`, with its commits watched, and broken where asked."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from surerun_harness.faults import Boundary
from surerun_harness.record import Event
from surerun_harness.rig.recorder import CallNotes, Recorder, RunNotes, delay_of
from surerun_harness.rig.tools import outage
from surerun_internal.v1.runtime_pb2 import Turn
from surerun_kernel.errors import Fenced, Unavailable
from surerun_runtime import facts, loop
from surerun_runtime.execution import Execution
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.in_memory import MemoryJournal
from surerun_runtime.ports import World
from surerun_runtime.state import Call, RunState

LEASE_MS = 3000

_DECISION: tuple[Boundary, Boundary] = "before_decision_commit", "after_decision_commit"
_RESULT: tuple[Boundary, Boundary] = "before_result_commit", "after_result_commit"
_FINAL: tuple[Boundary, Boundary] = "before_final_commit", "after_final_commit"
_BOUNDARIES = {
    facts.MODEL_COMPLETED: _DECISION,
    **dict.fromkeys((facts.TOOL_COMPLETED, facts.TOOL_FAILED, facts.TOOL_UNKNOWN), _RESULT),
    **dict.fromkeys((facts.SUCCEEDED, facts.FAILED, facts.CANCELLED), _FINAL),
}


class Worker:
    """It is the `Journal` of its `Execution`."""

    def __init__(
        self, recorder: Recorder, run: RunNotes, state: RunState, journal: MemoryJournal, world: World
    ) -> None:
        self.epoch = journal.epoch
        self.execution = Execution(state, self, world, lambda: None)
        self.gone = asyncio.Event()
        """It has let go of the run, or its lease has lapsed."""
        self._recorder = recorder
        self._run = run
        self._journal = journal
        self._staged: list[tuple[Fact, tuple[Call, ...]]] = []
        self._wakes_ms = 0.0
        self._dead = False
        self._task = recorder.spawn(self._work())

    async def _work(self) -> None:
        self.execution.claim()
        with suppress(Fenced):
            await self.execution.drive()
        self.gone.set()

    def stage(self, fact: Fact, state: RunState, now: int) -> None:
        self._journal.stage(fact, state, now)
        opens = fact.operation in (facts.MODEL_COMPLETED, facts.COMPENSATION_STARTED)
        self._staged.append((fact, tuple(state.calls.values()) if opens else ()))

    async def commit(self) -> None:
        if self._wakes_ms:
            await self._sleep()
        if not self._staged:
            return
        crossed = [(_BOUNDARIES[f.operation], f) for f, _ in self._staged if f.operation in _BOUNDARIES]
        for (before, _), fact in crossed:
            await self._cross(before, fact)
        fault = self._recorder.strike("state_store")
        if fault and fault.phase in ("before_dispatch", "after_dispatch_before_commit"):
            raise await outage(fault)
        await self._journal.commit()
        staged, self._staged = self._staged, []
        for fact, calls in staged:
            note_fact(self._recorder, self._run, self.epoch, fact, calls)
        for (_, after), fact in crossed:
            await self._cross(after, fact)
        if fault:
            raise await outage(fault)

    async def take_mail(self) -> list[Mail]:
        return await self._journal.take_mail()

    def earlier_turns(self, turn: Turn) -> AsyncIterator[RunState]:
        return self._journal.earlier_turns(turn)

    async def at_intent(self, boundary: Boundary, action_id: str, tool: str) -> None:
        """The gateway commits the intent. A dead worker's request is lost if it has not, and a paused one's is late."""
        if not self._suffers(boundary, action_id, tool):
            return
        if self._dead and boundary == "before_intent_commit":
            raise Unavailable("The worker died before its request had arrived.")
        await self._sleep()

    async def _cross(self, boundary: Boundary, fact: Fact) -> None:
        tool = fact.name if boundary in _RESULT else None
        if self._suffers(boundary, f"{self._run.key.run}-{fact.step}" if fact.step else "", tool):
            await self._sleep()

    def _suffers(self, boundary: Boundary, action_id: str, tool: str | None) -> bool:
        if self._dead or self._wakes_ms or not (fault := self._recorder.strike("worker", action_id, tool, boundary)):
            return False
        asyncio.get_running_loop().call_later(LEASE_MS / 1000, self.gone.set)
        if fault.effect == "die":
            self._dead = True
            self._task.cancel()
        else:
            self._wakes_ms = self._recorder.now_ms() + max(delay_of(fault, 2 * LEASE_MS) * 1000, LEASE_MS + 1)
        return True

    async def _sleep(self) -> None:
        """Until the pause is over. A worker that has died gets no further than this."""
        await asyncio.sleep(max(self._wakes_ms - self._recorder.now_ms(), 0) / 1000)


def note_fact(recorder: Recorder, run: RunNotes, epoch: int, fact: Fact, opened: tuple[Call, ...] = ()) -> None:
    sequence, now, id = recorder.next(), recorder.now_ms(), run.key.run
    recorder.events.append(
        Event(
            sequence,
            now,
            run.turn,
            epoch,
            fact.operation,
            fact.step,
            fact.attempt,
            fact.name,
            fact.code,
            fact.commit_status,
        )
    )
    run.last = fact
    if _BOUNDARIES.get(fact.operation) is _FINAL:
        run.ended_ms = now
    for call in opened:
        tool = loop.tool_name(call, recorder.setup.manifest) or call.name
        undoes = f"{id}-{call.undoes.number}" if call.undoes else ""
        notes = CallNotes(run, call.number, fact.step, tool, call.arguments, sequence, undoes, recorder.business.hash)
        recorder.calls[f"{id}-{call.number}"] = notes
    if fact.operation == facts.TOOL_COMPLETED and (finished := recorder.calls.get(f"{id}-{fact.step}")):
        finished.finished, finished.state_hash = (sequence, now, fact), recorder.business.hash
