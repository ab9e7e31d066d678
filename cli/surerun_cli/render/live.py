"""A run as it happens: the model's text on standard output, and all else on standard error."""

import click

from surerun import Record, Run
from surerun_cli.render import text
from surerun_cli.render.output import remark, say

_CUT_SHORT = {
    "max_output_tokens": "The answer was cut off at the app's `limits.max_output_tokens`.",
    "step_limit": "The model had to answer early, because the run reached the app's `limits.steps`.",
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
            case "tool.completed" if not event.error:
                self.note(f"← {event.name} {text.excerpt(event.content or '')} ({_took(event)})")
            case "tool.completed" | "tool.failed" | "tool.unknown":
                self._trouble(event)
            case "approval.requested":
                self.note(f"Step {event.step} asks for approval: `surerun approvals show {event.approval}`.")
            case "run.waiting" if event.status != "retry_wait":
                self.note(f"The run waits for a person ({event.status}).", "yellow")
            case "run.succeeded" if event.content not in (None, self._last_turn):
                self._end_line()
                say(text.content(event.content, indent=2))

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


def _took(event: Record) -> str:
    return text.duration((event.occurred_at - (event.started_at or event.occurred_at)).total_seconds())
