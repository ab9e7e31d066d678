"""`surerun drill`."""

import asyncio
import json
import signal
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

import click

from surerun_cli.commands.conventions import json_option
from surerun_cli.render.output import console, print_json, print_table, remark, say, styled
from surerun_cli.stack import java, postgres
from surerun_harness.clusters.abstract import ClusterError
from surerun_harness.clusters.local import LocalCluster
from surerun_harness.drills import DRILLS, Drill, Result
from surerun_harness.isolation import loopback_only


@click.command(epilog="\b\nDrills:\n" + "\n".join(f"  {each.id:5}  {each.title}." for each in DRILLS.values()))
@click.argument("id", type=click.Choice(list(DRILLS), case_sensitive=False), metavar="ID")
@click.option("--kafka", is_flag=True, help="Drill the Kafka profile.")
@click.option("--seed", type=int, help="Decides the random choices of CHAOS and P02.  [default: 0]")
@click.option(
    "--size", type=click.IntRange(1, 20_000), help="CHAOS: the runs for each backend. P02: how many of its crashes."
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Where the result goes, as JSON.  [default: drill-ID-PROFILE.json]",
)
@json_option
def drill(id: str, kafka: bool, seed: int | None, size: int | None, out: Path | None, as_json: bool) -> None:
    """Inject a fault into a throw-away stack, and check that the guarantees hold. Exits with 1 if one does not.

    The stack in SURERUN_HOME is not touched.
    """
    chosen = DRILLS[id]
    if not chosen.size and (seed, size) != (None, None):
        raise click.UsageError(f"{id} is the same every time. Leave out --seed and --size.")
    cluster = LocalCluster(kafka=kafka, scale=chosen.scale, **chosen.settings)
    out = out or Path(f"drill-{id}-{cluster.profile}.json")
    if not out.parent.is_dir():
        raise click.BadParameter(f"there is no folder {out.parent}. Make it first.", param_hint="--out")
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the stack is removed
        signal.signal(number, signal.default_int_handler)
    remark(f"{id}: {chosen.title}. Starting a stack in the {cluster.profile} profile; a first start downloads it.")
    try:
        with _network_for(chosen, kafka), cluster:
            result = asyncio.run(chosen.run(cluster, seed=seed or 0, size=size))
    except ClusterError as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        print_json(result.to_json())
    else:
        _show(result)
    try:
        out.write_text(json.dumps(result.to_json(), indent=2) + "\n")
        _plot(chosen, result, out.with_name(f"{out.stem}.png"))
    except OSError as error:
        raise click.ClickException(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    remark(f"The result is in {out}.")
    if not result.passed:
        raise SystemExit(1)


def _network_for(chosen: Drill, kafka: bool) -> AbstractContextManager[object]:
    if not chosen.prepare:
        return nullcontext()
    chosen.prepare()
    postgres.install()
    if kafka:
        java.install()
    return loopback_only()


def _plot(chosen: Drill, result: Result, path: Path) -> None:
    if not (chosen.plot and result.series):
        return
    if find_spec("matplotlib"):
        chosen.plot(result, path)
        remark(f"The plot is in {path}.")
    else:
        remark("For a plot, run `pip install 'surerun[plots]'` first.")


def _show(result: Result) -> None:
    for check in result.checks:
        verdict = styled("held    ", "green") if check.held else styled("VIOLATED", "red")
        console().print(verdict, styled(check.claim), soft_wrap=True)
        for violation in check.violations:
            say(f"           {violation}")
    if result.error:
        say(f"The drill broke off. {result.error}")
    measured = [(name, f"{value:g}") for name, value in result.measurements.items()]
    print_table(("MEASURED", "VALUE"), measured, empty="Nothing was measured.")
    say(f"{result.drill} {'passed' if result.passed else 'FAILED'} in {result.seconds:g} s.")
