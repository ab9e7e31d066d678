"""What the commands that run the harness and write a report have in common."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from surerun import errors
from surerun_cli.render.output import remark
from surerun_kernel.errors import Invalid

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _in_a_folder(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Said before the work is done, and not after."""
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}. Make it first.")
    return path


out_option = click.option(
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_in_a_folder,
    metavar="FILE",
    help="Where the report goes, as JSON.",
)


@contextmanager
def bad_input() -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise errors.Invalid(str(error)) from None


def save(report: dict[str, Any], out: Path | None) -> None:
    if out is None:
        return
    try:
        out.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise click.ClickException(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    remark(f"The report is in {out}.")
