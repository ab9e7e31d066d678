"""What the commands that talk to a stack have in common."""

import sys
from collections.abc import Iterable

import click

from surerun import Client, Record, TooLarge, sources
from surerun_cli.render.output import print_json

_LARGEST_INPUT_MIB = 128

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")


def connect() -> Client:
    """A client that is closed when the command ends."""
    return click.get_current_context().with_resource(Client())


def print_list(name: str, records: Iterable[Record]) -> None:
    """A list in the shape that the HTTP face gives it."""
    print_json({name: [record.to_json() for record in records]})


def read_stdin() -> str:
    data = sys.stdin.buffer.read(_LARGEST_INPUT_MIB * 2**20 + 1)
    if len(data) > _LARGEST_INPUT_MIB * 2**20:
        raise TooLarge(f"Standard input is longer than {_LARGEST_INPUT_MIB} MiB, which no request can be.")
    return sources.decode(data, "Standard input")
