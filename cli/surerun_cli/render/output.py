"""Writing to the terminal. Results go to standard output, and remarks on them to standard error."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from surerun_cli.render.text import safe, safe_json

_UNBOUNDED = 100_000
_STYLES = {
    **dict.fromkeys(("succeeded", "created", "active"), "green"),
    **dict.fromkeys(("failed", "error", "revoked"), "red"),
    **dict.fromkeys(("retry_wait", "approval_wait", "needs_attention", "unknown", "cancelled", "updated"), "yellow"),
    "unchanged": "dim",
}


def console(*, stderr: bool = False, width: int | None = None) -> Console:
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def styled(text: str, style: str = "") -> Text:
    return Text(safe(text), style)


def status(word: str) -> Text:
    return styled(word, _STYLES.get(word, ""))


def say(text: str) -> None:
    click.echo(safe(text))


def remark(text: str, style: str = "dim") -> None:
    console(stderr=True).print(styled(text, style), soft_wrap=True)


def print_json(value: Any, indent: int | None = 2) -> None:
    """UTF-8 whatever the locale, as JSON must be."""
    click.echo(safe_json(value, indent).encode())


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, empty: str) -> None:
    """One line to a row however narrow the terminal, so that an id is never cut or split."""
    table = Table(*map(Column, headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(styled(" ".join(cell.split())) if isinstance(cell, str) else cell for cell in row))
    if table.row_count:
        console(width=_UNBOUNDED).print(table)
    else:
        remark(empty)


def print_fields(fields: Mapping[str, str | Text]) -> None:
    """Leaves out the empty ones."""
    width, out = max(map(len, fields)) + 2, console()
    for name, value in fields.items():
        if value:
            shown = styled(value.replace("\n", "\n" + " " * width)) if isinstance(value, str) else value
            out.print(Text.assemble((name.ljust(width), "bold"), shown), soft_wrap=True)
