"""The agent loop on Surerun and on DBOS, back to back: `python -m benchmarks.agent_loop`."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import click
import uvloop

from benchmarks import mock, peer, processes, report, stack
from benchmarks.measures import Bench, Figures
from benchmarks.workload import AT_ONCE, LONG_STEPS, STEP_BYTES, STEPS, WRITE_EVERY, Refused, Task

PEER = "dbos"

_WARM_UP_SECONDS = {PEER: 3, "embedded": 3, "kafka": 40}
"""The broker and Connect cost less and less until their JVMs have compiled the hot code."""


@dataclass(frozen=True, slots=True)
class Plan:
    systems: Sequence[str]
    mixes: Sequence[str]
    rounds: int
    seconds: float
    warm_up: float | None
    chunks: int
    storage: bool


class Results:
    def __init__(self) -> None:
        self.rounds: list[dict[str, Figures]] = []
        """Each round's figures by column: the peer, or a profile with a mix."""
        self.refusals: list[str] = []

    def refuse(self, column: str, reason: Refused) -> None:
        self.refusals.append(f"Round {len(self.rounds)}, {column}: {reason}")
        click.echo(f"Refused. {self.refusals[-1]}", err=True)

    def medians(self) -> dict[str, Figures]:
        """The machine's speed drifts, so a ratio is taken within its round."""
        samples: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for columns in self.rounds:
            to_beat = columns.get(PEER, {}).get("steps_per_s")
            for column, figures in columns.items():
                for name, value in figures.items():
                    samples[column][name].append(value)
                if to_beat and column != PEER and "steps_per_s" in figures:
                    samples[column]["ratio"].append(figures["steps_per_s"] / to_beat)
        return {
            column: {name: statistics.median(values) for name, values in figures.items()}
            for column, figures in samples.items()
        }


async def _measure(name: str, server: mock.Mock, plan: Plan, results: Results) -> None:
    """One system's turn in a round, on a fresh database, while no other system runs."""
    tasks = {f"{name} {mix}": Task(write_every=WRITE_EVERY[mix]) for mix in plan.mixes}
    if name == PEER:  # it treats reads and writes alike
        tasks = {PEER: Task()}
    columns = results.rounds[-1]
    async with peer.running(server) if name == PEER else stack.running(name, server) as system:
        bench, warm_up = Bench(system, server), _WARM_UP_SECONDS[name] if plan.warm_up is None else plan.warm_up
        for column, task in tasks.items():
            await bench.warm_up(task, warm_up)
            warm_up = min(warm_up, 1)
            columns[column] = {}
            try:
                columns[column] |= await bench.throughput(task, plan.seconds)
            except Refused as reason:
                results.refuse(column, reason)
            else:
                said = "{steps_per_s:,.0f} steps/s, {cpu_ms:.2f} CPU ms a step".format_map(columns[column])
                click.echo(f"Round {len(results.rounds)}, {column}: {said}", err=True)
        for column, task in tasks.items():
            columns[column] |= await bench.lone_run(task, plan.seconds)
        if plan.storage and len(results.rounds) == 1:
            for column, task in tasks.items():
                columns[column] |= await bench.storage(task)


async def _run(plan: Plan) -> Results:
    results = Results()
    async with mock.serving(plan.chunks) as server:
        for _ in range(plan.rounds):
            results.rounds.append({})
            for name in plan.systems:
                try:
                    await _measure(name, server, plan, results)
                except Refused as reason:
                    results.refuse(name, reason)
    return results


def _rows(medians: dict[str, Figures]) -> Iterator[report.Row]:
    yield "steps_per_s", "Steps a second", "{:,.0f}"
    yield "ratio", "Ratio to DBOS", "{:.2f}x"
    yield from report.with_parts(medians, "cpu_ms", "CPU ms a step", "{:.2f}")
    yield "catch_up_s", "Seconds for consumers to catch up", "{:.1f}"
    yield "lone_p50_ms", "p50 of a lone run, ms", "{:.0f}"
    for steps in (STEPS, LONG_STEPS):
        yield f"bytes_per_step.{steps}", f"Bytes stored a step, {steps}-step runs", "{:,.0f}"


@click.command(context_settings={"show_default": True})
@click.option("--profile", type=click.Choice([*stack.PROFILES, "both"]), default="both")
@click.option("--mix", type=click.Choice([*WRITE_EVERY, "both"]), default="both", help="One write in 7 calls, or 7.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Each system has a turn in each round.")
@click.option("--seconds", type=click.FloatRange(0), default=15, help="Of each load.")
@click.option("--warm-up", type=click.FloatRange(0), help="Seconds of load before measuring.  [default: 3; Kafka 40]")
@click.option("--chunks", type=click.IntRange(1, STEP_BYTES), default=1, help="Writes in each stream to Surerun.")
@click.option("--no-peer", is_flag=True, help="Leave DBOS out.")
@click.option("--no-storage", is_flag=True, help="Leave the bytes stored out.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON, with every round's figures.")
def main(
    profile: str,
    mix: str,
    rounds: int,
    seconds: float,
    warm_up: float | None,
    chunks: int,
    no_peer: bool,
    no_storage: bool,
    as_json: bool,
) -> None:
    """Measure the agent loop. Exits with 1 if a check refused any figure."""
    profiles = stack.PROFILES if profile == "both" else (profile,)
    mixes = tuple(WRITE_EVERY) if mix == "both" else (mix,)
    plan = Plan(profiles if no_peer else (PEER, *profiles), mixes, rounds, seconds, warm_up, chunks, not no_storage)
    processes.unwind_when_terminated()
    results = uvloop.run(_run(plan))
    medians = results.medians()
    if as_json:
        whole = {"machine": report.machine(), "plan": asdict(plan), "medians": medians, **vars(results)}
        click.echo(json.dumps(whole, indent=2))
    else:
        click.echo(f"\nA scripted model and tools, {STEPS} steps a run, {AT_ONCE} runs at once, on {report.machine()}.")
        click.echo(f"Medians of {rounds} x {seconds:g} s. Surerun's streams come in {chunks} chunk(s); DBOS gets none.")
        report.show(medians, _rows(medians))
        for refusal in results.refusals:
            click.echo(f"Refused. {refusal}")
    if results.refusals:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
