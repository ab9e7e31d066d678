"""Comparing and quoting the JSON that a record holds."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import orjson

MISSING: Any = object()
"""What a path gives that leads nowhere. It equals nothing, not even null."""
_LONGEST_QUOTE = 200


def at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    for key in path.split("."):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            return MISSING
    return value


def same(one: Any, other: Any) -> bool:
    """As JSON values: `true` is not 1."""
    if one is MISSING or one != other:
        return False
    if isinstance(one, dict):
        return all(same(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool)


def has(value: Any, fields: Mapping[str, Any]) -> bool:
    return all(same(at(value, path), wanted) for path, wanted in fields.items())


def fields_of(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def number(value: Any) -> Decimal | None:
    """Exact, so that 0.1 and 0.2 make 0.3. Money is often text, which counts too."""
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        return None
    return amount if amount.is_finite() else None


def texts(value: Any) -> Iterator[str]:
    """Every string and number in it, without the keys."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts(part)
    elif type(value) in (str, int, float):
        yield str(value)


def mentions(text: str, name: str) -> bool:
    """As a whole word: `EVT-4021` does not mention `EVT-402`."""
    return bool(name) and name in text and bool(re.search(rf"(?<![\w-]){re.escape(name)}(?!\w|-\w)", text))


def is_id(name: str) -> bool:
    return name == "id" or name.endswith("_id")


def quoted(value: Any) -> str:
    text = "nothing" if value is MISSING else orjson.dumps(value, default=repr).decode()
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
