"""Child processes that exchange lines of JSON with the benchmark, and the CPU time of any process."""

import asyncio
import json
import signal
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workload import Refused

ROOT = Path(__file__).parent.parent

_LONGEST_LINE = 64 << 20


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self.pid = process.pid
        self._name, self._input, self._output = name, process.stdin, process.stdout

    async def ask(self, question: object) -> Any:
        self._input.write(json.dumps(question).encode() + b"\n")
        return await self.answer()

    async def answer(self) -> Any:
        if not (line := await self._output.readline()):
            raise Refused(f"{self._name} ended without an answer. Its error is printed above.")
        return json.loads(line)


@asynccontextmanager
async def module(python: str | Path, name: str, *arguments: str) -> AsyncIterator[Child]:
    """Runs a module, which must end when its input does, so that it cannot outlive a benchmark that is killed."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        python, "-m", name, *arguments, stdin=pipe, stdout=pipe, cwd=ROOT, limit=_LONGEST_LINE, start_new_session=True
    )
    try:
        yield Child(name, process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def unwind_when_terminated() -> None:
    """A stack is detached, and would outlive a benchmark that ended without stopping it."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def answer(value: object) -> None:
    print(json.dumps(value), flush=True)


def families(pids: Mapping[str, int]) -> dict[str, list[psutil.Process]]:
    """Each named process with its descendants, apart from those that have a name of their own."""

    def family(process: psutil.Process) -> Iterator[psutil.Process]:
        yield process
        for child in children.get(process.pid, ()):
            if child.pid not in pids.values():
                yield from family(child)

    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter(["ppid"]):
        children.setdefault(process.info["ppid"], []).append(process)
    try:
        return {name: list(family(psutil.Process(pid))) for name, pid in pids.items()}
    except psutil.NoSuchProcess as error:
        raise Refused(f"{next(name for name in pids if pids[name] == error.pid)} died during the benchmark.") from None


def cpu_seconds(pids: Mapping[str, int]) -> dict[str, float]:
    """The user and system time of each family, that of members which have ended included."""
    seconds = dict.fromkeys(pids, 0.0)
    for name, members in families(pids).items():
        for member in members:
            with suppress(psutil.NoSuchProcess):
                times = member.cpu_times()
                seconds[name] += times.user + times.system + times.children_user + times.children_system
    return seconds
