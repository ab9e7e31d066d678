"""What runs cost while they wait for approval, and how soon one goes on: `python -m benchmarks.waiting`."""

import asyncio
import json
import time
from collections.abc import Iterator
from random import Random

import click
from psycopg import AsyncConnection

from benchmarks import report
from benchmarks.measures import Figures, percentiles
from benchmarks.processes import cpu_seconds, unwind_when_terminated
from benchmarks.stack import PROFILES, pids_of
from benchmarks.workload import AT_ONCE, Refused
from surerun import AsyncClient
from surerun_harness.clusters.local import LocalCluster
from surerun_harness.scripted import Backends, ScriptedTool, call
from surerun_harness.tenants import new_tenant
from surerun_harness.waiting import eventually

_PARK_SECONDS = 600
_HELD = "SELECT count(*) FROM runtime.runs WHERE owner IS NOT NULL"


async def _park(client: AsyncClient, runs: int) -> None:
    async def lane(numbers: Iterator[int]) -> None:
        for number in numbers:
            await client.submit("app", str(number))

    async def all_wait() -> bool:
        await asyncio.sleep(0.5)
        for status in ("queued", "running"):
            if [run async for run in client.runs(status=status, limit=1)]:
                return False
        return sum([1 async for _ in client.runs(status="approval_wait")]) == runs

    numbers = iter(range(runs))
    await asyncio.gather(*(lane(numbers) for _ in range(AT_ONCE)))
    try:
        await eventually(all_wait, f"all {runs} runs to wait for approval", seconds=_PARK_SECONDS)
    except TimeoutError as error:
        raise Refused(str(error)) from None


async def _idle(cluster: LocalCluster, seconds: float) -> Figures:
    pids = pids_of(cluster)
    await asyncio.sleep(seconds / 2)  # the consumers catch up
    before, began = cpu_seconds(pids), time.perf_counter()
    await asyncio.sleep(seconds)
    after, elapsed = cpu_seconds(pids), time.perf_counter() - began
    cpu = {f"cpu.{name}": (after[name] - before[name]) / elapsed * 100 for name in pids}
    async with await AsyncConnection.connect(cluster.connection.database) as admin:
        [(held,)] = await (await admin.execute(_HELD)).fetchall()
    return {"held": held, "cpu": sum(cpu.values()), **cpu}


async def _resume(client: AsyncClient, pay: ScriptedTool, approvals: int) -> Figures:
    """From just before the approval is sent until the backend has the call. One at a time, each on a stack at rest."""
    waiting = [run.id async for run in client.runs(status="approval_wait")]
    seconds: list[float] = []
    for id in Random(0).sample(waiting, approvals):
        [approval] = [approval async for approval in client.approvals(id)]
        await asyncio.sleep(0.1)
        began = time.monotonic()
        await client.approve(approval.id)
        run = await client.wait(id, 60)
        if run.status != "succeeded" or len(pay.effects) != len(seconds) + 1:
            raise Refused(f"After {len(seconds) + 1} approvals there are {len(pay.effects)} effects, and {run!r}.")
        seconds.append(pay.effects[-1].at - began)
    return percentiles("resume", seconds)


async def _measure(cluster: LocalCluster, backends: Backends, runs: int, seconds: float, approvals: int) -> Figures:
    pay = backends.tool("pay", approval="required")
    async with new_tenant(cluster) as tenant:
        await tenant.deploy(backends.model(call("pay"), "Done."), pay)
        await _park(tenant.client, runs)
        return {"runs": runs} | await _idle(cluster, seconds) | await _resume(tenant.client, pay, approvals)


@click.command(context_settings={"show_default": True})
@click.option("--profile", type=click.Choice(PROFILES), default="embedded")
@click.option("--runs", type=click.IntRange(1), default=10_000, help="How many wait.")
@click.option("--seconds", type=click.FloatRange(0.1), default=20, help="To measure idling, after half as many.")
@click.option("--approvals", type=click.IntRange(2), default=50, help="How many are approved and timed.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def main(profile: str, runs: int, seconds: float, approvals: int, as_json: bool) -> None:
    """Measure a stack in which many runs wait for approval, with a scripted model and tool."""
    if approvals > runs:
        raise click.BadParameter("there cannot be more than --runs.", param_hint="--approvals")
    unwind_when_terminated()
    try:
        with LocalCluster(kafka=profile == "kafka") as cluster, Backends() as backends:
            columns = {profile: asyncio.run(_measure(cluster, backends, runs, seconds, approvals))}
    except Refused as refusal:
        raise click.ClickException(str(refusal)) from None
    if as_json:
        click.echo(json.dumps({"machine": report.machine(), "figures": columns}, indent=2))
        return
    click.echo(f"With a scripted model and tool, on {report.machine()}.")
    rows = [
        ("runs", "Runs waiting for approval", "{:,.0f}"),
        ("held", "Of these, held by a worker", "{:,.0f}"),
        *report.with_parts(columns, "cpu", "CPU, % of a core", "{:.2f}"),
        ("resume_p50_ms", "From approval to the tool's backend, p50, ms", "{:.0f}"),
        ("resume_p95_ms", "From approval to the tool's backend, p95, ms", "{:.0f}"),
    ]
    report.show(columns, rows)


if __name__ == "__main__":
    main()
