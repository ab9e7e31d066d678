import click

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_fields, print_json, print_table, remark


@click.group()
def tenant() -> None:
    """Create and list tenants, with the operator's key: the home's, or SURERUN_KEY if that is set."""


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


@tenant.command("list")
@json_option
def list_tenants(as_json: bool) -> None:
    """List tenants."""
    found = connect().tenants()
    if as_json:
        print_list("tenants", found)
    else:
        print_table(("NAME", "CREATED"), [(t.name, text.moment(t.created_at)) for t in found], empty="No tenants.")
