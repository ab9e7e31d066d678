import click

from surerun import Run
from surerun.client import STATUSES
from surerun_cli.commands.conventions import connect, json_option, print_list
from surerun_cli.commands.run import advise, detach_option, exit_as, follow, following, stream
from surerun_cli.render import print_trace, text
from surerun_cli.render.output import print_fields, print_json, print_table, remark, say, status


@click.group()
def runs() -> None:
    """List, show, trace, watch, fork and cancel runs."""


@runs.command("list")
@click.option("--app", metavar="APP", help="Only this app's runs.")
@click.option("--thread", metavar="NAME", help="Only the turns of threads with this name.")
@click.option("--status", "wanted", type=click.Choice(list(STATUSES)), help="Only runs with this status.")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), default=50, show_default=True, help="How many.")
@json_option
def list_runs(app: str | None, thread: str | None, wanted: str | None, limit: int, as_json: bool) -> None:
    """List runs, newest first. The list may lag by a moment."""
    found = list(connect().runs(app, wanted, limit + 1, thread=thread))
    shown = found[:limit]
    if as_json:
        print_list("runs", shown)
        return
    rows = [
        (
            run.id,
            run.app,
            status(run.status) + ("?" if run.degraded else ""),
            text.moment(run.created_at),
            text.cost(run.usage),
        )
        for run in shown
    ]
    empty = "No run matches." if app or thread or wanted else "No runs yet. Start one with `surerun run APP INPUT`."
    print_table(("ID", "APP", "STATUS", "CREATED", "COST"), rows, empty=empty)
    if any(run.degraded for run in shown):
        remark("A status with ? may be stale, because the list missed an event. `surerun runs show` never is.")
    if len(found) > limit:
        remark(f"These are the newest {limit}. Raise --limit for more.")


@runs.command()
@click.argument("id")
@click.option(
    "--wait",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=0,
    help="Wait this long for the run to end or to need a person.",
)
@json_option
def show(id: str, wait: float, as_json: bool) -> None:
    """Show a run's status, cost and output."""
    client = connect()
    run = client.get(id, wait)
    if as_json:
        print_json(run.to_json())
    else:
        _describe(run)
        advise(client, run)


@runs.command()
@click.argument("id")
@click.option("--full", is_flag=True, help="Show inputs and outputs whole.")
@json_option
def trace(id: str, full: bool, as_json: bool) -> None:
    """Show a run's steps with their time, tokens and cost."""
    found = connect().trace(id)
    if as_json:
        print_json(found.to_json())
    else:
        print_trace(found, full=full)


@runs.command()
@click.argument("id")
@click.option(
    "--after", metavar="SEQUENCE", type=click.IntRange(0, 2**32 - 1), default=0, help="Begin after this event."
)
@json_option
def watch(id: str, after: int, as_json: bool) -> None:
    """Follow a run until it ends.

    With --json, each event is one line. The exit status is 1 if the run fails or is cancelled.
    """
    client = connect()
    if not as_json:
        exit_as(stream(client, id, through_waits=True, after=after))
        return
    with following(id):
        for event in client.watch(id, after):
            print_json(event.to_json(), indent=None)
    exit_as(client.get(id))


@runs.command()
@click.argument("id")
@click.option("--step", metavar="N", type=int, default=1, show_default=True, help="The first step to do anew.")
@click.option("--release", metavar="RELEASE", help="Another release of the app. Needs the scope apply.")
@click.option("--idempotency-key", metavar="KEY", help="The same key and request give the same fork.")
@detach_option
@json_option
def fork(id: str, step: int, release: str | None, idempotency_key: str | None, detach: bool, as_json: bool) -> None:
    """Run an ended run again from a step, without repeating its writes."""
    client = connect()
    forked = client.fork(id, step, release=release, idempotency_key=idempotency_key)
    follow(client, forked, detach=detach, as_json=as_json)


@runs.command()
@click.argument("id")
@json_option
def cancel(id: str, as_json: bool) -> None:
    """Stop a run. A write is undone only if its tool's `compensate` says so."""
    run = connect().cancel(id)
    if as_json:
        print_json(run.to_json())
    elif run.status == "cancelled":
        say(f"{run.id} is cancelled.")
        if run.error:
            remark(text.problem(run.error), "yellow")
    elif run.ended:
        say(f"{run.id} had already {run.status}, and stays as it is.")
    else:
        say(f"{run.id} will stop once its open calls are closed.")


def _describe(run: Run) -> None:
    print_fields(
        {
            "Run": run.id,
            "App": run.app,
            "Release": run.release,
            "Status": status(run.status),
            "Stopped by": run.stop_reason if run.status == "succeeded" and run.stop_reason != "completed" else "",
            "Error" if run.ended else "Waiting on": text.problem(run.error),
            "Subject": run.subject,
            "Started by": run.actor if run.actor != run.subject else "",
            "Thread": run.thread,
            "Forked from": run.forked_from,
            "Created": text.moment(run.created_at),
            "Took": text.duration((run.updated_at - run.created_at).total_seconds()) if run.ended else "",
            "Next step": "" if run.ended else str(run.next_step),
            "Tokens": text.tokens(run.usage),
            "Cost": text.cost(run.usage),
        }
    )
    if run.output is not None:
        say(f"\n{text.content(run.output, indent=2)}")
