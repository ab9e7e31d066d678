from itertools import islice
from typing import Any

import click

from surerun_cli.commands.conventions import connect, json_option, print_list, read_stdin
from surerun_cli.render import text
from surerun_cli.render.output import print_json, print_table, say

trust_option = click.option(
    "--trust",
    "trust_level",
    metavar="LEVEL",
    help="user_statement; or, with the scope memory: authoritative_fact, retrieved_content, model_inference, summary.",
)


@click.group()
def memory() -> None:
    """List, add, revise and forget what apps remember."""


@memory.command("list")
@click.option("--subject", metavar="NAME", help="This subject's memories, and the tenant-wide ones.")
@click.option("--app", metavar="APP", help="Only those kept for this app.")
@click.option("--thread", metavar="NAME", help="Only those kept for this thread.")
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True, help="The most to show.")
@json_option
def list_memories(limit: int, as_json: bool, **filters: str | None) -> None:
    """List memories, newest first."""
    found = list(islice(connect().memories(**filters), limit))
    if as_json:
        print_list("memories", found)
        return
    rows = [
        (
            m.id,
            m.trust_level,
            *(part or "*" for part in (m.subject, m.app, m.thread)),
            text.moment(m.expires_at) or "-",
            text.excerpt(m.content),
        )
        for m in found
    ]
    print_table(("ID", "TRUST", "SUBJECT", "APP", "THREAD", "EXPIRES", "CONTENT"), rows, empty="No memories.")


@memory.command()
@click.argument("content")
@trust_option
@click.option("--subject", metavar="NAME", help="Whose runs are shown it. By default, the key's own subject.")
@click.option("--tenant-wide", is_flag=True, help="Show it in every subject's runs.")
@click.option("--app", metavar="APP", help="Show it in this app alone.")
@click.option("--thread", metavar="NAME", help="Show it in this thread of the app alone.")
@click.option("--ttl", metavar="DURATION", help="Forget it after this long, such as 30d.")
@json_option
def add(content: str, as_json: bool, **options: Any) -> None:
    """Add a memory, and print its id. A CONTENT of - reads standard input."""
    added = connect().add_memory(read_stdin() if content == "-" else content, **options)
    if as_json:
        print_json(added.to_json())
    else:
        say(added.id)


@memory.command()
@click.argument("id")
@click.argument("content")
@trust_option
@click.option("--expected-revision", type=click.IntRange(min=1), help="Refuse unless it is at this revision.")
@json_option
def revise(id: str, content: str, as_json: bool, **options: Any) -> None:
    """Replace a memory's content. It keeps its trust level unless --trust gives another."""
    revised = connect().revise_memory(id, read_stdin() if content == "-" else content, **options)
    if as_json:
        print_json(revised.to_json())
    else:
        say(f"{id} is at revision {revised.revision}.")


@memory.command()
@click.argument("id")
@json_option
def forget(id: str, as_json: bool) -> None:
    """Forget a memory, and erase the content of all its revisions."""
    connect().forget_memory(id)
    if as_json:
        print_json({"id": id, "forgotten": True})
    else:
        say(f"{id} is forgotten.")
