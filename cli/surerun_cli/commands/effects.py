from itertools import islice

import click

from surerun_cli.commands.conventions import connect, json_option, print_list, read_stdin
from surerun_cli.render import text
from surerun_cli.render.output import print_json, print_table, remark, say

_run_option = click.option("--run", metavar="RUN", help="Only this run's.")
_limit_option = click.option(
    "--limit", metavar="N", type=click.IntRange(min=1), default=50, show_default=True, help="How many."
)


@click.group()
def effects() -> None:
    """List and resolve the writes whose outcome is unknown. Needs the scope approve."""


@effects.command("list")
@_run_option
@_limit_option
@json_option
def list_effects(run: str | None, limit: int, as_json: bool) -> None:
    """List them, oldest run first. An id is also the idempotency key that the backend got."""
    found = list(islice(connect().effects(run), limit + 1))
    if as_json:
        print_list("effects", found[:limit])
        return
    rows = [
        (e.id, text.moment(e.dispatched_at), e.tool, text.excerpt(e.arguments or "", 200), text.excerpt(e.message))
        for e in found[:limit]
    ]
    print_table(("ID", "SENT", "TOOL", "ARGUMENTS", "CAUSE"), rows, empty="No write has an unknown outcome.")
    _remark_if_cut(len(found), limit)


@effects.command()
@click.argument("id")
@click.argument("resolution", type=click.Choice(["committed", "not_committed", "retry", "look_up"]))
@click.option("--result", metavar="TEXT", help="With committed: the tool's answer; - reads standard input.")
@click.option("--reason", metavar="TEXT", default="", help="Kept in the journal. With not_committed the model gets it.")
@json_option
def resolve(id: str, resolution: str, result: str | None, reason: str, as_json: bool) -> None:
    """Say what became of a write, once you have checked its backend.

    \b
    committed      It happened.
    not_committed  It did not happen and will not. Tell the model.
    retry          It did not happen and will not. Send it again.
    look_up        Ask the tool's lookup again. Exits with 1 if that finds nothing.
    """
    effect = connect().resolve(id, resolution, result=read_stdin() if result == "-" else result, reason=reason)
    if as_json:
        print_json(effect.to_json())
    elif effect.commit_status == "unknown":
        say(f"The lookup found nothing, which proves nothing. {effect.id} stays unknown.")
    else:
        say(f"{effect.id} is resolved as {effect.commit_status}.")
    if effect.commit_status == "unknown":
        raise click.exceptions.Exit(1)


@click.command()
@_run_option
@_limit_option
@json_option
def denials(run: str | None, limit: int, as_json: bool) -> None:
    """List the calls that were not authorized, and why, oldest run first. Needs the scope apply."""
    found = list(islice(connect().denials(run), limit + 1))
    if as_json:
        print_list("denials", found[:limit])
        return
    rows = [(d.run, str(d.step), d.subject, d.tool, d.code, d.explanation) for d in found[:limit]]
    print_table(("RUN", "STEP", "SUBJECT", "TOOL", "CODE", "WHY"), rows, empty="No call was denied.")
    _remark_if_cut(len(found), limit)


def _remark_if_cut(found: int, limit: int) -> None:
    if found > limit:
        remark(f"These are the oldest {limit}. Raise --limit for more, or name a --run.")
