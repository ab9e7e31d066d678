"""`surerun up`, `status`, `logs` and `down`. The launcher is imported on use, to keep the command line quick."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from surerun import errors

_json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


def _parse_scale(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    try:
        return {service: int(count) for service, count in (value.split("=") for value in values)}
    except ValueError:
        raise click.BadParameter("write SERVICE=N, such as runtime=2.") from None


@click.command()
@click.option("--kafka", is_flag=True, help="Carry events through Apache Kafka and Debezium.")
@click.option("--detach", "-d", is_flag=True, help="Return once the stack serves, and leave it running.")
@click.option(
    "--port",
    type=click.IntRange(0, 65534),
    metavar="N",
    help="The HTTP port; gRPC takes the next. 0 picks free ports.  [default: the last one, 7700, or a free one]",
)
@click.option(
    "--scale",
    multiple=True,
    metavar="SERVICE=N",
    callback=_parse_scale,
    help="Run N replicas of runtime, model-gateway or tool-gateway.",
)
@_json_option
def up(kafka: bool, detach: bool, port: int | None, scale: dict[str, int], as_json: bool) -> None:
    """Start the stack in SURERUN_HOME (~/.surerun), on loopback. The first start downloads its servers."""
    from surerun_cli.stack import launcher
    from surerun_cli.stack.home import Home
    from surerun_cli.stack.plan import Options

    home = Home.from_environment()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    with _reported():
        started = launcher.up(home, Options(kafka, port, scale))
        attached = started and not detach
        try:
            if not started:
                click.echo("Surerun is already running.", err=True)
            _show(launcher.status(home), as_json)
            if attached:
                click.echo("Ctrl-C stops the stack and keeps its data.", err=True)
                if not launcher.await_end(home):
                    raise click.ClickException("The supervisor was killed, so the stack has been stopped.")
        except KeyboardInterrupt:
            if not attached:
                raise
        finally:
            if attached:
                launcher.down(home, only_own=True)


@click.command()
@_json_option
def status(as_json: bool) -> None:
    """Show the stack's addresses and the health of its processes. Exits with 1 when the stack is not running."""
    from surerun_cli.stack import launcher
    from surerun_cli.stack.home import Home

    with _reported():
        described = launcher.status(Home.from_environment())
    _show(described, as_json)
    if not described["running"]:
        raise SystemExit(1)


@click.command()
@_json_option
def down(as_json: bool) -> None:
    """Stop every process of the stack. Its data stays."""
    from surerun_cli.stack import launcher
    from surerun_cli.stack.home import Home

    with _reported():
        stopped = launcher.down(Home.from_environment())
    message = "Surerun has stopped. Its data is kept." if stopped else "Surerun is not running."
    click.echo(json.dumps({"stopped": stopped}) if as_json else message)


@click.command()
@click.argument("name", required=False)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines.")
@click.option("--lines", "-n", type=click.IntRange(0), default=50, show_default=True, help="Last lines of each log.")
@_json_option
def logs(name: str | None, follow: bool, lines: int, as_json: bool) -> None:
    """Show what the process NAME has logged, or all of them. With --json, each line is an object."""
    from surerun_cli.render.text import safe
    from surerun_cli.stack.home import Home
    from surerun_cli.stack.tails import Tail

    home = Home.from_environment()
    names = sorted(log.stem for log in home.logs.glob("*.log"))
    if not names:
        raise click.ClickException(f"Nothing has been logged in {home.path}. Start the stack with `surerun up`.")
    if name is not None and name not in names:
        raise click.UsageError(f"No process is named {name!r}. There are logs of: {', '.join(names)}.")
    tails = {each: Tail(home.log(each), lines) for each in names if name in (None, each)}
    width = max(map(len, tails))
    while True:
        for each, tail in tails.items():
            for line in tail.read():
                text = safe(line) if name else f"{each:{width}} | {safe(line)}"
                click.echo(json.dumps({"process": each, "line": line}) if as_json else text)
        if not follow:
            return
        time.sleep(0.2)


@contextmanager
def _reported() -> Iterator[None]:
    """Turns the launcher's errors into the client's, which the main command prints."""
    from surerun_kernel.errors import Conflict, Invalid, SurerunError

    try:
        yield
    except (SurerunError, OSError) as error:
        kind = errors.Invalid if isinstance(error, Invalid | Conflict) else errors.Unavailable
        raise kind(str(error)) from error


def _show(described: dict[str, Any], as_json: bool) -> None:
    processes = described["processes"]
    if as_json:
        click.echo(json.dumps(described, indent=2))
        return
    if described["running"]:
        click.echo(f"Surerun is running in the {described['profile']} profile.\n")
        for label, key in (("HTTP", "http"), ("gRPC", "grpc"), ("Gateway", "gateway"), ("Kafka", "kafka")):
            if described[key]:
                click.echo(f"  {label:<8} {described[key]}")
    elif processes:
        click.echo("The supervisor is gone, and these are left. Run `surerun up` or `surerun down`.")
    else:
        click.echo("Surerun is not running. Start it with `surerun up`.")
    if processes:
        row = "  {name:<16} {pid:>8} {port:>6} {restarts:>9}  {health}"
        click.echo("\n" + row.format_map({column: column.upper() for column in processes[0]}))
        for process in processes:
            click.echo(row.format_map(process))
