import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from surerun import Invalid, Record, sources
from surerun.sources import Source
from surerun_cli.commands.conventions import connect, json_option, read_stdin
from surerun_cli.commands.importing import Choice, as_source, import_options, without_generated_lines
from surerun_cli.render.output import print_json, print_table, remark, say, status

_JOINED = "<files>"


@click.command()
@click.option(
    "-f",
    "--file",
    "files",
    metavar="FILE",
    multiple=True,
    required=True,
    help="Definitions or OpenAPI, in YAML or JSON; - is standard input. Can be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@import_options
@json_option
def apply(files: tuple[str, ...], dry_run: bool, as_json: bool, **options: Any) -> None:
    """Create or update models, tools, budgets and apps: all of them, or none.

    A variable that a definition names, as in `api_key_env`, is read from this shell and kept by the gateway.
    An OpenAPI file stands for a tool for each of its operations.
    """
    choice, written = Choice(**options), [read_file(name) for name in files]
    parts = [as_source(tools, part.filename) if (tools := choice.from_openapi(part)) else part for part in written]
    if choice and parts == written:
        raise click.UsageError("--base-url, --only, --prefix and --overlay need an OpenAPI file.")
    submit(parts, dry_run=dry_run, as_json=as_json)


def read_file(name: str) -> Source:
    return Source(read_stdin(), "<stdin>") if name == "-" else sources.load(Path(name))


def submit(parts: Sequence[Source], *, dry_run: bool, as_json: bool) -> None:
    whole, client = _join(parts), connect()
    try:
        result = (client.plan if dry_run else client.apply)(whole.text, filename=whole.filename)
    except Invalid as error:
        message = _relocate(str(error), parts) if len(parts) > 1 else str(error)
        raise Invalid(without_generated_lines(message)) from None
    if as_json:
        print_json(result.to_json())
    else:
        report(result, dry_run)


def _join(parts: Sequence[Source]) -> Source:
    """One source of many documents, because only one request is all or nothing.

    Each part ends in a newline, which also keeps the client from taking it for a path.
    """
    return Source("---\n".join(map(_terminated, parts)), parts[0].filename if len(parts) == 1 else _JOINED)


def _relocate(message: str, parts: Sequence[Source]) -> str:
    """Turns places in the joined source back into places in the user's files."""

    def place(found: re.Match[str]) -> str:
        line = int(found[2])
        for part in parts:
            length = _terminated(part).count("\n") + 1
            if line <= length:
                return f"{found[1].replace(_JOINED, part.filename)}{min(line, length - 1)}"
            line -= length
        return found[0]

    message = re.sub(rf"({_JOINED}:|starts on line )(\d+)", place, message)
    return message.replace(_JOINED, ", ".join(part.filename for part in parts))


def _terminated(part: Source) -> str:
    return part.text.removesuffix("\n") + "\n"


def report(result: Record, dry_run: bool) -> None:
    rows = [(change.kind, change.name, status(change.outcome)) for change in result.changes]
    print_table(("KIND", "NAME", "WOULD BE" if dry_run else "OUTCOME"), rows, empty="There were no definitions.")
    if result.releases:
        say("")
    for app in result.releases:
        say(f"Release {app.release} of {app.name} {'would become' if dry_run else 'is now'} active.")
    if dry_run:
        for name in result.secrets:
            remark(f"{name} would be read from the environment{'' if os.environ.get(name) else ', but is not set'}.")
        remark("This was a dry run, and nothing changed.")
    else:
        for note in result.notes:
            remark(note, "yellow")
