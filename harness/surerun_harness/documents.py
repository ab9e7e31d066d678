"""Documents of one mapping: a profile is read with a line for each problem, and a report is written as JSON."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel

from surerun import errors, sources
from surerun_kernel.definitions.documents import read
from surerun_kernel.definitions.problems import Problems
from surerun_kernel.definitions.validation import validate
from surerun_kernel.errors import Invalid

Shape = TypeVar("Shape", bound=BaseModel)
Found = Iterator[tuple[tuple[str | int, ...], str]]
"""Problems that only the whole shows, each with the path to where it is."""


def text_of(path: str | os.PathLike[str]) -> str:
    try:
        return sources.load(Path(path)).text
    except errors.Invalid as error:
        raise Invalid(str(error)) from None


def load(path: str | os.PathLike[str], shape: type[Shape], check: Callable[[Shape], Found] | None = None) -> Shape:
    return parse(text_of(path), os.fspath(path), shape, check)


def parse(text: str, filename: str, shape: type[Shape], check: Callable[[Shape], Found] | None = None) -> Shape:
    problems = Problems(filename)
    found = read(text, problems)
    if len(found) != 1 or not isinstance(found[0].value, dict):
        keys = [name for name, field in shape.model_fields.items() if field.is_required()] or [*shape.model_fields][:3]
        problems.stop(1, f"expected one mapping, with keys such as {', '.join(keys)}.")
    value = validate(found[0], shape, problems)
    for path, message in check(value) if check and value else ():
        problems.add(found[0].find(*path).line, message)
    problems.raise_any()
    assert value
    return value


def plain(report: object) -> dict[str, Any]:
    """Of a dataclass. An infinite number becomes null."""
    fields: dict[str, Any] = orjson.loads(orjson.dumps(report, default=_part))
    return fields


def _part(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else list(value)
