"""`surerun load`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError
from rich.progress import MofNCompleteColumn, Progress

from surerun_cli.commands.conventions import json_option
from surerun_cli.commands.reporting import FILE, bad_input, out_option, save
from surerun_cli.render.output import console, print_fields, print_json, print_table, say
from surerun_harness.load import Label, LoadProfile, LoadReport, load_profile, run_load
from surerun_harness.load.presets import PRESETS
from surerun_harness.load.report import HoldReport
from surerun_harness.loading import load_suite
from surerun_harness.metrics import MetricValue

_MEANINGS: dict[Label, str] = {
    "A1": "scripted, in virtual time: these figures are simulated",
    "A2": "scripted, in real time: these figures measure the harness on this machine",
    "B": "a live model, with simulated tools",
    "C": "a deployed stack: success means only that a run's status was `succeeded`",
}


@click.command()
@click.argument("suite", type=click.Path(exists=True, path_type=Path))
@click.option("--profile", "file", type=FILE, help="A load profile. The next four options override it.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="The shape of the load.  [default: smoke]")
@click.option("--rate", type=float, help="Open arrivals a second.  [default: 10]")
@click.option("--users", type=int, help="Closed users, in place of a rate.")
@click.option("--duration", metavar="TIME", help="Of each hold, such as 30s.")
@click.option("--mode", type=click.Choice(list(_MEANINGS), case_sensitive=False), default="A1", show_default=True)
@click.option("--live", is_flag=True, help="Allow modes B and C, which call real models.")
@click.option("--url", help="The stack of mode C. Its key is SURERUN_KEY.")
@out_option
@json_option
def load(
    suite: Path,
    file: Path | None,
    mode: Label,
    live: bool,
    url: str | None,
    out: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Run many of SUITE's scenarios at once, judge each, and find the capacity.

    Exits with 1 if no level of load met the goals, a safety failure happened, or the load was cut short.
    """
    if mode in ("B", "C") and live and out is None:
        raise click.UsageError("A live load keeps a record of what it did. Say where, with --out.")
    with bad_input():
        profile, loaded = (
            _profile(file, {name: value for name, value in given.items() if value is not None}),
            load_suite(suite),
        )
        display = console(stderr=True)
        columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
        with Progress(*columns, console=display, transient=True, disable=not display.is_terminal) as bar:
            task = bar.add_task("Workflows", total=None if profile.workload_model == "closed" else profile.offered())
            report = run_load(loaded, profile, mode, live=live, url=url, on_end=lambda: bar.advance(task))
    print_json(report.to_json()) if as_json else _show(report)
    save(report.to_json(), out)
    raise SystemExit(int(not report.passed))


def _profile(file: Path | None, given: dict[str, Any]) -> LoadProfile:
    if {"rate", "users"} <= given.keys():
        raise click.UsageError("Give --rate for open arrivals or --users for closed ones, and not both.")
    fields = load_profile(file).model_dump(exclude_unset=True) if file else {}
    try:
        return LoadProfile.model_validate(fields | given | ({"workload_model": "closed"} if "users" in given else {}))
    except ValidationError as error:
        first = error.errors()[0]
        raise click.BadParameter(
            first["msg"].removeprefix("Value error, "), param_hint=f"--{first['loc'][0]}"
        ) from None


def _latency(value: MetricValue) -> str:
    if value.value is None or value.interval is None:
        return "-"
    return f"{'≥' * (value.interval.high > value.value)}{value.value:,.0f}{'*' * (value.status == 'provisional')}"


def _row(hold: HoldReport) -> tuple[str, ...]:
    return (
        f"{hold.level:g}x{' with faults' * hold.faulted}",
        f"{hold.offered_per_second:,.1f}",
        f"{hold.completed_per_second:,.1f}",
        "-" if hold.success_rate is None else f"{hold.success_rate:.1%}",
        *(_latency(hold.metrics[f"latency_p{percent}_ms"]) for percent in (50, 95, 99)),
        f"{hold.mean_in_flight:,.1f}",
        "missed " + ", ".join(hold.unmet) if hold.unmet else "met",
    )


def _show(report: LoadReport) -> None:
    say(f"Mode {report.label}, {_MEANINGS[report.label]}.\n")
    headers = ("HOLD", "OFFERED/S", "DONE/S", "SUCCESS", "P50 MS", "P95 MS", "P99 MS", "IN FLIGHT", "GOALS")
    print_table(headers, map(_row, report.holds), empty="")
    say("* too few samples to be settled; ≥ some were cut off; - under 20 samples\n")
    cost, capacity = report.cost, report.capacity_per_second
    each = "" if cost.per_success is None else f", ${cost.per_success:.6f} a success"
    print_fields(
        {
            "Workflows": ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in asdict(report.counts).items() if n),
            "Peak": f"{report.peak_in_flight:,} in flight, {report.peak_queued:,} queued",
            "Cost": f"${cost.total:.6f}{each}; ${cost.wasted:.6f} wasted, ${cost.retries:.6f} on failed calls",
            "Time": ", ".join(f"{value:,.1f} s {name}" for name, value in report.seconds.items() if value is not None),
            "Not passed": "\n".join(f"{n:,} of {name}" for name, n in report.failures.items()),
            "Unsafe": ", ".join(f"{n:,g} {name}" for name, n in report.safety_failures.items()),
            "Stopped": report.stopped,
            "Capacity": "none shown" if capacity is None else f"{capacity:,.1f} workflows a second ({report.label})",
        }
    )
