"""CSV that a spreadsheet shows as it was written."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal

from surerun_cli.render.text import safe

Cell = str | int | Decimal | date


def to_csv(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([headers, *(map(_cell, row) for row in rows)])
    return out.getvalue()


def _cell(value: Cell) -> str:
    """An apostrophe keeps text that starts with anything but a letter from becoming a formula, number or date."""
    if isinstance(value, str):
        return safe(value if not value or value[0].isalpha() else f"'{value}")
    return f"{value:f}" if isinstance(value, Decimal) else str(value)
