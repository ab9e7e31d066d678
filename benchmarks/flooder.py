"""A tenant that keeps many runs in flight, from a process of its own.

Its first line of input says where and how many. At the second it lets its runs end, and answers with their number.
"""

import asyncio
import json
import sys

import uvloop

from benchmarks import processes
from benchmarks.stack import run_task
from benchmarks.workload import Task
from surerun import AsyncClient


async def _flood() -> None:
    lines = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    orders = json.loads(await lines.readline())
    stop = asyncio.create_task(lines.readline())

    async def lane(client: AsyncClient) -> int:
        runs = 0
        while not stop.done():
            await run_task(client, Task(orders["steps"]))
            runs += 1
        return runs

    async with AsyncClient(orders["grpc"], orders["key"]) as client:
        processes.answer("flooding")
        processes.answer(sum(await asyncio.gather(*(lane(client) for _ in range(orders["lanes"])))))


if __name__ == "__main__":
    uvloop.run(_flood())
