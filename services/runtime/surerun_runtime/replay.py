"""Rebuilds a run's state from its log and, for a fork, from the logs of the runs that it descends from."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from surerun_runtime.facts import Fact
from surerun_runtime.folding import fold, inherit
from surerun_runtime.state import RunKey, RunState


class Log(NamedTuple):
    app: str
    release: str
    facts: list[Fact]


async def replay(key: RunKey, read: Callable[[RunKey], Awaitable[Log]]) -> RunState:
    lineage: list[tuple[RunState, Log]] = []
    while key.run:
        log = await read(key)
        state = RunState(*key, log.app, log.release)
        fold(state, log.facts[0])
        lineage.append((state, log))
        key = RunKey(key.tenant, state.admission.fork.run)
    source = None
    for state, log in reversed(lineage):
        if source:
            inherit(state, source)
        for fact in log.facts[1:]:
            fold(state, fact)
        source = state
    return state
