"""`surerun judge`."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from surerun_cli.commands.conventions import json_option
from surerun_cli.commands.reporting import FILE, bad_input, out_option, save
from surerun_cli.render.output import print_json, print_table, remark, say
from surerun_cli.render.text import safe
from surerun_harness import documents
from surerun_harness import judge as judging
from surerun_harness.judge import Calibration, Case, Judge, Judgement, Rubric
from surerun_harness.judge.calibration import CALLS_PER_CASE, Rate
from surerun_harness.live import CapReached, Live
from surerun_harness.record import parsed
from surerun_kernel.definitions import loading
from surerun_kernel.definitions.models import Model
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Invalid
from surerun_model_gateway.providers.abstract import ProviderError

_OPTIONS = (
    click.option("-f", "--file", type=FILE, required=True, help="Definitions, with the judge's Model."),
    click.option("--model", metavar="NAME", help="Needed only if the file defines several."),
    click.option("--rubric", type=FILE, help="Your own `guidance` or `criteria`."),
    click.option(
        "--max-cost", type=click.FloatRange(0, 10**6), default=1.0, show_default=True, metavar="USD", help="A hard cap."
    ),
    json_option,
)


def _options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.group()
def judge() -> None:
    """Have a model score answers, and measure how far to trust it. It only advises, and needs no stack."""


@judge.command()
@click.argument("labels", type=FILE)
@_options
@out_option
def calibrate(labels: Path, out: Path | None, as_json: bool, **options: Any) -> None:
    """Compare the judge with LABELS, and probe it for bias. Exits with 1 unless it passes.

    LABELS is CSV, JSON Lines, JSON or YAML, with `input`, `answer` and `label`.
    """
    with bad_input():
        cases = judging.load_labels(labels)
        with _judge(**options) as model:
            remark(f"Asking the judge {CALLS_PER_CASE * len(cases):,} questions about {len(cases):,} cases.")
            report = asyncio.run(judging.calibrate(model, cases))
    print_json(report.to_json()) if as_json else _show(report)
    save(report.to_json(), out)
    raise SystemExit(int(report.decision != "pass"))


@judge.command()
@click.argument("answers", type=FILE)
@_options
@click.option("--calibration", type=(FILE, FILE), metavar="REPORT LABELS", help="A saved report, and its labels.")
def score(answers: Path, calibration: tuple[Path, Path] | None, as_json: bool, **options: Any) -> None:
    """Score each of ANSWERS, a file with `input` and `answer`."""
    with bad_input():
        cases = judging.load_cases(answers)
        with _judge(**options) as model:
            standing = _standing(model, *calibration) if calibration else "none"
            judgements = asyncio.run(_assess(model, cases))
    if as_json:
        print_json({"judge": model.version, "calibration": standing, "judgements": list(map(asdict, judgements))})
        return
    rows = [(each.id, each.verdict, _weak(each), each.reason) for each in judgements]
    print_table(("CASE", "VERDICT", "SCORED 1 OR 2", "REASON"), rows, empty="")
    say(f"This is advice, from judge {model.version}. Calibration: {standing}.")


@contextmanager
def _judge(file: Path, model: str | None, rubric: Path | None, max_cost: float) -> Iterator[Judge]:
    found = [each.definition for each in loading.load(documents.text_of(file), str(file))]
    models = {each.name: each for each in found if isinstance(each, Model)}
    if (name := model or (next(iter(models)) if len(models) == 1 else "")) not in models:
        remedy = f"Pass --model with one of: {', '.join(models)}." if models else "Add one, with `kind: Model`."
        raise Invalid(f"{file} does not define the one Model that is to judge. {remedy}")
    own = documents.load(rubric, Rubric) if rubric else None
    with Live([models[name]], max_cost_usd=max_cost, max_model_calls=None) as live:
        try:
            yield Judge(models[name], live, own)
        except (ProviderError, CapReached) as error:
            raise click.ClickException(f"The judge could not be asked. {safe(str(error))}") from None
        remark(f"{live.spent.model_calls:,} calls cost ${format_money(live.spent.cost_usd)}.")


def _standing(model: Judge, report: Path, labels: Path) -> str:
    saved = parsed(documents.text_of(report))
    if not isinstance(saved, dict) or not {"fingerprint", "decision"} <= saved.keys():
        raise Invalid(f"{report} is no calibration report. Make one with `surerun judge calibrate --out`.")
    current = judging.fingerprint(model, judging.load_labels(labels))
    return str(saved["decision"]) if saved["fingerprint"] == current else "void"


async def _assess(model: Judge, cases: Sequence[Case]) -> list[Judgement]:
    return await asyncio.gather(*map(model.assess, cases))


def _weak(judgement: Judgement) -> str:
    return ", ".join(name for name, score in judgement.scores.items() if score and score <= 2)


def _row(name: str, rate: Rate) -> tuple[str, ...]:
    if rate.interval is None:
        return name, "", "no cases", ""
    low, high = rate.interval
    return name, f"{rate.value:.2f}", f"{rate.numerator} of {rate.denominator}", f"{low:.2f} to {high:.2f}"


def _show(report: Calibration) -> None:
    rows = [_row(name.replace("_", " "), rate) for name, rate in report.rates.items()]
    rows += [_row(f"agreement in {name}", rate) for name, rate in report.slices.items()]
    biases = {"position bias": report.position_bias, "length bias": report.length_bias}
    rows += [(name, "" if bias is None else f"{bias:+.2f}", "", "") for name, bias in biases.items()]
    print_table(("MEASURE", "VALUE", "CASES", "95% INTERVAL"), rows, empty="")
    verdicts = ("accept", "reject", "unevaluable")
    matrix = [(label, *(str(row.get(each, 0)) for each in verdicts)) for label, row in report.confusion.items()]
    say("")
    print_table(("LABEL", "ACCEPTED", "REJECTED", "UNEVALUABLE"), matrix, empty="")
    say("")
    for name, ids in (("False accepts", report.false_accepts), ("False rejects", report.false_rejects)):
        if ids:
            say(f"{name}: {', '.join(ids[:20])}{', …' * (len(ids) > 20)}")
    for line in (*report.reasons, report.decision.upper()):
        say(line)
