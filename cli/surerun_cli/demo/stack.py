"""A stack in a temporary home, driven through the same commands that a user would type."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from surerun import Client

# Every other setting is left out, because it could point at the user's own stack, database or broker.
_KEPT_SETTINGS = ("SURERUN_CACHE", "SURERUN_CONDA_CHANNEL", "SURERUN_MAVEN_URL", "SURERUN_LOCAL_")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stack:
    def __init__(self, home: Path) -> None:
        self.home = home

    def client(self) -> Client:
        return Client("", "", home=self.home)

    def pids(self) -> dict[str, int]:
        status = json.loads(self.command("status", "--json"))
        return {process["name"]: process["pid"] for process in status["processes"]}

    def command(self, *arguments: str) -> bytes:
        kept = {k: v for k, v in os.environ.items() if k.startswith(_KEPT_SETTINGS) or not k.startswith("SURERUN_")}
        # The user's own model server may be on a private network.
        own = {"SURERUN_HOME": str(self.home), "SURERUN_EGRESS_ALLOW": "public,private,loopback"}
        kept.setdefault("SURERUN_LOCAL_SERVING", "engine")  # one small model does not repay starting Ray
        command = [sys.executable, "-P", "-m", "surerun_cli", *arguments]
        with subprocess.Popen(
            command, env=kept | own, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                output, _ = process.communicate()
            except KeyboardInterrupt:
                process.terminate()  # never a kill: `up` undoes a start that is half done
                process.communicate()
                raise
        if process.returncode:
            raise click.ClickException(f"`surerun {' '.join(arguments)}` failed.")
        return output


@contextmanager
def throwaway_stack(*, kafka: bool) -> Iterator[Stack]:
    """However the block ends, the stack is stopped and its data deleted."""
    with _on_stop_signals(interrupt=True), tempfile.TemporaryDirectory(prefix="surerun-demo-") as folder:
        stack = Stack(Path(folder))
        try:
            stack.command("up", "--detach", "--port", "0", *(["--kafka"] if kafka else []))
            yield stack
        finally:
            with _on_stop_signals(interrupt=False):
                stack.command("down")


@contextmanager
def _on_stop_signals(*, interrupt: bool) -> Iterator[None]:
    handler = signal.default_int_handler if interrupt else lambda *_: None
    earlier = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
