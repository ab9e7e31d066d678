import click

from surerun import Record
from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_fields, print_json, print_table, remark


@click.group()
def tenant() -> None:
    """Create, update and list tenants, with the operator's key: the home's, or SURERUN_KEY if that is set."""


@tenant.command()
@click.argument("name")
@json_option
def create(name: str, as_json: bool) -> None:
    """Create a tenant, and a key with all rights in it."""
    created = connect().create_tenant(name)
    if as_json:
        print_json(created.to_json())
    else:
        print_fields({"Tenant": created.tenant, "Key": created.key})
        remark("Keep the key: it is not shown again. Set SURERUN_KEY to it to act as this tenant.")


@tenant.command()
@click.argument("name")
@click.option(
    "--max-concurrent-runs",
    "quota",
    metavar="N",
    type=int,
    required=True,
    help="How many of its runs may be under way at once; 0 for the runtime's default.",
)
@json_option
def update(name: str, quota: int, as_json: bool) -> None:
    """Set a tenant's quota. Runs past it stay queued."""
    updated = connect().update_tenant(name, max_concurrent_runs=quota)
    if as_json:
        print_json(updated.to_json())
    else:
        print_fields({"Tenant": updated.name, "Concurrent runs": _quota(updated)})


@tenant.command("list")
@json_option
def list_tenants(as_json: bool) -> None:
    """List tenants."""
    found = connect().tenants()
    if as_json:
        print_list("tenants", found)
    else:
        rows = [(each.name, text.moment(each.created_at), _quota(each)) for each in found]
        print_table(("NAME", "CREATED", "CONCURRENT RUNS"), rows, empty="No tenants.")


def _quota(found: Record) -> str:
    return str(found.max_concurrent_runs or "default")
