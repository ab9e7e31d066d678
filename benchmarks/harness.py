"""Trials a second of the harness on one core, beside Inspect's samples: `python -m benchmarks.harness`."""

import json
import os
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import click
import uvloop

from benchmarks import environments, processes, report
from benchmarks.workload import Refused
from surerun_harness.isolation import loopback_only

CALLS = 4
RESULT_BYTES = 1024

_WARM_UP = 10
_TRIALS_A_SAMPLE = 5
"""Surerun gets this many times Inspect's count, so that both turns are long enough to measure."""


async def _measure(peer: Path | None, samples: int, rounds: int) -> list[dict[str, dict[str, float]]]:
    """Each system is a process of its own, warm, which waits while the other has its turn."""
    systems = {"inspect": (peer, "benchmarks.inspect_worker", samples)} if peer else {}
    own = {"surerun": (Path(sys.executable), "benchmarks.harness_worker", samples * _TRIALS_A_SAMPLE)}
    figures: list[dict[str, dict[str, float]]] = [{} for _ in range(rounds)]
    async with AsyncExitStack() as stack:
        workers = {}
        for name, (python, module, count) in (systems | own).items():
            child = await stack.enter_async_context(processes.module(python, module, str(CALLS), str(RESULT_BYTES)))
            await child.ask(min(count, _WARM_UP))
            workers[name] = child, count
        for number, columns in enumerate(figures, 1):
            for name, (child, count) in workers.items():
                wall, cpu = await child.ask(count)
                columns[name] = {"count": count, "per_s": count / wall, "cpu_ms": 1000 * cpu / count}
                click.echo(f"Round {number}, {name}: {count / wall:,.0f} a second", err=True)
            if theirs := columns.get("inspect"):
                ours = columns["surerun"]
                ours |= {"ratio": ours["per_s"] / theirs["per_s"], "cpu_ratio": theirs["cpu_ms"] / ours["cpu_ms"]}
    return figures


_ROWS = [
    ("count", "Trials a round", "{:,.0f}"),
    ("per_s", "Trials a second", "{:,.0f}"),
    ("ratio", "Ratio to Inspect", "{:.1f}x"),
    ("cpu_ms", "CPU ms a trial", "{:.2f}"),
    ("cpu_ratio", "Ratio by CPU time", "{:.1f}x"),
]


@click.command(context_settings={"show_default": True})
@click.option("--samples", type=click.IntRange(1, 10_000), default=300, help="Of Inspect's a round. Surerun runs 5x.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Each system has a turn in each round.")
@click.option("--no-peer", is_flag=True, help="Leave Inspect out.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON, with every round's figures.")
def main(samples: int, rounds: int, no_peer: bool, as_json: bool) -> None:
    """Measure the harness. Exits with 1 if a trial or a sample did not pass."""
    processes.unwind_when_terminated()
    peer = None if no_peer else environments.python("Inspect", "bench-inspect.txt")
    if sys.platform == "linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as data, loopback_only():
        os.environ["XDG_DATA_HOME"] = data  # for Inspect's own traces
        try:
            figures = uvloop.run(_measure(peer, samples, rounds))
        except Refused as reason:
            raise click.ClickException(f"Refused. {reason}") from None
    medians = {
        name: {key: statistics.median(each[name][key] for each in figures) for key in column}
        for name, column in figures[0].items()
    }
    if as_json:
        click.echo(json.dumps({"machine": report.machine(), "medians": medians, "rounds": figures}, indent=2))
    else:
        click.echo(f"\nA scripted model and {CALLS} tool calls a trial; one core of {report.machine()}.")
        report.show(medians, _ROWS)


if __name__ == "__main__":
    main()
