import click

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_table, status


@click.group()
def schedules() -> None:
    """List schedules. `surerun apply` creates, changes and pauses them."""


@schedules.command("list")
@json_option
def list_schedules(as_json: bool) -> None:
    """Show each schedule's next and last tick, in your time zone, and its last run or error."""
    found = connect().schedules()
    if as_json:
        print_list("schedules", found)
        return
    rows = [
        (
            s.name,
            s.app,
            f"{s.cron} ({s.timezone})",
            status(s.state),
            text.moment(s.next_tick) or "-",
            text.moment(s.last_tick) or "-",
            s.error or s.last_run or "-",
        )
        for s in found
    ]
    print_table(("NAME", "APP", "CRON", "STATE", "NEXT", "LAST", "OUTCOME"), rows, empty="No schedules.")
