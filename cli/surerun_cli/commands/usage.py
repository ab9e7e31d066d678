from collections.abc import Sequence
from datetime import date
from decimal import Decimal

import click

from surerun import Record
from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render.output import print_fields, print_json, print_table, remark, say
from surerun_cli.render.spreadsheet import to_csv
from surerun_cli.render.text import moment, money

_COUNTS = ("calls", "estimated_calls", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_MOST_IDS = 1000

_tenant_option = click.option("--tenant", default="", metavar="NAME", help="Whose, with the operator's key.")


@click.group(invoke_without_command=True)
@click.option(
    "--by",
    multiple=True,
    metavar="LIST",
    help="Report by any of day, app, key, model and price_version. By tenant, the operator's key reports on all.",
)
@click.option("--since", default="", metavar="DATE", help="The report's first day, as YYYY-MM-DD in UTC.")
@click.option("--until", default="", metavar="DATE", help="The report's last day.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the report as CSV.")
@_tenant_option
@json_option
@click.pass_context
def usage(
    context: click.Context, by: tuple[str, ...], since: str, until: str, as_csv: bool, tenant: str, as_json: bool
) -> None:
    """Show what the tenant has spent, and its budgets; or a report, by default by day, app and model.

    Pending is the worst case of calls whose cost is unknown, and reserved that of calls in flight. Both count against
    budgets.
    """
    if context.invoked_subcommand:
        if any(context.params.values()):
            raise click.UsageError(f"Put the options after `{context.invoked_subcommand}`.")
    elif as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    elif by or since or until or as_csv:
        groups = list(dict.fromkeys(" ".join(by).replace(",", " ").split())) or ["day", "app", "model"]
        lines = connect().usage_report(*groups, since=since, until=until, tenant=tenant)
        if as_json:
            print_list("lines", lines)
        else:
            (_export if as_csv else _show_report)(groups, lines)
    elif as_json:
        print_json(connect().usage(tenant=tenant).to_json())
    else:
        _show_budgets(connect().usage(tenant=tenant))


@usage.command()
@_tenant_option
@json_option
def pending(tenant: str, as_json: bool) -> None:
    """List the attempts that a provider may or may not have billed."""
    found = list(connect().pending_charges(tenant=tenant))
    if as_json:
        print_list("charges", found)
        return
    rows = [(c.id, moment(c.created_at), c.app or "-", c.key, c.model, c.cause, money(c.pending_usd)) for c in found]
    print_table(("ID", "STARTED", "APP", "KEY", "MODEL", "CAUSE", "UP TO"), rows, empty="Nothing is pending.")


@usage.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every pending charge.")
@click.option("--cost", metavar="USD", help="What each one really cost; 0 if the provider did not bill it.")
@click.option("--in-full", is_flag=True, help="Book each one's worst case.")
@_tenant_option
@json_option
def reconcile(
    ids: Sequence[str], everything: bool, cost: str | None, in_full: bool, tenant: str, as_json: bool
) -> None:
    """Close pending charges. It cannot be undone, is audited, and needs the scope `reconcile`."""
    if bool(ids) == everything:
        raise click.UsageError("Give the charges' ids, or --all. `surerun usage pending` lists them.")
    if (cost is not None) == in_full:
        raise click.UsageError("Give either --cost USD or --in-full.")
    client = connect()
    ids = ids or [charge.id for charge in client.pending_charges(tenant=tenant)]
    closed: list[Record] = []
    for start in range(0, len(ids), _MOST_IDS):
        closed += client.reconcile(ids[start : start + _MOST_IDS], cost_usd=cost, in_full=in_full, tenant=tenant)
    if as_json:
        print_list("reconciled", closed)
    else:
        say(f"Booked {money(sum((c.cost_usd for c in closed), Decimal(0)))} for {len(closed)} charge(s).")
    if missed := sorted(set(ids) - {charge.id for charge in closed}):
        remark(f"Not pending, and left alone: {', '.join(missed)}")
        click.get_current_context().exit(1)


@usage.command()
@click.argument("tenant")
@click.argument("limit_usd", required=False)
@click.option("--period", type=click.Choice(["day", "month", "total"]), default="month", show_default=True)
@click.option("--remove", is_flag=True, help="Remove the period's budget.")
@json_option
def cap(tenant: str, limit_usd: str | None, period: str, remove: bool, as_json: bool) -> None:
    """Give a tenant a budget that it cannot change. Needs the operator's key."""
    if (limit_usd is not None) == remove:
        raise click.UsageError("Give either LIMIT_USD or --remove.")
    client = connect()
    client.set_operator_budget(tenant, limit_usd, period)
    if as_json:
        print_json(client.usage(tenant=tenant).to_json())
    else:
        _show_budgets(client.usage(tenant=tenant))


def _show_budgets(found: Record) -> None:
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


def _show_report(groups: list[str], lines: list[Record]) -> None:
    rows = [
        (
            *(getattr(line, group) or "-" for group in groups),
            *(f"{count:,}" for count in (line.calls, line.input_tokens, line.cached_tokens, line.output_tokens)),
            money(line.spent_usd),
            money(line.pending_usd),
        )
        for line in lines
    ]
    headers = (*map(str.upper, groups), "CALLS", "INPUT", "CACHED", "OUTPUT", "SPENT", "PENDING")
    print_table(headers, rows, empty="No model calls in that time.")


def _export(groups: list[str], lines: list[Record]) -> None:
    columns = (*groups, *_COUNTS, "spent_usd", "pending_usd")
    rows = ([date.fromisoformat(line.day) if c == "day" else getattr(line, c) for c in columns] for line in lines)
    click.echo(to_csv(columns, rows), nl=False)
