"""An OpenAI-compatible provider that streams scripted answers."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from surerun_harness.scripted.endpoint import Endpoint, Refusal

INPUT_TOKENS, OUTPUT_TOKENS = 10, 5
PRICE = {"input_per_million": 100, "output_per_million": 1000}


class Call(NamedTuple):
    name: str
    arguments: str
    """Sent as they are, so they need not be valid JSON."""


def call(name: str, /, **arguments: Any) -> Call:
    return Call(name, orjson.dumps(arguments).decode())


@dataclass(slots=True)
class ModelRequest:
    body: dict[str, Any] = field(repr=False)
    authorization: str | None = field(repr=False)
    input: str
    """The first user message, which tells runs apart."""
    turn: int
    """1 for a conversation's first answer. A retry has the same."""
    at: float = field(default_factory=time.monotonic)
    billed: bool = False
    """An answer was begun."""

    @property
    def results(self) -> list[str]:
        """What the conversation's tool calls gave."""
        return [message["content"] for message in self.body["messages"] if message["role"] == "tool"]


Reply = str | Call | Sequence[Call]
Turn = Reply | Callable[[ModelRequest], Reply]


class ScriptedModel(Endpoint[ModelRequest]):
    """Answers a conversation's nth turn with the script's nth, and later turns with its last.

    Every answer counts as `INPUT_TOKENS` and `OUTPUT_TOKENS`. Text streams word by word.
    """

    cost_per_answer = (
        Decimal(INPUT_TOKENS * PRICE["input_per_million"] + OUTPUT_TOKENS * PRICE["output_per_million"]) / 10**6
    )

    def __init__(self, name: str, url: str, turns: Sequence[Turn], fields: Mapping[str, Any]) -> None:
        super().__init__(name, url, fields)
        self._turns = turns

    @property
    def definition(self) -> dict[str, Any]:
        defaults = {"provider": "openai", "base_url": f"{self.url}/v1", "model": "scripted", "price": PRICE}
        return {"kind": "Model", "name": self.name, **defaults, **self.fields}

    @property
    def bill(self) -> Decimal:
        """What a provider would charge at `PRICE`."""
        return self.cost_per_answer * sum(request.billed for request in self.requests)

    async def answer(self, http: web.Request) -> web.StreamResponse:
        body = orjson.loads(await http.read())
        input = next((message["content"] for message in body["messages"] if message["role"] == "user"), "")
        turn = 1 + sum(message["role"] == "assistant" for message in body["messages"])
        self.requests.append(request := ModelRequest(body, http.headers.get("Authorization"), input, turn))
        await self._suffer(request, midway=False)

        scripted = self._turns[min(turn, len(self._turns)) - 1]
        first, *rest = _events(scripted(request) if callable(scripted) else scripted, turn)
        request.billed = True
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        await response.write(first)
        try:
            await self._suffer(request, midway=True)
        except Refusal as refusal:
            rest = [_event(error={"code": refusal.status, "message": str(refusal)})]
        await response.write_eof(b"".join(rest))
        return response


def _events(reply: Reply, turn: int) -> Iterator[bytes]:
    if isinstance(reply, str):
        for word in re.findall(r"\s*\S+|\s+", reply) or [""]:
            yield _event(choices=[{"index": 0, "delta": {"content": word}}])
    else:
        for index, each in enumerate([reply] if isinstance(reply, Call) else reply):
            piece = {"index": index, "id": f"call_{turn}_{index}", "type": "function", "function": each._asdict()}
            yield _event(choices=[{"index": 0, "delta": {"tool_calls": [piece]}}])
    reason = "stop" if isinstance(reply, str) else "tool_calls"
    yield _event(choices=[{"index": 0, "delta": {}, "finish_reason": reason}])
    yield _event(choices=[], usage={"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS})
    yield b"data: [DONE]\n\n"


def _event(**fields: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(fields)
