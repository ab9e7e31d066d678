import click

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render.output import print_table


@click.group()
def apps() -> None:
    """List apps. `surerun apply` creates and updates them."""


@apps.command("list")
@json_option
def list_apps(as_json: bool) -> None:
    """List apps with their active releases."""
    found = connect().apps()
    if as_json:
        print_list("apps", found)
    else:
        rows = [(app.name, app.release) for app in found]
        print_table(("NAME", "ACTIVE RELEASE"), rows, empty="No apps yet. Add one with `surerun apply -f FILE`.")
