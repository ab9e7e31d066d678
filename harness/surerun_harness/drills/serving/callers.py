"""The requests, as their callers saw them, and the check that each is accounted for."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from surerun import AsyncClient
from surerun_harness.drills.drill import Stage
from surerun_harness.waiting import lasting

PRICE = {"input_per_million": 1, "output_per_million": 4}
"""Nominal dollars, so that the ledger has something to count."""
REFUSED = "provider_rate_limited"
CATCH_UP_SECONDS = 30
_CUT = ("stream_cut", "provider_timeout")


@dataclass(slots=True)
class Request:
    """Times are seconds since the callers began."""

    phase: str
    words: int
    sent: float
    ended: float | None = None
    arrivals: list[float] = field(default_factory=list)
    """Of each piece of live text."""
    answered: bool = False
    error: str = ""
    message: str = ""
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def first_token(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended or self.sent) - self.sent

    @property
    def inter_token(self) -> float | None:
        """The mean, since tokens that arrive together come as one piece."""
        if len(self.arrivals) < 2 or self.output_tokens < 2:
            return None
        return (self.arrivals[-1] - self.arrivals[0]) / (self.output_tokens - 1)

    @property
    def cost(self) -> Decimal:
        millionths = self.input_tokens * PRICE["input_per_million"] + self.output_tokens * PRICE["output_per_million"]
        return Decimal(millionths).scaleb(-6)


class Callers:
    """Each request is a run of one model call, which is not tried again."""

    def __init__(self, client: AsyncClient, group: asyncio.TaskGroup) -> None:
        self._client = client
        self._group = group
        self._began = time.monotonic()
        self.requests: list[Request] = []
        self.phase = "start"

    def now(self) -> float:
        return round(time.monotonic() - self._began, 3)

    @property
    def in_flight(self) -> list[Request]:
        return [request for request in self.requests if request.ended is None]

    def send(self, app: str, prompt: str) -> asyncio.Task[None]:
        self.requests.append(request := Request(self.phase, len(prompt.split()), self.now()))
        return self._group.create_task(self._follow(request, app, prompt))

    async def _follow(self, request: Request, app: str, prompt: str) -> None:
        run = await self._client.submit(app, prompt)
        async for event in self._client.watch(run.id):
            if event.type == "token":
                request.arrivals.append(self.now())
        ended, run = self.now(), await self._client.get(run.id)
        request.answered = run.status == "succeeded" and bool(run.output)
        request.input_tokens, request.output_tokens = run.usage.input_tokens, run.usage.output_tokens
        if run.error:
            request.error, request.message = run.error.code, run.error.message
        request.ended = ended


async def account(stage: Stage, requests: list[Request], killed_at: float | None) -> None:
    stage.check(
        "accounted",
        "Every request was answered, refused by the full queue, or cut by the kill, and said which",
        _unaccounted(requests, killed_at),
    )
    bill, cut = sum(request.cost for request in requests), sum(request.error in _CUT for request in requests)

    async def misbooked() -> list[str]:
        usage = await stage.tenant.client.usage()
        stage.measure("spent_micro_usd", float(usage.spent_usd.scaleb(6)))
        stage.measure("pending_micro_usd", float(usage.pending_usd.scaleb(6)))
        if usage.spent_usd == bill and not usage.reserved_usd and bool(usage.pending_usd) == bool(cut):
            return []
        return [f"the answers cost ${bill} and {cut} were cut, but the ledger has {usage.to_json()}"]

    claim = "The ledger equals the answers' tokens at their price, and only cut answers are pending"
    stage.check("ledger", claim, await lasting(misbooked, seconds=CATCH_UP_SECONDS))


def _unaccounted(requests: list[Request], killed_at: float | None) -> Iterator[str]:
    lost = 0
    for request in requests:
        which = f"the request sent at {request.sent:.1f} s"
        if request.ended is None:
            yield f"{which} never ended"
        elif request.answered:
            if not (request.input_tokens >= request.words and request.output_tokens):
                yield f"{which} has {request.words} words, and counts {request.input_tokens} tokens in"
        elif not (request.error and request.message):
            yield f"{which} has neither an answer nor an error"
        elif request.error != REFUSED:
            lost += 1
            if killed_at is None or not request.sent <= killed_at <= request.ended or lost > 1:
                yield f"{which} failed, though the killed replica was not serving it: {request.message}"
