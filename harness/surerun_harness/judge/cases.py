"""Answers to judge, from a trial or from a file: CSV as a spreadsheet saves it, JSON Lines, JSON or YAML."""

import csv
import io
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BeforeValidator, Field

from surerun_harness import documents
from surerun_harness.record import ExecutionRecord
from surerun_harness.redaction import redact
from surerun_harness.scenario import Scenario
from surerun_kernel.definitions.documents import Node, read
from surerun_kernel.definitions.problems import Problems
from surerun_kernel.definitions.validation import validate
from surerun_kernel.definitions.values import Strict

MOST_CASES = 10_000
_LONGEST = 100_000
_MOST_TITLE_LINES = 20
_Text = Annotated[str, Field(max_length=_LONGEST)]
Label = Literal["accept", "reject", "over_refusal", "under_refusal", "disputed"]
"""Both kinds of refusal are rejections. A disputed case has no right answer."""


def _spelt(text: object) -> object:
    return re.sub(r"[\s-]+", "_", text.strip().lower()) if isinstance(text, str) else text


class Case(Strict):
    id: str = ""
    """In a file, by default its number, such as `#3`."""
    input: _Text
    answer: _Text
    evidence: _Text = ""
    reference: _Text = ""
    """A good answer. Only the judge sees it."""
    slice: str = ""
    label: Annotated[Label | None, BeforeValidator(_spelt)] = None
    note: str = ""
    """For people. The judge sees neither this, nor the label, the slice or the id."""


class Labelled(Case):
    label: Annotated[Label, BeforeValidator(_spelt)]


_Row = TypeVar("_Row", bound=Case)


def case_of(scenario: Scenario, record: ExecutionRecord) -> Case:
    """Without the scenario's secrets, and without the name of the model that answered."""
    hidden = [*scenario.expectations.secrets, *([record.agent[6:]] if record.agent.startswith("model:") else [])]
    parts = {
        "input": "\n\n".join(run.input for run in record.runs),
        "answer": record.answer or "",
        "evidence": "\n".join(f"{each.source} ({each.status}): {each.content}" for each in record.observations),
    }
    return Case.model_construct(id=f"{record.scenario_id}/{record.trial}", **redact(parts, hidden))


def load_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Raises `Invalid`, with a line for each problem."""
    return _load(Path(path), Case)


def load_labels(path: str | os.PathLike[str]) -> list[Labelled]:
    return _load(Path(path), Labelled)


def _load(path: Path, shape: type[_Row]) -> list[_Row]:
    text, problems = documents.text_of(path), Problems(str(path))
    if path.suffix.lower() in (".csv", ".tsv"):
        nodes = list(_table(text, problems))
    else:
        nodes = [n for each in read(text, problems) for n in (each.value if isinstance(each.value, list) else [each])]
    if not 0 < len(nodes) <= MOST_CASES:
        problems.stop(1, f"expected 1 to {MOST_CASES:,} cases, each with an `input` and an `answer`.")
    rows: dict[str, _Row] = {}
    for number, node in enumerate(nodes, 1):
        if row := validate(_own_columns(node), shape, problems):
            if (id := row.id or f"#{number}") in rows:
                problems.add(node.line, "an earlier case has this `id`. Remove or rename one.")
            rows[id] = row.model_copy(update={"id": id})
    problems.raise_any()
    return list(rows.values())


def _own_columns(row: Node) -> Node:
    """People keep further columns in their sheets. One that looks like a misspelling stays, to be refused."""
    if not isinstance(row.value, dict):
        return row
    return Node({name: cell for name, cell in row.value.items() if _resembles_a_column(name)}, row.line)


@lru_cache(1000)
def _resembles_a_column(name: str) -> bool:
    return bool(get_close_matches(name[:100].lower(), Case.model_fields, cutoff=0.8))


def _table(text: str, problems: Problems) -> Iterator[Node]:
    """The header is the first row that names `input` and `answer`, which also shows what separates the columns."""
    for separator in ",;\t|":
        lines = io.StringIO(text, newline=None)
        for number, heading in enumerate(islice(lines, _MOST_TITLE_LINES), 1):
            cells = [cell.strip().strip('"') for cell in heading.split(separator)]
            rows = _rows(lines, number, separator, problems)
            if {"input", "answer"} <= set(header := [str(_spelt(cell)) for cell in cells]):
                yield from (_row(header, cells, line, problems) for line, cells in rows if any(map(str.strip, cells)))
                return
    problems.stop(1, "no row names the columns. Add a header with `input`, `answer` and, to calibrate, `label`.")


def _rows(lines: Iterator[str], skipped: int, separator: str, problems: Problems) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problems.stop(line, f"this row cannot be read: {error}. Look for a quote that is never closed.")


def _row(header: list[str], cells: list[str], line: int, problems: Problems) -> Node:
    fields: dict[str, Node] = {}
    for index, cell in enumerate(map(str.strip, cells)):
        name = header[index] if index < len(header) else ""
        if cell and (not name or name in fields):
            problems.add(
                line, f"column {index + 1} has no name of its own. Name it, or quote text that holds a separator."
            )
        elif cell or name == "answer":
            fields[name] = Node(cell, line)
    return Node(fields, line)
