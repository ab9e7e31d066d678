"""A stack on this machine, driven through the `surerun` command as its users drive it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil

from surerun_harness.clusters.abstract import ClusterError, Connection
from surerun_harness.waiting import eventually

_SURERUN = (sys.executable, "-P", "-m", "surerun_cli")
_SWEEP = 'read -r _; "$@" down && rm -rf "$SURERUN_HOME"'
"""Waits for its input to close, which also happens when the cluster's owner is killed."""
_RECOVERY_SECONDS = 180
_MACHINE_SETTINGS = ("SURERUN_CACHE", "SURERUN_CONDA_CHANNEL", "SURERUN_MAVEN_URL", "SURERUN_LOG_LEVEL")


class LocalCluster:
    """A context manager. Entering starts a stack in a new home on free ports; leaving removes every trace of it."""

    connection: Connection
    home: Path

    def __init__(self, *, kafka: bool = False, scale: Mapping[str, int] | None = None, **settings: str) -> None:
        """`settings` are environment variables of the operator's, such as `SURERUN_EGRESS_ALLOW`."""
        self._settings = {"SURERUN_LOCAL_SERVING": "engine", **settings}  # Ray starts only where it is asked for
        self.profile = "kafka" if kafka else "embedded"
        self._options = ["--kafka"] * kafka + [f"--scale={service}={n}" for service, n in (scale or {}).items()]
        self._ports: dict[str, int] = {}

    def __enter__(self) -> Self:
        self.home = Path(tempfile.mkdtemp(prefix="surerun-")).resolve()
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEP, "sweep", *_SURERUN],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self.home.chmod(0o711)  # under root, PostgreSQL runs as another user
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        complaint = self._sweeper.communicate()[1]
        if self._sweeper.returncode:
            raise ClusterError(f"The stack in {self.home} cannot be removed:\n{complaint.decode().strip()}")

    @property
    def environment(self) -> dict[str, str]:
        """For a command that is to talk to this stack. No setting of the caller's points it at another."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith("SURERUN_") or k in _MACHINE_SETTINGS}
        return kept | self._settings | {"SURERUN_HOME": str(self.home)}

    def command(self, *arguments: str, input: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
        """Runs `surerun` with this home, and with `variables` in its environment. Blocks."""
        assert self._sweeper.stdin is not None
        return subprocess.run(
            [*_SURERUN, *arguments],
            pass_fds=[self._sweeper.stdin.fileno()],  # the sweeper must not overtake an `up` that outlives us
            env=self.environment | variables,
            input=input,
            capture_output=True,
            encoding="utf-8",
        )

    def processes(self, service: str | None = None) -> list[str]:
        return [name for name in self._ports if service in (None, name.rstrip("-0123456789"))]

    def address(self, name: str) -> str:
        return f"127.0.0.1:{self._ports[name]}"

    def settings(self, name: str) -> dict[str, str]:
        return dict(self._read(f"run/{name}.json"))

    def log(self, name: str) -> str:
        return (self.home / "logs" / f"{name}.log").read_text(errors="replace")

    async def kill(self, *names: str) -> None:
        victims = [self._process(name) for name in names]
        for victim in victims:
            victim.kill()
        await eventually(lambda: not any(victim.is_running() for victim in victims), f"{', '.join(names)} to die")

    async def terminate(self, *names: str) -> None:
        """SIGTERM. Returns once the processes take no more connections; they may still be draining."""
        victims = {name: self._process(name) for name in names}
        for victim in victims.values():
            victim.terminate()
        for name, victim in victims.items():
            await eventually(partial(_has_stopped_listening, victim), f"{name} to stop listening")

    async def pause(self, *names: str) -> None:
        self._signal_families(names, signal.SIGSTOP)
        await eventually(
            lambda: all(self._process(name).status() == psutil.STATUS_STOPPED for name in names),
            f"{', '.join(names)} to stop",
        )

    async def resume(self, *names: str) -> None:
        self._signal_families(names, signal.SIGCONT)

    async def started(self, name: str) -> None:
        async def listens() -> bool:
            try:
                self._process(name)
                (await asyncio.open_connection("127.0.0.1", self._ports[name]))[1].close()
            except (ClusterError, OSError):
                return False
            return True

        await eventually(listens, f"{name} to start", seconds=_RECOVERY_SECONDS)

    async def serving(self) -> None:
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while True:
            status = await asyncio.to_thread(self._report, "status")
            ailing = {each["name"]: each["health"] for each in status["processes"] if each["health"] != "serving"}
            if not ailing:
                return
            if time.monotonic() > deadline:
                raise ClusterError(f"The stack does not serve after {_RECOVERY_SECONDS} s: {ailing}.")
            await asyncio.sleep(0.3)

    def _start(self) -> None:
        status = self._report("up", "--detach", "--port=0", *self._options)
        self._ports = {process["name"]: process["port"] for process in status["processes"]}
        saved, token = self._read("connection.json"), self.settings("control")["SURERUN_SERVICE_TOKEN"]
        self.connection = Connection(
            *(saved["grpc"], saved["http"], status["kafka"], saved["key"], saved["operator_key"], token),
            *(saved["database"], tuple(status["gateways"])),
        )

    def _report(self, *arguments: str) -> Any:
        done = self.command(*arguments, "--json")
        if done.returncode:
            raise ClusterError(f"`surerun {' '.join(arguments)}` failed in {self.home}:\n{done.stderr.strip()}")
        return json.loads(done.stdout)

    def _read(self, path: str) -> Any:
        return json.loads((self.home / path).read_bytes())

    def _process(self, name: str) -> psutil.Process:
        """Only a child of this stack's supervisor, since an id may have been given out again."""
        if name not in self._ports:
            raise ClusterError(f"No process is named {name!r}. There are: {', '.join(self._ports)}.")
        pid, supervisor = (self._read(f"run/processes/{each}.json")["pid"] for each in (name, "supervisor"))
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).ppid() == supervisor:
                return process
        raise ClusterError(f"{name} is not running. Wait for `serving()` first.")

    def _signal_families(self, names: tuple[str, ...], number: int) -> None:
        for leader in map(self._process, names):
            leader.send_signal(number)
            for child in leader.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)


def _has_stopped_listening(process: psutil.Process) -> bool:
    try:
        return all(connection.status != psutil.CONN_LISTEN for connection in process.net_connections())
    except psutil.NoSuchProcess:
        return True
