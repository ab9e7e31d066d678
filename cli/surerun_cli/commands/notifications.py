from itertools import islice

import click

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_table, status


@click.group()
def notifications() -> None:
    """List the webhooks that apps' `notify` has sent or is sending."""


@notifications.command("list")
@click.option("--app", metavar="APP", help="Only this app's.")
@click.option("--run", metavar="RUN", help="Only this run's.")
@click.option("--state", type=click.Choice(["pending", "delivered", "failed"]), help="Only those in this state.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="The most to show.")
@json_option
def list_notifications(limit: int, as_json: bool, **filters: str | None) -> None:
    """List notifications, newest first, with why the last attempt failed."""
    found = list(islice(connect().notifications(**filters), limit))
    if as_json:
        print_list("notifications", found)
        return
    rows = [
        (
            text.moment(n.occurred_at),
            n.app,
            n.run,
            n.event,
            status(n.state),
            str(n.attempts),
            text.moment(n.next_attempt_at) or "-",
            n.error or "-",
        )
        for n in found
    ]
    print_table(("TIME", "APP", "RUN", "EVENT", "STATE", "ATTEMPTS", "NEXT", "ERROR"), rows, empty="No notifications.")
