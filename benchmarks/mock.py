"""A scripted OpenAI-compatible model and two tools, which count their calls and by default answer at once."""

import asyncio
import socket
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp
import orjson
import uvloop
from aiohttp import web

from benchmarks import processes
from benchmarks.workload import Task, text

USAGE = {"prompt_tokens": 256, "completion_tokens": 256, "total_tokens": 512}

_HEAD = {"id": "chatcmpl-scripted", "created": 1_700_000_000, "model": "scripted"}
_STREAM = {"Content-Type": "text/event-stream"}


@dataclass(frozen=True, slots=True)
class Mock:
    url: str
    pid: int

    async def calls(self) -> Counter[str]:
        async with aiohttp.ClientSession() as http, http.get(f"{self.url}/calls") as response:
            return Counter(await response.json())


@asynccontextmanager
async def serving(chunks: int, model_seconds: float = 0) -> AsyncIterator[Mock]:
    async with processes.module(sys.executable, "benchmarks.mock", str(chunks), str(model_seconds)) as child:
        yield Mock(await child.answer(), child.pid)


def _event(**fields: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps({**_HEAD, "object": "chat.completion.chunk", **fields})


def _choice(delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
    return _event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


_ENDINGS = {
    reason: _choice({}, reason) + _event(choices=[], usage=USAGE) + b"data: [DONE]\n\n"
    for reason in ("stop", "tool_calls")
}


def _pieces(whole: str, count: int) -> list[str]:
    return [whole[start:end] for start, end in pairwise(len(whole) * cut // count for cut in range(count + 1))]


def _turn(messages: list[dict[str, Any]], chunks: int) -> list[bytes]:
    """The events of the next turn. Its text goes to a tool as the arguments, or is the answer on the last turn."""
    task, number = Task(**orjson.loads(messages[0]["content"])), len(messages) // 2 + 1
    deltas: list[dict[str, Any]]
    if len(messages) >= task.steps:
        reason = "stop"
        deltas = [{"content": piece} for piece in _pieces(text(), chunks)]
    else:
        reason = "tool_calls"
        pieces = _pieces(f'{{"text":"{text()}"}}', chunks)
        calls: list[dict[str, Any]] = [{"index": 0, "function": {"arguments": piece}} for piece in pieces]
        calls[0] |= {"id": f"call_{number}", "type": "function"}
        calls[0]["function"]["name"] = task.tool(number)
        deltas = [{"tool_calls": [call]} for call in calls]
    deltas[0]["role"] = "assistant"
    return [*map(_choice, deltas), _ENDINGS[reason]]


def _json(value: object) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


def application(chunks: int, model_seconds: float = 0) -> web.Application:
    counts: Counter[str] = Counter()

    async def model(request: web.Request) -> web.StreamResponse:
        asked = orjson.loads(await request.read())
        counts["model"] += 1
        if model_seconds:
            await asyncio.sleep(model_seconds)
        if not asked.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": text()}, "finish_reason": "stop"}
            return _json({**_HEAD, "object": "chat.completion", "choices": [choice], "usage": USAGE})
        events = _turn(asked["messages"], chunks)
        if chunks == 1:
            return web.Response(body=b"".join(events), headers=_STREAM)
        response = web.StreamResponse(headers=_STREAM)
        await response.prepare(request)
        for event in events[:-1]:
            await response.write(event)
        await response.write_eof(events[-1])
        return response

    async def tool(request: web.Request) -> web.Response:
        await request.read()
        counts[request.path[1:]] += 1
        return _json({"result": text()})

    async def calls(_: web.Request) -> web.Response:
        return _json(counts)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", model)
    app.router.add_post("/read", tool)
    app.router.add_post("/write", tool)
    app.router.add_get("/calls", calls)
    return app


async def _serve(chunks: int, model_seconds: float) -> None:
    runner = web.AppRunner(application(chunks, model_seconds), access_log=None)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=1024).start()
    processes.answer(f"http://127.0.0.1:{listener.getsockname()[1]}")
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
