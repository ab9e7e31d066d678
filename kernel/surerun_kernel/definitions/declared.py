"""What control needs to know of any kind of definition in order to apply it."""

from typing import NamedTuple, Self

from surerun_kernel.definitions.values import Strict

Path = tuple[str | int, ...]
"""Leads from a definition to one of its values, so that an error can give the line."""


class Reference(NamedTuple):
    kind: str
    name: str
    path: Path


class SecretUse(NamedTuple):
    variable: str
    url: str
    """Where the secret is sent. A stored secret is kept only while its server stays the same."""
    path: Path


class Declared(Strict):
    def references(self) -> list[Reference]:
        """The definitions that must exist for this one to be applied."""
        return []

    def secrets(self) -> list[SecretUse]:
        return []

    def secret_problem(self, variable: str, secret: str) -> str:
        """What the variable must hold instead, if its value cannot serve. It never quotes the value."""
        return ""

    def restricts(self, before: Self | None) -> bool:
        """Whether replacing `before` with this may take a right away from runs in flight."""
        return False
