"""What a stack costs before it does any work: `python -m benchmarks.startup`."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks import report
from benchmarks.measures import Figures
from benchmarks.processes import cpu_seconds, families, unwind_when_terminated
from benchmarks.stack import PROFILES, pids_of
from surerun_cli.stack import java, postgres
from surerun_harness.clusters.local import LocalCluster

_HELP_RUNS = 9


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _help_seconds() -> float:
    command = [str(Path(sys.executable).with_name("surerun")), "--help"]
    times = [_seconds(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(_HELP_RUNS)]
    return statistics.median(times)


def _idle(cluster: LocalCluster, seconds: float) -> Figures:
    pids = pids_of(cluster)
    time.sleep(seconds)  # what follows a start is not idling
    before = cpu_seconds(pids)
    time.sleep(seconds)
    cpu = {f"cpu.{name}": (after - before[name]) / seconds * 100 for name, after in cpu_seconds(pids).items()}
    memory = {}
    for name, members in families(pids).items():
        # Linux divides shared pages among their users. Elsewhere they can only be left out.
        sizes = [member.memory_full_info() for member in members]
        memory[f"memory_mib.{name}"] = sum(getattr(size, "pss", size.uss) for size in sizes) / 2**20
    return {"cpu": sum(cpu.values()), **cpu, "memory_mib": sum(memory.values()), **memory}


def _round(profile: str, idle_seconds: float) -> Figures:
    began = time.perf_counter()
    with LocalCluster(kafka=profile == "kafka") as cluster:
        figures = {"up_fresh_s": time.perf_counter() - began}
        up = ["up", "--detach", "--port=0", *["--kafka"] * (profile == "kafka")]
        figures["down_s"] = _seconds(lambda: cluster.command("down").check_returncode())
        figures["up_used_s"] = _seconds(lambda: cluster.command(*up).check_returncode())
        return figures | _idle(cluster, idle_seconds)


@click.command(context_settings={"show_default": True})
@click.option("--profile", type=click.Choice([*PROFILES, "both"]), default="both")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.FloatRange(0.1), default=10, help="To settle, and as many to measure idling.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def main(profile: str, rounds: int, seconds: float, as_json: bool) -> None:
    """Measure starting, stopping and idling, with the downloads in the cache."""
    profiles = PROFILES if profile == "both" else (profile,)
    unwind_when_terminated()
    postgres.install()
    if "kafka" in profiles:
        java.install()
    help_seconds, medians = _help_seconds(), {}
    for name in profiles:
        samples = [_round(name, seconds) for _ in range(rounds)]
        medians[name] = {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}
    if as_json:
        click.echo(json.dumps({"machine": report.machine(), "help_s": help_seconds, "medians": medians}, indent=2))
        return
    click.echo(f"Medians of {rounds} on {report.machine()}. `surerun --help` takes {help_seconds:.2f} s.")
    rows = [
        ("up_fresh_s", "`up` in a fresh home, s", "{:.1f}"),
        ("up_used_s", "`up` in a used home, s", "{:.1f}"),
        ("down_s", "`down`, s", "{:.1f}"),
        *report.with_parts(medians, "cpu", "Idle CPU, % of a core", "{:.1f}"),
        *report.with_parts(medians, "memory_mib", "Idle memory, MiB", "{:,.0f}"),
    ]
    report.show(medians, rows)


if __name__ == "__main__":
    main()
