"""Text with places for a tool's arguments, as in `/orders/{order_id}`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from surerun import jsonform

OPERATION_KEY = "$key"
_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}|]+)(?:\|([^{}]))?\}|[{}]|[^{}]+")


@dataclass(frozen=True, slots=True)
class Place:
    name: str
    separator: str | None
    """Joins the items of a list, as the comma in `{ids|,}` does."""


@dataclass(frozen=True, slots=True)
class Template:
    parts: tuple[str | Place, ...]
    names: frozenset[str]

    @property
    def only_place(self) -> Place | None:
        return self.parts[0] if len(self.parts) == 1 and isinstance(self.parts[0], Place) else None

    def fill(self, values: Mapping[str, Any], escape: Callable[[str, str], str] = lambda _, text: text) -> str:
        """`escape` gets each argument's name and text. Raises `ValueError` for one that is missing or is not text."""
        return "".join(
            part if isinstance(part, str) else escape(part.name, _text_at(part, values.get(part.name)))
            for part in self.parts
        )


@lru_cache(16384)
def template(text: str) -> Template:
    parts: list[str | Place] = []
    for token in _TOKEN.finditer(text):
        if token[0] in ("{", "}"):
            raise ValueError("a brace is unmatched. Write an argument as {name}, and a brace itself as {{ or }}")
        parts.append(Place(token[1], token[2]) if token[1] else token[0][0] if token[0][0] in "{}" else token[0])
    return Template(tuple(parts), frozenset(part.name for part in parts if isinstance(part, Place)))


def as_text(value: str | float | bool) -> str:
    """JSON Schema takes 7.0 for an integer, and few backends do."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value if isinstance(value, str) else jsonform.dumps(value)


def _text_at(place: Place, value: Any) -> str:
    if value is None:
        raise ValueError(f"the argument `{place.name}` is missing")
    items, separator = value if isinstance(value, list) else [value], place.separator or ","
    if any(item is None or isinstance(item, dict | list) for item in items):
        raise ValueError(f"the argument `{place.name}` must be text, a number, a boolean or a list of those")
    texts = [as_text(item) for item in items]
    if isinstance(value, list) and any(separator in text for text in texts):
        raise ValueError(f"no item of the argument `{place.name}` may hold `{separator}`, which separates them")
    return separator.join(texts)


def _check(text: str) -> str:
    template(text)
    return text


TemplateText = Annotated[str, Field(max_length=2000), AfterValidator(_check)]
