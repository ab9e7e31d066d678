"""Keeps programs running."""

import logging
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from surerun_cli.stack.home import Home, sync_folder
from surerun_cli.stack.records import Ending, Record, end_all

logger = logging.getLogger(__name__)

_LARGEST_LOG = 20 * 1024 * 1024
_STEADY_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Setup:
    """A command that makes a data folder. It fills `draft`, which becomes `target` only when it has succeeded."""

    command: Sequence[str]
    draft: Path
    target: Path


@dataclass(frozen=True, slots=True)
class Program:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)
    ending: Ending = field(default_factory=Ending)
    setup: Setup | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of `subprocess.Popen`."""


class Children:
    """Each program has a thread, which starts it again whenever it exits. A paused process has not exited."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._closed = threading.Event()
        self._starting = threading.Lock()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._closed.set()
        end_all(self._home)
        for thread in self._threads:
            thread.join()

    def start(self, program: Program) -> None:
        self._threads.append(threading.Thread(target=self._keep, args=(program,), name=program.name, daemon=True))
        self._threads[-1].start()

    def trim_logs(self) -> None:
        """Copies and truncates, since the children write to their logs directly."""
        for log in self._home.logs.glob("*.log"):
            if log.stat().st_size > _LARGEST_LOG:
                shutil.copyfile(log, log.with_suffix(".log.1"))
                log.write_bytes(b"")

    def _keep(self, program: Program) -> None:
        restarts, delay = 0, 0.0
        while not self._closed.wait(delay):
            began = monotonic()
            try:
                status = self._set_up(program, restarts) or self._run(program, program.command, restarts)
            except OSError as error:
                logger.error("%s cannot be started: %s", program.name, error)
                status = 1
            if not self._closed.is_set():
                logger.warning("%s ended with status %d, and starts again", program.name, status)
            restarts += 1
            failed_at_once = status != -signal.SIGKILL and monotonic() - began < _STEADY_SECONDS
            delay = min(max(delay * 2, 0.05), 2) if failed_at_once else 0

    def _set_up(self, program: Program, restarts: int) -> int:
        setup = program.setup
        if setup is None or setup.target.exists():
            return 0
        shutil.rmtree(setup.draft, ignore_errors=True)
        status = self._run(program, setup.command, restarts)
        if status == 0:
            setup.draft.rename(setup.target)
            sync_folder(setup.target.parent)
        return status

    def _run(self, program: Program, command: Sequence[str], restarts: int) -> int:
        with self._starting, self._home.log(program.name).open("ab") as log:
            if self._closed.is_set():
                return 1
            child = subprocess.Popen(
                command,
                env=program.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **{"cwd": self._home.run, **program.options},
            )
            try:
                record = Record.write(self._home, program.name, child.pid, program.ending, restarts)
            except OSError:  # nobody could find it later
                child.kill()
                child.wait()
                raise
        status = child.wait()
        record.kill_family()
        return status
