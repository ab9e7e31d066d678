import click

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render.output import print_json, print_table, say


@click.group()
def definitions() -> None:
    """List and delete definitions. `surerun apply` creates and updates them."""


@definitions.command("list")
@click.option("--kind", metavar="KIND", help="Only this kind, such as Tool.")
@json_option
def list_definitions(kind: str | None, as_json: bool) -> None:
    """List definitions. With --json, each is shown whole."""
    found = connect().definitions(kind)
    if as_json:
        print_list("definitions", found)
    else:
        rows = [(each.kind, each.name) for each in found]
        print_table(("KIND", "NAME"), rows, empty="There are none. Add some with `surerun apply -f FILE`.")


@definitions.command()
@click.argument("kind")
@click.argument("name")
@json_option
def delete(kind: str, name: str, as_json: bool) -> None:
    """Delete a definition that no other refers to. Releases, and runs in flight, are not affected."""
    connect().delete(kind, name)
    if as_json:
        print_json({})
    else:
        say(f"{kind} {name} is deleted.")
