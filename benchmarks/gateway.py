"""The model gateway beside Portkey, back to back: `python -m benchmarks.gateway`."""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle

import aiohttp
import click
import orjson
import uvloop

from benchmarks import gateway_systems, processes, report
from benchmarks.gateway_mock import CHUNKS, PACE_SECONDS, PACED, PIECES, USAGE
from benchmarks.gateway_systems import MODEL, System
from benchmarks.measures import Figures
from benchmarks.mock import Mock
from benchmarks.workload import Load, Refused, Task, drive, text
from surerun_cli.stack import postgres
from surerun_harness.isolation import loopback_only

AT_ONCE = 32
PEER = "Portkey x2"

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_REQUESTS: dict[str, dict[str, object]] = {
    "plain": {"model": MODEL},
    "stream": {"model": MODEL, **_STREAMED},
    "paced": {"model": PACED, **_STREAMED},
}
_LABELS = {
    "plain": "request",
    "stream": f"{CHUNKS}-chunk stream",
    "paced": f"stream with {PACE_SECONDS * 1000:g} ms between chunks",
}
_PARTS = ("gateway", "postgres", "mock", "client")


def check(answer: bytes, *, streamed: bool) -> None:
    """Refuses anything but the mock's whole text, chunk for chunk, with its usage and its end marker."""
    with suppress(ValueError, LookupError, TypeError):
        if streamed:
            *events, marker = (event.removeprefix(b"data: ") for event in answer.strip().split(b"\n\n"))
            chunks = [orjson.loads(event) for event in events]
            said = [piece for chunk in chunks for it in chunk["choices"] if (piece := it["delta"].get("content"))]
            if (said, chunks[-1]["usage"], marker) == (PIECES, USAGE, b"[DONE]"):
                return
        else:
            whole = orjson.loads(answer)
            if (whole["choices"][0]["message"]["content"], whole["usage"]) == ("".join(PIECES), USAGE):
                return
    raise Refused(f"An answer was wrong. It ended with {answer[-300:]!r}.")


class Bench:
    def __init__(self, system: System, mock: Mock, http: aiohttp.ClientSession) -> None:
        self._system, self._mock, self._http = system, mock, http
        self._answers = 0
        self._checked: set[tuple[str, bytes]] = set()

    async def measure(self, kind: str, seconds: float, warm_up: float) -> Figures:
        """The CPU time runs until the ledger has settled every call."""
        if kind != "paced":
            await self._load(kind, AT_ONCE, warm_up)
        pids = {**self._system.pids, "mock": self._mock.pid, "client": os.getpid()}
        calls, before, began = await self._mock.calls(), processes.cpu_seconds(pids), time.perf_counter()
        count = len(await self._load(kind, AT_ONCE, seconds))
        figures = {f"{kind}_per_s": count / (time.perf_counter() - began)}
        if self._system.audit:
            await self._system.audit(self._answers)
        for name, after in processes.cpu_seconds(pids).items():
            part = next((part for part in _PARTS if part in name), "other services")
            for key in (f"{kind}_cpu_ms", f"{kind}_cpu_ms.{part}"):
                figures[key] = figures.get(key, 0) + (after - before[name]) * 1000 / count
        if (counted := (await self._mock.calls() - calls)["model"]) != count:
            raise Refused(f"The mock was called {counted} times for {count} answers.")
        return figures

    async def added_latency(self, seconds: float) -> Figures:
        through = await self._load("plain", 1, seconds, self._system.urls[:1])
        direct = await self._load("plain", 1, seconds / 2, [f"{self._mock.url}/v1"])
        self._answers -= len(direct)
        return {"added_p50_ms": (statistics.median(through) - statistics.median(direct)) * 1000}

    async def _load(self, kind: str, lanes: int, seconds: float, urls: Sequence[str] = ()) -> list[float]:
        addresses = cycle([f"{url}/chat/completions" for url in urls or self._system.urls])
        body = orjson.dumps({**_REQUESTS[kind], "messages": [{"role": "user", "content": text()}]})

        async def call(_: Task) -> None:
            async with self._http.post(next(addresses), data=body) as response:
                answer = await response.read()
            if (kind, answer) not in self._checked:  # parsing each again would take the gateways' cores
                check(answer, streamed=kind != "plain")
                self._checked.add((kind, answer))
            self._answers += 1

        return await drive(Load(Task(), lanes, seconds), call)


async def _run(peer: bool, replicas: Sequence[int], seconds: float, warm_up: float) -> dict[str, Figures]:
    columns: dict[str, Figures] = {}
    async with processes.module(sys.executable, "benchmarks.gateway_mock") as child:
        mock = Mock(await child.answer(), child.pid)
        systems = {PEER: gateway_systems.portkey(mock, 2)} if peer else {}
        systems |= {f"Surerun x{count}": gateway_systems.surerun(mock, count) for count in replicas}
        for name, starting in systems.items():
            async with starting as system, aiohttp.ClientSession(headers=system.headers) as http:
                http.headers["Content-Type"] = "application/json"
                bench, figures = Bench(system, mock, http), columns.setdefault(name, {})
                for kind in _REQUESTS:
                    # Node compiles its hot code as it runs, and needs longer to reach its speed.
                    figures |= await bench.measure(kind, seconds, warm_up * (2.5 if name == PEER else 1))
                    click.echo(f"{name}, {kind}: {figures[f'{kind}_per_s']:,.0f} a second", err=True)
                figures |= await bench.added_latency(seconds / 3)
    for name, figures in columns.items():
        if peer and name != PEER:
            figures["plain_ratio"] = figures["plain_per_s"] / columns[PEER]["plain_per_s"]
            for kind in ("stream", "paced"):
                figures[f"{kind}_ratio"] = figures[f"{kind}_cpu_ms.gateway"] / columns[PEER][f"{kind}_cpu_ms.gateway"]
    return columns


def _rows(columns: dict[str, Figures]) -> Iterator[report.Row]:
    yield "plain_per_s", "Requests a second", "{:,.0f}"
    yield "plain_ratio", "Ratio to Portkey", "{:.2f}x"
    yield "added_p50_ms", "Added to a lone request, p50 ms", "{:.1f}"
    yield "stream_per_s", "Streams a second", "{:,.0f}"
    for kind, label in _LABELS.items():
        yield from report.with_parts(columns, f"{kind}_cpu_ms", f"CPU ms a {label}", "{:.2f}")
        if kind != "plain":
            yield f"{kind}_ratio", "  gateway's, as a ratio to Portkey", "{:.2f}x"


@click.command(context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(1, 16), multiple=True, default=(2, 1), help="Of Surerun's gateway.")
@click.option("--seconds", type=click.FloatRange(0), default=6, help="Of each load.")
@click.option("--warm-up", type=click.FloatRange(0), default=2, help="Seconds before each load; 2.5x for Portkey.")
@click.option("--no-peer", is_flag=True, help="Leave Portkey out.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def main(replicas: Sequence[int], seconds: float, warm_up: float, no_peer: bool, as_json: bool) -> None:
    """Measure the model gateway. Exits with 1 if an answer or the ledger's total is wrong."""
    processes.unwind_when_terminated()
    postgres.install()
    if not no_peer:
        gateway_systems.install_portkey()
    with loopback_only() as isolated:
        if not (isolated or no_peer):
            click.echo("Without root on Linux, Portkey runs on this machine's network and listens on it.", err=True)
        try:
            columns = uvloop.run(_run(not no_peer, replicas, seconds, warm_up))
        except Refused as reason:
            raise click.ClickException(f"Refused. {reason}") from None
    if as_json:
        click.echo(json.dumps({"machine": report.machine(), "seconds": seconds, "figures": columns}, indent=2))
    else:
        click.echo(f"\nA scripted model, {AT_ONCE} requests at once for {seconds:g} s, on {report.machine()}.")
        report.show(columns, _rows(columns))


if __name__ == "__main__":
    main()
