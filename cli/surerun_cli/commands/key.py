import click

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_fields, print_json, print_table, remark, say, status


@click.group()
def key() -> None:
    """Create, list and revoke the tenant's API keys."""


@key.command()
@click.option("--subject", metavar="NAME", required=True, help="The person or service that the key stands for.")
@click.option("--group", "groups", metavar="NAME", multiple=True, help="A group of the subject. Can be repeated.")
@click.option("--scope", "scopes", metavar="NAME", multiple=True, help="A right, such as apply. Can be repeated.")
@json_option
def create(subject: str, groups: tuple[str, ...], scopes: tuple[str, ...], as_json: bool) -> None:
    """Create a key.

    Without --scope, it can start and read its subject's own runs, search, and call models.
    """
    created = connect().create_key(subject, groups, scopes)
    if as_json:
        print_json(created.to_json())
    else:
        print_fields({"Id": created.id, "Key": created.key})
        remark("Keep the key: it is not shown again.")


@key.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """List keys by their ids."""
    found = connect().keys()
    if as_json:
        print_list("keys", found)
        return
    rows = [
        (
            k.id,
            k.subject,
            ",".join(k.groups) or "-",
            ",".join(k.scopes) or "-",
            text.moment(k.created_at),
            status("revoked" if k.revoked else "active"),
        )
        for k in found
    ]
    print_table(("ID", "SUBJECT", "GROUPS", "SCOPES", "CREATED", "STATE"), rows, empty="No keys.")


@key.command()
@click.argument("id")
@json_option
def revoke(id: str, as_json: bool) -> None:
    """Revoke a key. Returns once no service accepts it."""
    connect().revoke_key(id)
    if as_json:
        print_json({"id": id, "revoked": True})
    else:
        say(f"{id} is revoked.")
