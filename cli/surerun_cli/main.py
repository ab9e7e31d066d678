"""The `surerun` command. Exit status: 0 success, 1 the thing failed, 2 bad usage or input.

A command fails by raising `click.ClickException` (1), `click.UsageError` (2) or an error of the client.
"""

import importlib
from typing import Any

import click

from surerun import errors
from surerun_cli.commands import ENTRIES, SECTIONS

_BAD_INPUT = (errors.Invalid, errors.NotFound, errors.Conflict)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(ENTRIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in ENTRIES:
            return None
        module = importlib.import_module(f"surerun_cli.commands.{ENTRIES[cmd_name].module}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, ENTRIES))
        for title, entries in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), entry.summary) for name, entry in entries.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except errors.SurerunError as error:
            failure = click.ClickException(str(error))
            failure.exit_code = 2 if isinstance(error, _BAD_INPUT) else 1
            raise failure from error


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
