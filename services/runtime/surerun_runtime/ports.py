"""What a run reaches the world through. Each call may raise `Unavailable`, and is then safe to make again."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Protocol

from surerun_internal.v1.gateways_pb2 import (
    CompleteRequest,
    CompleteResponse,
    InvokeRequest,
    InvokeResponse,
    RaiseFenceRequest,
)
from surerun_internal.v1.memory_pb2 import RecallRequest, RecallResponse
from surerun_internal.v1.runtime_pb2 import Turn
from surerun_kernel.authority import Authority
from surerun_kernel.clock import Clock
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.state import RunState


class Journal(Protocol):
    """One owner's access to one run's log."""

    epoch: int

    def stage(self, fact: Fact, state: RunState, now: int) -> None:
        """Adds a fact, which `state` already reflects, to the next commit."""

    async def commit(self) -> None:
        """Makes the staged facts durable, or raises `Fenced`. Unless the run is then running, this lets go of it."""

    async def take_mail(self) -> list[Mail]:
        """The mail that has not been taken. It is taken for good with the next commit."""

    def earlier_turns(self, turn: Turn) -> AsyncIterator[RunState]:
        """The runs before this turn in its thread, latest first. Only a fork can find one that has not ended."""


class Gateways(Protocol):
    async def complete(self, request: CompleteRequest, on_text: Callable[[str], None]) -> CompleteResponse: ...

    async def invoke(self, request: InvokeRequest) -> InvokeResponse: ...

    async def recall(self, request: RecallRequest) -> RecallResponse: ...

    async def fence(self, request: RaiseFenceRequest) -> None:
        """Raises the fence at both gateways."""


@dataclass(frozen=True, slots=True)
class World:
    gateways: Gateways
    authority: Authority
    clock: Clock
