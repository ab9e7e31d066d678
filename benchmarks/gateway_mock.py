"""An OpenAI-compatible model that always gives one answer, and counts how often."""

import asyncio
import base64
import random
import socket
import sys
from collections import Counter

import orjson
import uvloop
from aiohttp import web

from benchmarks import processes

CHUNKS = 100
PIECES = [base64.b64encode(random.Random(number).randbytes(9)).decode()[:10] for number in range(CHUNKS)]
USAGE = {"prompt_tokens": 256, "completion_tokens": CHUNKS, "total_tokens": 256 + CHUNKS}
PACED = "paced"
"""The model whose chunks come one at a time, as a real one's do."""
PACE_SECONDS = 0.02


def _answer(kind: str, choices: list[dict[str, object]], **fields: object) -> bytes:
    head = {"id": "chatcmpl-scripted", "object": kind, "created": 1_700_000_000, "model": "scripted"}
    return orjson.dumps({**head, "choices": [{"index": 0, **choice} for choice in choices], **fields})


def _event(choices: list[dict[str, object]], **fields: object) -> bytes:
    return b"data: %b\n\n" % _answer("chat.completion.chunk", choices, **fields)


_MESSAGE = {"role": "assistant", "content": "".join(PIECES)}
_WHOLE = _answer("chat.completion", [{"message": _MESSAGE, "finish_reason": "stop"}], usage=USAGE)
_DELTAS = [{"role": "assistant", "content": PIECES[0]}, *({"content": piece} for piece in PIECES[1:])]
EVENTS = [
    *(_event([{"delta": delta, "finish_reason": None}]) for delta in _DELTAS),
    _event([{"delta": {}, "finish_reason": "stop"}]),
    _event([], usage=USAGE),
]


async def _serve() -> None:
    counts: Counter[str] = Counter()

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/calls":
            return web.json_response(counts)
        asked = orjson.loads(await request.read())
        counts["model"] += 1
        if not asked.get("stream"):
            return web.Response(body=_WHOLE, content_type="application/json")
        response, paced = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), asked["model"] == PACED
        await response.prepare(request)
        for event in EVENTS:
            await response.write(event)
            if paced:
                await asyncio.sleep(PACE_SECONDS)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    processes.answer(f"http://127.0.0.1:{listener.getsockname()[1]}")
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve())
