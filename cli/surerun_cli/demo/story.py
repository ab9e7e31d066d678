"""What the demo does, in order."""

import os
import signal
import threading
from dataclasses import dataclass
from typing import Any

import click

from surerun import Client, Record, Run
from surerun_cli.demo import definitions
from surerun_cli.demo.stack import throwaway_stack
from surerun_cli.demo.tools import ToolServer, serve_tools
from surerun_cli.render import LiveRun, print_trace
from surerun_cli.render.output import remark, say
from surerun_kernel import errors
from surerun_kernel.definitions.models import Model

_DISK_QUESTION = "How long does it take to write 64 megabytes to the disk?"
_NUMBER_QUESTION = "What are the prime factors of 600851475143?"


@dataclass(frozen=True, slots=True)
class Outcome:
    question: str
    run: Run
    trace: Record
    tool_calls: list[dict[str, Any]]
    """As the tool's own server saw them."""
    killed_pid: int | None

    @property
    def problem(self) -> str | None:
        if self.run.status != "succeeded":
            cause = f" {self.run.error.message}" if self.run.error else ""
            return f"The run of {self.run.app} did not succeed ({self.run.status}).{cause}"
        if not self.tool_calls:
            return f"The model answered for {self.run.app} without calling its tool. Choose one that supports tools."
        return None

    def to_json(self) -> dict[str, Any]:
        seen = {"tool_calls": self.tool_calls, "killed_pid": self.killed_pid}
        return {"input": self.question, **self.run.to_json(), **seen, "trace": self.trace.to_json()}


def tell(model: Model, *, kafka: bool, quiet: bool) -> list[Outcome]:
    """Stops at the first outcome that has a problem. When `quiet`, nothing goes to standard output."""
    if model.provider == "local":
        _prepare(model.model)
    remark(f"Starting a throw-away stack{' on Kafka and Debezium' if kafka else ''}", "bold")
    with serve_tools() as tools, throwaway_stack(kafka=kafka) as stack, stack.client() as client:
        pids = stack.pids()
        remark(f"Running: {', '.join(pids)}")
        client.apply(definitions.source(model, tools.server_address[1]), filename="apps.yaml")
        remark(f"Applied two apps and their HTTP tools. The model is {model.model}, {_place(model)}.")

        remark("\n1. A run survives a crash", "bold")
        first = _ask(client, tools, "disk-doctor", _DISK_QUESTION, quiet, victim=pids["runtime"])
        if first.problem:
            return [first]
        remark("\n2. Another app, through the same API", "bold")
        return [first, _ask(client, tools, "mathematician", _NUMBER_QUESTION, quiet)]


def _prepare(repository: str) -> None:
    """The gateway would do this at the first call, but without showing progress."""
    from surerun_model_gateway.providers.local import prepare

    try:
        prepare(repository)
    except errors.Invalid as error:
        raise click.UsageError(str(error)) from None
    except errors.SurerunError as error:
        raise click.ClickException(str(error)) from None


def _place(model: Model) -> str:
    return f"at {model.base_url}" if model.base_url else "on this machine"


def _ask(client: Client, tools: ToolServer, app: str, question: str, quiet: bool, victim: int | None = None) -> Outcome:
    view, call_shown, killed = LiveRun(), threading.Event(), threading.Event()

    def crash(pid: int) -> None:
        call_shown.wait(2)  # only so that the lines appear in the order of the events
        os.kill(pid, signal.SIGKILL)
        killed.set()
        remark(f"kill -9 {pid}: the runtime dies while the tool call is in flight.", "bold red")

    tools.calls = []
    tools.while_in_flight = [lambda: crash(victim)] if victim else []
    remark(f'$ surerun run {app} "{question}"', "cyan")
    run_id = client.submit(app, question).id
    for event in client.watch(run_id):
        if not quiet:
            view.show(event)
        if event.tool_calls:
            call_shown.set()
        if event.status == "needs_attention":
            break
    run = client.get(run_id)
    outcome = Outcome(question, run, client.trace(run_id), tools.calls, victim if killed.is_set() else None)
    if not quiet:
        view.finish(run)
        remark(f"\n$ surerun runs trace {run_id}", "cyan")
        print_trace(outcome.trace)
        say(f"The tool's own server counted {len(tools.calls)} call{'' if len(tools.calls) == 1 else 's'}.")
    return outcome
