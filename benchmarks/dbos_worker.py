"""One process of the peer: the agent loop as a DBOS workflow. Runs in the peer's environment.

Workflows run in threads and start without a queue, which is DBOS's fastest way, and share one aiohttp session.
"""

import asyncio
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
import orjson
import uvloop
from dbos import DBOS

from benchmarks import processes
from benchmarks.workload import STEP_BYTES, Load, Refused, Task, drive

_CONNECTIONS = 3
_JSON = {"Content-Type": "application/json"}

Message = dict[str, str]


def _workflow(http: aiohttp.ClientSession) -> Callable[[int, int], int]:
    loop = asyncio.get_running_loop()

    async def send(path: str, body: object) -> Any:
        async with http.post(path, data=orjson.dumps(body), headers=_JSON) as response:
            return orjson.loads(await response.read())

    def post(path: str, body: object) -> Any:
        return asyncio.run_coroutine_threadsafe(send(path, body), loop).result()

    def ask_model(history: list[Message]) -> Message:
        reply: Message = post("/v1/chat/completions", {"model": "scripted", "messages": history})["choices"][0][
            "message"
        ]
        return reply

    def call_tool(name: str, request: Message) -> Message:
        return {"role": "tool", "content": post(f"/{name}", request)["result"]}

    model_step, tool_step = DBOS.step()(ask_model), DBOS.step()(call_tool)

    def agent_loop(steps: int, write_every: int) -> int:
        task, history = Task(steps, write_every), [{"role": "user", "content": "Solve the task."}]
        for step in range(1, steps + 1):
            history.append(model_step(history) if step % 2 else tool_step(task.tool(step // 2), history[-1]))
        return sum(len(message["content"]) == STEP_BYTES for message in history)

    workflow: Callable[[int, int], int] = DBOS.workflow()(agent_loop)
    return workflow


async def _serve(database_url: str, mock_url: str, lanes: int) -> None:
    async def run(task: Task) -> None:
        if (steps := await asyncio.wrap_future(threads.submit(workflow, *task))) != task.steps:
            raise Refused(f"A workflow took {steps} steps, not {task.steps}.")

    async with aiohttp.ClientSession(mock_url, raise_for_status=True) as http:
        DBOS(
            config={
                "name": "bench",
                "system_database_url": database_url,
                "executor_id": uuid.uuid4().hex,
                "sys_db_pool_size": _CONNECTIONS,
                "db_engine_kwargs": {"pool_pre_ping": False},
                "log_level": "ERROR",
            }
        )
        workflow, threads = _workflow(http), ThreadPoolExecutor(lanes)
        DBOS.launch()
        processes.answer("ready")
        while line := await asyncio.to_thread(sys.stdin.readline):
            task, *rest = orjson.loads(line)
            processes.answer(await drive(Load(Task(*task), *rest), run))
        DBOS.destroy()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], sys.argv[2], int(sys.argv[3])))
