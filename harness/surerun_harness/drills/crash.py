"""R01, and its like for any other process: SIGKILL with 50 runs in flight.

The oracles are the backends: what they were asked, in which order, what they carried out, and what they would bill.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from surerun import Run
from surerun_harness.drills import oracles
from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.scripted import Call, Hold, ModelRequest, ToolRequest, call
from surerun_harness.waiting import eventually

RUNS = 50
LONGEST_OUTAGE_SECONDS = 120
_HELD_IN_EACH_PLACE = 4
_LATE_RUNS = 5


class _Workload:
    """Each run reads, writes and writes under a key, over and over, until some turns after the kill.

    Some stand in each kind of call, before and after it takes effect. The others keep moving, so that the kill also
    lands between calls and within commits.
    """

    def __init__(self, stage: Stage) -> None:
        backends = stage.backends
        self.tools = [
            backends.tool("read", effect="read"),
            backends.tool("write"),
            backends.tool("keyed_write", idempotent=True),
        ]
        self.model = backends.model(self._reply)
        self.model.delay(0.05)
        self.inputs = [f"run {n}" for n in range(RUNS)]
        self.holds: list[Hold[ModelRequest] | Hold[ToolRequest]] = []
        self._last_turns: dict[str, int] | None = None
        inputs = iter(self.inputs)
        for midway in (False, True) * _HELD_IN_EACH_PLACE:
            self.holds.append(self.model.hold(input=next(inputs), turn=3, midway=midway))
            for turn, tool in enumerate(self.tools, 1):
                self.holds.append(tool.hold(arguments={"run": next(inputs), "turn": turn}, midway=midway))

    def _reply(self, request: ModelRequest) -> str | Call:
        if self._last_turns is not None and request.turn >= self._last_turns.setdefault(
            request.input, request.turn + 3
        ):
            return f"Done with {request.input}."
        return call(self.tools[(request.turn - 1) % 3].name, run=request.input, turn=request.turn)

    def wind_down(self) -> None:
        self._last_turns = {}
        for hold in self.holds:
            hold.release()

    def steps(self) -> dict[str, list[tuple[float, int]]]:
        """By input: when each request arrived, and for which step."""
        seen = defaultdict(list)
        for request in self.model.requests[:]:
            seen[request.input].append((request.at, 2 * request.turn - 1))
        for called in (called for tool in self.tools for called in tool.requests[:]):
            seen[called.arguments["run"]].append((called.at, 2 * called.arguments["turn"]))
        return {input: sorted(arrivals) for input, arrivals in seen.items()}


async def crash(service: str, stage: Stage) -> None:
    """Kills every process of `service`, and leaves the cluster serving."""
    cluster, client, work = stage.cluster, stage.tenant.client, _Workload(stage)
    await stage.tenant.deploy(work.model, *work.tools, steps=10_000)
    acknowledged = await asyncio.gather(*(client.submit("app", input) for input in work.inputs))
    await asyncio.gather(*(hold.reached() for hold in work.holds))
    await eventually(lambda: len(work.steps()) == RUNS, "every run to be in flight")

    late = [f"late {n}" for n in range(_LATE_RUNS)]
    submitting = asyncio.gather(*(client.submit("app", input) for input in late))
    killed_at = time.monotonic()
    await cluster.kill(*cluster.processes(service))
    work.wind_down()
    acknowledged += await submitting
    canary = await client.get((await client.submit("app", "canary")).id, LONGEST_OUTAGE_SECONDS)
    stage.measure("canary_seconds", time.monotonic() - killed_at)
    ended = await asyncio.gather(*(client.get(run.id, LONGEST_OUTAGE_SECONDS) for run in acknowledged))
    runs = dict(zip([*work.inputs, *late, "canary"], [*ended, canary], strict=True))
    stage.measure("longest_stall_seconds", max(_stalls(work, killed_at), default=0))
    await cluster.serving()

    stage.check("no_run_lost", "Every acknowledged run got to its end", _unfinished(runs, service))
    stage.check("no_step_repeated", "No finished step was done again", _repeated_steps(work, service))
    stage.check("effects_once", "Every write took effect once", _miscounted_effects(work))
    await oracles.check_ledger(stage, work.model, exact=service != "model-gateway")
    await oracles.check_read_model(stage, runs.values())
    stage.measure("steps", sum(run.next_step - 1 for run in runs.values()))
    stage.measure("runs_needing_attention", sum(run.waits_on_a_person for run in runs.values()))


def _stalls(work: _Workload, killed_at: float) -> Iterator[float]:
    """For each run, the longest time from the kill on in which no backend heard from it."""
    for arrivals in work.steps().values():
        times = [killed_at, *(at for at, _ in arrivals if at > killed_at)]
        yield from (later - earlier for earlier, later in pairwise(times))


def _unfinished(runs: dict[str, Run], service: str) -> Iterator[str]:
    """Only the tool gateway can take the outcome of a write with it. Then a write without a key waits for a person."""
    for input, run in runs.items():
        lost_write = service == "tool-gateway" and run.status == "needs_attention" and run.next_step % 6 == 4
        if run.output != f"Done with {input}." and not lost_write:
            yield f"`{input}` is {run.status} at step {run.next_step}: {run.error and run.error.message}"


def _repeated_steps(work: _Workload, service: str) -> Iterator[str]:
    """A step has finished once a later one has begun. A model call also has once its gateway holds the answer."""
    for input, arrivals in work.steps().items():
        for (_, earlier), (_, later) in pairwise(arrivals):
            if later < earlier or (later == earlier and later % 2 and service != "model-gateway"):
                yield f"`{input}` did step {later} after step {earlier}"


def _miscounted_effects(work: _Workload) -> Iterator[str]:
    done = Counter((e.arguments["run"], e.arguments["turn"]) for tool in work.tools[1:] for e in tool.effects)
    relied_on = {(r.input, r.turn - 1) for r in work.model.requests if r.turn > 1 and r.turn % 3 != 2}
    for input, turn in sorted(done.keys() | relied_on):
        if done[input, turn] != 1:
            yield f"the write in turn {turn} of `{input}` took effect {done[input, turn]} times"


R01 = Drill("R01", "Kill the runtime with 50 runs in flight", partial(crash, "runtime"))
