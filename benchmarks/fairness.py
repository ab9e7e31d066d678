"""How much one tenant's flood slows another down: `python -m benchmarks.fairness`."""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable
from functools import partial

import click

from benchmarks import mock, processes, report
from benchmarks.measures import Figures, percentiles
from benchmarks.stack import PROFILES, definitions_for, run_task
from benchmarks.workload import Load, Refused, Task, drive
from surerun_harness.clusters.local import LocalCluster
from surerun_harness.tenants import new_tenant

_TASK = Task(steps=5)
_QUIET_LANES = 1
_FEWEST_RUNS = 2


async def _with_throughput(server: mock.Mock, work: Awaitable[list[float] | None]) -> tuple[list[float], float]:
    """The quiet tenant's run times, and the steps a second that the mock counted beyond those runs."""
    before, began = (await server.calls()).total(), time.perf_counter()
    durations = await work or []
    steps = (await server.calls()).total() - before - len(durations) * _TASK.steps
    return durations, steps / (time.perf_counter() - began)


async def _measure(cluster: LocalCluster, model_ms: int, lanes: int, seconds: float) -> Figures:
    """The quiet tenant arrives in a flood that runs unhindered, and then goes on alone."""
    async with (
        mock.serving(chunks=1, model_seconds=model_ms / 1000) as server,
        new_tenant(cluster) as quiet,
        new_tenant(cluster) as noisy,
    ):
        await asyncio.gather(*(tenant.client.apply(definitions_for(server)) for tenant in (quiet, noisy)))

        def quiet_runs(seconds: float) -> Awaitable[list[float]]:
            return drive(Load(_TASK, _QUIET_LANES, seconds, _FEWEST_RUNS), partial(run_task, quiet.client))

        async with processes.module(sys.executable, "benchmarks.flooder") as flooder:
            orders = {"grpc": cluster.connection.grpc, "key": noisy.key, "lanes": lanes, "steps": _TASK.steps}
            await flooder.ask(orders)
            await asyncio.sleep(seconds / 5)
            _, unhindered = await _with_throughput(server, asyncio.sleep(seconds / 2))
            beside, hindered = await _with_throughput(server, quiet_runs(seconds))
            flood_runs = await flooder.ask("stop")
        settling, alone = await quiet_runs(seconds / 10), await quiet_runs(seconds)
        steps = (flood_runs + len(beside) + len(settling) + len(alone)) * _TASK.steps
        if (counted := (await server.calls()).total()) != steps:
            raise Refused(f"The mock counted {counted} calls, but the runs account for {steps}.")
    figures = percentiles("alone", alone) | percentiles("beside", beside)
    return figures | {
        "ratio": figures["beside_p95_ms"] / figures["alone_p95_ms"],
        "runs_beside": len(beside),
        "flood_alone": unhindered,
        "flood_beside": hindered,
    }


@click.command(context_settings={"show_default": True})
@click.option("--profile", type=click.Choice(PROFILES), default="embedded")
@click.option("--model-ms", type=click.IntRange(0), multiple=True, default=(0, 100), help="What a model turn takes.")
@click.option("--lanes", type=click.IntRange(1), default=300, help="The flood's runs in flight.")
@click.option("--seconds", type=click.FloatRange(0.1), default=15, help="For the quiet tenant, alone and flooded.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def main(profile: str, model_ms: tuple[int, ...], lanes: int, seconds: float, as_json: bool) -> None:
    """Measure a quiet tenant's runs alone and beside a flood, with default settings and a scripted model."""
    processes.unwind_when_terminated()
    columns = {}
    try:
        for ms in model_ms:
            with LocalCluster(kafka=profile == "kafka") as cluster:
                columns[f"{ms} ms a turn"] = asyncio.run(_measure(cluster, ms, lanes, seconds))
    except Refused as refusal:
        raise click.ClickException(str(refusal)) from None
    if as_json:
        click.echo(json.dumps({"machine": report.machine(), "figures": columns}, indent=2))
        return
    click.echo(f"The {profile} profile and a flood of {lanes} runs, with a scripted model, on {report.machine()}.")
    rows = [
        ("alone_p50_ms", "Quiet tenant alone, p50, ms", "{:,.0f}"),
        ("alone_p95_ms", "Quiet tenant alone, p95, ms", "{:,.0f}"),
        ("beside_p50_ms", "Beside the flood, p50, ms", "{:,.0f}"),
        ("beside_p95_ms", "Beside the flood, p95, ms", "{:,.0f}"),
        ("ratio", "Ratio of the p95s", "{:.2f}"),
        ("runs_beside", "Quiet runs timed beside the flood", "{:,.0f}"),
        ("flood_alone", "Flood alone, steps a second", "{:,.0f}"),
        ("flood_beside", "Flood beside the quiet tenant, steps a second", "{:,.0f}"),
    ]
    report.show(columns, rows)


if __name__ == "__main__":
    main()
