import click
import yaml

from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_fields, print_json, print_table, say, status


class _Dumper(yaml.SafeDumper):
    """Shows a prompt of several lines as a block, the way its author wrote it."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


@click.group()
def releases() -> None:
    """List and show releases. A release pins an app with its model and tools, and never changes."""


@releases.command("list")
@click.option("--app", metavar="APP", help="Only this app's releases.")
@json_option
def list_releases(app: str | None, as_json: bool) -> None:
    """List releases, newest first."""
    found = connect().releases(app)
    if as_json:
        print_list("releases", found)
    else:
        rows = [(r.id, r.app, text.moment(r.created_at), status("active" if r.active else "")) for r in found]
        print_table(("ID", "APP", "CREATED", "STATE"), rows, empty="No releases. Applying an app makes one.")


@releases.command()
@click.argument("id")
@json_option
def show(id: str, as_json: bool) -> None:
    """Show a release and its manifest."""
    release = connect().release(id)
    if as_json:
        print_json(release.to_json())
        return
    state = status("active" if release.active else "inactive")
    print_fields(
        {"Release": release.id, "App": release.app, "State": state, "Created": text.moment(release.created_at)}
    )
    say("\n" + yaml.dump(release.manifest, Dumper=_Dumper, sort_keys=False, allow_unicode=True).rstrip())
