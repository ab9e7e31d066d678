"""A run as it happens: the model's text on standard output, and all else on standard error."""

import click

from surerun import Record, Run, jsonform
from surerun.records import WAITING_ON_A_PERSON
from surerun_cli.render import text
from surerun_cli.render.output import remark, say

_CUT_SHORT = {
    "max_output_tokens": "The answer was cut off at the app's `limits.max_output_tokens`.",
    "refusal": "The model refused to answer.",
}


class LiveRun:
    """Give `show` each event of `Client.watch`, and then `finish` the run."""

    def __init__(self) -> None:
        self._draft: list[str] = []
        """What was printed of a model turn that is not durable yet."""
        self._drafting = (0, 0, 0)
        self._last_turn = ""
        self._last_trouble = ""
        self._line_open = False
        self._held_step = 0

    def show(self, event: Record) -> None:
        match event.type:
            case "token":
                self._token(event)
            case "model.completed":
                self._turn(event)
            case "model.failed":
                self._supersede()
                self._trouble(event)
            case "run.claimed" if event.reason == "takeover":
                self._supersede()
                self.note("! The run's worker was lost, and another goes on from the last durable step.", "magenta")
            case "result.held":
                self._held_step = event.step
            case "tool.completed" if event.step == self._held_step and not event.error:
                self.note("The result is approved.")
            case "tool.completed" if event.commit_status == "duplicate_suppressed":
                result = text.excerpt(event.content or text.problem(event.error))
                self.note(f"← {event.name} {result} (replayed from the source run; the write was not made again)")
            case "tool.completed" if not event.error:
                self.note(f"← {event.name} {text.excerpt(event.content or '')} ({_took(event)})")
            case "tool.completed" | "tool.failed" | "tool.unknown":
                self._trouble(event)
            case "run.succeeded" if not self._was_shown(event.content):
                if self._last_turn:
                    self.note("The result:")
                say(text.content(event.content, indent=2))
            case _ if remarked := _remark_on(event):
                self.note(remarked, "yellow")

    def _was_shown(self, result: object) -> bool:
        """A typed result is printed once, so that standard output can be parsed."""
        try:
            return result in (None, self._last_turn) or result == jsonform.loads(self._last_turn)
        except ValueError:
            return False

    def finish(self, run: Run) -> None:
        if run.error and text.problem(run.error) != self._last_trouble:
            self.note(text.problem(run.error), "red" if run.ended else "yellow")
        if run.status == "succeeded" and run.stop_reason in _CUT_SHORT:
            self.note(_CUT_SHORT[run.stop_reason], "yellow")
        took = text.duration((run.updated_at - run.created_at).total_seconds())
        spent = f", {text.cost(run.usage)}, tokens {text.tokens(run.usage)}" if run.usage else ""
        self.note(f"{run.id} {run.status} after {took}{spent}")
        if run.waits_on_a_person:
            self.note(f"Follow it with `surerun runs watch {run.id}`, or end it with `surerun runs cancel {run.id}`.")

    def note(self, message: str, style: str = "dim") -> None:
        self._end_line()
        remark(message, style)

    def _token(self, event: Record) -> None:
        if (attempt := (event.step, event.attempt, event.epoch)) != self._drafting:
            self._supersede()
            self._drafting = attempt
        self._draft.append(event.content)
        self._write(event.content)

    def _turn(self, event: Record) -> None:
        self._last_turn = whole = event.content or ""
        if not whole.startswith("".join(self._draft)):
            self._supersede()
        self._write(whole[sum(map(len, self._draft)) :])
        self._draft.clear()
        self._end_line()
        for call in event.tool_calls:
            self.note(f"→ {text.excerpt(call.name, 64)} {text.excerpt(call.arguments)}")

    def _trouble(self, event: Record) -> None:
        self._last_trouble = text.excerpt(text.problem(event.error), 500)
        self.note(f"! Step {event.step}, attempt {event.attempt}: {self._last_trouble}", "yellow")

    def _supersede(self) -> None:
        if self._draft:
            self._draft.clear()
            self.note("! The text above was cut off, and is superseded.", "yellow")

    def _write(self, piece: str) -> None:
        if shown := text.safe(piece):
            click.echo(shown, nl=False)
            self._line_open = not shown.endswith("\n")

    def _end_line(self) -> None:
        if self._line_open:
            self._write("\n")


def _remark_on(event: Record) -> str:
    why = text.excerpt(event.error.message, 500) if event.error else ""
    match event.type:
        case "run.queued" if event.name:
            return f"This is a fork of {event.name}, from step {event.step}."
        case "run.waiting" if event.status in WAITING_ON_A_PERSON:
            return f"The run waits for a person ({event.status})."
        case "run.limited":
            return f"! {why} The model must answer now, without tools ({event.reason})."
        case "output.rejected":
            return f"! The answer above does not fit the output schema, and is superseded. {why}"
        case "approval.requested":
            return f"Step {event.step} asks for approval: `surerun approvals show {event.approval}`."
        case "approval.decided" | "tool.resolved":
            return f"Step {event.step} was {event.reason}."
        case "compensation.started" if event.content:
            return f"→ {event.name} undoes step {event.content['undoes']}"
    return ""


def _took(event: Record) -> str:
    return text.duration((event.occurred_at - (event.started_at or event.occurred_at)).total_seconds())
