"""`surerun test`. It is to end within a second, so it imports neither the client nor, off a terminal, `rich`."""

import os
import re
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from surerun import Invalid
from surerun.printable import safe_json
from surerun_harness import documents
from surerun_harness.faults import FaultSpec
from surerun_harness.loading import load_suite
from surerun_harness.report import terminal
from surerun_harness.report.junit import junit
from surerun_harness.report.page import page
from surerun_harness.report.terminal import Line, Span
from surerun_harness.runner import Job, Plan, Runner, SuiteRun, Trial
from surerun_harness.scorecard import baseline_of
from surerun_harness.selection import Selection
from surerun_kernel import errors

if TYPE_CHECKING:
    from rich.progress import Progress

_UNSEEN_SECONDS = 0.3
_OUT = Path(".scorecards")
_FILE = click.Path(dir_okay=False, path_type=Path)
_STYLES: dict[str, dict[str, Any]] = {
    "good": {"fg": "green", "bold": True},
    "bad": {"fg": "red", "bold": True},
    "doubt": {"fg": "yellow", "bold": True},
    "quiet": {"dim": True},
    "strong": {"bold": True},
}


@click.command()
@click.argument("path", metavar="SUITE", type=click.Path(path_type=Path), default="suite.yaml")
@click.option(
    "-s", "--scenario", "id", metavar="ID", multiple=True, help="Only this one. A glob will do, here and below."
)
@click.option("--tag", metavar="TAG", multiple=True, help="Only scenarios with this tag.")
@click.option("--category", metavar="NAME", multiple=True, help="Only those of this category.")
@click.option("--split", metavar="NAME", multiple=True, help="Only those of this split.")
@click.option("--repeat", metavar="N", type=click.IntRange(1), default=1, help="Trials of each scenario.")
@click.option("-j", "--workers", metavar="N", type=click.IntRange(1, 256), default=1, help="Trials at once.")
@click.option("--live", is_flag=True, help="Also run the app's real model (mode B).")
@click.option("--max-cost", metavar="USD", type=click.FloatRange(0, 1e9), help="Of a live run.  [default: 1]")
@click.option("--max-seconds", metavar="N", type=click.IntRange(1), help="Of a live run.")
@click.option("--profile", metavar="FILE", type=_FILE, help="The gate's profile, in place of the suite's.")
@click.option("--fault", metavar="SPEC", multiple=True, help="Replay with this fault, in JSON or YAML, and no other.")
@click.option("--seed", metavar="N", type=click.IntRange(0, 2**63 - 1), help="Replay with this seed.")
@click.option("--trial", metavar="N", type=click.IntRange(0, 2**63 - 1), help="Replay this repeat alone.")
@click.option("-v", "--verbose", is_flag=True, help="Show every step of every trial.")
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help=f"For the scorecard.  [default: {_OUT}]",
)
@click.option("--junit", "xml", metavar="FILE", type=_FILE, help="Also write JUnit XML.")
@click.option("--save-baseline", "baseline", metavar="FILE", type=_FILE, help="Keep the trials, to compare with.")
@click.option("--json", "as_json", is_flag=True, help="Print only the scorecard, as JSON, on standard output.")
def test(path: Path, live: bool, xml: Path | None, baseline: Path | None, as_json: bool, **options: Any) -> None:
    """Run a suite and its gate, with no stack. SUITE is its file, or a folder with a suite.yaml.

    Exits with 0 on PASS, 1 on FAIL or INCONCLUSIVE, and 2 if the suite cannot be loaded. A selection or a replay is
    never a PASS: if all of it passes it is PARTIAL, and exits with 0.
    """
    if not live and (options["max_cost"], options["max_seconds"]) != (None, None):
        raise click.UsageError("--max-cost and --max-seconds cap a live model. Add --live, or leave them out.")
    if options["trial"] is not None and options["repeat"] > 1:
        raise click.UsageError("--trial runs one of the repeats. Leave out --repeat.")
    try:
        runner = Runner(load_suite(path), _plan(options), live=live)
        run = _live_run(runner, options["max_cost"], options["max_seconds"]) if live else _run(runner, runner.run())
    except errors.Invalid as error:
        raise Invalid(str(error)) from None
    _show([*terminal.run_lines(run), []], as_json)
    card = safe_json(run.card.to_json(), 2).encode() + b"\n"
    try:
        _save(run, card, runner.suite.path, options["out"], as_json)
        if xml:
            _write(xml, junit(run))
        if baseline:
            kept = baseline_of(run.card, [trial.sample for trial in run.trials], "B" if live else "A")
            _write(baseline, kept.model_dump_json().encode())
    finally:
        _show(terminal.decision_lines(run), as_json)
        if as_json:
            click.echo(card, nl=False)
    if not run.succeeded:
        raise SystemExit(1)


def _plan(options: dict[str, Any]) -> Plan:
    return Plan(
        Selection(*(options[name] for name in ("id", "tag", "category", "split"))),
        **{name: options[name] for name in ("repeat", "workers", "profile", "trial", "seed")},
        faults=tuple(documents.parse(text, "--fault", FaultSpec) for text in options["fault"]) or None,
        keep_steps=options["verbose"],
    )


def _live_run(runner: Runner, max_cost: float | None, max_seconds: int | None) -> SuiteRun:
    from surerun_harness.live import CapReached, Live

    cap = Decimal(1 if max_cost is None else str(max_cost))
    if not cap.is_finite():
        raise click.BadParameter("give an amount.", param_hint="--max-cost")
    _show([[Span(f"Starting {runner.suite.manifest.model.model}. The cost is capped at ${cap}.", "quiet")]], True)
    with Live(runner.suite, max_cost_usd=cap, max_model_calls=None, max_seconds=max_seconds) as agent:
        run = _run(runner, runner.run(agent), CapReached)
    spent = agent.spent
    _show(
        [[Span(f"{spent.model_calls:,} model calls took {spent.tokens:,} tokens and ${spent.cost_usd:.4f}.", "quiet")]],
        True,
    )
    return run


def _run(
    runner: Runner, trials: Generator[Trial, None, None], cap: type[BaseException] = KeyboardInterrupt
) -> SuiteRun:
    """The trials that ended before a cap or Ctrl-C are still reported."""
    done: list[Trial] = []
    try:
        with closing(trials), closing(_with_a_bar(trials, [*chain(*runner.jobs.values())])) as watched:
            done.extend(watched)
    except (KeyboardInterrupt, cap) as stop:
        return runner.conclude(done, f"The run stopped before its end. {stop}".strip())
    return runner.conclude(done)


def _with_a_bar(trials: Iterator[Trial], jobs: list[Job]) -> Generator[Trial, None, None]:
    """It appears once the run has taken long enough for anybody to see it, or at once for a live model."""
    due = time.monotonic() + (0 if any(job.mode == "B" for job in jobs) else _UNSEEN_SECONDS)
    done = failed = 0
    with ExitStack() as stack:
        bar = None
        for trial in trials:
            done, failed = done + 1, failed + bool(trial.failure)
            if bar is None and sys.stderr.isatty() and time.monotonic() > due:
                bar = stack.enter_context(_bar(len(jobs), done))
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done, description=f"{failed:,} did not pass" if failed else "")
            yield trial


def _bar(total: int, done: int) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "[red]{task.description}"
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5)
    bar.add_task("", total=total, completed=done)
    return bar


def _show(lines: Iterable[Line], on_stderr: bool) -> None:
    for line in lines:
        spans = (
            click.style(span.shown, **_STYLES[span.tone]) if span.tone and span.text else span.shown for span in line
        )
        click.echo("".join(spans).rstrip(), err=on_stderr, color=False if os.environ.get("NO_COLOR") else None)


def _save(run: SuiteRun, card: bytes, suite: Path, out: Path | None, on_stderr: bool) -> None:
    """A partial run has files of its own. A default folder that cannot be written to does not change the result."""
    name = re.sub(r"[^\w.-]", "_", f"{suite.resolve().parent.name}-{suite.stem}".removesuffix("-suite"))
    stem = f"{(out or _OUT) / name}{'.partial' * run.card.partial}"
    try:
        if not (out or _OUT.exists()):
            _write(_OUT / ".gitignore", b"*\n")
        _write(Path(f"{stem}.json"), card)
        _write(Path(f"{stem}.html"), page(run))
    except Invalid as error:
        if out:
            raise
        _show([[Span(f"{error} Pass --out.", "doubt")]], True)
    else:
        _show([[Span(f"The scorecard is in {stem}.html and .json.", "quiet")]], on_stderr)


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise Invalid(f"Cannot write {path}: {error.strerror}.") from None
