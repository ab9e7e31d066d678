"""Whether the answer to a lookup proves a write."""

from collections.abc import Mapping
from typing import Any

from surerun_kernel.definitions.endpoints import Lookup
from surerun_kernel.definitions.templates import as_text, template


def proof(lookup: Lookup, answer: Any, values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The first record that holds everything in `match`. Raises `ValueError` if an argument is missing."""
    wanted = {path: template(text).fill(values) for path, text in lookup.match.items()}
    found = _at(answer, lookup.at)
    for record in found if isinstance(found, list) else [found]:
        if isinstance(record, dict) and all(_holds(_at(record, path), text) for path, text in wanted.items()):
            return record
    return None


def _at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    for key in path.split(".") if path else ():
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _holds(value: Any, text: str) -> bool:
    return isinstance(value, str | int | float) and bool(text) and as_text(value) == text
