"""What a drill may know of a stack, and do to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol


class ClusterError(Exception):
    """The cluster did not do as it was told, which says nothing about the guarantee under test."""


@dataclass(frozen=True, slots=True)
class Connection:
    grpc: str
    http: str
    kafka: str | None
    """Bootstrap servers, in the Kafka profile."""
    key: str = field(repr=False)
    """Of the default tenant."""
    operator_key: str = field(repr=False)
    service_token: str = field(repr=False)
    database: str = field(repr=False)
    """The URL of PostgreSQL, as its administrator."""
    gateways: tuple[str, ...] = ()
    """The base URL of each model gateway replica."""


class Cluster(Protocol):
    """A stack that serves. Processes are named as in `surerun status`: `runtime`, `runtime-2`, `postgres`, ..."""

    @property
    def profile(self) -> str:
        """`embedded` or `kafka`."""

    @property
    def connection(self) -> Connection: ...

    def processes(self, service: str | None = None) -> list[str]:
        """The names of all processes, or of one service's replicas."""

    def address(self, name: str) -> str:
        """Where the process listens, as `host:port`."""

    def settings(self, name: str) -> Mapping[str, str]:
        """The environment of a service's process."""

    def log(self, name: str) -> str:
        """What the process has written, over all its lives."""

    async def kill(self, *names: str) -> None:
        """SIGKILL. Returns once the processes are dead; the cluster starts them again by itself."""

    async def pause(self, *names: str) -> None:
        """Returns once the processes are frozen. Their connections stay open."""

    async def resume(self, *names: str) -> None: ...

    async def started(self, name: str) -> None:
        """Returns once the process exists again and listens."""

    async def serving(self) -> None:
        """Returns once every process does its job."""
