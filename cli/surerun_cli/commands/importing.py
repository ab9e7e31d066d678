"""What `apply` and `tools import` share when they turn a service's description into tools."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from surerun import sources
from surerun.sources import Source
from surerun_cli.render.output import remark

if TYPE_CHECKING:
    from surerun_cli.importing.candidates import Candidate, Imported

Command = TypeVar("Command", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--base-url", metavar="URL", help="The service's address, in place of an OpenAPI file's servers."),
    click.option(
        "--only",
        metavar="PATTERN",
        multiple=True,
        help="Import only these: a name, `GET /path` or `tag:NAME`, with * for anything. Can be repeated.",
    ),
    click.option("--prefix", metavar="TEXT", default="", help="Put this before the name of each imported tool."),
    click.option("--overlay", metavar="FILE", help="YAML that maps such patterns to keys for the imported tools."),
)


def import_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True, slots=True)
class Choice:
    base_url: str | None
    only: tuple[str, ...]
    prefix: str
    overlay: str | None

    def __bool__(self) -> bool:
        return bool(self.base_url or self.only or self.prefix or self.overlay)

    def among(self, offered: Iterable["Candidate"]) -> "Imported":
        from surerun_cli.importing.candidates import choose

        return choose(offered, self.only, self.prefix, sources.load(Path(self.overlay)) if self.overlay else None)

    def from_openapi(self, source: Source) -> "Imported | None":
        """None if the source is not an OpenAPI file. The importer is slow to load, and most files are not."""
        if "openapi" not in source.text and "swagger" not in source.text:
            return None
        from surerun_cli.importing import openapi, references

        document = references.read(source)
        return None if document is None else self.among(openapi.candidates(document, self.base_url))


def as_source(imported: "Imported", origin: str) -> Source:
    """Says what was left out, and which secrets the tools need."""
    from surerun_cli.importing import yaml_core

    for note in imported.notes:
        remark(note, "yellow")
    if imported.variables:
        remark(f"The tools' credentials are read from {', '.join(sorted(imported.variables))}.")
    return Source(yaml_core.dump(imported.definitions), f"<{origin}'s tools>")


def without_generated_lines(message: str) -> str:
    """Nobody has seen the text that was made for imported tools, so its line numbers would only mislead."""
    return "\n".join(dict.fromkeys(re.sub(r"<(.*?)'s tools>:\d+", r"\1", message).splitlines()))
