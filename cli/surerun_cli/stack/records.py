"""Which processes a home has started, kept on disk so that any later process can find them and end them."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass

import psutil

from surerun_cli.stack.home import Home, read_json, write_json

_CLOCK_DRIFT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Ending:
    """How a process is stopped."""

    stage: int = 1
    """Lower stages end first."""
    signal: int = signal.SIGTERM
    grace_seconds: float = 8
    workplace: str = ""
    """PostgreSQL's backends each leave the process group. They are known by working in this folder."""


@dataclass(frozen=True, slots=True)
class Record:
    """A process that leads its own process group."""

    name: str
    pid: int
    created: float
    booted: float
    ending: Ending
    restarts: int = 0

    @classmethod
    def write(cls, home: Home, name: str, pid: int, ending: Ending, restarts: int = 0) -> "Record":
        record = cls(name, pid, psutil.Process(pid).create_time(), psutil.boot_time(), ending, restarts)
        write_json(home.records / f"{name}.json", asdict(record))
        return record

    @classmethod
    def read(cls, home: Home, name: str) -> "Record | None":
        path = home.records / f"{name}.json"
        with suppress(OSError):
            # A record is not synced, so a power cut may leave it empty. Its process is gone then, too.
            if path.stat().st_size and (saved := read_json(path)):
                return cls(**{**saved, "ending": Ending(**saved["ending"])})
        return None

    def process(self) -> psutil.Process | None:
        """The process if it lives, and is not a stranger that has been given its id since."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self._is_mine(process) and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def _is_mine(self, process: psutil.Process) -> bool:
        # When the clock is set, Linux moves the creation time along with the boot time, and macOS does not.
        shift = process.create_time() - self.created
        return min(abs(shift), abs(shift - (psutil.boot_time() - self.booted))) < 0.005

    def family(self) -> list[psutil.Process]:
        """The process and what it has started, also after its own death."""
        try:
            owns_group = self._is_mine(psutil.Process(self.pid))
        except psutil.Error:  # an id is not given out again while a group bears it, unless the machine has restarted
            owns_group = abs(psutil.boot_time() - self.booted) < _CLOCK_DRIFT_SECONDS
        members = []
        for process in map(_find, psutil.pids()):
            with suppress(psutil.Error, OSError):
                if process and ((owns_group and os.getpgid(process.pid) == self.pid) or self._is_backend(process)):
                    members.append(process)
        return members

    def _is_backend(self, process: psutil.Process) -> bool:
        workplace = self.ending.workplace
        return bool(workplace) and process.name() == "postgres" and process.cwd() == workplace

    def kill_family(self) -> None:
        for _ in range(3):  # one of them may have been starting another
            if not (members := [member for member in self.family() if _is_alive(member)]):
                return
            _send(members, signal.SIGKILL)
            _await_end(members, 5)


def end_all(home: Home) -> list[str]:
    """Ends every recorded process but the caller, stage by stage, and names those that were running."""
    records = _others(home)
    running = [record.name for record in records if record.process()]
    for record in records:  # a paused process could neither stop, nor answer those that are stopping
        _send(record.family(), signal.SIGCONT)
    while records := _others(home):  # read again: until the supervisor has ended, it replaces what dies
        first = min(record.ending.stage for record in records)
        stage = [record for record in records if record.ending.stage == first]
        leaders = [(record, leader) for record in stage if (leader := record.process())]
        for record, leader in leaders:
            _send([leader], record.ending.signal)
        asked = time.monotonic()
        for record, leader in leaders:
            _await_end([leader], asked + record.ending.grace_seconds - time.monotonic())
        for record in stage:
            record.kill_family()
            (home.records / f"{record.name}.json").unlink(missing_ok=True)
    return running


def _others(home: Home) -> list[Record]:
    records = (Record.read(home, path.stem) for path in home.records.glob("*.json"))
    return [record for record in records if record and not (record.pid == os.getpid() and record.process())]


def _find(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _await_end(processes: list[psutil.Process], seconds: float) -> None:
    """Unlike `psutil.wait_procs`, this reaps nothing and does not wait for a zombie that nobody reaps."""
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
