"""DBOS, in a pinned environment of its own, on the PostgreSQL build that Surerun uses."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from benchmarks import environments, processes
from benchmarks.mock import Mock
from benchmarks.workload import AT_ONCE, Load
from surerun_cli.stack import postgres
from surerun_cli.stack.children import Children
from surerun_cli.stack.home import Home
from surerun_cli.stack.ports import Claims
from surerun_cli.stack.records import Record

_PROCESSES = 2
_POSTGRES_TUNING = ["--shared_buffers=1GB", "--max_wal_size=4GB", "--max_connections=200"]


@dataclass(frozen=True, slots=True)
class Dbos:
    database_url: str
    pids: dict[str, int]
    workers: list[processes.Child]

    async def drive(self, load: Load) -> list[float]:
        shares = [len(range(first, load.lanes, _PROCESSES)) for first in range(_PROCESSES)]
        asked = [worker.ask(load._replace(lanes=lanes)) for worker, lanes in zip(self.workers, shares, strict=True)]
        return list(chain.from_iterable(await asyncio.gather(*asked)))

    async def behind(self) -> str | None:
        """Nothing follows a workflow's steps."""
        return None

    async def audit(self) -> None:
        """A workflow's result has been checked, and there is no ledger."""


@asynccontextmanager
async def running(mock: Mock) -> AsyncIterator[Dbos]:
    interpreter = environments.python("DBOS", "bench.txt")
    async with AsyncExitStack() as stack:
        home = Home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="surerun-peer-")))).create()
        port = stack.enter_context(Claims()).take_any()
        server = postgres.program(home, port, logical=False)
        stack.enter_context(Children(home)).start(replace(server, command=[*server.command, *_POSTGRES_TUNING]))
        await asyncio.wait_for(postgres.await_database(home, port), 90)
        url, workers = postgres.admin_url(home, port), []
        for _ in range(_PROCESSES):  # one by one, since the first creates the tables
            worker = processes.module(interpreter, "benchmarks.dbos_worker", url, mock.url, str(AT_ONCE // _PROCESSES))
            workers.append(await stack.enter_async_context(worker))
            await workers[-1].answer()
        record = Record.read(home, "postgres")
        assert record
        pids = {f"dbos-{number}": worker.pid for number, worker in enumerate(workers, 1)}
        yield Dbos(url, pids | {"postgres": record.pid}, workers)
