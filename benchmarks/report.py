"""Tables of figures, and the machine that gave them."""

import platform
from collections.abc import Iterable, Mapping

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

Columns = Mapping[str, Mapping[str, float]]
Row = tuple[str, str, str]
"""A figure's key, its label and its format."""


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.machine()}"
    return f"{psutil.cpu_count()} cores, {memory:.0f} GiB, {system}, Python {platform.python_version()}"


def with_parts(columns: Columns, total: str, label: str, form: str) -> list[Row]:
    """The row of `total`, and below it one for each figure named `total.PART`."""
    keys = dict.fromkeys(key for figures in reversed(list(columns.values())) for key in figures)
    parts = [(key, f"  {key.partition('.')[2]}", form) for key in keys if key.startswith(f"{total}.")]
    return [(total, label, form), *parts]


def show(columns: Columns, rows: Iterable[Row]) -> None:
    """Prints a Markdown table, without the rows that are empty."""
    table = Table("", box=box.MARKDOWN)
    for name in columns:
        table.add_column(name, justify="right")
    for key, label, form in rows:
        cells = [form.format(figures[key]) if key in figures else "" for figures in columns.values()]
        if any(cells):
            table.add_row(label, *cells)
    Console(width=160, markup=False, highlight=False).print(table)
