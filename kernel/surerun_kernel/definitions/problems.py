"""What is wrong with a file, gathered so that its author sees everything at once."""

import re
from typing import NoReturn

from surerun_kernel.errors import Invalid

MOST_PROBLEMS = 20

_WORD = re.compile(r"(?!sk[-_])[A-Za-z_$][A-Za-z_ .-]{0,31}\d{0,2}")


class Problems:
    def __init__(self, filename: str) -> None:
        self._filename = filename
        self._found: list[tuple[int, str]] = []

    def where(self, line: int) -> str:
        return f"{_printable(self._filename[-200:])}:{line}" if self._filename else f"line {line}"

    def add(self, line: int, message: str) -> None:
        """Raises at once when the list is full, so a file of nothing but mistakes is cheap to refuse."""
        if len(self._found) == MOST_PROBLEMS:
            raise Invalid(f"{self._listing()}\nThere are more problems. Fix these first.")
        self._found.append((line, message))

    def stop(self, line: int, message: str) -> NoReturn:
        """For a problem after which nothing more can be read."""
        self.add(line, message)
        raise Invalid(self._listing())

    def raise_any(self) -> None:
        if self._found:
            raise Invalid(self._listing())

    def _listing(self) -> str:
        in_order = sorted(dict.fromkeys(self._found), key=lambda problem: problem[0])
        return "\n".join(f"{self.where(line)}: {_printable(message)}" for line, message in in_order)


def masked(word: str) -> str:
    """A slip of the keyboard can turn a secret into a key, so only what looks like a word is ever repeated."""
    return word if _WORD.fullmatch(word) else "…"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
