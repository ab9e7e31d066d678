from collections.abc import Iterator
from contextlib import contextmanager

import click

from surerun import Client, Denied, Invalid, Record, Run, Unavailable, jsonform
from surerun.client import Principal
from surerun.records import WAITING_ON_A_PERSON
from surerun_cli.commands.conventions import connect, json_option, read_stdin
from surerun_cli.render import LiveRun, text
from surerun_cli.render.output import print_json, remark, say

_INTERRUPTED = 130

detach_option = click.option("--detach", is_flag=True, help="Print the run's id once it is durable, and return.")


@click.command()
@click.argument("app")
@click.argument("input")
@click.option("--input-json", is_flag=True, help="INPUT is a JSON value, and not text.")
@click.option("--idempotency-key", metavar="KEY", help="The same key and input give the same run.")
@click.option("--deadline", metavar="DURATION", help="How long the run may take, such as 90s or 5m.")
@click.option("--thread", metavar="NAME", help="Make the run the next turn of this conversation.")
@click.option(
    "--on-behalf-of",
    metavar="WHO",
    help='Act for a subject, or for JSON such as {"subject": "ana", "groups": ["gold"]}. Needs the scope delegate.',
)
@detach_option
@json_option
def run(
    app: str,
    input: str,
    input_json: bool,
    idempotency_key: str | None,
    deadline: str | None,
    thread: str | None,
    on_behalf_of: str | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Run APP on INPUT, or on standard input if INPUT is -.

    The model's text streams to standard output; tool calls and the cost go to standard error. The run is durable: it
    goes on if this command is interrupted. The exit status is 1 if it fails or is cancelled.
    """
    value = read_stdin() if input == "-" else input
    try:
        value = jsonform.loads(value) if input_json else value
    except ValueError as error:
        raise Invalid(f"INPUT: {error}. Without --input-json it is sent as text.") from None
    client = connect()
    submitted = client.submit(app, value, idempotency_key, deadline, thread=thread, on_behalf_of=_who(on_behalf_of))
    follow(client, submitted, detach=detach, as_json=as_json)


def _who(given: str | None) -> Principal | None:
    try:
        return dict(jsonform.loads(given)) if given and given.lstrip().startswith("{") else given
    except ValueError as error:
        raise Invalid(f"--on-behalf-of: {error}.") from None


def follow(client: Client, submitted: Record, *, detach: bool, as_json: bool) -> None:
    """Reports on a run that has just been started."""
    if detach and as_json:
        print_json(submitted.to_json())
    elif detach:
        say(submitted.id)
    elif as_json:
        with following(submitted.id):
            result = client.wait(submitted.id)
        print_json(result.to_json())
        exit_as(result)
    else:
        remark(f"{submitted.id} {submitted.status}")
        exit_as(stream(client, submitted.id, through_waits=False))


def stream(client: Client, id: str, *, through_waits: bool, after: int = 0) -> Run:
    """Shows the run until it ends or, unless `through_waits`, waits on a person."""
    view = LiveRun()
    with following(id, view):
        for event in client.watch(id, after):
            view.show(event)
            # The event may be history, replayed for an idempotency key, so the run has the last word.
            if not through_waits and event.status in WAITING_ON_A_PERSON and client.get(id).waits_on_a_person:
                break
        result = client.get(id)
    view.finish(result)
    advise(client, result)
    return result


def advise(client: Client, run: Run) -> None:
    """Names the commands that let a waiting run go on."""
    if run.status == "approval_wait":
        for approval in client.approvals(run.id, "pending"):
            what = f"{approval.tool} {text.excerpt(approval.arguments)}" if approval.tool else "The result"
            commands = f"`surerun approvals approve {approval.id}` or `surerun approvals deny {approval.id}`"
            remark(f"{what} waits for {commands}.", "yellow")
    elif run.status == "needs_attention":
        try:
            unknown = [
                (f"{effect.tool} {text.excerpt(effect.arguments)}", effect.id) for effect in client.effects(run.id)
            ]
        except Denied:
            remark(f"A key with the scope `approve` can see the write with `surerun effects list --run {run.id}`.")
            return
        for what, id in unknown:
            command = f"`surerun effects resolve {id} committed|not_committed|retry|look_up`"
            remark(f"Check whether {what} happened, and say so with {command}.", "yellow")


@contextmanager
def following(id: str, view: LiveRun | None = None) -> Iterator[None]:
    """Tells a user who loses sight of a run how to find it again."""
    note = view.note if view else remark
    advice = f"Follow it with `surerun runs watch {id}`, or end it with `surerun runs cancel {id}`."
    try:
        yield
    except KeyboardInterrupt:
        note(f"The run goes on. {advice}", "yellow")
        raise click.exceptions.Exit(_INTERRUPTED) from None
    except Unavailable:
        note(f"Contact was lost. The run goes on when the stack is back. {advice}", "yellow")
        raise


def exit_as(result: Run) -> None:
    if result.status in ("failed", "cancelled"):
        raise click.exceptions.Exit(1)
