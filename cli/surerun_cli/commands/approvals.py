from itertools import islice

import click

from surerun import Invalid, Record, jsonform
from surerun.v1.approvals_pb2 import ApprovalStatus
from surerun_cli.commands.conventions import connect, json_option, print_list, read_stdin
from surerun_cli.render import text
from surerun_cli.render.output import print_fields, print_json, print_table, remark, say, status

_STATUSES = list(jsonform.enum_names(ApprovalStatus.DESCRIPTOR).values())
_RESULT = "(the result)"


@click.group()
def approvals() -> None:
    """List, show, approve and deny the calls and results that wait for a person."""


@approvals.command("list")
@click.option("--run", metavar="RUN", help="This run's approvals, decided or not.")
@click.option("--status", "wanted", type=click.Choice(_STATUSES), help="Only approvals with this status.")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), default=50, show_default=True, help="How many.")
@json_option
def list_approvals(run: str | None, wanted: str | None, limit: int, as_json: bool) -> None:
    """List the pending approvals, oldest run first."""
    found = list(islice(connect().approvals(run, wanted), limit + 1))
    if as_json:
        print_list("approvals", found[:limit])
        return
    rows = [
        (a.id, status(a.status), a.app, a.subject, a.tool or _RESULT, text.excerpt(a.arguments or ""))
        for a in found[:limit]
    ]
    empty = "No approval matches." if run or wanted else "Nothing waits for approval."
    print_table(("ID", "STATUS", "APP", "SUBJECT", "TOOL", "ARGUMENTS"), rows, empty=empty)
    if len(found) > limit:
        remark(f"These are the oldest {limit}. Raise --limit for more.")


@approvals.command()
@click.argument("id")
@json_option
def show(id: str, as_json: bool) -> None:
    """Show an approval with its whole arguments."""
    approval = connect().approval(id)
    if as_json:
        print_json(approval.to_json())
        return
    print_fields(
        {
            "Approval": approval.id,
            "Status": status(approval.status),
            "Run": f"{approval.run}, step {approval.step}",
            "App": approval.app,
            "Subject": approval.subject,
            "Through": approval.actor if approval.actor != approval.subject else "",
            "Tool": approval.tool or _RESULT,
            "Asked because": approval.request_reason,
            "Arguments": "" if approval.arguments is None else text.content(approval.arguments, indent=2),
            "Edited to": "" if approval.edited_arguments is None else text.content(approval.edited_arguments, indent=2),
            "Asked": text.moment(approval.created_at),
            "Expires": text.moment(approval.expires_at) if approval.status == "pending" else "",
            "Decided": f"{text.moment(approval.decided_at)} by {approval.decided_by}" if approval.decided_by else "",
            "Reason": approval.decision_reason,
        }
    )


@approvals.command()
@click.argument("id")
@click.option("--arguments", metavar="JSON", help="Approve these in place of the call's own; - reads standard input.")
@click.option("--reason", metavar="TEXT", default="", help="Kept with the decision.")
@json_option
def approve(id: str, arguments: str | None, reason: str, as_json: bool) -> None:
    """Let a call go on, or a result be published. Needs the scope approve."""
    edited = None
    if arguments is not None:
        try:
            edited = jsonform.loads(read_stdin() if arguments == "-" else arguments)
        except ValueError as error:
            raise Invalid(f"--arguments: {error}.") from None
        if not isinstance(edited, dict):
            raise Invalid("--arguments must be a JSON object. `surerun approvals show` gives the call's own.")
    _report(connect().approve(id, arguments=edited, reason=reason), as_json)


@approvals.command()
@click.argument("id")
@click.option("--reason", metavar="TEXT", default="", help="The model gets this as the call's result.")
@json_option
def deny(id: str, reason: str, as_json: bool) -> None:
    """Refuse a call, or a result, which cancels its run. Needs the scope approve."""
    _report(connect().deny(id, reason), as_json)


def _report(approval: Record, as_json: bool) -> None:
    if as_json:
        print_json(approval.to_json())
    else:
        say(f"{approval.id} is {approval.status}.")
        remark(f"Follow the run with `surerun runs watch {approval.run}`.")
