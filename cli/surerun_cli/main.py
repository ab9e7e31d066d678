"""The `surerun` command. Exit status: 0 success, 1 the thing failed, 2 bad usage or input.

A command fails by raising `click.ClickException` (1), `click.UsageError` (2) or an error of the client.
"""

import difflib
import gc
import importlib
import io
import sys
from typing import Any

import click

from surerun import errors
from surerun_cli.commands import ENTRIES, SECTIONS

_BAD_INPUT = (errors.Invalid, errors.NotFound, errors.Conflict, errors.Unauthenticated)


class _Failed(click.ClickException):
    def format_message(self) -> str:
        from surerun_cli.render.text import safe

        return safe(self.message)


class _BadInput(_Failed):
    exit_code = 2


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(ENTRIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in ENTRIES:
            return None
        gc.disable()  # what an import makes stays for good, and searching it for garbage is a tenth of the start-up
        try:
            module = importlib.import_module(f"surerun_cli.commands.{ENTRIES[cmd_name].module}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, ENTRIES))
        for title, entries in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), entry.summary) for name, entry in entries.items()])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in ENTRIES and (close := difflib.get_close_matches(args[0], ENTRIES, n=1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except errors.SurerunError as error:
            raise (_BadInput if isinstance(error, _BAD_INPUT) else _Failed)(str(error)) from error
        except UnicodeEncodeError as error:
            raise _BadInput(f"The argument {error.object[:80]!r} is not valid UTF-8 text.") from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="surerun", message="surerun %(version)s")
def main() -> None:
    """Durable runs and governed model and tool calls for AI apps.

    \b
      surerun up --detach
      surerun apply -f app.yaml
      surerun run support "Why was I charged twice?"

    Commands talk to the stack in SURERUN_HOME (~/.surerun), unless SURERUN_URL or SURERUN_KEY says otherwise.
    """
