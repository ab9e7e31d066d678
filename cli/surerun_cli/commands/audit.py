import sys
from itertools import islice
from pathlib import Path
from typing import Any

import click

from surerun import Invalid, jsonform, sources
from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.render import text
from surerun_cli.render.output import print_fields, print_json, print_table, remark, say


@click.group()
def audit() -> None:
    """See who changed what, and check that the tenant's logs are intact."""


@audit.command("list")
@click.option("--kind", metavar="KIND", help="Only this kind, such as key, app, release or memory.")
@click.option("--name", metavar="NAME", help="Only the one of that kind with this name or id.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="The most to show.")
@json_option
def list_entries(kind: str | None, name: str | None, limit: int, as_json: bool) -> None:
    """List changes, newest first. With --json, each has the object as it was left."""
    found = list(islice(connect().audit_entries(kind=kind, name=name), limit))
    if as_json:
        print_list("entries", found)
        return
    rows = [(text.moment(e.occurred_at), e.kind, e.name, e.action, e.subject or "-", e.key_id or "-") for e in found]
    print_table(("TIME", "KIND", "NAME", "ACTION", "BY", "KEY"), rows, empty="No changes.")


@audit.command()
@click.option("--after", "path", type=Path, metavar="FILE", help="An earlier head that the logs must also match.")
@json_option
def head(path: Path | None, as_json: bool) -> None:
    """Verify the logs, sign a new head and print it as JSON, to keep outside Surerun."""
    print_json(connect().sign_head(_read(path)).to_json())


@audit.command()
@click.option("--head", "path", type=Path, metavar="FILE", help="A head from `surerun audit head`.")
@json_option
def verify(path: Path | None, as_json: bool) -> None:
    """Check every hash chain, and the logs against the latest stored head. Exits with 1 on any problem."""
    report = connect().verify_audit(_read(path))
    if as_json:
        print_json(report.to_json())
        sys.exit(0 if report.intact else 1)
    print_fields(
        {
            "Logs": "intact" if report.intact else "NOT INTACT",
            "Events": f"{report.events:,}: {report.unsigned:,} not under a head, {report.erased:,} with erased bodies",
            "Head": f"{report.head.number}, signed {text.moment(report.head.signed_at)}" if report.head else "none",
            "Public key": report.public_key,
        }
    )
    for problem in report.problems:
        say(problem)
    if not report.head:
        remark("With no head, only the chains were checked. `surerun audit head > head.json` signs one.", "yellow")
    sys.exit(0 if report.intact else 1)


def _read(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    try:
        if isinstance(kept := jsonform.parse(sources.load(path).text), dict):
            return kept
    except ValueError:
        pass
    raise Invalid(f"{path} is not a signed head. `surerun audit head > FILE` makes one.")
