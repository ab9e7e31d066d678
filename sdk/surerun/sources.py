"""Definitions as the client reads them: their text, and the secrets that they name."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from surerun.errors import Invalid


class Source(NamedTuple):
    text: str
    filename: str


def load(source: str | os.PathLike[str]) -> Source:
    """A path is read. So is a string of one line that ends in `.yaml`, `.yml` or `.json`, as no definition does."""
    if isinstance(source, str) and not re.fullmatch(r".*\.(ya?ml|json)", source):
        return Source(source, "")
    name = os.fspath(source)
    try:
        return Source(decode(Path(source).read_bytes(), name), name)
    except OSError as error:
        raise Invalid(f"Cannot read {name}: {error.strerror}.") from None


def decode(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Invalid(
            f"{name} is not UTF-8 text: line {line} has the byte 0x{error.object[error.start]:02x}. Save it as UTF-8."
        ) from None


def secrets(wanted: Iterable[str], text: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The server says which variables it wants, but it gets only those that the author wrote into the source."""
    written = set(re.findall(r"\w+", text))
    return {name: value for name in wanted if name in written and (value := environment.get(name))}
