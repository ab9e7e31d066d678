from decimal import Decimal

import click

from surerun import Record
from surerun_cli.commands.conventions import connect, json_option
from surerun_cli.render.output import print_fields, print_json, print_table, say
from surerun_cli.render.text import money


@click.command()
@json_option
def usage(as_json: bool) -> None:
    """Show what the tenant has spent, and its budgets.

    Pending is the worst case of calls whose cost is unknown, and reserved that of calls in flight. Both count against
    budgets.
    """
    found = connect().usage()
    if as_json:
        print_json(found.to_json())
        return
    print_fields(dict(zip(("Spent", "Pending", "Reserved"), map(money, _amounts(found)), strict=True)))
    say("")
    rows = [
        (b.name, b.period, *map(money, (b.limit_usd, *_amounts(b), max(b.limit_usd - sum(_amounts(b)), Decimal(0)))))
        for b in found.budgets
    ]
    headers = ("BUDGET", "PERIOD", "LIMIT", "SPENT", "PENDING", "RESERVED", "LEFT")
    print_table(headers, rows, empty="No budgets. To cap spending, apply a definition with `kind: Budget`.")


def _amounts(account: Record) -> tuple[Decimal, Decimal, Decimal]:
    return account.spent_usd, account.pending_usd, account.reserved_usd
