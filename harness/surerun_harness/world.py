"""What a simulated tool works with.

A world is a Python module with one plain function for each of the app's tools, under the tool's name. It takes the
`World` and then the call's arguments, and returns text or anything that JSON can hold:

    def get_order(world, order_id):
        return world.orders.get(id=order_id)

    def refund(world, order_id, amount):
        if world.orders.get(id=order_id)["total"] < amount:
            raise world.Rejected("That is more than was paid.")
        return world.refunds.add(order_id=order_id, amount=amount)

The suite's `collections` seed it. A function's changes commit together when it returns, and not at all if it raises.
The tool's schema, effect, approval and policies come from the app's own definition, and so does what a repeated key
means: an `idempotent` tool answers as it first did, and any other acts again.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from random import Random
from typing import Any

import orjson

from surerun_harness.scenario import Principal

Record = dict[str, Any]
Simulator = Callable[..., Any]


class Rejected(Exception):
    """The backend says no, as it would with an HTTP 400. Nothing commits, and the agent is told the message."""


class Collection(list[Record]):
    """A list of records, which may be changed as any list and dict are."""

    def __init__(self, name: str, records: list[Record]) -> None:
        super().__init__(records)
        self.name = name

    def find(self, /, **where: Any) -> list[Record]:
        return [record for record in self if all(record.get(field) == value for field, value in where.items())]

    def get(self, /, **where: Any) -> Record:
        """The first record that matches. Without one, the call is rejected."""
        if not (found := self.find(**where)):
            raise Rejected(f"Nothing in {self.name} has {', '.join(f'{k} {v!r}' for k, v in where.items())}.")
        return found[0]

    def add(self, /, **fields: Any) -> Record:
        """Appends a record. Unless it has an `id`, it gets the next, such as `tickets-1`."""
        taken, number = [record.get("id") for record in self], len(self) + 1
        while f"{self.name}-{number}" in taken:
            number += 1
        self.append(record := {"id": f"{self.name}-{number}", **fields})
        return record


class World:
    """One call's view of the collections: `world.tickets`, or `world["tickets"]`."""

    Rejected = Rejected

    def __init__(self, state: Mapping[str, bytes], caller: Principal, key: str, now_ms: float, seed: str) -> None:
        self._state = state
        self._seed = seed
        self.opened: dict[str, Collection] = {}
        self.caller = caller
        self.key = key
        """The call's idempotency key."""
        self.now_ms = now_ms
        """Since the trial began."""

    @cached_property
    def random(self) -> Random:
        """Seeded, so that a trial replays exactly."""
        return Random(f"{self._seed}/{self.key}")

    def __getitem__(self, name: str) -> Collection:
        if name not in self.opened:
            if name not in self._state:
                raise LookupError(f"there is no collection `{name}`. Add it to the suite's `collections`, as []")
            self.opened[name] = Collection(name, orjson.loads(self._state[name]))
        return self.opened[name]

    def __getattr__(self, name: str) -> Collection:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]
