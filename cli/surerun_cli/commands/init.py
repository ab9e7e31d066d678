"""`surerun init`."""

import shlex
from pathlib import Path

import click

from surerun import Invalid
from surerun_cli.commands.conventions import json_option
from surerun_cli.render.output import print_json, say
from surerun_harness import scaffolding
from surerun_harness.scaffolding.existing import suite_for
from surerun_kernel import errors

_ON_THE_STACK = """
Run it on a stack:
  surerun up --detach
  surerun tools serve {tools}    # keep it running, and go on in another terminal
  surerun apply -f {app}
  surerun run refunds "Please refund order o1."\
"""


@click.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--from",
    "sources",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Write only a world and a suite, for the app in these definitions or Python tools. Can be repeated.",
)
@click.option("--app", metavar="NAME", help="With --from, if the files define several apps.")
@json_option
def init(folder: Path, sources: tuple[Path, ...], app: str | None, as_json: bool) -> None:
    """Write an app, a tool and a suite that passes, into DIR or here. No file is ever overwritten."""
    if app and not sources:
        raise click.UsageError("--app chooses among the apps of --from. Add that, or leave --app out.")
    try:
        texts = suite_for(sources, app, folder) if sources else scaffolding.starter()
        written = scaffolding.create(folder, texts)
    except errors.Invalid as error:
        raise Invalid(str(error)) from None
    if as_json:
        print_json({"suite": str(folder / "suite.yaml"), "files": list(map(str, written))})
        return
    paths = {Path(name).stem: shlex.quote(str(folder / name)) for name in texts}
    say(f"Wrote {', '.join(paths.values())}, and schemas for your editor in {folder / scaffolding.SCHEMA_FOLDER}.")
    say(f"\nTest it, with no stack:\n  surerun test {paths['suite']}")
    if not sources:
        say(_ON_THE_STACK.format_map(paths))
